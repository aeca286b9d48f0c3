package snapshot

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// operation plans the reads of a command and derives its result, without I/O. An attempt consists of Begin, Continue
// until that returns no queries, and buildResult. Whatever a key contributes to the result must come from the latest
// round that has queried it. The methods may run on any one goroutine at a time.
type operation interface {
	Begin() []compute.Query
	// Continue takes a reply to each query of the previous round.
	Continue(replies [][]byte) []compute.Query
	GetCost() compute.Cost
	buildResult() result
}

// command is a parsed client command.
type command struct {
	operation operation
	// sources are distinct, and may include the destination.
	sources [][]byte
	// destination is nil for a read.
	destination *destination
	// isFirstRoundAdvisory: the first round only measures the sources, and a second always follows.
	isFirstRoundAdvisory bool
	// usesOneReplyPerKey: the result does not depend on two queries of one key having run at the same instant.
	usesOneReplyPerKey bool
	// acceptsErrors: Continue takes ERR replies too, and not only WRONGTYPE.
	acceptsErrors bool
	// discoversKeys: queries may name keys that are not in sources.
	discoversKeys bool
	// isAuthorized: the handler has checked the user's permissions, because a node might run the Executor's probe.
	isAuthorized bool
	// busyDestinationFallback, if set, has the same keys and effect, and does not read the destination.
	busyDestinationFallback *command
}

// destination is the key that a command writes.
//
// A result is built under temporaryKey, from which a command with the name of the client's own stores it. Expiry,
// encoding, keyspace events and the waking of blocked clients are thus the server's. temporaryKey exists only inside
// one transaction. It is a guard key, so clients can neither name it nor receive its events.
type destination struct {
	key, temporaryKey []byte
	// sessions, if set, replace those of the client's database.
	sessions *sessionPair
	// allowsRename: the node is known to publish no keyspace event for RENAME.
	allowsRename bool
}

// sessionPair has the sessions of the client's user and of the control user in one database.
type sessionPair struct{ client, control task.Session }

func newDestination(key []byte) *destination {
	// The infix keeps the name apart from the guard key of key itself.
	bulk := scriptcall.AppendGuardKey(nil, slices.Concat(key, []byte(":result")), slots.Of(key))
	return &destination{key: key, temporaryKey: resp.Text(bulk)}
}

func (d *destination) hasKey(key []byte) bool { return bytes.Equal(key, d.key) }

// formatTemporaryKey returns a name like temporaryKey, which differs for each index.
func (d *destination) formatTemporaryKey(index int) []byte {
	return fmt.Appendf(nil, "%s:%d%s", bytes.TrimSuffix(d.temporaryKey, []byte(recordstore.GuardSuffix)), index, recordstore.GuardSuffix)
}

// result is the outcome of an operation.
type result struct {
	// reply is for the client. If it is nil, that of the write's storing command is.
	reply []byte
	// write is nil if the destination stays as it is.
	write *transaction
}

func formatCommand(name string, args ...[]byte) []byte { return appendCommand(nil, name, args...) }

func appendCommand(b []byte, name string, args ...[]byte) []byte {
	b = resp.AppendBulk(resp.AppendHeader(b, '*', 1+len(args)), []byte(name))
	for _, arg := range args {
		b = resp.AppendBulk(b, arg)
	}
	return b
}
