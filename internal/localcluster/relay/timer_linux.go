package relay

import (
	"context"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// timer is a timerfd. An idle Go process waits for its own timers with a timeout
// in whole milliseconds, but wakes for a readable descriptor at once.
type timer struct {
	descriptor int
	file       *os.File
}

func newTimer() (*timer, error) {
	descriptor, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("timerfd_create", err)
	}
	return &timer{descriptor: descriptor, file: os.NewFile(uintptr(descriptor), "timerfd")}, nil
}

// waitUntil blocks until dueTime. It fails if ctx is cancelled first.
func (t *timer) waitUntil(ctx context.Context, dueTime time.Time) error {
	remaining := time.Until(dueTime)
	if remaining <= 0 {
		return nil
	}
	if err := unix.TimerfdSettime(t.descriptor, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(remaining))}, nil); err != nil {
		return os.NewSyscallError("timerfd_settime", err)
	}
	defer context.AfterFunc(ctx, func() { _ = t.file.SetReadDeadline(time.Now()) })()
	var expirationCount [8]byte
	_, err := t.file.Read(expirationCount[:])
	return err
}

func (t *timer) Close() { _ = t.file.Close() }
