// Package tracking implements CLIENT TRACKING for the clients of one worker. A Feed has the nodes report changed keys, a Group
// maps those keys to the clients that must be told, and an Outbox orders a client's invalidations behind its replies.
package tracking

import "github.com/slotwise/slotwise/internal/resp"

// ParseInvalidation returns the stored keys that a node's push names, which point into push. isFlush is set instead if all keys
// are invalid. Neither is set for any other kind of push.
func ParseInvalidation(push []byte) (storedKeys [][]byte, isFlush bool) {
	fields := resp.Elements(push)
	if len(fields) != 2 || string(resp.Text(fields[0])) != "invalidate" {
		return nil, false
	}
	if resp.IsNull(fields[1]) {
		return nil, true
	}
	return resp.Texts(fields[1]), false
}
