package replycache

import (
	"bytes"
	"slices"
	"strconv"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// maxMemberCount bounds the members of a hash or set whose expiry times a fill reads.
const maxMemberCount = 1024

// fill reads the reply of one entry. Its first command, PTTL, makes the node track the key, so any change during the
// later steps removes the entry. The last step is the client's own command in the client's session, so the node checks
// the user's permissions and encodes the reply in the session's protocol.
type fill struct {
	entry  *entry
	policy *policy
	// command borrows frame, the fill's own copy.
	command resp.Request
}

// startFill adds a pending entry for frame and sends its first command, if the owner of its key can be tracked.
func (r *Reader) startFill(hash uint64, frame []byte) {
	c := r.Cache
	if !c.options.Routing.IsStable() {
		return
	}
	c.parsed.Index(append(c.parsed.Frame[:0], frame...))
	slot := slots.Of(c.parsed.Args[1])
	owner := c.options.Routing.GetOwner(slot)
	if !owner.IsUsable() {
		return
	}
	t := c.getTracker(trackerKey{r.Session, owner})
	if t == nil {
		return
	}
	c.admission.addTokens(-fillCost)
	f := &fill{policy: policies[r.Command.Name]}
	f.command.Index(bytes.Clone(frame))
	now, text, key := r.getTime(), string(frame), f.command.Args[1]
	f.entry = &entry{
		hash: hash, tracker: t, command: text, key: text[f.command.Offset(1):][:len(key)], slot: slot, keyBucket: c.options.Writes.getKeyBucket(key),
		sequence: c.options.Writes.advanceClock(), startedAt: now, expiresAt: now + maxEntryAge, aclGeneration: r.ACLGeneration,
	}
	c.store.addEntry(f.entry)
	c.options.Counters.CacheFills++
	t.lastFillAt = now
	f.sendProbe(f.handleKeyTTL, "PTTL")
}

// sendProbe sends the command name on the tracking connection, with the key and then arguments.
func (f *fill) sendProbe(handleReply func(reply []byte), name string, arguments ...[]byte) {
	frame := resp.AppendArgs(nil, append([][]byte{[]byte(name), f.command.Args[1]}, arguments...))
	f.entry.tracker.conn.Send(frame, f.newHandler(handleReply))
}

// newHandler returns the receiver of one step. It calls handleReply unless the step has failed or the entry has been removed.
func (f *fill) newHandler(handleReply func(reply []byte)) replyHandler {
	t := f.entry.tracker
	t.pendingFillCount++
	return func(reply []byte) {
		t.pendingFillCount--
		t.cache.admission.addTokens(-int64(len(reply) / bytesPerToken))
		switch {
		case f.entry.queue == nil:
		case reply == nil || resp.IsError(reply) && resp.ParseRetryable(reply).Cause != resp.NotRetryable:
			f.cancelFill(0)
		case resp.IsError(reply):
			f.cancelFill(failureDelay)
		default:
			handleReply(reply)
		}
	}
}

// cancelFill removes the entry, and delays the next admission of its command by missCount misses.
func (f *fill) cancelFill(missCount uint8) {
	c := f.entry.tracker.cache
	c.admission.delayAdmission(f.entry.hash, missCount)
	c.store.removeEntry(f.entry)
	c.updateGauges()
}

// absentTTL is the TTL of a key or member that does not exist.
const absentTTL = -2

// applyTTL makes the entry expire no later than the key or member that has the TTL in reply, which is negative if it
// has none. The node rounds that to milliseconds, and its clock may run faster than the proxy's.
func (f *fill) applyTTL(reply []byte) {
	if milliseconds := resp.Int(reply); milliseconds >= 0 {
		ttl := time.Duration(min(milliseconds, 2*maxEntryAge.Milliseconds())) * time.Millisecond
		f.entry.expiresAt = min(f.entry.expiresAt, f.entry.startedAt+ttl-ttl/1000-time.Millisecond)
	}
}

func (f *fill) handleKeyTTL(reply []byte) {
	f.entry.tracker.recordBarrier(f.entry.sequence, f.entry.startedAt)
	switch f.applyTTL(reply); {
	case resp.Int(reply) == absentTTL:
		f.sendCommand()
	case f.policy.acceptsAnyType && (f.isSupported(hashExpiry) || f.isSupported(setExpiry)):
		f.sendProbe(func(reply []byte) { f.readMemberTTLs(memberExpiryByType[string(resp.Text(reply))]) }, "TYPE")
	default:
		f.readMemberTTLs(f.policy.members)
	}
}

// isSupported reports whether members, which may be nil, can expire on the cluster's servers.
func (f *fill) isSupported(members *memberExpiry) bool {
	return members != nil && f.entry.tracker.cache.options.Routing.Topology.Commands.LookupName(members.ttlCommand) != nil
}

// readMemberTTLs applies the TTLs of the members that the reply depends on, and then sends the command. A node
// invalidates an expired member only when it deletes it, which can be much later.
func (f *fill) readMemberTTLs(members *memberExpiry) {
	switch {
	case !f.isSupported(members):
		f.sendCommand()
	case f.policy.namesMembers:
		f.sendMemberProbe(members, f.command.Args[2:])
	default:
		f.sendProbe(func(countReply []byte) {
			if resp.Int(countReply) > maxMemberCount {
				f.cancelFill(failureDelay)
				return
			}
			f.sendProbe(func(listReply []byte) { f.sendMemberProbe(members, resp.Texts(listReply)) }, members.listCommand)
		}, members.countCommand)
	}
}

// sendMemberProbe is readMemberTTLs for the members with the given names.
func (f *fill) sendMemberProbe(members *memberExpiry, names [][]byte) {
	if len(names) == 0 {
		f.sendCommand()
		return
	}
	arguments := append([][]byte{[]byte(members.keyword), strconv.AppendInt(nil, int64(len(names)), 10)}, names...)
	f.sendProbe(func(reply []byte) {
		var absentNames [][]byte
		for i, ttl := range resp.Elements(reply) {
			if f.applyTTL(ttl); resp.Int(ttl) == absentTTL && i < len(names) {
				absentNames = append(absentNames, names[i])
			}
		}
		f.confirmAbsence(members, absentNames)
	}, members.ttlCommand, arguments...)
}

// confirmAbsence sends the command unless one of the members with the given names exists. In the millisecond of its
// expiry, a member has absentTTL although reads still return it.
func (f *fill) confirmAbsence(members *memberExpiry, names [][]byte) {
	if len(names) == 0 {
		f.sendCommand()
		return
	}
	f.sendProbe(func(reply []byte) {
		if slices.ContainsFunc(resp.Elements(reply), func(value []byte) bool { return !resp.IsNull(value) && !bytes.Equal(value, resp.Integer(0)) }) {
			f.cancelFill(0)
		} else {
			f.sendCommand()
		}
	}, members.lookupCommand, names...)
}

// sendCommand is the last step.
func (f *fill) sendCommand() {
	t := f.entry.tracker
	conn, _ := t.session.GetConn(t.node)
	if conn == nil {
		f.cancelFill(0)
		return
	}
	conn.Send(f.command.Frame, f.newHandler(func(reply []byte) {
		c := t.cache
		if int64(len(reply)) > min(maxReplySize, c.entryLimit/probationDivisor) {
			f.cancelFill(failureDelay)
			return
		}
		c.store.setReply(f.entry, bytes.Clone(reply))
		c.evictEntries(c.entryLimit)
	}))
}
