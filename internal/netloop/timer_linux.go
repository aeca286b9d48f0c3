package netloop

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// wakeTimer is a timerfd that ends raw waits. A timeout on each wait would start and cancel a kernel timer twice for
// every request. This timer is armed only after it has expired or for an earlier deadline, and an early expiry costs
// one empty loop iteration.
type wakeTimer struct {
	fd int
	// deadline is when the timer expires, or zero if it is not armed.
	deadline time.Duration
}

func newWakeTimer() (wakeTimer, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	return wakeTimer{fd: fd}, os.NewSyscallError("timerfd_create", err)
}

// armTimer ensures that the timer expires by now+timeout, or immediately if that time has passed.
func (t *wakeTimer) armTimer(now, timeout time.Duration) error {
	if t.deadline != 0 && t.deadline <= now+timeout {
		return nil
	}
	t.deadline = now + timeout
	return unix.TimerfdSettime(t.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(max(t.deadline-Now(), 1)))}, nil)
}
