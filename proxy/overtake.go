package proxy

import (
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
)

// rejectedRequests indexes the rejected requests of a slot queue that still has later ones in flight.
type rejectedRequests struct {
	byKey        map[string][]*request
	coveringSlot []*request
}

func (s *rejectedRequests) addRequest(r *request) {
	if r.coversSlot {
		s.coveringSlot = append(s.coveringSlot, r)
		return
	}
	if s.byKey == nil {
		s.byKey = map[string][]*request{}
	}
	key := string(r.getKey())
	s.byKey[key] = append(s.byKey[key], r)
}

// failOvertaken handles a node that ran r after rejecting earlier requests. Those that
// share a key with r can no longer run in order, so they fail. That requires a node that
// changes state within a pipeline, as when a slot migration is aborted. It returns false,
// and fails nothing, if there is such a request and mayRepeat says that r can be sent again.
func (q *slotQueue) failOvertaken(r *request, mayRepeat bool) bool {
	rejected, key := &q.inFlight.rejected, string(r.getKey())
	if !r.coversSlot && len(rejected.coveringSlot)+len(rejected.byKey[key]) == 0 {
		return true
	}
	if mayRepeat {
		return false
	}
	if r.coversSlot {
		for *rejected = (rejectedRequests{}); q.head != r; {
			q.failRequest(q.head, q.head.formatOvertakenError())
		}
		return true
	}
	for _, earlier := range slices.Concat(rejected.coveringSlot, rejected.byKey[key]) {
		q.failRequest(earlier, earlier.formatOvertakenError())
	}
	rejected.coveringSlot = nil
	delete(rejected.byKey, key)
	return true
}

// formatOvertakenError returns the reply to a rejected request that can no longer run in order.
func (r *request) formatOvertakenError() []byte {
	if r.script.isFunctionMissing {
		return append([]byte(nil), r.reply...)
	}
	cause := "it was to be sent again"
	if len(r.reply) > 0 {
		cause = resp.DescribeError(r.reply)
	}
	return resp.Error("ERR not run: the node refused the command (" + cause + ") but ran a later one on the same key")
}
