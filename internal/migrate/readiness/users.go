package readiness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/migrate/aclusers"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// readSourceUsers returns the source's users. The only user of Redis 5 is derived from the password with which migrate logs in.
func (s *inspection) readSourceUsers(ctx context.Context) (aclusers.Users, error) {
	reply, err := s.source.Do(ctx, "ACL", "LIST")
	if !redisclient.IsRejected(err) {
		return aclusers.ParseUsers(redisclient.ParseStrings(reply)), err
	}
	const firstVersionWithACL = 6
	if info, infoErr := s.ReadSourceInfo(ctx, "server"); infoErr != nil || info.Int("redis_version") >= firstVersionWithACL {
		return nil, cmp.Or(infoErr, err)
	}
	login := "nopass"
	if s.Source.Credentials != nil && s.Source.Credentials().Password != "" {
		login = "#" + aclusers.HashPassword([]byte(s.Source.Credentials().Password))
	}
	return aclusers.ParseUsers([]string{"user default on " + login + " ~* &* +@all"}), nil
}

// readUsers returns the users of both sides. If a server withholds ACL LIST, the error satisfies redisclient.IsRejected.
func (s *inspection) readUsers(ctx context.Context) (aclusers.Users, *aclusers.Cluster, error) {
	sourceUsers, err := s.readSourceUsers(ctx)
	if err != nil {
		return nil, nil, err
	}
	for _, node := range redisclient.ListNodes(s.shards...) {
		if node.Failed {
			s.Gate.PrintNote(fmt.Sprintf("the node %s has failed or does not reply, so its users are neither checked nor copied.", node.Address))
		}
	}
	cluster, nodes := &aclusers.Cluster{KeyMapping: s.KeyMapping}, aclusers.ListLiveNodes(s.shards)
	if err := cluster.ReadNodes(ctx, s.router, nodes); err != nil {
		return nil, nil, err
	}
	reply, _ := s.source.Do(ctx, "COMMAND") // Redis 5 has no categories, and an error yields none
	if cluster.Categories = aclusers.ParseCategories(reply); len(cluster.Categories) == 0 {
		reply, err = s.router.DoOnNode(ctx, nodes[0], 0, "COMMAND")
		cluster.Categories = aclusers.ParseCategories(reply)
	}
	return sourceUsers, cluster, err
}

// checkUsers reports the users in use that a node would reject or restrict, and a cluster that is more open than the source.
func (s *inspection) checkUsers(ctx context.Context) (findings []gate.Finding, err error) {
	sourceUsers, cluster, listErr := s.readUsers(ctx)
	if listErr != nil && !redisclient.IsRejected(listErr) { // such as a replica that rejects the credentials of migrate
		return []gate.Finding{gate.Unchecked.NewFinding("users cannot be compared: %v", listErr)}, ctx.Err()
	}
	if slices.ContainsFunc(s.proxies, func(p proxyState) bool {
		return p.report.IsUserCheckPending || len(p.report.UserProblems) > 0 || len(p.report.Users) > 0 && listErr != nil
	}) {
		if err := s.refreshProxies(ctx, func(report *gate.ProxyReport) uint64 { return report.UserCheckSequence }); err != nil {
			return nil, err
		}
	}
	// isLoginChecked has the users in use, and whether the proxies have checked all their clients' passwords.
	isLoginChecked := map[string]bool{}
	var problems []gate.UserProblem
	for _, proxy := range s.proxies {
		for _, name := range proxy.report.Users {
			isChecked, isListed := isLoginChecked[name]
			isLoginChecked[name] = (isChecked || !isListed) && proxy.report.UserCheckError == ""
		}
		problems = append(problems, proxy.report.UserProblems...)
		if proxy.report.UserCheckError != "" {
			s.Gate.PrintNote(fmt.Sprintf("proxy %s cannot check its clients' logins and keys against the nodes: %s.", proxy.member, proxy.report.UserCheckError))
		}
	}
	problems = slices.DeleteFunc(problems, func(p gate.UserProblem) bool {
		return slices.ContainsFunc(s.plannedUsers, func(creation aclusers.Creation) bool { return creation.User.Name == p.User })
	})
	if listErr != nil {
		s.Gate.PrintNote(fmt.Sprintf("users are checked only as far as the proxies have seen them used, because of %v.", listErr))
		findings, err = s.probeAnonymousAccess(ctx)
		for _, name := range slices.Sorted(maps.Keys(isLoginChecked)) {
			if !isLoginChecked[name] && name != aclusers.DefaultUser {
				findings = append(findings, gate.Unchecked.NewFinding("clients use the user %q, and neither their proxy nor migrate can check it on the nodes", name))
			}
		}
	} else {
		problems = append(problems, s.compareUsers(sourceUsers, cluster, isLoginChecked)...)
	}
	for _, problem := range problems {
		findings = append(findings, problem.ToFinding())
	}
	return findings, err
}

