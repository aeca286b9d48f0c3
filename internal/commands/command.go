// Package commands describes each command's arity, keys and routing class.
//
// Arity and keys are facts that a server reports; the class is Slotwise's own decision. Builtin is the table to use
// until FromServer has read a server's.
package commands

import "sync"

// Flag is a set of properties of a command.
type Flag uint16

// The properties of a command. Those up to Module are the server's own flags.
const (
	Write    Flag = 1 << iota // may change data
	ReadOnly                  // reads data and changes none
	NoScript                  // not allowed in scripts
	NoMulti                   // not allowed in transactions
	NoAuth                    // allowed before authentication
	Admin                     // administers the server
	MayBlock                  // may block before it replies
	Module                    // comes from a module

	// Channels marks a command whose "keys" are shard channels: it is routed by them, but they are never renamed.
	Channels
	// PartialKeys marks a command that may have keys beyond those that Keys finds. It can be routed, since the server
	// checks the rest, but not renamed.
	PartialKeys
	// HiddenKeys marks a command with keys that Keys finds but the server does not, so the server neither checks their
	// slots nor redirects for them.
	HiddenKeys
	// SingleShard marks a gathering command of a module that never involves the other shards.
	SingleShard
	// Disabled marks a script command that the server's configuration has removed or renamed.
	Disabled
)

// flagNames maps the flag names of COMMAND to flags. The last two occur only in builtin.txt.
var flagNames = map[string]Flag{
	"write": Write, "readonly": ReadOnly, "noscript": NoScript, "no_multi": NoMulti,
	"no_auth": NoAuth, "admin": Admin, "blocking": MayBlock, "module": Module,
	"channels": Channels, "partial_keys": PartialKeys,
}

// Notification says how a command signals other clients, which then expect to see the sender's earlier writes.
type Notification uint8

// The kinds of notification, ordered by how many kinds of earlier write must complete first.
const (
	NoNotification Notification = iota
	Push                        // adds an element that a consumer may be waiting for
	PushWithWrite               // a push that also changes other data
	Publish                     // sends a message to subscribers
)

var notifications = map[string]Notification{
	"lpush": Push, "rpush": Push, "lpushx": Push, "rpushx": Push, "xadd": Push, "zadd": Push,
	"lmove": PushWithWrite, "rpoplpush": PushWithWrite,
	"publish": Publish, "spublish": Publish,
}

// Command describes a command or a subcommand. It belongs to a Table and must not be changed.
type Command struct {
	// ID is small and dense, and a name keeps it in every table for the life of the process. A later table may bring
	// higher IDs.
	ID int
	// Name is in lower case; a subcommand's looks like "script|load".
	Name string
	// Arity counts the arguments, names included. -n means at least n.
	Arity int
	Class Class
	// Reason says why a Refused command is refused, and the remedy if there is one. It is a sentence fragment.
	Reason string
	Flags  Flag
	// Notification says how the command signals other clients.
	Notification Notification

	reportedName string // the name in the case that the server's errors use
	specs        []KeySpec
	finder       Finder
	singleKey    int
	subcommands  *nameIndex // nil unless the command is a container, such as SCRIPT
}

// Has reports whether the command has any of the given flags.
func (c *Command) Has(flags Flag) bool { return c.Flags&flags != 0 }

// AcceptsCount reports whether argc arguments, names included, fit the arity.
func (c *Command) AcceptsCount(argc int) bool {
	return argc == c.Arity || c.Arity < 0 && argc >= -c.Arity
}

// getMinArgCount returns the lowest count that AcceptsCount accepts.
func (c *Command) getMinArgCount() int { return max(c.Arity, -c.Arity) }

// idRegistry assigns an ID to every command name in any table of this process.
var idRegistry = struct {
	sync.RWMutex
	ids   map[string]int
	names []string
}{ids: map[string]int{}}

func getOrAssignID(name string) int {
	idRegistry.Lock()
	defer idRegistry.Unlock()
	id, known := idRegistry.ids[name]
	if !known {
		id = len(idRegistry.names)
		idRegistry.ids[name] = id
		idRegistry.names = append(idRegistry.names, name)
	}
	return id
}

// NameOf returns the name of the command with that ID, or "" if there is none. Any goroutine may call it.
func NameOf(id int) string {
	idRegistry.RLock()
	defer idRegistry.RUnlock()
	if id < 0 || id >= len(idRegistry.names) {
		return ""
	}
	return idRegistry.names[id]
}
