package crossslot

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// stepRelay forwards one proxy's connections to the nodes, and can withhold a step of a move. It replaces the nodes' ports
// in their replies, so other proxies of the cluster do not use it.
type stepRelay struct {
	seed string
	// hold is the next step to withhold.
	hold atomic.Pointer[stepHold]
}

// stepHold withholds the first command that is a given step on a given key, and all behind it on its connection.
type stepHold struct {
	step, key string
	// command is set before isReached is closed.
	command   harness.Reply
	isReached chan struct{}
	action    chan holdAction
}

// holdAction is what happens to a withheld command.
type holdAction int

const (
	forwardStep holdAction = iota
	// closeBeforeStep closes the connection instead of forwarding the command, and closeAfterStep instead of its reply.
	closeBeforeStep
	closeAfterStep
)

// startRelayedProxy starts a proxy in mode split whose connections to cluster pass through a new relay.
func startRelayedProxy(t *testing.T, cluster *harness.Cluster, flags ...string) (*harness.Proxy, *stepRelay) {
	t.Helper()
	relay, addressesByListener := &stepRelay{}, map[net.Listener]string{}
	var replacements []string
	for _, node := range cluster.Nodes() {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		relay.seed, addressesByListener[listener] = listener.Addr().String(), node.Address()
		for _, format := range []string{":%d@", ":%d\r\n"} {
			replacements = append(replacements, fmt.Sprintf(format, node.Port()), fmt.Sprintf(format, listener.Addr().(*net.TCPAddr).Port))
			require.Len(t, replacements[len(replacements)-1], len(replacements[len(replacements)-2]), "ports must have equal lengths")
		}
	}
	replacer := strings.NewReplacer(replacements...)
	for listener, address := range addressesByListener {
		go func() {
			for {
				client, err := listener.Accept()
				if err != nil {
					return
				}
				go relay.forwardConnection(client, address, replacer)
			}
		}()
	}
	flags = append([]string{"--cross-slot", "split", "--workers", "1"}, flags...)
	return harness.StartProxy(t, harness.ProxyOptions{Cluster: relay.seed, Flags: flags}), relay
}

func (r *stepRelay) forwardConnection(client net.Conn, address string, replacer *strings.Replacer) {
	defer client.Close()
	node, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer node.Close()
	var replies sync.WaitGroup
	defer replies.Wait()
	defer node.(*net.TCPConn).CloseWrite() //nolint:errcheck // the node may have closed
	replies.Go(func() {
		defer client.Close()
		for reader := bufio.NewReader(node); ; {
			reply, err := harness.ReadReply(reader)
			if err != nil {
				return
			}
			_, _ = io.WriteString(client, replacer.Replace(reply.Raw))
		}
	})
	for reader := bufio.NewReader(client); ; {
		if first, err := reader.Peek(1); err == nil && first[0] != '*' { // a keepalive
			_, _ = io.CopyN(node, reader, 1)
			continue
		}
		command, err := harness.ReadReply(reader)
		if err != nil {
			return
		}
		action := r.awaitAction(command)
		if action != forwardStep {
			_ = client.Close()
		}
		if action != closeBeforeStep {
			_, _ = io.WriteString(node, command.Raw)
		}
		if action != forwardStep {
			return
		}
	}
}

func (r *stepRelay) awaitAction(command harness.Reply) holdAction {
	hold := r.hold.Load()
	if hold == nil || !strings.Contains(command.Raw, hold.step) ||
		!strings.Contains(command.Raw, hold.key+"\r\n") || !r.hold.CompareAndSwap(hold, nil) {
		return forwardStep
	}
	hold.command = command
	close(hold.isReached)
	return <-hold.action
}

// holdStep withholds the next script named step on key, until applyAction or the end of the test.
func (r *stepRelay) holdStep(t *testing.T, step, key string) *stepHold {
	return r.holdCommand(t, "-- slotwise move: "+step+"\n", key)
}

// holdCommand is holdStep for any command that contains text, and has an argument that ends in key.
func (r *stepRelay) holdCommand(t *testing.T, text, key string) *stepHold {
	hold := &stepHold{step: text, key: key, isReached: make(chan struct{}), action: make(chan holdAction, 2)}
	t.Cleanup(func() { hold.applyAction(closeBeforeStep) })
	r.hold.Store(hold)
	return hold
}

func (h *stepHold) waitUntilReached(t *testing.T) {
	t.Helper()
	select {
	case <-h.isReached:
	case <-time.After(harness.Timeout):
		t.Fatalf("timed out waiting for the step %s on %s", h.step, h.key)
	}
}

func (h *stepHold) applyAction(action holdAction) { h.action <- action }
