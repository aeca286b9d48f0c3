// Package namespace keeps the keyspaces of namespaces apart. In a namespace, it serves the whole-keyspace commands
// at a cost that follows the namespace's size, in steps that each occupy a node briefly. Outside, it counts, finds and
// deletes only the keys that belong to no namespace.
package namespace

import (
	"strconv"

	"github.com/slotwise/slotwise/internal/databases"
	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// Worker is the event loop that the commands run on.
type Worker interface {
	// GetControlSession returns the session of the control user.
	GetControlSession() task.Session
	// UseDatabase calls use with the session that differs from session only in its database.
	UseDatabase(session task.Session, database int, use func(task.Session))
	// RecordWrite makes the next WAIT of t's client cover what it has written over conn.
	RecordWrite(t *task.Task, conn task.Conn)
}

// Registry is the proxy's part of the cluster's record of namespaces. See namespaces.Watcher.
type Registry interface {
	Register(database int, done func())
	ResolveRecord(text string, markers []string) (namespaces.Record, error)
	GetLatestRecord() namespaces.Record
	GetRecentMarkers() []string
	GetDatabases() *databases.Registry
}

// Keyspace is one worker's view of the namespaces. Only that worker's event loop uses it.
type Keyspace struct {
	worker   Worker
	registry Registry
	mapping  *slots.Naming

	// hasRegistered: the wait for the first registration has ended. registeredDatabases has the listed databases for
	// which it has.
	hasRegistered       bool
	registeredDatabases map[int]bool
	// measurements has the statistics of large databases, by tag, and measurementRuns the latest run for each.
	measurements    map[string]*measurement
	measurementRuns map[measurementScope]*measurementRun
}

// New returns the keyspace of a proxy with mapping, which may be nil. A nil registry has no namespaces.
func New(worker Worker, registry Registry, mapping *slots.Naming) *Keyspace {
	return &Keyspace{
		worker: worker, registry: registry, mapping: mapping, hasRegistered: registry == nil,
		registeredDatabases: map[int]bool{}, measurements: map[string]*measurement{}, measurementRuns: map[measurementScope]*measurementRun{},
	}
}

// GetDatabases returns the registry of emulated databases, which may be nil. After ReadRecord it has every one that is in use.
func (k *Keyspace) GetDatabases() *databases.Registry {
	if k.registry == nil {
		return nil
	}
	return k.registry.GetDatabases()
}

// IsRegistered reports whether a client may use database of the proxy's namespace without AwaitRegistration.
func (k *Keyspace) IsRegistered(database int) bool {
	// One database beyond the limit marks the entry as overflowed, and further ones change nothing.
	return k.hasRegistered && (database < namespaces.ImplicitDatabaseCount || k.registry == nil ||
		k.registeredDatabases[database] || len(k.registeredDatabases) > namespaces.MaxListedDatabases)
}

// AwaitRegistration waits, for a bounded time, until database of the proxy's namespace is in the record.
func (k *Keyspace) AwaitRegistration(t *task.Task, database int) {
	t.Await(func(done func()) { k.registry.Register(database, done) })
	if k.hasRegistered = true; !k.IsRegistered(database) {
		k.registeredDatabases[database] = true
	}
}

var readRecordFrame = resp.Command("GETRANGE", recordstore.NamespacesKey, "0", strconv.Itoa(namespaces.MaxRecordBytes))

// ReadRecord reads the record of namespaces from its node, so that it has every namespace that is in use. With an error
// reply, it returns the namespaces that the proxy has seen before.
func (k *Keyspace) ReadRecord(t *task.Task) (record namespaces.Record, failure []byte) {
	if k.registry == nil {
		return record, nil
	}
	var markers []string
	awaitMarkers := t.Fork(func(t *task.Task) { markers, failure = k.readMarkers(t) })
	target := task.KeyTarget([]byte(recordstore.NamespacesKey))
	reply := t.Send(task.Request{Session: k.worker.GetControlSession(), Frame: readRecordFrame}, target).Reply
	if redisclient.IsDeniedReply(reply) {
		k.worker.UseDatabase(t.Session, 0, func(session task.Session) {
			reply = t.Send(task.Request{Session: session, Frame: readRecordFrame}, target).Reply
		})
	}
	awaitMarkers()
	text := string(resp.Text(reply))
	switch {
	case resp.HasCode(reply, "WRONGTYPE"):
		text = recordstore.WrongType
	case redisclient.IsDeniedReply(reply):
		text, failure = "", resp.Errorf("ERR not run: '%s' must know the cluster's namespaces, and the control user needs ASKING, and GETRANGE on %s, for that (%s)",
			t.Command.Name, recordstore.NamespacesKey, resp.DescribeError(reply))
	case resp.IsError(reply):
		text, failure = "", reply
	}
	record, err := k.registry.ResolveRecord(text, markers)
	if err != nil {
		failure = resp.Error("ERR not run: " + err.Error())
	}
	return record, failure
}

// IsHidden reports whether storedKey belongs to a namespace of record, and so not to the keyspace of this proxy, which
// has none. A key that one of the proxy's key rules has renamed is its own, even if a namespace has the same tag.
func (k *Keyspace) IsHidden(record namespaces.Record, storedKey []byte) bool {
	if !record.ContainsKey(storedKey) {
		return false
	}
	name, _, ok := k.mapping.ClientName(storedKey)
	return !ok || len(name) == len(storedKey)
}

// IsHiddenByLatestRecord is IsHidden for the record as of the latest poll. It is false in a namespace.
func (k *Keyspace) IsHiddenByLatestRecord(storedKey []byte) bool {
	return k.registry != nil && k.mapping.Namespace() == "" && k.IsHidden(k.registry.GetLatestRecord(), storedKey)
}

// HasNamespaces reports whether the record as of the latest poll has a namespace.
func (k *Keyspace) HasNamespaces() bool {
	return k.registry != nil && len(k.registry.GetLatestRecord().Entries) > 0
}

// IsHiddenName is IsHidden for a client name.
func (k *Keyspace) IsHiddenName(record namespaces.Record, name []byte) bool {
	if !record.ContainsKey(name) {
		return false
	}
	prefix, _ := k.mapping.AppendPrefix(nil, name, 0)
	return len(prefix) == 0
}

// isPlain reports whether storedKey is neither a namespace's nor reserved.
func (k *Keyspace) isPlain(record namespaces.Record, storedKey []byte) bool {
	return !k.IsHidden(record, storedKey) && !recordstore.IsReserved(storedKey)
}

// CheckFlush returns the error reply for t's FLUSHDB or FLUSHALL if it is invalid or its user may not send it.
func CheckFlush(t *task.Task) (failure []byte) {
	// A node checks the user's permission before its own state and before the syntax.
	replies, wasAnswered := t.SendToAny(t.Session, resp.Command(t.Command.Name, "no", "option"))
	if !wasAnswered || redisclient.IsDeniedReply(replies[0]) || resp.IsAuthFailure(replies[0]) {
		return replies[0]
	}
	if len(t.Args) > 2 || len(t.Args) == 2 && !resp.IsKeyword(t.Args[1], "sync") && !resp.IsKeyword(t.Args[1], "async") {
		return resp.Error(resp.SyntaxErrorText)
	}
	return nil
}
