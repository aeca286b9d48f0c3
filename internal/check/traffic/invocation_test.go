package traffic

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/commands"
)

func TestKeylessCallRunsInTheSlotOfItsTransaction(t *testing.T) {
	const unroutable, routable = "redis.call('get',redis.call('echo',ARGV[1]))", "redis.call('get',ARGV[1])"
	for _, c := range []struct {
		code, otherCommand string
		breaksCount        int
	}{
		{unroutable, "get {a}2", 0}, {unroutable, "ping", 1}, {routable, "get b", 1}, {routable, "ping", 0},
	} {
		o := NewObserver(commands.Builtin())
		observeLines(o, "A multi", "A eval "+c.code+" 0 {a}1", "lua get {a}1", "A "+c.otherCommand, "A exec")
		require.Zero(t, o.heldBytes)
		require.Equal(t, c.breaksCount, finding.CountLevel(o.Finish().CollectFindings(nil, commands.CrossSlotSafe), finding.Breaks), c)
	}
}

func TestOneOffScriptsUseBoundedMemory(t *testing.T) {
	const scriptCount = maxMonitoredSourceBytes / sourceOverheadBytes
	o, filledBytes := NewObserver(commands.Builtin()), 0
	for i := range scriptCount + 100 {
		if i == scriptCount {
			filledBytes = o.EstimateBytes()
		}
		observeLines(o, fmt.Sprintf("A eval return(%05d) 0", i))
	}
	require.Equal(t, filledBytes, o.EstimateBytes())
}
