package routing

import (
	"iter"
	"math"
	"time"

	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// RedialDelay is the time between a failed dial and the next, before jitter shortens it.
	RedialDelay = 40 * time.Millisecond
	// suspectPeriod is how long after a stall a node is avoided, where another one can serve.
	suspectPeriod = 200 * time.Millisecond
	// cacheLossPeriod is how long after a node has lost a script its cache is not relied on.
	cacheLossPeriod = 5 * time.Second
	// maxKnownFunctions bounds Node.functions.
	maxKnownFunctions = 1024
	unmeasuredLatency = time.Duration(math.MaxInt64)
)

// Node is one worker's state for an address in the cluster. Only this package writes the exported fields.
type Node struct {
	Address string
	// Index is small, dense and above 0. It is reused once the node has been removed.
	Index uint16
	// Member is nil once the topology no longer lists the address.
	Member    *redisclient.Node
	IsPrimary bool
	Replicas  []*Node
	Series    *metrics.Series
	// MinLatency is the lowest argument of RecordLatency.
	MinLatency time.Duration
	// PendingDialCount is the sum of the arguments of CountPendingDial.
	PendingDialCount int

	// replicaGroups has those of Replicas that are in the proxy's zone, and then the others.
	replicaGroups [2][]*Node
	// dialError is why the latest dial failed, at dialErrorAt. A handshake clears it.
	dialError                                                       error
	dialErrorAt, suspectUntil, cacheUnreliableUntil, blockedCheckAt time.Duration
	// suspectSince is when IsSuspect last became true.
	suspectSince time.Duration
	// nextScriptProbeAt is the earliest time at which ClaimScriptProbe succeeds.
	nextScriptProbeAt time.Duration
	// hasDiskError: a reply or a health check has shown that the node cannot persist its data.
	hasDiskError bool
	// functions has the names of the functions that the node is known to have.
	functions map[string]struct{}
}

// IsUsable reports whether n, which may be nil, may be dialed. Only cluster members ever are.
func (n *Node) IsUsable() bool { return n != nil && n.Member != nil && !n.Member.Failed }

// IterateReplicas yields the usable replicas of n, those in the proxy's zone first. Consecutive values of clientID are
// spread evenly over each of the two groups.
func (n *Node) IterateReplicas(clientID uint64) iter.Seq[*Node] {
	return func(yield func(*Node) bool) {
		for _, group := range n.replicaGroups {
			for i := range uint64(len(group)) {
				if replica := group[(clientID+i)%uint64(len(group))]; replica.IsUsable() && !yield(replica) {
					return
				}
			}
		}
	}
}

// addReplica adds replica, whose entry in the topology is member, to the replicas of n.
func (n *Node) addReplica(replica *Node, member *redisclient.Node) {
	group := &n.replicaGroups[1]
	if member.IsInProxyZone {
		group = &n.replicaGroups[0]
	}
	n.Replicas, *group = append(n.Replicas, replica), append(*group, replica)
}

// HasDialError reports whether the latest dial failed.
func (n *Node) HasDialError() bool { return n.dialError != nil }

// RecordDial records the result of a dial and handshake that ended at now. err is nil on success.
func (n *Node) RecordDial(err error, now time.Duration) { n.dialError, n.dialErrorAt = err, now }

// CountPendingDial adds change to the number of dedicated connections to n that are not ready yet.
func (n *Node) CountPendingDial(change int) { n.PendingDialCount += change }

// RecordLatency records that a reply took elapsed, and returns by how much that exceeds the minimum.
func (n *Node) RecordLatency(elapsed time.Duration) (queueingDelay time.Duration) {
	n.MinLatency = min(n.MinLatency, elapsed)
	return elapsed - n.MinLatency
}

// GetRoundTripTime returns the minimum latency of the node, or 0 if it has never replied.
func (n *Node) GetRoundTripTime() time.Duration {
	if n.MinLatency == unmeasuredLatency {
		return 0
	}
	return n.MinLatency
}

// RecordStall records that a connection to the node was found stalled at now.
func (n *Node) RecordStall(now time.Duration) {
	if !n.IsSuspect(now) {
		n.suspectSince = now
	}
	n.suspectUntil = now + suspectPeriod
}

// IsSuspectFor reports whether IsSuspect has been true without interruption for at least duration.
func (n *Node) IsSuspectFor(duration, now time.Duration) bool {
	return n.IsSuspect(now) && now-n.suspectSince >= duration
}

// IsSuspect reports whether a connection to the node has stalled recently.
func (n *Node) IsSuspect(now time.Duration) bool { return now < n.suspectUntil }

// DelayBlockedCheck makes IsBlockedCheckDue false until the given time.
func (n *Node) DelayBlockedCheck(until time.Duration) { n.blockedCheckAt = until }

// IsBlockedCheckDue reports whether the node may be asked which connections it has blocked.
func (n *Node) IsBlockedCheckDue(now time.Duration) bool { return now >= n.blockedCheckAt }

// RecordScriptLoss records that the node has lost a script which it had been sent.
func (n *Node) RecordScriptLoss(now time.Duration) { n.cacheUnreliableUntil = now + cacheLossPeriod }

// IsScriptCacheReliable reports whether the node has not lost a script recently.
func (n *Node) IsScriptCacheReliable(now time.Duration) bool { return now >= n.cacheUnreliableUntil }

// HasFunction reports whether AddFunction has recorded name since the last ClearFunctions.
func (n *Node) HasFunction(name []byte) bool {
	_, found := n.functions[string(name)]
	return found
}

// AddFunction records that the node has run the function with the given name.
func (n *Node) AddFunction(name []byte) {
	if n.functions == nil || len(n.functions) >= maxKnownFunctions {
		n.functions = map[string]struct{}{}
	}
	if !n.HasFunction(name) {
		n.functions[string(name)] = struct{}{}
	}
}

// ClearFunctions forgets which functions the node has, after it lacked one or may have restarted.
func (n *Node) ClearFunctions() { n.functions = nil }

// ClaimScriptProbe reports whether the node's scripts may be probed at now, which is true at most once per second.
func (n *Node) ClaimScriptProbe(now time.Duration) bool {
	isDue := now >= n.nextScriptProbeAt
	if isDue {
		n.nextScriptProbeAt = now + time.Second
	}
	return isDue
}
