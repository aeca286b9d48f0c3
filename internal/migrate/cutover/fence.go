package cutover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// denyRules are the ACL rules of the fence. They leave a user its administrative commands, so that the fence can be
// lifted and replication continues.
var denyRules = []string{"-@read", "-@write", "-@scripting", "-@pubsub", "-@transaction", "-@blocking", "-wait"}

// clearSelectorsRule is valid from Redis 7.0 on.
const clearSelectorsRule = "clearselectors"

// buildRestoreRules returns, for each user in aclList (a reply to ACL LIST), the ACL rules that restore its commands
// and selectors.
func buildRestoreRules(aclList []byte, hasSelectors bool) map[string][]string {
	users := map[string][]string{}
	for _, line := range redisclient.ParseStrings(aclList) {
		parts := strings.Split(line, " (")
		tokens := strings.Split(parts[0], " ")
		if len(tokens) < 2 || IsFenceUser(tokens[1]) {
			continue
		}
		var rules []string
		if hasSelectors {
			rules = append(rules, clearSelectorsRule)
		}
		for _, token := range tokens[2:] {
			if strings.HasPrefix(token, "+") || strings.HasPrefix(token, "-") {
				rules = append(rules, token)
			}
		}
		for _, selector := range parts[1:] {
			rules = append(rules, "("+selector)
		}
		users[tokens[1]] = rules
	}
	return users
}

// listModuleDenyRules returns an ACL rule that denies each module command, since those may have no category.
func (s *adminSession) listModuleDenyRules(ctx context.Context) (rules []string) {
	modules, _ := s.conn.Do(ctx, "MODULE", "LIST") // a server without the command has no modules
	for _, module := range resp.Elements(modules) {
		names, err := s.conn.Do(ctx, "COMMAND", "LIST", "FILTERBY", "MODULE", resp.FieldText(module, "name"))
		if err != nil { // Redis 6 does not say which commands are a module's
			reply, _ := s.conn.Do(ctx, "COMMAND")
			for _, command := range commands.ListUnknown(reply) {
				rules = append(rules, "-"+command.Name)
			}
			return rules
		}
		for _, name := range redisclient.ParseStrings(names) {
			rules = append(rules, "-"+name)
		}
	}
	return rules
}

// raiseFence atomically applies denyRules to every user and stores marker. It then unblocks each blocked client with an
// error. A committed marker may replace one whose users have lost their fence.
func (s *adminSession) raiseFence(ctx context.Context, marker fenceMarker) error {
	if existing, err := s.watchMarker(ctx); err != nil {
		return err
	} else if existing != nil && (existing.Users != nil || !marker.Committed) {
		return errors.New("the source is fenced already")
	}
	return s.denyUsers(ctx, marker, fenceMarker.buildCommands)
}

// denyUsers is raiseFence for a server that is not fenced. appendMarker appends the commands that store the marker.
func (s *adminSession) denyUsers(ctx context.Context, marker fenceMarker, appendMarker func(fenceMarker, [][]string) [][]string) error {
	hasSelectors, err := probeACLRule(ctx, s.conn, clearSelectorsRule)
	if err != nil {
		return err
	}
	rules := slices.Concat(denyRules, s.listModuleDenyRules(ctx))
	if hasSelectors { // in Redis 6, @keyspace includes SELECT, and its commands that use keys are all in @read or @write
		rules = append(rules, clearSelectorsRule, "-@keyspace")
	}
	aclList, err := s.conn.Do(ctx, "ACL", "LIST")
	if err != nil {
		return err
	}
	marker.Users = buildRestoreRules(aclList, hasSelectors)
	commands := [][]string{{"ACL", "LIST"}}
	for name := range marker.Users {
		commands = append(commands, append([]string{"ACL", "SETUSER", name}, rules...))
	}
	helloCommands, err := s.buildHelloCommands(ctx, marker.Users, hasSelectors)
	if err != nil {
		return err
	}
	replies, err := s.runTransaction(ctx, appendMarker(marker, append(commands, helloCommands...)))
	if err != nil {
		return err
	}
	if len(replies) == 0 || !slices.Equal(replies[0], aclList) {
		return errors.New("the users of the source changed while it was being fenced")
	}
	clients, err := s.conn.ListClients(ctx)
	if err != nil {
		return err
	}
	var batch redisclient.Batch
	for _, client := range clients {
		if strings.Contains(client["flags"], "b") {
			batch.AddCommand("", "CLIENT", "UNBLOCK", client["id"], "ERROR")
		}
	}
	return s.conn.Run(ctx, &batch, redisclient.FailOnError)
}

// liftACLFence restores the users' permissions if source is fenced by attempt, and otherwise does nothing. The source
// must hold the data in epoch.
func liftACLFence(ctx context.Context, source redisclient.Endpoint, attempt string, epoch uint64) error {
	return withAdminSession(ctx, source, func(session *adminSession) error {
		marker, err := session.watchMarker(ctx)
		switch {
		case err != nil || marker == nil || marker.Attempt != attempt:
			return err
		case marker.Committed && marker.Epoch >= epoch:
			return ErrCommitted
		}
		commands, err := session.buildRestoreCommands(ctx, marker)
		if err != nil {
			return err
		}
		if epoch > 0 {
			commands = append(commands, []string{"SET", marker.getEpochKey(), strconv.FormatUint(epoch, 10)})
		}
		_, err = session.runTransaction(ctx, append(commands,
			[]string{"DEL", markerKey},
			[]string{"SET", liftedKey, attempt, "PX", strconv.FormatInt(liftedKeyTTL.Milliseconds(), 10)}))
		return err
	})
}

