// Package child runs processes that do not outlive the program that started them.
package child

import (
	"os"
	"os/exec"
	"runtime"
	"syscall"
)

// Process is a started command. Its methods are safe for concurrent use.
type Process struct {
	process *os.Process
	done    chan struct{}
	err     error // set before done is closed
}

// Start starts command. On Linux the kernel kills it when this program ends, however that happens.
func Start(command *exec.Cmd) (*Process, error) {
	command.SysProcAttr = newProcessAttributes()
	p := &Process{done: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The parent-death signal follows the thread that forked, so that thread must live as long as the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := command.Start()
		started <- err
		if err == nil {
			p.err = command.Wait()
			close(p.done)
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	p.process = command.Process
	return p, nil
}

// PID returns the process id.
func (p *Process) PID() int { return p.process.Pid }

// Done is closed once the process has ended and its output has been copied.
func (p *Process) Done() <-chan struct{} { return p.done }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait waits for the process to end and returns the result of exec.Cmd.Wait.
func (p *Process) Wait() error {
	<-p.done
	return p.err
}

// Signal sends the process a signal.
func (p *Process) Signal(signal os.Signal) error { return p.process.Signal(signal) }

// Kill ends the process at once, on Linux with everything it forked, and waits for it. Killing an ended process does
// nothing.
func (p *Process) Kill() {
	if !p.Exited() {
		_ = syscall.Kill(-p.PID(), syscall.SIGKILL) // fails if the process leads no group
		_ = p.process.Kill()                        // fails only if the process has ended
	}
	<-p.done
}
