package passthrough

import (
	"bytes"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/netloop"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/memory"
)

var (
	// unknownFrame replaces a command that the proxy rejects. Like that command, it aborts a transaction.
	unknownFrame = resp.Command("slotwise-refused")
	replyOnFrame = resp.Command("CLIENT", "REPLY", "ON")
	discardFrame = resp.Command("DISCARD")
)

// Conn is one client's connection to the source. Commands pass through unchanged, so the source
// behaves as it does without a proxy. The Conn keeps each command until it is answered, and tracks
// the connection's state, so that the client can be moved to the cluster.
type Conn struct {
	gateway *Gateway
	client  Client
	address string
	socket  netloop.Conn
	input   resp.InputBuffer
	scanner resp.ReplyScanner
	// origin is in the Source's originTable from the first reply until Close, and nil otherwise.
	origin       *connOrigin
	interceptors []Interceptor

	// requests are the pending commands. The first heldCount have their replies, which are held
	// back because the first may have been rejected by the fence.
	requests  []*request
	heldCount int
	// requestBytes is the size of the frames and held replies in requests.
	requestBytes int
	state        SessionState
	// isInMulti follows the commands sent, whereas state follows the replies.
	isInMulti bool
	// hasQueuedSelect: the latest transaction has a SELECT.
	hasQueuedSelect bool
	// isWatchBroken: a fence has ended the WATCH, so the next EXEC must fail.
	isWatchBroken bool

	// sourceID is the connection's ID on the source, or 0. keepsClientID: the client already has another.
	sourceID      int64
	keepsClientID bool

	// deferredAt is when replies arrived that wait for a lease or for a replicaCounter, or 0. deferredError is the end of the connection, if that followed them.
	deferredAt    time.Duration
	deferredError error
	// lossError is set once the socket is gone.
	lossError error
	// isUnblocking: a CLIENT UNBLOCK for the connection is in flight. isHalfClosed: its blocked command was withdrawn with an EOF.
	isUnblocking, isHalfClosed bool

	hasHandshakeReply, isRestoring, isResolvingFence, isInputPaused, isDirty, isClosed bool
}

// request is one command sent to the source.
type request struct {
	// command is nil if the command is unknown or has the wrong arity.
	command *commands.Command
	frame   []byte
	args    [][]byte
	sentAt  time.Duration
	// script is the script whose body the command carries, if any.
	script *scripts.Script
	// extraReplyCount counts the replies that precede the last. A subscription gets one reply for each name.
	extraReplyCount int
	// heldReply is the source's reply, and replacementReply, if set, is written instead.
	heldReply, replacementReply []byte
	// heldPushes are the messages that followed heldReply. An invalidation must not overtake the reply that it invalidates.
	heldPushes []byte
	// onReply, if set, receives the reply to an internal command in place of recordInternalReply.
	onReply func(reply []byte)
	// replyFilters has each Action.OnReply that has not been called yet.
	replyFilters []func(reply []byte) []byte
	// afterSend has each Action.AfterSend.
	afterSend []func()
	// call is what the interceptors are given.
	call Call
	withdrawal
	waitProgress
	// isInternal: the proxy sent the command for itself.
	isInternal, isMuted, isBlocking bool
}

// requestPool has requests whose fields are zero, except for the capacity of replyFilters.
var requestPool = sync.Pool{New: func() any { return new(request) }}

// returnToPool ends the use of r, which has been completed.
func (r *request) returnToPool() {
	if r.unblockCount == 0 { // otherwise unblockConns may still refer to r
		*r = request{replyFilters: r.replyFilters[:0]}
		requestPool.Put(r)
	}
}

// getClientReply returns what the client receives for the source's reply.
func (r *request) getClientReply(reply []byte) []byte {
	if r.replacementReply != nil && (r.command == nil || !resp.HasCode(reply, "NOAUTH")) {
		return r.replacementReply
	}
	return reply
}

// GetState returns the connection state that the source has confirmed. The caller must not modify it.
func (c *Conn) GetState() *SessionState { return &c.state }

// IsAuthRequired reports whether the source has asked for credentials that the client has not given yet.
func (c *Conn) IsAuthRequired() bool { return c.hasHandshakeReply && !c.state.IsAuthenticated }

// IsInTransaction reports whether the client has an open MULTI or WATCH.
func (c *Conn) IsInTransaction() bool { return c.isInMulti || c.state.IsWatching }

// IsInMulti reports whether the client's next command is part of a transaction.
func (c *Conn) IsInMulti() bool { return c.isInMulti }

