package proxy

import (
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/activity"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
)

// This file passes commands and replies to a worker's activity collectors. The reply paths call the functions named
// observe..., which are inlined to a nil check.

// activityObserver is a worker's commandObserver while it has collectors.
type activityObserver struct{}

func (activityObserver) observeCommand(c *client, command observedCommand) {
	if command.spec != nil && command.spec.Name != topCommandName {
		for _, collector := range c.worker.activity {
			collector.RecordCommand(c, command.spec, command.Args, c.getSelectedDatabase())
		}
	}
}

// observeReplies precedes the storing of the node batch's next count replies.
func (nb *nodeBatch) observeReplies(count int) {
	if nb.conn.worker.activity != nil {
		nb.recordActivity(count)
	}
}

// observeMGETReply precedes the writing of an MGET's reply of size bytes.
func (b *fastPathBatch) observeMGETReply(size int) {
	if b.client.worker.activity != nil {
		b.recordMGETActivity(size)
	}
}

// observeNodeReply follows a node's final reply to r.
func (r *request) observeNodeReply(conn *backendConn, reply []byte) {
	if conn.worker.activity != nil {
		r.recordNodeActivity(conn, reply)
	}
}

// observeReply precedes the delivery of the client's reply to r.
func (r *request) observeReply(reply []byte) {
	if r.client.worker.activity != nil {
		r.recordReplyActivity(reply)
	}
}

// observeQueuedResult is given the result of a queued command. Its size counts as part of the reply to EXEC.
func (r *request) observeQueuedResult(result []byte, latency time.Duration) {
	if r.client.worker.activity != nil {
		r.recordActivity(0, latency, resp.IsError(result))
	}
}

// observeCachedReply is given the size of the reply to a cache hit, whose only key is its first argument.
func (c *client) observeCachedReply(command parsedCommand, size int) {
	if c.worker.activity != nil {
		c.recordActivity(&activity.Reply{Command: command.spec, Key: command.original.Args[1], Size: size})
	}
}

// ObserveSourceReply implements passthrough.Client.
func (c *client) ObserveSourceReply(command *commands.Command, args [][]byte, reply []byte, latency time.Duration) {
	w := c.worker
	if w.activity == nil {
		return
	}
	observed := activity.Reply{
		Command: command, Script: w.activity[0].GetScriptName(command, args), Size: len(reply), Latency: latency, IsError: resp.IsError(reply),
	}
	if keyIndexes, _ := command.Keys(args, nil); len(keyIndexes) > 0 {
		observed.Key = args[keyIndexes[0]]
	}
	c.recordActivity(&observed)
	w.recordShardActivity(w.proxy.Source.Address, &observed)
}

func (nb *nodeBatch) recordActivity(count int) {
	b, w := nb.batch, nb.conn.worker
	frames := nb.frames
	for i, e := range nb.entries[:nb.repliedCount+count] {
		frame := frames[:e.frameSize]
		if frames = frames[e.frameSize:]; i < nb.repliedCount {
			continue
		}
		reply := activity.Reply{Command: e.command, Size: int(e.replySize), Latency: w.now - b.arrivedAt}
		if w.recordShardActivity(nb.conn.node.Address, &reply); b.isMGET {
			continue
		}
		if e.isCall() {
			reply.Script = b.getScript(e).Original.SHA
		}
		if reply.Size >= activity.MinLargeReply {
			w.reparsed.Index(frame)
			reply.Key = w.keyMapper.GetClientName(w.reparsed.Args[e.getKeyIndex()])
		}
		b.client.recordActivity(&reply)
	}
}

func (b *fastPathBatch) recordMGETActivity(size int) {
	b.client.recordActivity(&activity.Reply{Command: b.nodeBatches[0].entries[0].command, Size: size, Latency: b.client.worker.now - b.arrivedAt})
}

// isStreamedWhole reports whether r is not split, and its reply has been passed on as it arrived.
func (r *request) isStreamedWhole() bool {
	return r == r.client.replies.head && r.client.replies.isStreaming && len(r.split.parts) == 0
}

func (r *request) recordNodeActivity(conn *backendConn, reply []byte) {
	w, primary, size := conn.worker, conn.node, len(reply)
	if r.isStreamedWhole() { // reply is a placeholder
		size = conn.streamedBytes
		r.recordActivity(size, w.now-r.arrivedAt, false)
	}
	if !primary.IsPrimary {
		if index := slices.IndexFunc(w.routing.Primaries, func(n *routing.Node) bool { return slices.Contains(n.Replicas, conn.node) }); index >= 0 {
			primary = w.routing.Primaries[index]
		}
	}
	w.recordShardActivity(primary.Address, &activity.Reply{Command: r.command, Size: size, Latency: w.now - r.sentAt, IsError: resp.IsError(reply)})
}

func (r *request) recordReplyActivity(reply []byte) {
	if r.command == nil || r.command.Name == topCommandName || r.isStreamedWhole() {
		return
	}
	size := len(reply)
	for _, part := range r.split.parts { // the reply is streamed from its parts
		size += max(len(part.reply), part.writtenOffset)
	}
	r.recordActivity(size, r.client.worker.now-r.arrivedAt, len(reply) > 0 && resp.IsError(reply))
}

// recordActivity records a reply of size bytes to r, under the names that the client has used.
func (r *request) recordActivity(size int, latency time.Duration, isError bool) {
	w, call := r.client.worker, &r.script
	reply := activity.Reply{Command: r.command, Size: size, Latency: latency, IsError: isError}
	if size >= activity.MinLargeReply && (r.key.end > 0 || call.HasBuiltKey) {
		reply.Key = w.keyMapper.GetClientName(r.getKey())
	}
	switch {
	case !call.IsCall():
	case call.Kind == scriptcall.FCall:
		reply.Script = w.keyMapper.GetClientFunctionName(r.getCallTarget())
	case call.Script == nil:
		reply.Script = r.getCallTarget()
	default:
		reply.Script = call.Script.Original.SHA
		if name := keymap.FindReplacedCommand(call.Script.Original.Body); name != "" {
			reply.Command, reply.Script, reply.Key = w.commands.LookupName(name), nil, nil
		}
	}
	if reply.Command != nil {
		r.client.recordActivity(&reply)
	}
}

// recordActivity sets the client and the database of reply, and passes it to the collectors.
func (c *client) recordActivity(reply *activity.Reply) {
	reply.Client, reply.Database = c, c.getSelectedDatabase()
	for _, collector := range c.worker.activity {
		collector.RecordReply(reply)
	}
}

func (w *worker) recordShardActivity(address string, reply *activity.Reply) {
	for _, collector := range w.activity {
		collector.RecordShardReply(address, reply)
	}
}
