package task

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
)

// PipelineResult is the outcome of SendPipeline. If all its fields are nil, the caller may try again.
type PipelineResult struct {
	// Replies has the reply to each command, which came over Conn.
	Replies [][]byte
	Conn    Conn
	// Failure is an error reply of the proxy's.
	Failure []byte
}

// SendPipeline makes one attempt to send frames, each one command, to the primary n, which may be nil. The attempt
// ends when n is no longer a usable primary or the connection closes. If that happens in flight and atMostOnce is
// set, the result is a Failure.
func (t *Task) SendPipeline(session Session, n *routing.Node, atMostOnce bool, frames ...[]byte) PipelineResult {
	var attempt *exchange
	for ; ; t.Pause(min(t.GetDeadline(), t.Now()+PollInterval)) {
		isInDoubt := attempt != nil && atMostOnce
		switch {
		case attempt != nil && attempt.isDone && !attempt.isLost:
			return PipelineResult{Replies: attempt.replies, Conn: attempt.conn}
		case isInDoubt && attempt.isLost:
			return PipelineResult{Failure: t.Routing.ReportUnknownOutcome(n, attempt.connError)}
		case isInDoubt && t.IsExpired():
			return PipelineResult{Failure: resp.Error("ERR outcome unknown: node " + n.Address + " did not answer in time")}
		case t.IsExpired():
			return PipelineResult{Failure: t.Routing.FormatTimeout(n, nil)}
		case isInDoubt:
		case attempt != nil && attempt.isLost, !n.IsUsable() || !n.IsPrimary:
			t.Routing.Discovery.Refresh("")
			return PipelineResult{}
		case attempt == nil:
			if t.Client != nil && !t.isCommitted {
				if failure := t.Client.CheckAbandoned(t.Command, n, nil); failure != nil {
					return PipelineResult{Failure: failure}
				}
			}
			conn, failure := t.getConn(session, n)
			if failure != nil {
				return PipelineResult{Failure: failure}
			} else if conn != nil {
				attempt = t.startExchange(conn, frames...)
			}
		}
	}
}
