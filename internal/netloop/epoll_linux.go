package netloop

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxRawWait is the longest that a loop waits in a system call without notifying the Go scheduler. After a whole such
// period without events, the loop uses ordinary blocking waits.
const maxRawWait = 50 * time.Millisecond

// minBusyWaits is how many consecutive blocking waits must return events before a loop starts raw waits. The replies to one
// round of keepalives should not suffice: while a loop holds its processor, the runtime's monitor keeps preempting it.
const minBusyWaits = 64

// epollDriverCount counts the open epoll drivers, each of which may hold a processor.
var epollDriverCount atomic.Int32

// epollDriver makes its frequent system calls with RawSyscall, which does not notify the Go scheduler. That includes
// waiting, while events keep arriving. The runtime preempts with a signal, which interrupts the wait, so garbage
// collection is not delayed.
type epollDriver struct {
	epollFD, wakeupFD int
	timer             wakeTimer
	// useRawWait: the next wait uses RawSyscall. sawEvent: a socket has been ready since timer last expired.
	useRawWait, sawEvent bool
	// busyWaitCount counts the consecutive waits that have returned events.
	busyWaitCount int
	rawEvents     [maxEvents]unix.EpollEvent
	vectors       [maxSegments]unix.Iovec
}

func newEpollDriver() (driver, error) {
	epollFD, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	epollDriverCount.Add(1)
	d := &epollDriver{epollFD: epollFD}
	var timerErr error
	d.timer, timerErr = newWakeTimer()
	d.wakeupFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err = errors.Join(timerErr, os.NewSyscallError("eventfd", err)); err == nil {
		err = errors.Join(d.addCounterFD(d.wakeupFD), d.addCounterFD(d.timer.fd))
	}
	if err != nil {
		d.closeDriver()
		return nil, err
	}
	return d, nil
}

// addCounterFD polls an eventfd or timerfd. It is edge-triggered, so each increment is one event and fd is never read.
func (d *epollDriver) addCounterFD(fd int) error {
	return d.callEpollCtl(unix.EPOLL_CTL_ADD, socketID{fd: int32(fd)}, unix.EPOLLIN|unix.EPOLLET)
}

func (d *epollDriver) closeDriver() {
	closeDescriptor(d.timer.fd)
	closeDescriptor(d.wakeupFD)
	closeDescriptor(d.epollFD)
	epollDriverCount.Add(-1)
}

func (d *epollDriver) interruptWait() {
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	_, _ = unix.Write(d.wakeupFD, one[:]) // fails only after 2^64 calls
}

func (d *epollDriver) callEpollCtl(operation int, id socketID, events uint32) error {
	request := unix.EpollEvent{Events: events, Fd: id.fd, Pad: id.generation}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(d.epollFD, operation, int(id.fd), &request))
}

func (d *epollDriver) addSocket(id socketID, interest readiness) error {
	err := d.callEpollCtl(unix.EPOLL_CTL_ADD, id, toEpollEvents(interest))
	if err != nil {
		d.closeSocket(id)
	}
	return err
}

func (d *epollDriver) setInterest(id socketID, interest readiness) error {
	return d.callEpollCtl(unix.EPOLL_CTL_MOD, id, toEpollEvents(interest))
}

func toEpollEvents(interest readiness) uint32 {
	events := uint32(interest & (readable | writable))
	if interest&edgeTriggered != 0 {
		// This spares the kernel a second poll of each socket that was ready.
		events |= unix.EPOLLET | unix.EPOLLRDHUP
	}
	if events == 0 {
		// EPOLLHUP cannot be masked, so have it reported once instead of in every loop iteration.
		events = unix.EPOLLET
	}
	return events
}

func (d *epollDriver) stopPolling(id socketID) {
	_ = d.callEpollCtl(unix.EPOLL_CTL_DEL, id, 0) // fails only if id is not in the set
}

// closeSocket relies on close to remove the socket from the epoll set, which happens at its last descriptor.
func (d *epollDriver) closeSocket(id socketID) {
	_, _, _ = syscall.RawSyscall(unix.SYS_CLOSE, uintptr(id.fd), 0, 0)
}

