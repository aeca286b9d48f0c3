// Package debugger serves SCRIPT DEBUG. A node's Lua debugger takes over the connection of the next EVAL, and closes it
// when the script ends, so that call gets a connection of its own.
package debugger

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

var (
	stepFrame      = resp.Command("step")
	disableFrame   = resp.Command("SCRIPT", "DEBUG", "NO")
	replyOnFrame   = resp.Command("CLIENT", "REPLY", "ON")
	replySkipFrame = resp.Command("CLIENT", "REPLY", "SKIP")
	// endOfSession is the last line of the output that precedes the script's result.
	endOfSession = []byte("+<endsession>\r\n")
)

// Conn is a backend connection that carries nothing but what its Debugger sends.
type Conn interface {
	task.Conn
	IsReady() bool
	Close()
}

// Client is the connection that has sent SCRIPT DEBUG.
type Client interface {
	// DialDebugger returns a new connection to n in the client's session, or an error reply, or nothing, which means wait.
	DialDebugger(n *routing.Node, handler task.PushHandler) (conn Conn, failure []byte)
	IsClosing() bool
	CloseAfterReplies()
}

// Debugger is the state of a client whose next EVAL is debugged.
type Debugger struct {
	client Client
	// modeFrame is the client's SCRIPT DEBUG, and probeFrame is the result of formatProbe for it.
	modeFrame, probeFrame []byte

	// conn is nil unless a session is starting or active.
	conn *nodeConn
	// script is nil if the node runs the client's own script.
	script   *scripts.DebugScript
	isActive bool
}

// New returns the debugger of a client that has sent SCRIPT DEBUG with args, or nil if those do not enable debugging.
func New(client Client, args [][]byte) *Debugger {
	if !enablesDebugging(args[2]) {
		return nil
	}
	return &Debugger{client: client, modeFrame: resp.AppendArgs(nil, args), probeFrame: formatProbe(args)}
}

func enablesDebugging(mode []byte) bool {
	return resp.IsKeyword(mode, "yes") || resp.IsKeyword(mode, "sync")
}

// formatProbe returns the SCRIPT DEBUG in args with an invalid mode, which tests the permission and changes nothing.
func formatProbe(args [][]byte) []byte {
	return resp.AppendArgs(nil, slices.Concat(args[:2], [][]byte{[]byte("probe")}, args[3:]))
}

// isPermitted reports whether probeReply comes from the command itself, which rejects either the mode or, behind other
// clients' commands on a shared connection, the pipeline.
func isPermitted(probeReply []byte) bool { return bytes.Contains(probeReply, []byte(" SCRIPT DEBUG ")) }

// CheckCommand returns the reply that a node would give to the SCRIPT DEBUG of t.
func CheckCommand(t *task.Task) (reply []byte, wasAnswered bool) {
	switch replies, wasAnswered := t.SendToAny(t.Session, formatProbe(t.Args)); {
	case !isPermitted(replies[0]):
		return replies[0], wasAnswered
	case enablesDebugging(t.Args[2]) || resp.IsKeyword(t.Args[2], "no"):
		return resp.OKReply, true
	}
	return resp.Error("ERR Use SCRIPT DEBUG YES/SYNC/NO"), true
}

// IsActive reports whether the client's commands are for the debugger. d may be nil.
func (d *Debugger) IsActive() bool { return d != nil && d.isActive }

// Close ends the active session, if there is one. The node then runs the script to its end. d may be nil.
func (d *Debugger) Close() {
	if d.IsActive() { // StartSession closes the connection of a session that is starting
		d.closeConn()
	}
}

func (d *Debugger) closeConn() {
	if d.isActive = false; d.conn != nil {
		d.conn.Close()
		d.conn = nil
	}
}

// StartSession sends call, the EVAL of t, to the owner of slot, and returns the debugger's first output or an error reply.
// firstKey is the call's, if it has keys. context is its call context, or nil.
func (d *Debugger) StartSession(t *task.Task, call scriptcall.Call, firstKey []byte, slot slots.Slot, context []byte) []byte {
	frame := t.Frame
	if d.script = nil; call.Script.HasHooks() {
		t.RunBlocking(func() { d.script, frame = encodeWithHooks(call, frame, firstKey, context) })
	}
	var lastError []byte
	for ; !d.client.IsClosing(); t.Sleep(task.PollInterval) {
		n := t.Routing.GetOwner(slot)
		if t.IsExpired() {
			return t.Routing.FormatTimeout(n, lastError)
		}
		reply := d.startOnNode(t, n, slot, frame)
		// The output of a session is an array, so even a script's forged error cannot cause a retry.
		if reply != nil && !resp.IsError(reply) {
			if d.isActive = d.conn != nil; d.client.IsClosing() {
				d.closeConn()
			}
			return d.skipLauncher(t, reply)
		}
		if d.closeConn(); reply != nil {
			if err := resp.ParseRetryable(reply); err.IsClusterError() {
				t.Routing.HandleError(err, n)
			} else {
				return reply
			}
			lastError = reply
		}
	}
	return resp.Error("ERR not run: the connection is closing")
}

