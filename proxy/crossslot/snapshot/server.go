// Package snapshot serves the cross-slot commands that read several keys and write at most one.
//
// An attempt watches and reads the keys on dedicated connections, and then validates each connection: its node must
// still own the keys, and an empty transaction must not abort. All keys then had the values read at one instant, between
// the last WATCH and the first validation. The destination is watched too, and the write is its validation.
//
// A key that is written constantly would never pass, so it becomes the pivot: it is read after all other keys are
// watched and before they are validated, which makes its read that instant.
package snapshot

import (
	"container/list"
	"time"

	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
	"github.com/slotwise/slotwise/proxy/crossslot/keylease"
	"github.com/slotwise/slotwise/proxy/memory"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// denialLifetime is for how long a user's steps go straight to the control user after NOPERM.
	denialLifetime = 10 * time.Second
	maxDenialCount = 1024
)

// Worker is what a Server needs from the proxy's core.
type Worker interface {
	// GetHelloReply returns a node's reply to HELLO, or nil if the worker has not connected yet.
	GetHelloReply() []byte
	// AcquireKeyLease is keylease.Manager.Acquire for the user of t.
	AcquireKeyLease(t *task.Task, storedKeys [][]byte) (l *keylease.Lease, failure []byte)
	// UseDatabase calls use with the counterpart of original in a database of the nodes.
	UseDatabase(original task.Session, database int, use func(task.Session))
}

// Options are the dependencies of a Server.
type Options struct {
	Worker Worker
	Memory *memory.Budget
}

// Server has the state that the commands of one event loop share.
type Server struct {
	Options
	denials map[denialKey]denialRecord
	// connWaiters are the tasks that wait for dedicated connections, oldest first.
	connWaiters list.List
}

// denialKey identifies the steps of a command that a session's user was denied.
type denialKey struct {
	session        task.Session
	commandName    string
	role           role
	hasDestination bool
}

// denialRecord is the latest denial of a denialKey. watchDenial is that of the execution.
type denialRecord struct {
	deniedAt    time.Duration
	watchDenial []byte
}

// NewServer returns a server for the event loop of options.Worker.
func NewServer(options Options) *Server {
	return &Server{Options: options, denials: map[denialKey]denialRecord{}}
}

// GetHandlers returns the handlers, by commands.Command.Name.
func (s *Server) GetHandlers() map[string]crossslot.Handler {
	handlers := map[string]crossslot.Handler{"copy": s.serveCopy, "zrangestore": s.serveRangeStore, "sort": s.serveSort, "sort_ro": s.serveSort}
	for name := range geoSyntaxes {
		handlers[name] = s.serveGeoStore
	}
	for _, name := range compute.Commands() {
		handlers[name] = s.serveComputed
	}
	return handlers
}

// serveCommand returns the reply to c, or else to a command that could not be parsed because of failure. The denial of
// a user who may not run the command comes first.
func (s *Server) serveCommand(e *crossslot.Executor, c *command, failure []byte) []byte {
	if failure == nil && c.isAuthorized {
		return newExecution(s, e, c).runCommand()
	}
	e.StartAuthorization()
	reply := failure
	if failure == nil {
		reply = newExecution(s, e, c).runCommand()
	}
	if denial := e.Authorize(); denial != nil {
		return denial
	}
	return reply
}

func (s *Server) findDenial(key denialKey, now time.Duration) (record denialRecord, isKnown bool) {
	record, isKnown = s.denials[key]
	return record, isKnown && now-record.deniedAt < denialLifetime
}

func (s *Server) recordDenial(key denialKey, record denialRecord) {
	if len(s.denials) >= maxDenialCount {
		clear(s.denials)
	}
	s.denials[key] = record
}
