package snapshot

import (
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
	"github.com/slotwise/slotwise/proxy/task"
)

var zeroReply = resp.Integer(0)

// copyOperation is COPY, for a value of any type. The source is read with DUMP, and restored as the temporary key.
type copyOperation struct {
	source      []byte
	destination *destination
	isReplacing bool
	// isMeasured: the first round has been answered. replies are those of the second, or nil if the destination exists.
	isMeasured bool
	replies    [][]byte
}

func (s *Server) serveCopy(e *crossslot.Executor) (reply []byte) {
	op := &copyOperation{source: e.Args[1], destination: newDestination(e.Args[2])}
	c := &command{operation: op, sources: e.Args[1:2], destination: op.destination, isFirstRoundAdvisory: true, acceptsErrors: true}
	database, isValid := op.parseOptions(e.Args[3:])
	switch {
	case !isValid:
		// A node words the error. It has no key to copy.
		temporaryKey := op.destination.temporaryKey
		frame := formatCommand("COPY", slices.Concat([][]byte{temporaryKey, temporaryKey}, e.Args[3:])...)
		return s.serveCommand(e, nil, e.SendStep(task.Request{Frame: frame}, task.KeyTarget(temporaryKey)).Reply)
	case database < 0:
		return s.serveCommand(e, c, nil)
	}
	s.Worker.UseDatabase(e.Session, database, func(client task.Session) {
		s.Worker.UseDatabase(e.ControlSession, database, func(control task.Session) {
			op.destination.sessions = &sessionPair{client: client, control: control}
			reply = s.serveCommand(e, c, nil)
		})
	})
	return reply
}

// parseOptions returns the nodes' database of the destination, or -1 if that is the source's.
func (op *copyOperation) parseOptions(options [][]byte) (database int, isValid bool) {
	database = -1
	for i := 0; i < len(options); i++ {
		switch {
		case compute.IsOption(options[i], "replace"):
			op.isReplacing = true
		case compute.IsOption(options[i], "db") && i+1 < len(options):
			i++
			index, isInteger := resp.ParseInt(options[i])
			if database = int(index); !isInteger || index < 0 || index != int64(int32(index)) {
				return 0, false
			}
		default:
			return 0, false
		}
	}
	return database, true
}

func (op *copyOperation) Begin() []compute.Query {
	op.isMeasured, op.replies = false, nil
	queries := newSizeQueries(op.source)
	if !op.isReplacing {
		queries = append(queries, newQuery("EXISTS", op.destination.key))
	}
	return queries
}

func (op *copyOperation) Continue(replies [][]byte) []compute.Query {
	if op.isMeasured {
		op.replies = replies
		return nil
	}
	if op.isMeasured = true; !op.isReplacing && resp.Int(replies[2]) > 0 {
		return nil
	}
	return []compute.Query{newDumpQuery(op.source, replies), newQuery("PEXPIRETIME", op.source)}
}

func (op *copyOperation) GetCost() compute.Cost { return compute.Cost{Memory: sumSizes(op.replies)} }

func (op *copyOperation) buildResult() result {
	if index := slices.IndexFunc(op.replies, resp.IsError); index >= 0 {
		return result{reply: op.replies[index]}
	}
	if op.replies == nil || resp.IsNull(op.replies[0]) {
		return result{reply: zeroReply}
	}
	d, payload := op.destination, resp.Text(op.replies[0])
	tx := newStagedWrite(d, len(payload))
	tx.addCommand("RESTORE", d.temporaryKey, strconv.AppendInt(nil, max(resp.Int(op.replies[1]), 0), 10), payload, []byte("ABSTTL"))
	args := [][]byte{d.temporaryKey, d.key}
	if op.isReplacing {
		args = append(args, []byte("REPLACE"))
	}
	return result{write: tx.finishStagedWrite(d, "COPY", args...)}
}
