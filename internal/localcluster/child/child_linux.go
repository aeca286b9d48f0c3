package child

import "syscall"

// newProcessAttributes gives the child a process group, so that Kill reaches its forks and Ctrl-C reaches only the
// parent, which then stops its children in order.
func newProcessAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
}
