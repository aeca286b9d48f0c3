package gather

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// setup is the state of one family's module on a set of primaries.
type setup struct {
	// primaries is the result of describePrimaries, and runIDs that of readRunIDs.
	primaries string
	runIDs    []string
	expiresAt time.Duration
	// mayOmitShards: the module can reply without a shard that has failed or restarted, and not say so.
	mayOmitShards bool
	// isValkeySearch: the module is valkey-search. lacksCoordinator: on some primary, it has no coordinator.
	isValkeySearch, lacksCoordinator bool
}

// setupCache holds the latest setup, which one task at a time renews.
type setupCache struct {
	current    *setup
	isRenewing bool
}

var (
	searchInfoFrame = resp.Command("INFO", "search")
	refreshFrame    = resp.Command("timeseries.REFRESHCLUSTER")
)

// describePrimaries returns a text that changes when a primary is added, removed or replaced, or gets its first slot.
func describePrimaries(t *task.Task) string {
	var text strings.Builder
	for _, shard := range t.Routing.Topology.Shards {
		fmt.Fprintln(&text, shard.Primary.ID, shard.Primary.Address, len(shard.Slots) > 0)
	}
	return text.String()
}

// getSetup returns the setup of family on the current primaries, or an error reply.
func (s *server) getSetup(t *task.Task, family commands.Family) (_ *setup, failure []byte) {
	cache := &s.setups[family]
	for cache.isRenewing {
		if t.IsExpired() {
			return nil, t.Routing.FormatTimeout(nil, nil)
		}
		t.Sleep(time.Millisecond)
	}
	primaries, previous := describePrimaries(t), cache.current
	if previous != nil && previous.primaries == primaries && t.Now() < previous.expiresAt {
		return previous, nil
	}
	cache.isRenewing = true
	defer func() { cache.isRenewing = false }()
	renewed := &setup{primaries: primaries, expiresAt: task.Never}
	if !t.Routing.IsStable() { // some nodes may not know the new topology yet
		renewed.expiresAt = t.Now() + routing.UnstablePeriod
	}
	if renewed.runIDs, failure = s.readRunIDs(t); failure != nil {
		return nil, failure
	}
	if family == commands.TimeSeries {
		failure = s.refreshTimeSeries(t, renewed)
	} else {
		failure = s.inspectSearch(t, renewed)
	}
	if failure != nil {
		return nil, failure
	}
	cache.current = renewed
	return renewed, nil
}

// verifySetup reports whether the primaries of current are still the cluster's, and run the same processes. If not,
// current expires.
func (s *server) verifySetup(t *task.Task, current *setup) (isCurrent bool, failure []byte) {
	runIDs, failure := s.readRunIDs(t)
	if failure != nil {
		return false, failure
	}
	if isCurrent = slices.Equal(runIDs, current.runIDs) && describePrimaries(t) == current.primaries; !isCurrent {
		current.expiresAt = 0
	}
	return isCurrent, nil
}

// readRunIDs returns the run ID of each shard's primary.
func (s *server) readRunIDs(t *task.Task) (runIDs []string, failure []byte) {
	infos, failure := s.readInfos(t, redisclient.ServerInfoFrame)
	for _, info := range infos {
		runIDs = append(runIDs, info.Get("run_id"))
	}
	return runIDs, failure
}

// readInfos returns each primary's reply to the INFO command in frame, which it sends as the control user.
func (s *server) readInfos(t *task.Task, frame []byte) (infos []redisclient.Info, failure []byte) {
	results := t.SendToEach(task.Request{Session: s.worker.GetControlSession(), Frame: frame}, t.GetShardTargets()...)
	if failure := task.FindError(results); failure != nil {
		return nil, failure
	}
	for _, result := range results {
		infos = append(infos, redisclient.ParseInfo(string(resp.Text(result.Reply))))
	}
	return infos, nil
}

// refreshTimeSeries tells RedisTimeSeries on each primary to read the topology. Until then, and again after a restart,
// the module answers from its own node alone. Builds that lack the command follow the topology by themselves.
func (s *server) refreshTimeSeries(t *task.Task, renewed *setup) (failure []byte) {
	if t.Routing.Topology.Commands.LookupName("timeseries.refreshcluster") == nil {
		return nil
	}
	renewed.mayOmitShards = true
	for _, session := range []task.Session{s.worker.GetControlSession(), t.Session} {
		failure = task.FindError(t.SendToEach(task.Request{Session: session, Frame: refreshFrame}, t.GetShardTargets()...))
		if failure == nil || !resp.HasCode(failure, "NOPERM") {
			return failure
		}
	}
	return resp.Errorf("ERR not run: '%s' covers every shard only after timeseries.REFRESHCLUSTER, "+
		"which neither the control user nor this user may run; grant one of them +timeseries.refreshcluster", t.Command.Name)
}

// inspectSearch records in renewed whether the search module is valkey-search, whose coordinator is optional.
func (s *server) inspectSearch(t *task.Task, renewed *setup) (failure []byte) {
	infos, failure := s.readInfos(t, searchInfoFrame)
	for _, info := range infos {
		if info.Get("search_successful_requests_count") != "" {
			renewed.isValkeySearch, renewed.mayOmitShards = true, true
			renewed.lacksCoordinator = renewed.lacksCoordinator || !hasCoordinatorField(info)
		}
	}
	return failure
}

func hasCoordinatorField(info redisclient.Info) bool {
	for name := range info.All() {
		if strings.HasPrefix(name, "search_coordinator_") {
			return true
		}
	}
	return false
}

// checkCommand returns why the command of t would cover only one shard, or "".
func (current *setup) checkCommand(t *task.Task, gathering commands.Gathering) (reason string) {
	hasOption := func(firstIndex int, option string) bool {
		return slices.ContainsFunc(t.Args[min(firstIndex, len(t.Args)):], func(arg []byte) bool { return resp.IsKeyword(arg, option) })
	}
	name := getIndexName(t, gathering)
	_, isTagged := slots.Tag(name)
	switch {
	case current.lacksCoordinator:
		return "valkey-search runs without its coordinator, so it would cover only one shard; start the nodes with use-coordinator"
	case !current.isValkeySearch || name == nil || isTagged: // the module keeps an index with a hash tag in that slot
	case t.Command.Name == "ft.info" && !hasOption(2, "primary") && !hasOption(2, "cluster"):
		return "valkey-search would count the documents of only one shard; add PRIMARY or CLUSTER"
	case gathering.IsQuery && hasOption(3, "localonly"):
		return "with LOCALONLY it would cover only one shard"
	}
	return ""
}
