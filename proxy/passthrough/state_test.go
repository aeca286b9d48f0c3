package passthrough

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/resp"
)

// Rejected commands do not count against the input limit, so they must not accumulate.
func TestConsecutiveRejectionsAddOneFrameToTheTransaction(t *testing.T) {
	c := &Conn{state: SessionState{transaction: [][]byte{resp.MultiFrame}}}
	for range 3 {
		c.recordReply(&request{frame: resp.Command("UNKNOWN")}, resp.Error("ERR unknown command 'UNKNOWN'"))
	}
	require.Equal(t, [][]byte{resp.MultiFrame, unknownFrame}, c.state.transaction)
}
