package passthrough

import (
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
)

// Interceptor observes or changes the commands of one Conn. It is called on the Conn's event loop, and must not block.
type Interceptor interface {
	// InterceptCommand is called before each valid client command is sent, also when it is queued in a transaction or sent
	// again after a fence. It is not called if the proxy or an earlier Interceptor has rejected the command.
	InterceptCommand(call *Call) Action
}

// UnknownCommandInterceptor is an Interceptor that also observes the commands that the proxy does not know, which the source may run.
type UnknownCommandInterceptor interface {
	// InterceptUnknownCommand is like InterceptCommand. Only the result's OnReply is used.
	InterceptUnknownCommand(args [][]byte, isInMulti bool) Action
}

// ConnObserver is an Interceptor that also follows the connection itself.
type ConnObserver interface {
	// HandleID is given the connection's ID on the source, once that is known.
	HandleID(id int64)
	// HandleClose is called once, after the last Action.OnReply. A new connection of the same client has new interceptors.
	HandleClose()
}

// InterceptorFactory returns the Interceptor for a new Conn, or nil. All event loops call it concurrently.
type InterceptorFactory func(conn *Conn) Interceptor

// Call is a client's command. It must not be modified, and is valid until the command's last Action.OnReply returns. Args may be retained.
type Call struct {
	Command *commands.Command
	Args    [][]byte
	// Script is the script whose body an EVAL or SCRIPT LOAD carries, and nil for other commands.
	Script *scripts.Script
	// IsInMulti: the command follows a MULTI. It is set for the EXEC or DISCARD too.
	IsInMulti bool
}

// Action is an Interceptor's decision. The zero value sends the command unchanged.
type Action struct {
	// ErrorText, if not empty, rejects the command, and aborts an open transaction.
	ErrorText string
	// Frame, if not nil, is sent instead of the command. It must have exactly one reply.
	Frame []byte
	// AfterSend, if not nil, is called right after the command has been queued for the source.
	AfterSend func()
	// OnReply, if not nil, is called once, in the order of the commands, as soon as the source's reply has been read. That is before
	// the client gets it and before a hold is acknowledged. It returns the reply to use, and must not retain reply. If the
	// connection ends first, the command may have run: reply is then nil, and the result is ignored.
	OnReply func(reply []byte) []byte
}

// GetCommandTable returns the commands that the proxy knows.
func (c *Conn) GetCommandTable() *commands.Table { return c.gateway.options.GetCommandTable() }

func (c *Conn) createInterceptors() {
	for _, create := range c.gateway.options.Interceptors {
		if interceptor := create(c); interceptor != nil {
			c.interceptors = append(c.interceptors, interceptor)
		}
	}
}

// runInterceptors passes r to the interceptors, and returns the frame to send instead of frame.
func (c *Conn) runInterceptors(r *request, frame []byte, isInMulti bool) []byte {
	r.call = Call{Command: r.command, Args: r.args, Script: r.script, IsInMulti: isInMulti}
	for _, interceptor := range c.interceptors {
		action := interceptor.InterceptCommand(&r.call)
		if action.OnReply != nil {
			r.replyFilters = append(r.replyFilters, action.OnReply)
		}
		if action.ErrorText != "" {
			r.replacementReply, r.extraReplyCount, c.isInMulti = resp.Error(action.ErrorText), 0, isInMulti
			return unknownFrame
		}
		if action.AfterSend != nil {
			r.afterSend = append(r.afterSend, action.AfterSend)
		}
		if action.Frame != nil {
			frame = action.Frame
		}
	}
	return frame
}

func (c *Conn) observeUnknownCommand(r *request) {
	for _, interceptor := range c.interceptors {
		if observer, ok := interceptor.(UnknownCommandInterceptor); ok {
			if onReply := observer.InterceptUnknownCommand(r.args, c.isInMulti).OnReply; onReply != nil {
				r.replyFilters = append(r.replyFilters, onReply)
			}
		}
	}
}

func (c *Conn) notifyObservers(notify func(ConnObserver)) {
	for _, interceptor := range c.interceptors {
		if observer, ok := interceptor.(ConnObserver); ok {
			notify(observer)
		}
	}
}

// filterReply passes reply, which is nil if the connection has ended, to each Action.OnReply of r, last first.
func (r *request) filterReply(reply []byte) []byte {
	filters := r.replyFilters
	r.replyFilters = filters[:0]
	for _, filter := range slices.Backward(filters) {
		if filtered := filter(reply); reply != nil {
			reply = filtered
		}
	}
	clear(filters)
	return reply
}
