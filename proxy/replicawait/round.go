package replicawait

import (
	"bytes"
	"slices"
	"strconv"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// Rounds has the WAIT commands in flight on one connection. Its zero value is empty.
type Rounds struct{ inFlight []*round }

// round is one WAIT in flight. Its reply serves every task that requests the same counts on the
// connection meanwhile, since their writes were answered before it.
type round struct {
	rounds *Rounds
	// args is the command without its timeout.
	args  [][]byte
	tasks []*task.Task
	// reply stays nil if the connection closes.
	reply              []byte
	isBlocking, isDone bool
}

// IsBlocked reports whether a WAIT may be blocking the connection, so that new requests must use another.
func (r *Rounds) IsBlocked() bool {
	return slices.ContainsFunc(r.inFlight, func(round *round) bool { return round.isBlocking })
}

// runRound waits for a round on conn with the counts in t's command, and returns it. If none is in
// flight, it sends one with the given timeout.
func runRound[C Conn](t *task.Task, conn C, timeout time.Duration) *round {
	rounds, args := conn.GetWaitRounds(), t.Args[:len(t.Args)-1]
	index := slices.IndexFunc(rounds.inFlight, func(r *round) bool { return slices.EqualFunc(r.args, args, bytes.EqualFold) })
	if index < 0 {
		r := &round{rounds: rounds, args: args, isBlocking: conn.AllowBlocking()}
		index, rounds.inFlight = len(rounds.inFlight), append(rounds.inFlight, r)
		sent := append(slices.Clone(args), strconv.AppendInt(nil, timeout.Milliseconds(), 10))
		for i := 1; i < len(sent) && !r.isBlocking; i++ {
			sent[i] = []byte("0") // a WAIT for no replicas returns their count at once
		}
		conn.Send(resp.AppendArgs(nil, sent), r)
	}
	r := rounds.inFlight[index]
	for r.tasks = append(r.tasks, t); !r.isDone; {
		t.Pause(task.Never) // the connection's silence limit bounds this
	}
	return r
}

// ReceiveReply implements task.Receiver.
func (r *round) ReceiveReply(reply []byte) bool {
	r.reply = bytes.Clone(reply)
	r.HandleConnLoss(nil)
	return true
}

// HandleConnLoss implements task.Receiver. It ends the round, and wakes its tasks.
func (r *round) HandleConnLoss(error) {
	r.isDone, r.rounds.inFlight = true, slices.DeleteFunc(r.rounds.inFlight, func(other *round) bool { return other == r })
	for _, t := range r.tasks {
		t.Wake()
	}
}
