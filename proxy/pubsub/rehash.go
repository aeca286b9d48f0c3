package pubsub

import (
	"bytes"
	"math"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// While a channel's table of subscribers is being rehashed, Valkey 9.1 returns a memory address for its PUBSUB NUMSUB.
// PUBLISH counts correctly, so that must not become a PUBLISH's count. Only a change of the table advances the rehash.

const (
	// maxPlausibleCount is less than any such address.
	maxPlausibleCount = math.MaxInt32
	// rehashStepsPerRound and maxRehashRounds allow for more subscribers than a node accepts by default.
	rehashStepsPerRound = 128
	maxRehashRounds     = 64
)

// rehashConn is a connection that subscribes to a channel and unsubscribes, repeatedly.
type rehashConn struct {
	task *task.Task
	// isPending: a round's fence has not been answered. hasFailed: a command got an error, or the connection has closed.
	isPending, hasFailed bool
}

// recountSubscribers returns the number of subscribers of channel, after it has finished the rehash as user or the control user.
// kind is Channel or ShardChannel.
func (c counter) recountSubscribers(kind Kind, channel string) (count int64, isKnown bool) {
	prefix, slot := "", getSlot(kind, channel)
	if kind == ShardChannel {
		prefix = "S"
	}
	step := slices.Concat(resp.Command(prefix+"SUBSCRIBE", channel), resp.Command(prefix+"UNSUBSCRIBE", channel))
	for _, user := range slices.Compact([]acl.Identity{c.user, controlUser}) {
		r := &rehashConn{task: c.task}
		conn := r.dialNode(c.broker, user, slot)
		if conn == nil {
			continue
		}
		for round := 0; round < maxRehashRounds && !isKnown && r.sendRound(conn, step); round++ {
			reply, _ := c.sendQuery(task.Target{Slot: slot}, formatNumSub(kind, channel))
			if elements := resp.Elements(reply); len(elements) == 2 {
				count = resp.Int(elements[1])
				isKnown = count <= maxPlausibleCount
			}
		}
		if conn.Close(); isKnown {
			break
		}
	}
	return count, isKnown
}

// dialNode starts a dial to the owner of slot, or returns nil.
func (r *rehashConn) dialNode(b *Broker, user acl.Identity, slot slots.Slot) Conn {
	n := b.Routing.GetOwner(slot)
	if !n.IsUsable() {
		return nil
	}
	conn, _ := b.Backend.DialSubscription(user, n, true, r)
	return conn
}

// sendRound sends step rehashStepsPerRound times once conn is ready, and reports whether the node has run them all in time.
func (r *rehashConn) sendRound(conn Conn, step []byte) (ok bool) {
	if !r.waitUntil(conn.IsReady) {
		return false
	}
	r.isPending = true
	conn.Send(append(bytes.Repeat(step, rehashStepsPerRound), resp.HelloFrame...), r)
	return r.waitUntil(func() bool { return !r.isPending })
}

// waitUntil waits for condition, and returns false after a failure or at the task's deadline.
func (r *rehashConn) waitUntil(condition func() bool) (ok bool) {
	for !condition() && !r.hasFailed && !r.task.IsExpired() {
		r.task.Pause(r.task.Now() + task.PollInterval)
	}
	return condition() && !r.hasFailed
}

// ReceiveReply implements task.Receiver.
func (r *rehashConn) ReceiveReply(reply []byte) (isLast bool) {
	r.isPending = resp.IsError(reply)
	r.hasFailed = r.hasFailed || r.isPending
	r.task.Wake()
	return !r.isPending
}

// HandleConnLoss implements task.Receiver.
func (*rehashConn) HandleConnLoss(error) {}

// HandlePush implements task.PushHandler.
func (*rehashConn) HandlePush([]byte) {}

// HandleClose implements task.PushHandler.
func (r *rehashConn) HandleClose(error) { r.hasFailed = true }