// SelectProtocol sends a HELLO whose reply the client does not get. The client must be authenticated and idle.
func (c *Conn) SelectProtocol(protocol resp.Protocol) {
	c.state.protocol = protocol
	c.sendInternal(resp.Command("HELLO", strconv.Itoa(int(protocol))))
}

// TryCredentials sends an AUTH whose reply the client does not get, and calls done with nil or the error reply. If the source
// accepts the credentials, the connection is authenticated with them. The client must be idle.
func (c *Conn) TryCredentials(credentials [][]byte, done func(failure []byte)) {
	var auth resp.Request
	auth.Index(resp.AppendArgs(nil, append([][]byte{[]byte("AUTH")}, credentials...)))
	c.sendRequest(&request{isInternal: true, isMuted: true, onReply: func(reply []byte) {
		if resp.IsError(reply) {
			done(bytes.Clone(reply))
			return
		}
		c.state.Credentials, c.state.IsAuthenticated = auth.Args[1:], true
		done(nil)
	}}, auth.Frame)
}

// IsBlocked reports whether a blocking command is in flight, which could still pop an element.
func (c *Conn) IsBlocked() bool {
	return len(c.requests) > c.heldCount && c.requests[len(c.requests)-1].isBlocking
}

// WouldBlock reports whether command, which may be nil, is a blocking command when it is sent next.
func (c *Conn) WouldBlock(command *commands.Command, args [][]byte) bool {
	if command == nil || command.Class != commands.Blocking || c.isInMulti {
		return false
	}
	_, mayBlock := command.FindTimeout(args)
	return mayBlock
}

// isExclusive reports whether command changes the connection or may block it, and so must be the only one in flight.
// So must MULTI: if the fence rejected it and then ended, the commands behind it would run outside a transaction.
// CLIENT CACHING precedes every cached read, and may be repeated, so it is pipelined. RESET runs at once even in a transaction.
// The EXEC after a SELECT changes the connection too.
func (c *Conn) isExclusive(command *commands.Command, args [][]byte) bool {
	return c.WouldBlock(command, args) || command != nil && (command.Name == "reset" || command.Name == "exec" && c.hasQueuedSelect) ||
		command != nil && !c.isInMulti && command.Name != "client|caching" && (changesConnection(command) || command.Name == "multi" || isWait(command))
}

func changesConnection(command *commands.Command) bool {
	return command.Class == commands.Subscribe || command.Class == commands.Connection && command.Name != "ping"
}

// MustWait reports whether command cannot be sent before the pending commands have finished.
func (c *Conn) MustWait(command *commands.Command, args [][]byte) bool {
	return c.heldCount > 0 || c.isRestoring || c.isUnblocking || c.isHalfClosed || c.lossError != nil || !c.gateway.IsActive() ||
		c.isOnReplacedPrimary() || len(c.requests) > 0 && c.isExclusive(command, args)
}

// SendCommand sends a copy of parsed. command is nil if the source is going to reject it, and script
// is the script whose body it carries, if any. If isExclusive is set, the next command must wait for the reply.
func (c *Conn) SendCommand(command *commands.Command, parsed *resp.Request, script *scripts.Script) (isExclusive bool) {
	copied := resp.Request{Args: make([][]byte, 0, len(parsed.Args))}
	copied.Index(slices.Clone(parsed.Frame))
	r := requestPool.Get().(*request)
	r.command, r.frame, r.args, r.script, r.isBlocking = command, copied.Frame, copied.Args, script, c.WouldBlock(command, parsed.Args)
	isExclusive, frame := c.isExclusive(command, parsed.Args), r.frame
	if command != nil {
		isInMulti := c.isInMulti
		if frame = c.prepareCommand(r); c.interceptors != nil && !bytes.Equal(frame, unknownFrame) {
			frame = c.runInterceptors(r, frame, isInMulti)
		}
	} else {
		c.observeUnknownCommand(r)
	}
	r.isMuted = c.client.GetAttributes().CountCommand() && (command == nil || command.Class != commands.Subscribe)
	c.sendRequest(r, frame)
	for _, afterSend := range r.afterSend {
		afterSend()
	}
	return isExclusive
}

