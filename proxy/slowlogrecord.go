package proxy

import (
	"bytes"
	"slices"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/slowlog"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file passes the commands that a node may have logged to the worker's slowlog.Recorder.

// maxOriginKeyCount is the number of a split command's keys that are recorded, which is more than a log shows.
const maxOriginKeyCount = 32

func (conn *backendConn) getKey() slowlog.ConnKey {
	return slowlog.ConnKey{NodeAddress: conn.node.Address, LocalAddress: conn.socket.LocalAddr()}
}

// newLogRecord returns a record of commands that have just been answered. c is nil for the proxy's own.
func (conn *backendConn) newLogRecord(c *client, sentAt time.Duration, requestSize, replySize int) slowlog.Record {
	record := slowlog.Record{Conn: conn.getKey(), SentAt: sentAt, RepliedAt: conn.worker.now, RequestSize: requestSize, ReplySize: replySize}
	if c != nil {
		if name := c.attributes.GetNameText(); c.slowLog == nil || c.slowLog.Name != name {
			c.slowLog = &slowlog.Client{Address: c.socket.RemoteAddr(), Name: name}
		}
		record.Client = c.slowLog
	}
	return record
}

// recordIfLogged records the next count commands of the node batch, whose replies have replySize bytes.
func (nb *nodeBatch) recordIfLogged(count, replySize int) {
	requestSize := maxFastPathFrame
	for _, script := range nb.batch.scripts {
		requestSize = max(requestSize, maxFastPathFrame+len(script.Original.Body))
	}
	if w := nb.conn.worker; w.slowLog.ShouldRecord(w.now-nb.batch.arrivedAt, max(requestSize, replySize)) {
		nb.recordCommands(count, requestSize, replySize)
	}
}

func (nb *nodeBatch) recordCommands(count, requestSize, replySize int) {
	b, state := nb.batch, &nb.conn.worker.slowLog
	record := nb.conn.newLogRecord(b.client, b.arrivedAt, requestSize, replySize)
	if b.isMGET {
		if record.Role, record.CommandID = slowlog.Step, slowlog.NewCommandID(b, b.arrivedAt); state.NeedsOrigin(&record) {
			state.originFrame = b.appendMGET(state.originFrame[:0])
			state.AddOrigin(record, state.originFrame)
		}
	}
	frames := nb.frames[sumFrameSizes(nb.entries[:nb.repliedCount]):]
	for entries := nb.entries[nb.repliedCount:][:count]; len(entries) > 0; { // a record has one script
		script, runLength := b.getScript(entries[0]), 1
		for runLength < len(entries) && b.getScript(entries[runLength]) == script {
			runLength++
		}
		size := sumFrameSizes(entries[:runLength])
		record.Code = slowlog.NewCode(script)
		state.AddRecord(&record, frames[:size])
		frames, entries = frames[size:], entries[runLength:]
	}
}

func sumFrameSizes(entries []batchEntry) (size int) {
	for _, e := range entries {
		size += int(e.frameSize)
	}
	return size
}

// appendMGET appends the start of the MGET that the batch stands for.
func (b *fastPathBatch) appendMGET(out []byte) []byte {
	shown := b.order[:min(len(b.order), maxOriginKeyCount)]
	out = append(slowlog.AppendHeader(out, 1+len(b.order), 1+len(shown)), oneKeyMGETHeader[len("*2\r\n"):]...)
	for index, nb := range shown {
		entryIndex := countEqual(shown[:index], nb)
		out = append(out, nb.frames[sumFrameSizes(nb.entries[:entryIndex]):][len(oneKeyMGETHeader):nb.entries[entryIndex].frameSize]...)
	}
	return slowlog.AppendOmission(out, len(b.order)-len(shown))
}

func countEqual[T comparable](values []T, value T) (count int) {
	for _, other := range values {
		if other == value {
			count++
		}
	}
	return count
}

// appendSplitCommand appends the start of the command that the parts of r stand for.
func (r *request) appendSplitCommand(out []byte) []byte {
	s, argumentsPerKey := &r.split, 1
	if r.command.Name == "mset" {
		argumentsPerKey = 2
	}
	shown := s.order[:min(len(s.order), maxOriginKeyCount/argumentsPerKey)]
	out = slowlog.AppendHeader(out, 1+len(s.order)*argumentsPerKey, 1+len(shown)*argumentsPerKey)
	out = slowlog.AppendArguments(out, s.parts[0].frame, 0, 1)
	for index, partIndex := range shown {
		out = slowlog.AppendArguments(out, s.parts[partIndex].frame, 1+countEqual(shown[:index], partIndex)*argumentsPerKey, argumentsPerKey)
	}
	return slowlog.AppendOmission(out, (len(s.order)-len(shown))*argumentsPerKey)
}

// recordIfLogged records the request, to which the node has sent reply after elapsed.
func (r *request) recordIfLogged(conn *backendConn, reply []byte, elapsed time.Duration) {
	if conn.worker.slowLog.ShouldRecord(elapsed, max(r.chargedBytes, len(reply), conn.streamedBytes)) {
		r.recordCommands(conn, r.client, reply)
	}
}

// recordMiss records a call that the node has logged although it lacks the code. The call is then sent again.
func (r *request) recordMiss(conn *backendConn, reply []byte) {
	if conn.worker.slowLog.ShouldRecord(conn.worker.now-r.sentAt, r.chargedBytes) {
		r.recordCommands(conn, nil, reply)
	}
}

// recordCommands records the request as one of c, which may be nil.
func (r *request) recordCommands(conn *backendConn, c *client, reply []byte) {
	state := &conn.worker.slowLog
	record := conn.newLogRecord(c, r.sentAt, r.chargedBytes, max(len(reply), conn.streamedBytes))
	record.MayBeRejected, record.Code, conn.streamedBytes = resp.IsError(reply), slowlog.NewCode(r.script.Script), 0
	if r.transaction != nil {
		if state.AddRecord(&record, resp.MultiFrame); record.MayBeRejected || resp.IsNull(reply) {
			return
		}
		for stored, expanded := range r.transaction.queued.iterateCommands {
			if record.Code = slowlog.NewCode(stored.script.Script); !stored.isFinished {
				state.AddRecord(&record, expanded.frame)
			}
		}
		return
	}
	if parent := r.parent; parent != nil && !r.command.Has(commands.Module) {
		if record.Role, record.CommandID = slowlog.Step, slowlog.NewCommandID(parent, parent.arrivedAt); state.NeedsOrigin(&record) {
			state.originFrame = parent.appendSplitCommand(state.originFrame[:0])
			state.AddOrigin(record, state.originFrame)
		}
		if r.split.isFenced {
			record.Role = slowlog.FencedStep
		}
	}
	state.AddRecord(&record, r.frame)
}

// recordTaskIfLogged records the commands of receiver, which has just been given reply, if that is their last or is large.
func (conn *backendConn) recordTaskIfLogged(receiver task.Receiver, reply []byte, isLast bool) {
	if dedicated, ok := receiver.(*dedicatedExchange); ok {
		receiver = dedicated.Receiver
	}
	exchange, ok := receiver.(task.Exchange)
	if !ok || !isLast && len(reply) < minStreamedReply {
		return
	}
	state, requestSize := &conn.worker.slowLog, 0
	origin, frames, sentAt := exchange.Describe()
	for _, frame := range frames {
		requestSize += len(frame)
	}
	if !state.ShouldRecord(conn.worker.now-sentAt, max(requestSize, len(reply))) {
		return
	}
	c, _ := origin.Client.(*client)
	isSensitive := c != nil && (slices.Contains([]string{"auth", "hello", "config|set"}, origin.Command.Name) || strings.HasPrefix(origin.Command.Name, "acl|"))
	if len(origin.Frame) == 0 || isSensitive && !bytes.Equal(frames[len(frames)-1], origin.Frame) {
		c = nil
	}
	record := conn.newLogRecord(c, sentAt, requestSize, len(reply))
	if record.MayBeRejected = len(frames) > 1 || !isLast || resp.IsError(reply); c != nil {
		if record.Role, record.CommandID = slowlog.Step, slowlog.GetTaskCommandID(origin); isSensitive {
			record.Role = slowlog.SensitiveStep
		} else if state.NeedsOrigin(&record) {
			state.AddOrigin(record, origin.Frame)
		}
	}
	for _, frame := range frames {
		state.AddRecord(&record, frame)
	}
}