// encodeWithHooks returns the debugger's form of the script of call, and the EVAL of that form to send instead of frame.
func encodeWithHooks(call scriptcall.Call, frame, firstKey, context []byte) (*scripts.DebugScript, []byte) {
	script := scripts.NewDebugScript(call.Script)
	call.SetScript(&script.Script)
	head, tail := call.Encode(nil, frame, firstKey, 0, scriptcall.Encoding{ByBody: true})
	var encoded resp.Request
	encoded.Index(append(head, tail...))
	return script, resp.AppendArgs(nil, script.AppendArguments(encoded.Args, context))
}

// checkSlotState returns an error reply unless n owns slot and is not migrating it. It replaces the guard key, which the
// user's key patterns may deny, and which the debugger would print.
func checkSlotState(t *task.Task, n *routing.Node, slot slots.Slot) []byte {
	if slot == routing.PubSubSlot { // the call has no keys
		return resp.OKReply
	}
	reply := cursor.CheckSlotState(t.QueryNode(t.Session.GetControlSession(), n, redisclient.ClusterNodesFrame), slot)
	if resp.HasCode(reply, "TRYAGAIN") {
		t.Routing.Discovery.Refresh(n.Address)
	}
	return reply
}

// startOnNode connects to n, enables debugging and sends frame, an EVAL in slot. It returns the debugger's first output, an
// error reply, or nil if the attempt may be repeated.
//
// SCRIPT DEBUG stores its connection in a global variable of the node. Until the EVAL, another one replaces that, and
// Valkey 9.1.0 debugs every client's script on it, even once it is closed. So the two are sent in one write if possible, and
// debugging is disabled if the EVAL is rejected.
func (d *Debugger) startOnNode(t *task.Task, n *routing.Node, slot slots.Slot, frame []byte) []byte {
	if !n.IsUsable() {
		t.Routing.Discovery.Refresh("")
		return nil
	}
	conn := &nodeConn{debugger: d, node: n}
	var failure []byte
	if conn.Conn, failure = d.client.DialDebugger(n, conn); conn.Conn == nil {
		return failure
	}
	for d.conn = conn; !conn.IsReady() && !conn.isClosed && !t.IsExpired(); {
		t.Pause(t.Now() + task.PollInterval)
	}
	if !conn.IsReady() {
		return nil
	}
	if reply := conn.exchangeFrame(t, d.probeFrame); !isPermitted(reply) {
		return reply
	}
	if reply := checkSlotState(t, n, slot); resp.IsError(reply) {
		return reply
	}
	if bytes.Equal(conn.exchangeFrame(t, replyOnFrame), resp.OKReply) {
		frame = slices.Concat(replySkipFrame, d.modeFrame, frame) // a forked node could corrupt an unsent reply to modeFrame
	} else if reply := conn.exchangeFrame(t, d.modeFrame); !bytes.Equal(reply, resp.OKReply) {
		return reply
	}
	reply := d.ServeCommand(t, frame)
	if resp.IsError(reply) {
		conn.exchangeFrame(t, disableFrame)
	}
	return reply
}

// skipLauncher returns the output at the first stop in the client's own code, given that of the session's first stop.
func (d *Debugger) skipLauncher(t *task.Task, output []byte) []byte {
	for i := 0; i < scripts.LauncherStopCount && d.script != nil && d.isActive; i++ {
		output = d.ServeCommand(t, stepFrame)
	}
	return output
}

// FormatEvalCommand returns the frame to send for args, the debugger's eval command.
func (d *Debugger) FormatEvalCommand(args [][]byte) []byte {
	if d.script != nil {
		args = d.script.MapEvalCommand(args)
	}
	return resp.AppendArgs(nil, args)
}

// ServeCommand sends frame and returns the debugger's output. At the end of the session it appends the script's result, and
// has the client closed, as a server does.
func (d *Debugger) ServeCommand(t *task.Task, frame []byte) []byte {
	conn := d.conn
	if conn == nil {
		return resp.Error("ERR not run: the debugging session has ended")
	}
	output := conn.exchangeFrame(t, frame)
	if output == nil {
		output = t.Routing.ReportUnknownOutcome(conn.node, conn.closeError)
	}
	if conn.result != nil || conn.isClosed {
		d.closeConn()
		d.client.CloseAfterReplies()
	}
	if d.script == nil {
		return append(output, conn.result...)
	}
	if output = d.script.RestoreOutput(output); conn.result != nil && resp.IsError(conn.result) {
		return append(output, d.script.RestoreOutput(conn.result)...)
	}
	return append(output, conn.result...)
}
