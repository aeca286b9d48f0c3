package pubsub

import (
	"time"

	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/slots"
)

const (
	// PublishDelay is how long publishes wait after their slot has changed owner. In that time the previous owner's
	// messages cross the cluster bus, and the subscribers on every proxy subscribe on the new owner.
	PublishDelay = 500 * time.Millisecond
	// minSwitchoverDuration gives the other proxies time to notice a change, while the previous owner still counts subscribers.
	minSwitchoverDuration = 1200 * time.Millisecond
	// maxLatestHashes bounds route.latestHashes, and frozenNodeTimeout is how long they are kept after their node has failed.
	maxLatestHashes   = 1024
	frozenNodeTimeout = time.Minute
)

// route has a pool's topics in one slot, which is routing.PubSubSlot for all channels and patterns. It delivers their
// published messages from one node, except during a switchover.
type route struct {
	pool   *pool
	slot   slots.Slot
	topics set[*topic]
	// source is nil while no node can deliver.
	source     *routing.Node
	switchover *switchover
	// lastMessageAt is when source last sent a message, or 0 if it has sent none since an interruption.
	lastMessageAt time.Duration
	// latestHashes has the hashFrame of each message that was delivered at lastMessageAt.
	latestHashes []uint64
	// duplicates has the messages that another node has delivered and source has yet to send.
	duplicates duplicateSet
}

// switchover moves a route to its slot's new owner, target. Both nodes receive each message, one of them over the cluster
// bus. At first only the source delivers, while splicer aligns their streams. Then each message is delivered from the node
// that sends it first, because the bus can lose some.
type switchover struct {
	target    *routing.Node
	startedAt time.Duration
	splicer   splicer[*topic]
	isAligned bool
	// duplicates has the messages that the source has delivered and target has yet to send, once isAligned is set.
	duplicates duplicateSet
	// answeredCount counts the checks at which both connections had answered, and quietCount those since the last message.
	answeredCount, quietCount int
	// sourceFence and targetFence number the fences of the latest such check. Other subscribers' commands can keep a
	// connection from ever being idle.
	sourceFence, targetFence uint64
}

func (r *route) getOwner() *routing.Node { return r.pool.broker.Routing.GetOwner(r.slot) }

func (r *route) getTime() time.Duration { return r.pool.broker.Scheduler.Now() }

// isSharded reports whether the topics are shard channels. Their previous owner cannot be relied on: it receives the new
// owner's messages only once that knows it as a replica. So they switch early, and publishers wait for PublishDelay.
func (r *route) isSharded() bool { return r.slot != routing.PubSubSlot }

// markStale has updateSource called.
func (r *route) markStale() {
	r.pool.broker.staleRoutes[r] = struct{}{}
	r.pool.broker.scheduleRun()
}

// updateSource starts or ends a switchover if the slot's owner calls for that, and assigns the topics to connections.
func (r *route) updateSource() {
	switch owner := r.getOwner(); {
	case !r.source.IsUsable() || !r.pool.findConn(r.source, 0).isReady():
		r.finishSwitchover()
		r.source = owner
	case owner == r.source || owner == nil:
		r.switchover = nil
	case r.switchover != nil && r.switchover.target == owner:
	case r.isSharded() && r.lastMessageAt == 0:
		r.source, r.switchover = owner, nil
	default:
		r.switchover = &switchover{target: owner, startedAt: r.getTime(), splicer: newSplicer[*topic](r.lastMessageAt)}
	}
	for t := range r.topics {
		r.pool.assignTopic(t)
	}
}

// handleInterruption is called when the node of c has stopped sending the route's messages on c.
func (r *route) handleInterruption(c *subscriptionConn) {
	switch {
	case !c.isDelivering():
	case c.node == r.source:
		// A node writes to its subscribers before the cluster bus. If it froze in between, it sends those messages when it resumes.
		if !c.node.IsUsable() && c.lastInputAt == r.lastMessageAt {
			for _, hash := range r.latestHashes {
				r.duplicates.addMessage(hash, r.getTime()+frozenNodeTimeout)
			}
		}
		r.source, r.lastMessageAt = nil, 0
		r.finishSwitchover()
	case r.switchover != nil && c.node == r.switchover.target:
		r.switchover = nil
	}
	r.markStale()
}

