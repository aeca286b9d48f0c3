package fanout

import (
	"bytes"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// A command without keys is never redirected, and the primaries run it at different instants. So it can miss a key that
// moves meanwhile, or see it twice. This file finds out from the primaries' own states whether that can have happened.

// maxDeletionRuns bounds repeatDeletion.
const maxDeletionRuns = 8

var (
	commandStatisticsFrame = resp.Command("INFO", "commandstats")
	keysMovingReply        = resp.Error("CLUSTERDOWN not run: keys kept moving between shards during the whole wait, or a slot migration has lost its target; send the command again")
)

// clusterSample is the state of the nodes that were primaries in the topology.
type clusterSample struct {
	cursor.ClusterState
	primaries []*routing.Node
}

// queryPrimaries sends an idempotent request, which has a deadline, to each of primaries, and waits while any is loading.
// It returns neither replies nor an error reply if one of them leaves the primaries.
func queryPrimaries(t *task.Task, request task.Request, primaries []*routing.Node) (results []task.Result, failure []byte) {
	return queryPrimariesWith(t, request, nil, clusterSample{primaries: primaries})
}

// frameFormatter returns the frame that replaces a request's for the primary that has state. A nil one replaces nothing.
type frameFormatter func(state *cursor.NodeState) []byte

// queryPrimariesWith is queryPrimaries for the primaries of sample, with the frames of formatFrame.
func queryPrimariesWith(t *task.Task, request task.Request, formatFrame frameFormatter, sample clusterSample) (results []task.Result, failure []byte) {
	primaries := sample.primaries
	frames := make([][]byte, len(primaries))
	for index := range primaries {
		if frames[index] = request.Frame; formatFrame != nil {
			frames[index] = formatFrame(sample.Nodes[index])
		}
	}
	for request.UntilDemotion = true; ; t.Sleep(task.PollInterval) {
		results = t.SendFrames(request, frames, task.NodeTargets(primaries))
		failure = task.FindError(results)
		switch {
		case failure == nil:
			return results, nil
		case t.Now() >= request.Deadline || t.IsExpired():
			return nil, failure
		case slices.ContainsFunc(primaries, func(n *routing.Node) bool { return !n.IsPrimary }):
			return nil, nil
		case resp.ParseRetryable(failure).Cause != resp.Unavailable:
			return nil, failure
		}
		t.Routing.Discovery.Refresh("")
	}
}

// sampleCluster asks every primary for its state.
func (s *server) sampleCluster(t *task.Task, deadline time.Duration) (sample clusterSample, failure []byte) {
	request := task.Request{Session: s.Worker.GetControlSession(), Deadline: deadline}
	var reports []nodeReport
	for reports == nil {
		if failure = t.AwaitSlotCoverage(); failure == nil {
			sample.primaries = t.Routing.Primaries
			reports, failure = s.readNodeStates(t, request, sample.primaries)
		}
		if failure != nil {
			return sample, failure
		}
	}
	var sources []*routing.Node
	var sourceIDs []string
	for index, report := range reports {
		if sample.Nodes = append(sample.Nodes, report.state); len(report.state.Migrating) > 0 {
			sources, sourceIDs = append(sources, sample.primaries[index]), append(sourceIDs, report.state.ID)
		}
	}
	request.Frame, sample.MigrateStatistics = commandStatisticsFrame, map[string]string{}
	results, _ := queryPrimaries(t, request, sources)
	for index, result := range results {
		if info := redisclient.ParseInfo(string(resp.Text(result.Reply))); hasCommandStatistics(info) {
			sample.MigrateStatistics[sourceIDs[index]] = info.Get("cmdstat_migrate")
		}
	}
	if !sample.HasEachKeyOnce() {
		t.Routing.Discovery.Refresh("")
	}
	return sample, nil
}

// hasCommandStatistics reports whether info, read after a command of readNodeStates, counts that. A node counts denials too,
// but a service may hide the statistics.
func hasCommandStatistics(info redisclient.Info) bool {
	return info.Get("cmdstat_cluster|nodes") != "" || info.Get("cmdstat_cluster|info") != ""
}

// queryAfterSample sends an idempotent request to the primaries of before, and then takes the next sample. results
// is nil if a node has left the primaries, and isExact reports whether no key has moved between the samples.
func (s *server) queryAfterSample(t *task.Task, request task.Request, formatFrame frameFormatter, before clusterSample) (results []task.Result, after clusterSample, isExact bool, failure []byte) {
	if results, failure = queryPrimariesWith(t, request, formatFrame, before); failure == nil {
		after, failure = s.sampleCluster(t, request.Deadline)
	}
	return results, after, failure == nil && results != nil && before.FindMovedSlots(after.ClusterState).IsEmpty(), failure
}

// queryKeyCounts returns the primaries' replies to request, which counts their keys, from a moment at which none moved.
func (s *server) queryKeyCounts(t *task.Task, request task.Request, formatFrame frameFormatter) (results []task.Result, failure []byte) {
	sample, failure := s.sampleCluster(t, request.Deadline)
	var previous []task.Result
	for attemptCount := 1; failure == nil; attemptCount++ {
		before, isExact := sample, false
		results, sample, isExact, failure = s.queryAfterSample(t, request, formatFrame, before)
		// Resharding rarely pauses for as long as two samples take. Equal counts around one sample show a shorter pause.
		if isExact || results != nil && before.HasEachKeyOnce() && slices.EqualFunc(previous, results, isSameResult) {
			return results, nil
		}
		if previous = results; attemptCount%4 == 0 {
			t.Sleep(min(time.Duration(attemptCount/4)*time.Millisecond, task.PollInterval))
		}
		if attemptCount > 1 && t.Now()+task.PollInterval >= request.Deadline { // a timeout within an attempt would blame a node
			return nil, keysMovingReply
		}
	}
	return nil, failure
}

func isSameResult(a, b task.Result) bool { return a.Node == b.Node && bytes.Equal(a.Reply, b.Reply) }

// repeatDeletion calls deleteKeys, which deletes keys on each of the task's shard targets, until no key can have escaped
// every run by moving to a shard where that run had ended. It returns the reply of the last run.
func (s *server) repeatDeletion(t *task.Task, deleteKeys func(*task.Task) []byte) []byte {
	before, failure := s.sampleCluster(t, t.GetDeadline())
	if failure != nil {
		return failure
	}
	suspectSlots := cursor.AllSlots
	for runCount := 1; ; runCount++ {
		reachesAll := areTargetsCurrent(t, before)
		reply := deleteKeys(t)
		if resp.IsError(reply) && runCount == 1 {
			return reply
		}
		var after clusterSample
		if failure = reply; !resp.IsError(reply) {
			t.RestartTimeout(t.Now())
			after, failure = s.sampleCluster(t, t.GetDeadline())
		}
		if failure == nil && reachesAll {
			suspectSlots = suspectSlots.Intersect(before.FindMovedSlots(after.ClusterState))
		}
		switch {
		case suspectSlots.IsEmpty():
			return reply
		case failure != nil:
			return formatPartialDeletion(t, resp.DescribeError(failure))
		case runCount == maxDeletionRuns:
			return formatPartialDeletion(t, "slots kept moving between shards")
		case runCount > 1 || !reachesAll:
			t.Routing.Discovery.Refresh("")
			t.Sleep(time.Duration(runCount) * task.PollInterval)
		}
		before = after
	}
}

// areTargetsCurrent reports whether the task's shard targets are the nodes of sample, and stay so unless a slot moves.
func areTargetsCurrent(t *task.Task, sample clusterSample) bool {
	if !slices.Equal(t.Routing.Primaries, sample.primaries) {
		return false
	}
	for index, target := range t.GetShardTargets() {
		if target.Node == nil && (t.Routing.GetOwner(target.Slot) != sample.primaries[index] || !sample.Nodes[index].Owned.Contains(target.Slot)) {
			return false
		}
	}
	return true
}

func formatPartialDeletion(t *task.Task, cause string) []byte {
	return resp.Errorf("ERR '%s' may be only partly done: keys that changed shards meanwhile may remain; send it again. The cause: %s", t.Command.Name, cause)
}
