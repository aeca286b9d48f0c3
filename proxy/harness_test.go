package proxy

import (
	"bytes"
	"context"
	"crypto/tls"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/slotwise/slotwise/config"
	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/internal/netloop"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/memory"
	"github.com/slotwise/slotwise/slots"
)

const (
	harnessTimeout    = 30 * time.Second
	harnessMemory     = 4 << 30
	iterationDuration = time.Microsecond
)

// testingT has the methods that testing.T and rapid.T share.
type testingT interface {
	require.TestingT
	Helper()
	Cleanup(func())
}

// harness drives one worker against a model cluster. It is the worker's event loop, clock and control
// plane, all on the test's goroutine, so every run is deterministic.
type harness struct {
	t testingT
	*modelCluster
	proxy *Proxy
	core  netloop.Core

	clock, wakeAt time.Duration
	posted        []func()
	// asyncPosts, if not nil, receives the posted functions, for tests in which another goroutine posts.
	asyncPosts chan func()
	// runsPostsInline makes Post call its function immediately, for callers that wait for it.
	runsPostsInline bool

	nodeConns []*nodeConn
	clients   []*testClient
	// replyChunkSize, if not zero, is how many bytes of replies arrive in one loop iteration.
	replyChunkSize int
	// onDeliver, if set, is called with the bytes that each connection delivers to the proxy.
	onDeliver func(*nodeConn, []byte)

	onTopology      func(*cluster.Topology)
	topologyVersion uint64
	refreshHints    []string
	reconcileCount  int
	// initialTaskCount is the number of tasks that earlier, failed tests have leaked.
	initialTaskCount int
}

// newHarness returns a harness whose proxy has the topology, the model's scripts and open backend connections,
// and considers the cluster stable. The nodes reject the commands in denied.
func newHarness(t testingT, denied ...string) *harness {
	registry, err := scripts.NewRegistry(scripts.Options{})
	require.NoError(t, err)
	h := &harness{t: t, modelCluster: newModelCluster(denied), clock: time.Second, initialTaskCount: countRunningTasks()}
	for _, body := range []string{simpleBody, rewriteBody, largeBody, prefixedBody} {
		script := registry.Prepare([]byte(body))
		require.NoError(t, registry.RegisterLoaded(script))
		for _, n := range h.nodes {
			n.loadScript(body)
			n.loadScript(string(script.Wrapped.Body))
		}
	}
	h.proxy = New(Options{
		Limits: config.Limits{
			MaxClients: 100, MaxInput: 1 << 30, MaxBulk: 1 << 29, MaxOutput: 1 << 29, MaxSubscriberOutput: 1 << 25,
			MaxPrivateConnections: 100, AuthTimeout: harnessTimeout, WaitTimeout: harnessTimeout,
		},
		Memory:       memory.NewBudget(harnessMemory),
		ControlPlane: h, Scripts: registry, Log: zap.NewNop(),
		Credentials: func() redisclient.Credentials { return redisclient.Credentials{User: controlUser, Password: "secret"} },
	})
	h.core = h.proxy.NewWorker(h)
	t.Cleanup(func() { require.NoError(t, registry.Close()) })
	h.publishTopology()
	warmUpClient := h.connectClient()
	require.Equal(t, []string{"nil", "nil"}, warmUpClient.runCommands("GET a", "GET b"))
	warmUpClient.sendEOF()
	h.advanceClock(2 * time.Second)
	return h
}

// runIteration runs one iteration of the event loop: the posted functions, then events.
func (h *harness) runIteration(events func()) {
	h.clock += iterationDuration
	h.core.BeginIteration(h.clock)
	posted := h.posted
	h.posted = nil
	for _, f := range posted {
		f()
	}
	events()
	h.wakeAt, _ = h.core.EndIteration()
}

// runUntilIdle runs the worker and the nodes that are not paused until only a timer could cause more work.
func (h *harness) runUntilIdle() {
	h.t.Helper()
	for roundCount, isBusy := 0, true; isBusy; roundCount++ {
		require.Less(h.t, roundCount, 10_000, "the proxy is in a busy loop")
		h.nodeConns = slices.DeleteFunc(h.nodeConns, func(conn *nodeConn) bool { return conn.isClosed })
		if isBusy = len(h.posted) > 0 || h.wakeAt != 0 && h.wakeAt <= h.clock; isBusy {
			h.runIteration(func() {})
		}
		for _, conn := range h.nodeConns {
			for !conn.node.isPaused && conn.processNextCommand() {
				isBusy = true
			}
			for !conn.node.isPaused && h.deliverReplies(conn, h.replyChunkSize) {
				isBusy = true
			}
			if conn.isHalfClosed && (len(conn.flushed) == 0 || conn.blockedKey != "") {
				h.dropConn(conn)
			}
		}
	}
}

