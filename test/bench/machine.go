//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/slotwise/slotwise/test/harness"
)

// prepareMachine restricts this process and its children to every core but the last, which is reserved for the proxies,
// and raises the children's limit on open files. It returns all the cores.
func prepareMachine() ([]string, error) {
	cores, err := listAllowedCores()
	if err != nil {
		return nil, err
	}
	last := len(cores) - 1
	if last < 1 {
		return nil, errors.New("the benchmark needs two cores, to give the proxy one of its own")
	}
	pin := exec.Command("taskset", "--all-tasks", "--cpu-list", "--pid", strings.Join(cores[:last], ","), strconv.Itoa(os.Getpid()))
	if output, err := pin.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("taskset: %w: %s", err, output)
	}
	// The fixed-rate sender sleeps in a system call, and must not block the reader goroutines.
	runtime.GOMAXPROCS(max(2, last))

	// Children inherit Go's raised limit on open files only if it is set again.
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil {
		return nil, err
	}
	return cores, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files)
}

// listAllowedCores returns the numbers of the cores that this process may run on.
func listAllowedCores() ([]string, error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, err
	}
	var cores []string
	for core := 0; len(cores) < allowed.Count(); core++ {
		if allowed.IsSet(core) {
			cores = append(cores, strconv.Itoa(core))
		}
	}
	return cores, nil
}

// listProcessGroup returns the PIDs in leader's process group, which includes a proxy that a shell has started.
func listProcessGroup(leader int) ([]int, error) {
	entries, err := os.ReadDir("/proc")
	var members []int
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if group, err := unix.Getpgid(pid); err == nil && group == leader {
				members = append(members, pid)
			}
		}
	}
	return members, err
}

// readCPUTime sums the user and kernel time of all threads of the processes, from the scheduler's nanosecond clocks.
func readCPUTime(pids []int) (time.Duration, error) {
	var total time.Duration
	for _, pid := range pids {
		const schedulerClock = 2 // the clock's id is built as clock_getcpuclockid(3) builds it
		var used unix.Timespec
		if err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &used); err != nil {
			return 0, fmt.Errorf("CPU time of process %d: %w", pid, err)
		}
		total += time.Duration(used.Nano())
	}
	return total, nil
}

// readAnonymousMebibytes sums the anonymous resident memory (RssAnon) of the processes. Unlike total resident memory,
// it excludes the pages of the executable, whose number depends on the page cache.
func readAnonymousMebibytes(pids []int) (total float64, err error) {
	for _, pid := range pids {
		kibibytes, err := harness.ReadStatusKibibytes(pid, "RssAnon")
		if err != nil {
			return 0, err
		}
		total += float64(kibibytes) / 1024
	}
	return total, nil
}
