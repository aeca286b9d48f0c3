package readiness

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// maxActiveIdleSeconds is the idle time up to which a client that is neither blocked nor subscribed counts as active.
const maxActiveIdleSeconds = 60

var sentinelNamePattern = regexp.MustCompile(`^sentinel-[0-9a-f]{8}-(cmd|pubsub)$`)

// inspectionCommands name keys, but are typical of monitoring agents and of copying tools, such as an earlier release's migrate.
var inspectionCommands = strings.Fields(`type exists ttl pttl expiretime pexpiretime dump strlen llen scard zcard hlen xlen pfcount
	object memory xinfo xpending`)

// client is one line of CLIENT LIST.
type client map[string]string

func (c client) getHost() string {
	host, _, _ := net.SplitHostPort(c["addr"])
	return host
}

func (c client) getNumber(field string) int {
	number, _ := strconv.Atoi(c[field])
	return number
}

func (c client) isSentinel() bool { return sentinelNamePattern.MatchString(c["name"]) }

// isWaiting reports whether c is blocked or subscribed, and so is in use however long it has been idle.
func (c client) isWaiting() bool {
	return strings.Contains(c["flags"], "b") || c.getNumber("sub")+c.getNumber("psub")+c.getNumber("ssub") > 0
}

// clientSnapshot is what CLIENT LIST has shown.
type clientSnapshot struct {
	// all is nil if the source withholds the command.
	all []client
	// unreported are the clients of applications that no proxy's report covers.
	unreported []client
	// transient have connected after the list was taken, not through a proxy. Only their "addr" and "cmd" are known.
	transient []client
	// silentHosts are the hosts of the proxies that do not report their connections.
	silentHosts []string
}

func (s *inspection) listClients(ctx context.Context) (clients []client, err error) {
	reply, err := s.source.Do(ctx, "CLIENT", "LIST")
	if redisclient.IsRejected(err) {
		s.Gate.PrintNote("the source withholds CLIENT LIST, so clients that bypass the proxies cannot be listed.")
		return nil, nil
	}
	for _, fields := range redisclient.ParseClientList(reply) {
		clients = append(clients, fields)
	}
	return clients, err
}

// isApplication reports whether c has last used the migrated data, and is not a replica, a Sentinel, or Slotwise itself.
func (s *inspection) isApplication(c client) bool {
	if strings.ContainsAny(c["flags"], "SMO") || c.isSentinel() || strings.HasPrefix(c["name"], ownNamePrefix) ||
		cutover.IsFenceUser(c["user"]) || !s.Source.Databases.Includes(c.getNumber("db")) {
		return false
	}
	// An earlier release's migrate does not name its connections, and publishes this while it follows the replication stream.
	if c["cmd"] == "spublish" && slices.ContainsFunc(s.clients.all, func(other client) bool {
		return strings.Contains(other["flags"], "S") && other.getHost() == c.getHost()
	}) {
		return false
	}
	return c.isWaiting() || strings.Contains(c["flags"], "x") || isApplicationCommand(s.Commands.LookupName(c["cmd"]))
}

// isApplicationCommand reports whether command, which may be nil, uses keys, scripts, transactions or channels.
func isApplicationCommand(command *commands.Command) bool {
	if command == nil {
		return false
	}
	container, _, _ := strings.Cut(command.Name, "|")
	return !slices.Contains(inspectionCommands, container) && (command.Class <= commands.Blocking || command.Has(commands.Write) ||
		command.Class == commands.Transaction || command.Class == commands.Subscribe || command.Name == "publish")
}