// deliverReplies passes up to limit bytes of conn's replies to the proxy, or all if limit is zero.
// It reports whether there were any.
func (h *harness) deliverReplies(conn *nodeConn, limit int) bool {
	if conn.isClosed || conn.isInputPaused || len(conn.replies) == 0 {
		return false
	}
	if limit == 0 || limit > len(conn.replies) {
		limit = len(conn.replies)
	}
	data := slices.Clone(conn.replies[:limit])
	conn.replies = conn.replies[limit:]
	if h.onDeliver != nil {
		h.onDeliver(conn, slices.Clone(data))
	}
	h.runIteration(func() { conn.handler.Received(data) })
	clear(data) // the handler must not retain the read buffer
	return true
}

// dropConn closes conn from the node's side. The node runs no further command from conn.
func (h *harness) dropConn(conn *nodeConn) {
	if !conn.isClosed {
		h.runIteration(conn.handler.InputEnded)
		require.True(h.t, conn.isClosed, "the proxy did not close the lost connection")
	}
}

// advanceClock adds duration to the clock, and runs only the loop iterations that the worker requests.
func (h *harness) advanceClock(duration time.Duration) {
	deadline := h.clock + duration
	for h.runUntilIdle(); h.wakeAt != 0 && h.wakeAt <= deadline; h.runUntilIdle() {
		h.clock = max(h.clock, h.wakeAt)
	}
	h.clock = max(h.clock, deadline)
}

// getBusyConn returns the only connection that has commands, other than a keepalive, for its node to run.
func (h *harness) getBusyConn() *nodeConn {
	h.t.Helper()
	busyConns := slices.DeleteFunc(slices.Clone(h.nodeConns), func(conn *nodeConn) bool {
		return conn.isClosed || len(conn.flushed) == 0 || bytes.Equal(conn.flushed, resp.HelloFrame)
	})
	require.Len(h.t, busyConns, 1)
	return busyConns[0]
}

// runRoundTrip makes the nodes reply to all commands in flight, simultaneously.
func (c *testClient) runRoundTrip() {
	h := c.harness
	for h.runIteration(func() {}); h.wakeAt <= h.clock; {
		h.runIteration(func() {})
	}
	conns := slices.Clone(h.nodeConns)
	for _, conn := range conns {
		for conn.processNextCommand() { //nolint:revive // the condition has the side effect
		}
	}
	for _, conn := range conns {
		h.deliverReplies(conn, 0)
	}
}

// countRoundTrips runs round trips until the client has replyCount replies.
func (c *testClient) countRoundTrips(replyCount int) (replies []string, roundTrips int) {
	for ; len(replies) < replyCount; roundTrips++ {
		require.Less(c.harness.t, roundTrips, 10_000, "the pipeline does not finish")
		c.runRoundTrip()
		replies = append(replies, c.readReplies()...)
	}
	return replies, roundTrips
}

// setRoundTripTime overrides the proxy's measured round-trip time to every primary.
func (h *harness) setRoundTripTime(roundTripTime time.Duration) {
	for _, n := range h.core.(*worker).routing.Primaries {
		n.MinLatency = roundTripTime
	}
}

// publishTopology sends the model's current topology to the proxy.
func (h *harness) publishTopology() {
	h.topologyVersion++
	h.onTopology(h.buildTopology(h.topologyVersion))
	h.runIteration(func() {})
}

func (h *harness) getCounters() *metrics.Counters {
	h.runsPostsInline = true
	defer func() { h.runsPostsInline = false }()
	counters, err := h.proxy.Metrics(context.Background())
	require.NoError(h.t, err)
	return counters
}

func (h *harness) Post(f func()) {
	switch {
	case h.runsPostsInline:
		f()
	case h.asyncPosts != nil:
		h.asyncPosts <- f
	default:
		h.posted = append(h.posted, f)
	}
}

func (h *harness) SetReadSize(int) {}

func (h *harness) Dial(address string, _ *tls.Config, handler netloop.Handler) netloop.Conn {
	index := slices.IndexFunc(h.nodes, func(n *modelNode) bool { return n.address == address })
	if index < 0 {
		h.recordViolation("dialled %s, which is not a cluster member", address)
		index = 0
	}
	conn := &nodeConn{node: h.nodes[index], handler: handler}
	h.nodeConns = append(h.nodeConns, conn)
	return conn
}

func (h *harness) Subscribe(f func(*cluster.Topology)) { h.onTopology = f }
func (h *harness) Refresh(hint string)                 { h.refreshHints = append(h.refreshHints, hint) }
func (h *harness) ReportDialFailure(string)            {}
func (h *harness) ReportUnknownTarget(slots.Slot)      {}
func (h *harness) LastError() error                    { return nil }
func (h *harness) Reconcile(done func()) {
	if h.reconcileCount++; done != nil {
		done()
	}
}

func (h *harness) CopiedSince(string, string, time.Duration) bool { return false }
func (h *harness) Drift() []cluster.Drift                         { return nil }
func (h *harness) TryLockFunctions() bool                         { return true }
func (h *harness) UnlockFunctions()                               {}