func (d *epollDriver) waitForEvents(events []event, now, timeout, batchDelay time.Duration) ([]event, error) {
	count, err := d.callEpollWait(now, timeout, batchDelay)
	if err != nil && !errors.Is(err, unix.EINTR) {
		return events, os.NewSyscallError("epoll_wait", err)
	}
	for _, raw := range d.rawEvents[:max(count, 0)] {
		if int(raw.Fd) == d.timer.fd {
			d.timer.deadline, d.useRawWait, d.sawEvent = 0, d.sawEvent, false
			continue
		}
		if int(raw.Fd) == d.wakeupFD {
			continue
		}
		ready := readiness(raw.Events) & (readable | writable | hangup)
		if raw.Events&unix.EPOLLRDHUP != 0 {
			ready |= readHangup
		}
		events = append(events, event{socketID{raw.Fd, raw.Pad}, ready})
	}
	if d.busyWaitCount++; len(events) == 0 {
		d.busyWaitCount = 0
	} else if !d.sawEvent && (d.useRawWait || d.busyWaitCount >= minBusyWaits) {
		d.sawEvent = runtime.GOMAXPROCS(0) >= ComputeMinProcs(int(epollDriverCount.Load()))
		d.useRawWait = d.sawEvent
	}
	return events, nil
}

// callEpollWait sleeps for batchDelay, waits up to timeout, and returns the number of events in rawEvents.
func (d *epollDriver) callEpollWait(now, timeout, batchDelay time.Duration) (int, error) {
	if batchDelay > 0 {
		duration := unix.NsecToTimespec(int64(batchDelay))
		_, _, _ = syscall.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&duration)), 0, 0)
	}
	if !d.useRawWait {
		return unix.EpollWait(d.epollFD, d.rawEvents[:], roundUpToMilliseconds(timeout))
	}
	epollTimeout := 0
	if timeout > 0 {
		if err := d.timer.armTimer(now, min(timeout, maxRawWait)); err != nil {
			return 0, err
		}
		epollTimeout = -1
	}
	return convertSyscallResult(syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(d.epollFD), uintptr(unsafe.Pointer(&d.rawEvents)), maxEvents, uintptr(epollTimeout), 0, 0))
}

// roundUpToMilliseconds converts timeout for epoll_wait. Rounding down would make the loop spin before a timer.
func roundUpToMilliseconds(timeout time.Duration) int {
	return int((timeout + time.Millisecond - 1) / time.Millisecond)
}

func convertSyscallResult(value, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(value), nil
}

func (d *epollDriver) acceptSocket(listener int) (int, netip.AddrPort, error) {
	var address unix.RawSockaddrAny
	size := uint32(unix.SizeofSockaddrAny)
	fd, err := convertSyscallResult(syscall.RawSyscall6(unix.SYS_ACCEPT4, uintptr(listener), uintptr(unsafe.Pointer(&address)),
		uintptr(unsafe.Pointer(&size)), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0))
	var ip netip.Addr
	switch address.Addr.Family {
	case unix.AF_INET:
		ip = netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(&address)).Addr)
	case unix.AF_INET6:
		ip = netip.AddrFrom16((*unix.RawSockaddrInet6)(unsafe.Pointer(&address)).Addr).Unmap()
	}
	// Both families put the port first.
	port := binary.BigEndian.Uint16((*[2]byte)(unsafe.Pointer(&address.Addr.Data))[:])
	return fd, netip.AddrPortFrom(ip, port), err
}

// readSocket and writeSocket use the socket system calls, which skip the file layer of read(2) and write(2).
func (d *epollDriver) readSocket(fd int, p []byte) (int, error) {
	return convertSyscallResult(syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd),
		uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), 0, 0, 0))
}

func (d *epollDriver) writeSocket(fd int, segments [][]byte) (int, error) {
	if len(segments) == 1 {
		return convertSyscallResult(syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd),
			uintptr(unsafe.Pointer(&segments[0][0])), uintptr(len(segments[0])), unix.MSG_NOSIGNAL, 0, 0))
	}
	for i, segment := range segments {
		d.vectors[i].Base = &segment[0]
		d.vectors[i].SetLen(len(segment))
	}
	defer clear(d.vectors[:len(segments)])
	message := unix.Msghdr{Iov: &d.vectors[0]}
	message.SetIovlen(len(segments))
	return convertSyscallResult(syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL))
}