// handleMessage handles a published message for t that the delivering connection c has received.
func (r *route) handleMessage(c *subscriptionConn, t *topic, push []byte) {
	s, now, isFromSource := r.switchover, r.getTime(), c.node == r.source
	switch {
	case s != nil && t.startedIn == s:
		if c.node != s.target {
			return
		}
	case isFromSource && r.duplicates.removeMessage(push), !isFromSource && (s == nil || c.node != s.target):
		return
	case s == nil:
	case !s.isAligned:
		if s.quietCount = 0; r.isSharded() || r.isConfirmedOnBothNodes(t) {
			s.splicer.addMessage(isFromSource, t, push, now)
		}
		if !isFromSource {
			return
		}
	case isFromSource:
		s.duplicates.addMessage(hashFrame(push), now+duplicateTimeout)
	case s.duplicates.removeMessage(push):
		return
	default:
		r.duplicates.addMessage(hashFrame(push), now+duplicateTimeout)
	}
	if r.lastMessageAt != now {
		r.lastMessageAt, r.latestHashes = now, r.latestHashes[:0]
	}
	if len(r.latestHashes) < maxLatestHashes {
		r.latestHashes = append(r.latestHashes, hashFrame(push))
	}
	t.deliverMessage(push, r.pool.broker.sequence)
}

func (r *route) isConfirmedOnBothNodes(t *topic) bool {
	return r.pool.findConn(r.source, 0).isConfirmed(t) && r.pool.findConn(r.switchover.target, 0).isConfirmed(t)
}

// checkSwitchover runs every checkInterval, and advances the switchover if there is one.
func (r *route) checkSwitchover() {
	now, s := r.getTime(), r.switchover
	if r.duplicates.clearIfExpired(now); s == nil {
		return
	}
	s.splicer.removeExpired(now)
	for t := range r.topics {
		if t.getEstablishedCount() > 0 && !r.isConfirmedOnBothNodes(t) {
			if s.answeredCount, s.quietCount = 0, 0; !r.isSharded() {
				s.splicer = newSplicer[*topic](now)
			}
			return
		}
	}
	source, target := r.pool.findConn(r.source, 0), r.pool.findConn(s.target, 0)
	if !source.isReady() || !target.isReady() || target.answeredFenceCount < s.targetFence {
		return
	}
	if source.answeredFenceCount < s.sourceFence {
		if source.getSilence() >= spliceWindow/2 { // before the splicer forgets what only the target has sent
			if !s.isAligned {
				r.pool.broker.reportGap(r.source, "the node stopped answering while its subscribers moved to another")
			}
			r.finishSwitchover()
		}
		return
	}
	s.sourceFence, s.targetFence = source.sendFence(), target.sendFence()
	switch s.answeredCount, s.quietCount = s.answeredCount+1, s.quietCount+1; {
	case r.isSharded() && s.answeredCount > 1, s.isAligned && now-s.startedAt >= minSwitchoverDuration:
		r.finishSwitchover()
	case s.isAligned:
	case s.quietCount > 1: // both nodes have run since the last message, so none is in transit
		r.alignStreams(splice[*topic]{})
	default:
		if result, isExact := s.splicer.findSplice(now); isExact {
			r.alignStreams(result)
		}
	}
}

// alignStreams ends the first phase of the switchover.
func (r *route) alignStreams(result splice[*topic]) {
	s, now := r.switchover, r.getTime()
	s.isAligned, s.splicer = true, splicer[*topic]{}
	for _, message := range result.onlyOld {
		s.duplicates.addMessage(message.hash, now+duplicateTimeout)
	}
	for _, message := range result.onlyNew {
		r.duplicates.addMessage(message.hash, now+duplicateTimeout)
		message.topic.deliverMessage(message.frame, r.pool.broker.sequence)
	}
}

// finishSwitchover makes the target of the switchover, if there is one, the source. If the streams are not aligned yet, messages can be lost.
func (r *route) finishSwitchover() {
	s := r.switchover
	if s == nil {
		return
	}
	if !s.isAligned {
		r.alignStreams(s.splicer.estimateSplice(r.getTime()))
	}
	r.source, r.switchover, r.duplicates = s.target, nil, s.duplicates
	r.markStale()
}