// compareUsers compares the users in isLoginChecked, and those of the clients that no proxy has reported.
func (s *inspection) compareUsers(sourceUsers aclusers.Users, cluster *aclusers.Cluster, isLoginChecked map[string]bool) (problems []gate.UserProblem) {
	for _, creation := range s.plannedUsers {
		cluster.ApplyCreation(creation)
	}
	for _, c := range s.clients.unreported {
		isLoginChecked[cmp.Or(c["user"], aclusers.DefaultUser)] = false
	}
	for _, c := range s.clients.all { // a client of a proxy that does not report may have only logged in
		if slices.Contains(s.clients.silentHosts, c.getHost()) && slices.Contains([]string{"auth", "hello", "ping", "select"}, c["cmd"]) &&
			c["user"] != aclusers.DefaultUser && !c.isSentinel() && !strings.HasPrefix(c["name"], ownNamePrefix) && s.Source.Databases.Includes(c.getNumber("db")) {
			isLoginChecked[c["user"]] = false
		}
	}
	for _, name := range slices.Sorted(maps.Keys(isLoginChecked)) {
		if user := sourceUsers[name]; user != nil {
			problems = append(problems, cluster.CompareUser(user, isLoginChecked[name])...)
		}
	}
	return append(problems, cluster.FindOpenUsers(sourceUsers)...)
}

// probeAnonymousAccess reports the nodes that serve a client without credentials, unless the source does so too.
func (s *inspection) probeAnonymousAccess(ctx context.Context) (findings []gate.Finding, err error) {
	if isOpen, err := isReadableAnonymously(ctx, s.Source); isOpen || err != nil {
		return nil, err
	}
	for _, node := range aclusers.ListLiveNodes(s.shards) {
		isOpen, err := isReadableAnonymously(ctx, s.Cluster.Endpoint(node.Address, node.ServerName))
		if err != nil {
			return nil, err
		}
		if isOpen {
			findings = append(findings, gate.OpenCluster.NewFinding("%s serves clients without a password, and the source does not", node.Address))
		}
	}
	return findings, nil
}

func isReadableAnonymously(ctx context.Context, server redisclient.Endpoint) (bool, error) {
	server.Credentials = nil
	conn, err := server.Dial(ctx)
	if err == nil {
		defer conn.Close()
		_, err = conn.Do(ctx, "GET", cutover.ProbeKey)
	}
	if redisclient.IsServerError(err) { // a node checks the permission before it redirects
		return !redisclient.HasCode(err, "NOAUTH", "NOPERM"), nil
	}
	return err == nil, err
}

// CopyUsers creates the source's users on the nodes that lack them, and prints what it does. If isDryRun, it writes nothing, and
// later checks assume that those users exist.
func (i *Inspector) CopyUsers(ctx context.Context, isDryRun bool) error {
	s, err := i.openInspection(ctx)
	defer s.closeConnections()
	if err != nil {
		return err
	}
	sourceUsers, cluster, err := s.readUsers(ctx)
	if err != nil {
		return fmt.Errorf("--copy-users needs ACL LIST on the source, and ACL LIST and ACL SETUSER on every node: %w", err)
	}
	nodes := aclusers.ListLiveNodes(s.shards)
	dependent := aclusers.FindDefaultUserDependent(ctx, s.router, s.shards)
	creations, omissionReasons := cluster.PlanCopy(sourceUsers, s.databases, dependent == "")
	for _, name := range slices.Sorted(maps.Keys(omissionReasons)) {
		reason := omissionReasons[name]
		if name == aclusers.DefaultUser && dependent != "" {
			reason += ", and " + dependent
		}
		fmt.Fprintf(i.Gate.Out, "User %q is not copied: %s.\n", name, reason)
	}
	var errs []error
	for _, creation := range creations {
		if isDryRun {
			fmt.Fprintf(i.Gate.Out, "User %q would be copied to %d of %d nodes.\n", creation.User.Name, len(creation.Nodes), len(nodes))
			i.plannedUsers = append(i.plannedUsers, creation)
		} else if err := aclusers.CreateUser(ctx, s.router, creation); err != nil {
			errs = append(errs, err)
		} else {
			fmt.Fprintf(i.Gate.Out, "Copied user %q to %d of %d nodes.\n", creation.User.Name, len(creation.Nodes), len(nodes))
		}
	}
	if !isDryRun && len(creations) > len(errs) {
		if unsaved := slices.DeleteFunc(nodes, func(node *redisclient.Node) bool { return aclusers.PersistUsers(ctx, s.router, node) }); len(unsaved) > 0 {
			fmt.Fprintf(i.Gate.Out, "Warning: ACL SAVE or CONFIG REWRITE has failed on %d nodes, such as %s, so a restart loses the copied users.\n",
				len(unsaved), unsaved[0].Address)
		}
	}
	return errors.Join(errs...)
}
