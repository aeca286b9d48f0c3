package replicaread

import (
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// PositionFrame is the command whose reply ParsePosition reads.
var PositionFrame = resp.Command("INFO", "replication")

// Position is a point in a replication stream. Its zero value is unknown.
type Position struct {
	streamID string
	offset   int64
}

// ParsePosition returns how far a primary has written its stream, or how far a replica has applied it.
func ParsePosition(reply []byte) Position {
	if resp.IsError(reply) {
		return Position{}
	}
	info := redisclient.ParseInfo(string(resp.Text(reply)))
	return Position{info.Get("master_replid"), info.Int("master_repl_offset")}
}

// HasReached reports whether p is at or beyond target, in the same stream.
func (p Position) HasReached(target Position) bool {
	return p.streamID != "" && p.streamID == target.streamID && p.offset >= target.offset
}