// findUnreportedClients sets s.proxies and s.clients. A connection counts only if it was open both before and after a report that
// lacks it, twice, so that one that a proxy opens or closes meanwhile does not.
func (s *inspection) findUnreportedClients(ctx context.Context) (err error) {
	if err := s.sampleClients(ctx); err != nil {
		return err
	}
	unreported := slices.DeleteFunc(slices.Clone(s.clients.all), func(c client) bool { return !s.isApplication(c) })
	for round := 0; round == 0 || round == 1 && len(unreported) > 0; round++ {
		if err := s.refreshProxies(ctx, func(report *gate.ProxyReport) uint64 { return report.Sequence }); err != nil {
			return err
		}
		if len(s.proxies) == 0 || len(unreported) == 0 {
			break
		}
		current, err := s.listClients(ctx)
		if err != nil {
			return err
		}
		isUnreported := map[string]bool{}
		for _, c := range current {
			isUnreported[c["id"]] = true
		}
		for _, proxy := range s.proxies {
			for id := range proxy.report.ConnectionIDs.IterateIDs() {
				delete(isUnreported, strconv.FormatInt(id, 10))
			}
		}
		unreported = slices.DeleteFunc(unreported, func(c client) bool { return !isUnreported[c["id"]] })
	}
	s.clients.unreported = unreported
	return nil
}

// checkClients reports a missing proxy, the active clients that bypass the proxies, and Sentinels.
func (s *inspection) checkClients(ctx context.Context) (findings []gate.Finding, err error) {
	if err := s.findUnreportedClients(ctx); err != nil || s.IsOffline {
		return nil, err
	}
	for _, c := range s.clients.all {
		if cutover.IsWatcherName(c["name"]) && strings.Contains(c["name"], s.Store.Identity.ID()) && !slices.ContainsFunc(s.proxies, func(p proxyState) bool {
			return strings.Contains(c["name"], p.member.ID)
		}) {
			s.clients.silentHosts = append(s.clients.silentHosts, c.getHost())
			if strings.HasSuffix(c["name"], cutover.RecordErrorNameSuffix) {
				findings = append(findings, gate.UnreachableCluster.NewFinding("the proxy that is connected to the source from %s", c["addr"]))
				continue
			}
			s.Gate.PrintNote(fmt.Sprintf("a proxy on %s does not report, as when it is of an earlier release or its control user lacks +set. "+
				"Evaluate its traffic with slotwise check. Clients on that host are assumed to use the proxy.", c.getHost()))
		}
	}
	if len(s.proxies)+len(s.clients.silentHosts) == 0 {
		findings = append(findings, gate.NoProxy.NewFinding("none has --source %s and the key mapping %s", s.Store.Identity.Source, s.Store.Identity.KeyMapping))
	}
	for _, c := range s.clients.transient {
		if !slices.Contains(s.clients.silentHosts, c.getHost()) {
			findings = append(findings, gate.DirectClients.NewFinding("a new connection from %s ran %s", c.getHost(), strings.ToUpper(c["cmd"])))
		}
	}
	idleCount := 0
	for _, c := range s.clients.unreported {
		switch {
		case slices.Contains(s.clients.silentHosts, c.getHost()):
		case c.isWaiting() || c.getNumber("idle") <= maxActiveIdleSeconds:
			findings = append(findings, gate.DirectClients.NewFinding("%s (name %q, user %s) ran %s %s s ago",
				c["addr"], c["name"], cmp.Or(c["user"], "default"), strings.ToUpper(c["cmd"]), c["idle"]))
		default:
			idleCount++
		}
	}
	if idleCount > 0 {
		s.Gate.PrintNote(fmt.Sprintf("%d connections bypass the proxies, but have been idle for over %d s. They will not switch.", idleCount, maxActiveIdleSeconds))
	}
	return append(findings, s.findSentinels(ctx)...), nil
}

// findSentinels reports the Sentinels that watch the source, unless the migration knows them and so fences the replicas too.
func (s *inspection) findSentinels(ctx context.Context) (findings []gate.Finding) {
	if s.Source.Sentinels != nil {
		return nil
	}
	for _, c := range s.clients.all {
		if c.isSentinel() {
			name := strings.TrimSuffix(strings.TrimSuffix(c["name"], "-cmd"), "-pubsub")
			findings = append(findings, gate.Sentinel.NewFinding("%s on %s watches the source", name, c.getHost()))
		}
	}
	// A Sentinel may be unable to name its connections. An error counts as no subscriber.
	if reply, _ := s.source.Do(ctx, "PUBSUB", "NUMSUB", cutover.HelloChannel); findings == nil && resp.Int(resp.Field(reply, cutover.HelloChannel)) > 0 {
		findings = append(findings, gate.Sentinel.NewFinding("the source has subscribers of %s", cutover.HelloChannel))
	}
	return findings
}
