package localcluster

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"
)

// Kill ends the server as a crash would, and returns once the process has exited.
func (n *Node) Kill() {
	if process := n.process.Load(); process != nil {
		process.Kill()
	}
}

// RestartOptions configures a restart. By default the server has its old address and cluster identity, and no keys,
// scripts or functions.
type RestartOptions struct {
	// KeepData saves a running server first. A dead server loads the data that it had last written to disk.
	KeepData bool
	NewPort  bool
	// Args are added to the server's arguments, for this and later starts.
	Args []string
}

// Restart kills the server if it is alive and starts it again. It returns once the server replies, which may be with
// LOADING or CLUSTERDOWN; follow it with Cluster.WaitForConvergence.
func (n *Node) Restart(ctx context.Context, options RestartOptions) error {
	if options.KeepData && n.Running() {
		if err := n.runCommand(ctx, "SAVE"); err != nil {
			return err
		}
	}
	n.Kill()
	n.options.Args = slices.Concat(n.options.Args, options.Args)
	if !options.KeepData {
		err := errors.Join(
			os.RemoveAll(filepath.Join(n.directory, "dump.rdb")),
			os.RemoveAll(filepath.Join(n.directory, "appendonlydir")))
		if err != nil {
			return err
		}
	}
	return n.startWithRetries(ctx, options.NewPort)
}

// Freeze suspends the server: its connections stay open and get no replies.
func (n *Node) Freeze() error { return n.setFrozen(true, syscall.SIGSTOP) }

// Thaw resumes a frozen server.
func (n *Node) Thaw() error { return n.setFrozen(false, syscall.SIGCONT) }

func (n *Node) setFrozen(frozen bool, signal syscall.Signal) error {
	n.frozen.Store(frozen)
	return n.process.Load().Signal(signal)
}

// SilenceConnections makes the connections through the node's relay discard their data without closing. The node must
// have been started with Options.RoundTripTime.
func (n *Node) SilenceConnections() { n.endpoint.Load().relay.SilenceConnections() }