// prepareCommand tracks the effect of r on the connection, and returns the frame to send for it.
func (c *Conn) prepareCommand(r *request) []byte {
	switch name, reservedKeyError := r.command.Name, keymap.CheckReservedKeys(r.command, r.args); {
	case r.command.Class == commands.Refused:
		r.replacementReply = resp.Error(r.command.FormatRefusal())
		return unknownFrame
	case reservedKeyError != "": // even in a namespace, since the source stores clients' own names
		r.replacementReply = resp.Error(reservedKeyError)
		return unknownFrame
	case name == "reset":
		c.isInMulti, c.isWatchBroken = false, false
		c.client.GetAttributes().EnableReplies()
	case c.isInMulti && changesConnection(r.command) && name != "quit" && name != "select" && name != "client|caching":
		r.replacementReply = resp.Error(r.command.FormatMultiRefusal())
		return unknownFrame
	case name == "client|reply":
		r.replacementReply = c.client.GetAttributes().SetReplyMode(r.args)
		return replyOnFrame // so that replies can still be counted
	case name == "client|tracking" && c.state.IsAuthenticated: // the cluster must be able to take the settings over
		if _, r.replacementReply = c.state.parseTracking(r.args); r.replacementReply != nil {
			return unknownFrame
		}
		return c.gateway.options.ids.translateIDs(r)
	case name == "hello", strings.HasPrefix(name, "client|") && name != "client|caching":
		return c.gateway.options.ids.translateIDs(r)
	case name == "scan", cursor.IsCollectionScan(name):
		return c.restartForeignScan(r)
	case name == "multi":
		c.isInMulti, c.hasQueuedSelect = true, c.isInMulti && c.hasQueuedSelect
	case name == "select":
		c.hasQueuedSelect = c.isInMulti
	case name == "exec" && c.isInMulti && c.isWatchBroken:
		c.isInMulti, c.isWatchBroken, r.replacementReply = false, false, c.state.GetProtocol().NullArray()
		return discardFrame
	case c.isInMulti && (name == "exec" || name == "discard"), !c.isInMulti && name == "unwatch":
		c.isInMulti, c.isWatchBroken = false, false
	case r.command.Class == commands.Subscribe:
		r.extraReplyCount = c.state.countConfirmations(r) - 1
	}
	return r.frame
}

// SendError writes an error reply to the client after the replies to its pending commands.
func (c *Conn) SendError(reply []byte) {
	c.sendRequest(&request{replacementReply: reply}, unknownFrame)
}

// sendHandshake sends the lent credentials, if any, and a PING whose reply shows whether the source needs more.
func (c *Conn) sendHandshake() {
	if lent := c.gateway.getLentCredentials(); lent != nil {
		auth, _ := formatAuth(lent)
		c.sendInternal(auth)
	}
	c.requestID()
	c.sendInternal(resp.PingFrame)
}

// requestID asks for the connection's ID on the source, unless it is known. Every authenticated user may send HELLO, but
// Redis 5 lacks it.
func (c *Conn) requestID() {
	if c.sourceID != 0 {
		return
	}
	c.sendRequest(&request{isInternal: true, isMuted: true, onReply: func(reply []byte) {
		if !resp.HasCode(reply, "ERR") {
			c.recordInternalReply(reply)
		} else if c.lossError == nil {
			c.sendInternal(clientIDFrame)
		}
	}}, resp.Command("HELLO", strconv.Itoa(int(c.state.GetProtocol()))))
}

// recordInternalReply applies the source's reply to a command that the proxy has sent for itself.
func (c *Conn) recordInternalReply(reply []byte) {
	c.recordOrigin()
	c.recordID(reply)
	if !resp.HasCode(reply, "ERR") { // a server rejects an unknown command before it checks authentication
		c.state.IsAuthenticated = !resp.IsAuthFailure(reply)
	}
}

// recordOrigin follows each internal reply. The local address is unknown until the dial has finished.
func (c *Conn) recordOrigin() {
	if !c.hasHandshakeReply {
		c.hasHandshakeReply = true
		c.origin = &connOrigin{localAddress: c.socket.LocalAddr(), clientAddress: c.client.GetRemoteAddress(), openedAt: time.Now()}
		c.gateway.options.origins.recordOpen(c.origin)
	}
}

func (c *Conn) sendInternal(frame []byte) {
	c.sendRequest(&request{isInternal: true, isMuted: true}, frame)
}

func (c *Conn) sendRequest(r *request, frame []byte) {
	r.sentAt, c.requests = c.gateway.options.Scheduler.Now(), append(c.requests, r)
	c.client.AddPending(1)
	c.requestBytes += len(r.frame)
	c.socket.WriteOwned(frame)
	if !c.isDirty {
		c.isDirty = true
		c.gateway.dirtyConns.Push(c)
	}
}

func (c *Conn) flushSocket() {
	c.isDirty = false
	c.socket.Flush()
}