// buildRestoreCommands returns the commands that undo the ACL changes of marker's fence.
func (s *adminSession) buildRestoreCommands(ctx context.Context, marker *fenceMarker) (commands [][]string, err error) {
	users, err := s.conn.Do(ctx, "ACL", "USERS")
	for _, name := range redisclient.ParseStrings(users) {
		if rules, fenced := marker.Users[name]; fenced {
			commands = append(commands, append([]string{"ACL", "SETUSER", name}, rules...))
		}
	}
	return append(commands, []string{"ACL", "DELUSER", markerUser}), err
}

// commitACLMarker records in the marker of source that epoch has been committed. isFenced is false if the source has no
// marker of that commit.
func commitACLMarker(ctx context.Context, source redisclient.Endpoint, epoch uint64) (isFenced bool, err error) {
	err = withAdminSession(ctx, source, func(session *adminSession) error {
		marker, err := session.watchMarker(ctx)
		if isFenced = marker != nil && marker.Epoch+1 == epoch; isFenced && !marker.Committed {
			marker.Committed = true
			_, err = session.runTransaction(ctx, marker.buildCommands(nil))
		}
		return err
	})
	return isFenced, err
}

// saveSource makes source save its keys to disk, if it takes snapshots, and for FenceACL its users.
func saveSource(ctx context.Context, source redisclient.Endpoint, kind FenceKind) error {
	return withSource(ctx, source, func(conn *redisclient.Conn) error {
		if reply, err := conn.Do(ctx, "CONFIG", "GET", "save"); err == nil && resp.FieldText(reply, "save") != "" {
			_, _ = conn.Do(ctx, "BGSAVE", "SCHEDULE")
		}
		if kind != FenceACL {
			return nil
		}
		_, saveErr := conn.Do(ctx, "ACL", "SAVE")
		if saveErr == nil {
			return nil
		}
		// CONFIG REWRITE omits the users of an ACL file.
		if reply, _ := conn.Do(ctx, "CONFIG", "GET", "aclfile"); resp.FieldText(reply, "aclfile") != "" || strings.Contains(saveErr.Error(), "trying to save") {
			return fmt.Errorf("ACL SAVE fails on the source, so a restart would lift its fence: %w", saveErr)
		}
		if _, err := conn.Do(ctx, "CONFIG", "REWRITE"); err != nil {
			return errors.New("neither ACL SAVE nor CONFIG REWRITE works on the source, so a restart would lift its fence")
		}
		return nil
	})
}

// aclFence is the Fence of a cutover that revokes the permissions of the source's users.
type aclFence struct {
	writeCounter

	store   *Store
	source  redisclient.Endpoint
	session *adminSession // nil between attempts
	// replicas are those of a source behind Sentinel that the next attempt fences.
	replicas []redisclient.Replica
}

// GetKind implements Fence.
func (*aclFence) GetKind() FenceKind { return FenceACL }

// Arm implements Fence.
func (f *aclFence) Arm(ctx context.Context, claimed Record) (isNew bool, err error) {
	var hasSelectors bool // a proxy of the earlier release does not recognize the fence on Redis 6
	if err := withSource(ctx, f.source, func(conn *redisclient.Conn) (err error) {
		hasSelectors, err = probeACLRule(ctx, conn, clearSelectorsRule)
		return err
	}); err != nil {
		return false, err
	}
	return false, CheckSourceProxies(ctx, f.source, f.store.Identity, claimed.Epoch == 0 && hasSelectors)
}

// OpenSource implements Fence.
func (f *aclFence) OpenSource(ctx context.Context) (_ redisclient.Endpoint, err error) {
	if f.session == nil {
		if f.session, err = openAdminSession(ctx, f.source); err != nil {
			return f.source, err
		}
	}
	return f.session.endpoint, nil
}

// Finish implements Fence.
func (f *aclFence) Finish(ctx context.Context, committed Record) error {
	f.Close(ctx)
	return persistCommit(ctx, f.store, f.source, committed)
}

// Close implements Fence.
func (f *aclFence) Close(ctx context.Context) {
	if f.session != nil {
		f.session.deleteUser(ctx)
		f.session = nil
	}
}

func (f *aclFence) waitUntilReady(ctx context.Context) (err error) {
	f.replicas, _, err = ClassifyReplicas(ctx, f.source) // checkReplicaFences has reported the others
	return err
}

func (f *aclFence) raiseFence(ctx context.Context, fencing Record) error {
	if err := f.countWrites(1, 0, func() error { return f.session.raiseFence(ctx, newFenceMarker(fencing)) }); err != nil {
		return err
	}
	return fenceReplicas(ctx, f.session.conn, f.replicas, newFenceMarker(fencing))
}

func (*aclFence) verifyFence(context.Context, Record) error { return nil }

func (f *aclFence) liftFence(ctx context.Context, fencing Record) error {
	f.Close(ctx)                                 // otherwise a delayed raiseFence could take effect after no fence was found
	setCount := 1 + int64(min(fencing.Epoch, 1)) // liftedKey and the epoch
	return f.countWrites(setCount, 1, func() error { return liftSourceFence(ctx, f.source, newFenceMarker(fencing), fencing.Epoch) })
}