// fakeSocket is the proxy's end of a connection. The other end can read only the flushed bytes.
type fakeSocket struct {
	queued, flushed                       []byte
	isClosed, isHalfClosed, isInputPaused bool
	// isFlushBlocked: the other end does not read, so nothing can be flushed.
	isFlushBlocked bool
	sentBytes      uint64
}

func (s *fakeSocket) Write(data []byte) {
	if !s.isClosed {
		s.queued = append(s.queued, data...)
	}
}

func (s *fakeSocket) Flush() {
	if !s.isFlushBlocked {
		s.sentBytes += uint64(len(s.queued))
		s.flushed, s.queued = append(s.flushed, s.queued...), s.queued[:0]
	}
}

func (s *fakeSocket) SetInputThreshold(int)               {}
func (s *fakeSocket) WriteBroadcast(b *netloop.Broadcast) { s.Write(b.Data) }
func (s *fakeSocket) GetOutputStatistics() (int, uint64)  { return len(s.queued), s.sentBytes }

func (s *fakeSocket) WriteOwned(data []byte) { s.Write(data) }
func (s *fakeSocket) Buffered() int          { return len(s.queued) }
func (s *fakeSocket) PauseInput(paused bool) { s.isInputPaused = paused }
func (s *fakeSocket) Close()                 { s.Flush(); s.isClosed = true }
func (s *fakeSocket) CloseWrite()            { s.Flush(); s.isHalfClosed = true }
func (s *fakeSocket) Abort()                 { s.queued, s.isClosed = nil, true }
func (s *fakeSocket) LocalAddr() string      { return "127.0.0.1:6379" }
func (s *fakeSocket) RemoteAddr() string     { return "127.0.0.1:50000" }

// testClient is an application's connection to the proxy.
type testClient struct {
	fakeSocket
	harness    *harness
	handler    netloop.Handler
	hasSentEOF bool
}

// connectClient returns a client that the proxy has admitted.
func (h *harness) connectClient() *testClient {
	c := &testClient{harness: h}
	h.runIteration(func() { c.handler = h.core.Accept(c) })
	h.clients = append(h.clients, c)
	require.Equal(h.t, []string{"hello"}, c.runCommands("ECHO hello"))
	return c
}

// placeholders maps short names to arguments that are too long for a test table.
var placeholders = map[string]string{
	"SIMPLE": computeSHA(simpleBody), "REWRITE": computeSHA(rewriteBody), "LARGE": computeSHA(largeBody), "PREFIXED": computeSHA(prefixedBody),
	"BODY": rewriteBody,
}

// encodeCommands returns the RESP frames of lines, whose arguments are separated by spaces and may be placeholders.
func encodeCommands(lines ...string) (input []byte) {
	for _, line := range lines {
		args := strings.Fields(line)
		for i, arg := range args {
			if value, ok := placeholders[arg]; ok {
				args[i] = value
			}
		}
		input = append(input, resp.Command(args...)...)
	}
	return input
}

// sendCommands passes lines to the proxy as one pipeline. The nodes do not run yet.
func (c *testClient) sendCommands(lines ...string) {
	input := encodeCommands(lines...)
	c.harness.runIteration(func() { c.handler.Received(input) })
	clear(input) // the handler must not retain the read buffer
}

// readReplies returns the replies that have arrived, formatted by formatReply.
func (c *testClient) readReplies() (replies []string) {
	for len(c.flushed) > 0 {
		var reply []byte
		reply, c.flushed = resp.Cut(c.flushed)
		replies = append(replies, formatReply(reply))
	}
	return replies
}

// awaitReplies returns the replies that arrive within a second.
func (c *testClient) awaitReplies() []string {
	c.harness.advanceClock(time.Second)
	return c.readReplies()
}

// runCommands sends lines as one pipeline, and returns the replies that arrive within a second.
func (c *testClient) runCommands(lines ...string) []string {
	c.sendCommands(lines...)
	return c.awaitReplies()
}

// sendEOF ends the client's input. The client can still read replies.
func (c *testClient) sendEOF() {
	if !c.hasSentEOF && !c.isClosed {
		c.harness.runIteration(c.handler.InputEnded)
	}
	c.hasSentEOF = true
}

// formatReply returns reply as "nil", "-error text", "[element element]" or its text.
func formatReply(reply []byte) string {
	switch {
	case resp.IsNull(reply):
		return "nil"
	case resp.IsError(reply):
		return "-" + string(resp.Text(reply))
	case reply[0] == '*':
		var elements []string
		for _, element := range resp.Elements(reply) {
			elements = append(elements, formatReply(element))
		}
		return "[" + strings.Join(elements, " ") + "]"
	}
	return string(resp.Text(reply))
}

// requireReplies compares replies. An expected error need only be a prefix of the actual one.
func requireReplies(t testingT, expected, actual []string) {
	t.Helper()
	actual = slices.Clone(actual)
	for i := range min(len(expected), len(actual)) {
		if strings.HasPrefix(expected[i], "-") && strings.HasPrefix(actual[i], expected[i]) {
			actual[i] = expected[i]
		}
	}
	require.Equal(t, expected, actual)
}
