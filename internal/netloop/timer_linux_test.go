package netloop

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The timer must not expire after its recorded deadline, or armTimer would skip an earlier deadline.
func TestWakeTimerArmedAfterLongIterationExpiresOnTime(t *testing.T) {
	timer, err := newWakeTimer()
	require.NoError(t, err)
	defer closeDescriptor(timer.fd)
	time.Sleep(2 * maxRawWait) // so that a loop iteration can have begun that long ago
	require.NoError(t, timer.armTimer(Now()-maxRawWait, maxRawWait))
	require.NoError(t, timer.armTimer(Now(), time.Millisecond))
	var remaining unix.ItimerSpec
	require.NoError(t, unix.TimerfdGettime(timer.fd, &remaining))
	require.LessOrEqual(t, time.Duration(remaining.Value.Nano()), time.Millisecond)
}