// Received implements netloop.Handler.
func (c *Conn) Received(data []byte) {
	readSize := len(data)
	switch {
	case c.isClosed || c.lossError != nil:
		return
	case c.deferredAt != 0, c.heldCount < len(c.requests) && c.gateway.MustDeferReplies():
		c.deferReplies(data)
		return
	}
	for data = c.input.Join(data); len(data) > 0 && !c.isClosed; {
		size, err := c.scanner.Scan(data)
		if err != nil {
			c.failRequests(err)
		}
		if size == 0 {
			break
		}
		if !c.state.isMessage(data[:size]) && c.mustReadReplicaCount(data[:size]) {
			c.pauseReplies()
			break
		}
		c.handleReply(data[:size])
		data = data[size:]
	}
	if !c.isClosed {
		c.gateway.options.Memory.RetainReplyInput(&c.input, data)
	}
	c.client.HandleSourceInput(readSize)
}

// GrowInput is memory.Account.GrowReplyBuffer for the source's incomplete reply.
func (c *Conn) GrowInput() memory.Grant {
	return c.gateway.options.Memory.GrowReplyBuffer(&c.input, c.scanner.MinSize(), func() bool { return true })
}

// HasMemoryPrivilege is memory.Budget.HasPrivilege for the source's incomplete reply.
func (c *Conn) HasMemoryPrivilege() bool { return c.gateway.options.Memory.HasPrivilege(&c.input) }

// PauseInput stops or resumes reading from the source.
func (c *Conn) PauseInput(isPaused bool) {
	c.isInputPaused = isPaused
	c.socket.PauseInput(isPaused || c.deferredAt != 0)
}

// GetMemoryUsage returns the size of the pending commands and of the replies that are not written yet.
func (c *Conn) GetMemoryUsage() int { return c.requestBytes + c.input.Cap() }

// handleReply passes on a message or a reply, or holds the reply back if the fence may have caused it.
func (c *Conn) handleReply(reply []byte) {
	if c.heldCount == len(c.requests) || c.state.isMessage(reply) {
		c.handleMessage(reply)
		return
	}
	r := c.requests[c.heldCount]
	if r.extraReplyCount > 0 && !resp.IsError(reply) {
		r.extraReplyCount, c.state.mayReceiveMessages = r.extraReplyCount-1, true
		c.client.DeliverMessage(reply)
		return
	}
	if c.heldCount == 0 {
		if reply = c.limitReplicaCounts(r, reply); reply == nil {
			return
		}
	}
	switch reply = r.filterReply(reply); {
	case r.wasWithdrawn(reply):
		c.requeueBlockedRequest()
	case c.heldCount == 0 && (r.isInternal || !r.mayBeFenceError(reply)):
		c.completeFirstRequest(reply)
	default:
		r.heldReply, c.heldCount = bytes.Clone(reply), c.heldCount+1
		c.requestBytes += len(reply)
	}
	c.checkCutover()
}

// handleMessage passes on a frame that is no reply. An invalidation waits for the replies that are held.
func (c *Conn) handleMessage(message []byte) {
	if c.heldCount == 0 || !isTrackingPush(message) {
		c.client.DeliverMessage(message)
		return
	}
	r := c.requests[c.heldCount-1]
	r.heldPushes, c.requestBytes = append(r.heldPushes, message...), c.requestBytes+len(message)
}

// deliverHeldPushes writes the messages that have waited for the reply to r.
func (c *Conn) deliverHeldPushes(r *request) {
	if r.heldPushes != nil {
		c.client.DeliverMessage(r.heldPushes)
	}
}

// completeFirstRequest records the effect of the oldest command, and writes its reply.
func (c *Conn) completeFirstRequest(reply []byte) {
	r, options := c.requests[0], &c.gateway.options
	c.requests[0], c.requests = nil, c.requests[1:]
	c.requestBytes -= len(r.frame) + len(r.heldReply) + len(r.heldPushes)
	switch {
	case r.onReply != nil:
		r.onReply(reply)
	case r.isInternal:
		c.recordInternalReply(reply)
	default:
		c.recordReply(r, reply)
	}
	if reply = r.getClientReply(reply); r.command != nil {
		if r.command.Name == "slowlog|get" || r.command.Name == "commandlog|get" {
			reply = options.origins.restoreClientAddresses(reply)
		}
		options.Counters.Command(r.command.ID).Observe(options.Scheduler.Now()-r.sentAt, resp.IsError(reply))
		c.client.ObserveSourceReply(r.command, r.args, reply, options.Scheduler.Now()-r.sentAt)
	}
	if r.isMuted {
		reply = nil
	}
	c.client.WriteReply(reply)
	c.deliverHeldPushes(r)
	r.returnToPool()
}
