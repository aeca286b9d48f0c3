//go:build !linux

package child

import "syscall"

// newProcessAttributes leaves the child in the parent's process group, so that the terminal's signals end it even if
// the parent cannot.
func newProcessAttributes() *syscall.SysProcAttr { return nil }
