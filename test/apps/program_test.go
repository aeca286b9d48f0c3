//go:build apps

// Package apps runs real job-queue libraries through the proxy, unchanged and in
// their non-cluster mode. It needs what setup.sh installs, hence the build tag:
// `make apps` does both.
package apps

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// interpreters maps a file extension to its interpreter. Python and Ruby are Debian's, because other builds on PATH
// cannot load Debian's library packages.
var interpreters = map[string]string{".js": "node", ".py": "/usr/bin/python3", ".rb": "/usr/bin/ruby"}

// program is a running script from the programs directory. Each script takes a port on 127.0.0.1 as its first argument,
// expects an empty database, and exits with 0 if its own assertions pass.
type program struct {
	t      testing.TB
	stdin  io.WriteCloser
	output bytes.Buffer
	// reports decodes what the program writes to file descriptor 3.
	reports *json.Decoder
	// done is closed after the process has exited, when err and output are final.
	done chan struct{}
	err  error
}

// startProgram runs programs/file against the server at address, and kills it on timeout or when the test ends.
func startProgram(t testing.TB, address, file string, args ...string) *program {
	t.Helper()
	_, port, err := net.SplitHostPort(address)
	require.NoError(t, err)
	modules, err := filepath.Abs("../../.tools/apps/node_modules")
	require.NoError(t, err)
	require.DirExists(t, modules, "run test/apps/setup.sh first")

	ctx, cancel := context.WithTimeout(t.Context(), 2*harness.Timeout)
	t.Cleanup(cancel)
	args = append([]string{filepath.Join("programs", file), port}, args...)
	command := exec.CommandContext(ctx, interpreters[filepath.Ext(file)], args...)
	command.Env = append(os.Environ(), "NODE_PATH="+modules, "PYTHONDONTWRITEBYTECODE=1")
	// Sidekiq and RQ fork child processes, so cancellation kills the whole process group.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	command.Cancel = func() error { return syscall.Kill(-command.Process.Pid, syscall.SIGKILL) }

	p := &program{t: t, done: make(chan struct{})}
	command.Stdout, command.Stderr = &p.output, &p.output
	p.stdin, err = command.StdinPipe()
	require.NoError(t, err)
	reportReader, reportWriter, err := os.Pipe()
	require.NoError(t, err)
	defer reportWriter.Close()
	t.Cleanup(func() { _ = reportReader.Close() })
	command.ExtraFiles, p.reports = []*os.File{reportWriter}, json.NewDecoder(reportReader)
	require.NoError(t, command.Start())
	go func() {
		p.err = command.Wait()
		close(p.done)
	}()
	t.Cleanup(func() { <-p.done })
	return p
}

// requireSuccess closes the program's stdin, requires exit code 0, and returns the program's output.
func (p *program) requireSuccess() string {
	p.t.Helper()
	p.stdin.Close()
	<-p.done
	require.NoError(p.t, p.err, p.output.String())
	return p.output.String()
}

func (p *program) requireRunning() {
	p.t.Helper()
	select {
	case <-p.done:
		require.FailNow(p.t, "the program exited early", p.output.String())
	default:
	}
}
