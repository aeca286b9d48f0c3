package move

import (
	"slices"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// KeyFilter reports whether a stored key in the nodes' database is of interest.
type KeyFilter func(storedKey []byte, database int) bool

// AwaitMoves waits until the moves that have already begun, from or to a key that matches, have ended. It is for a flush
// that does not delete their temporary keys together with their records. It returns false at the deadline of t. An index
// key that cannot be read is skipped.
func AwaitMoves(t *task.Task, session task.Session, matches KeyFilter) (haveEnded bool) {
	haveEnded = true
	task.ForkEach(t, recordstore.MoveIndexKeys, func(t *task.Task, _ int, indexKey string) {
		if !awaitListedMoves(t, session, indexKey, matches) {
			haveEnded = false
		}
	})
	return haveEnded
}

func awaitListedMoves(t *task.Task, session task.Session, indexKey string, matches KeyFilter) (haveEnded bool) {
	queryIndex := func(command ...string) []byte {
		request := task.Request{Session: session, Frame: resp.Command(command...), Deadline: t.Now() + recordstore.Timeout}
		return t.Send(request, task.KeyTarget([]byte(indexKey))).Reply
	}
	listing := queryIndex("HKEYS", indexKey)
	if resp.IsError(listing) {
		return true
	}
	pendingIDs := redisclient.ParseStrings(listing)
	for len(pendingIDs) > 0 && !t.IsExpired() {
		if reply := queryIndex(append([]string{"HMGET", indexKey}, pendingIDs...)...); !resp.IsError(reply) {
			records, index := resp.Elements(reply), -1
			pendingIDs = slices.DeleteFunc(pendingIDs, func(id string) bool {
				index++
				r, err := decodeRecord(id, resp.Text(records[index])) // which fails for a removed record
				return err != nil || !matches(r.Source.Key, r.Source.Database) && !matches(r.Destination.Key, r.Destination.Database)
			})
		}
		if len(pendingIDs) > 0 {
			t.Sleep(task.PollInterval)
		}
	}
	return len(pendingIDs) == 0
}
