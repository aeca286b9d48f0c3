package proxy

import (
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/memory"
)

const (
	// maxBacklog is how many bytes of replies a client may leave unread before its further commands
	// wait. Its input is still read, or a client that writes a whole pipeline before reading would deadlock.
	maxBacklog = 1 << 20
	// maxCommandsPerIteration is how many commands of one client are dispatched in one loop iteration.
	maxCommandsPerIteration = 1024
	// maxAnonymousInput is how much is read from a client before authentication. It exceeds the
	// largest command that such a client may send.
	maxAnonymousInput = 192 << 10
)

// inputState is a client's unparsed input, and the reasons why parsing waits.
type inputState struct {
	buffer resp.InputBuffer
	parser resp.RequestParser
	// resumedAt is when the socket was last paused or resumed.
	readAt, resumedAt time.Duration
	pauseState
	// While isStalled, parsing waits until at most resumeAt commands are pending. If resumeAt is
	// negative, the input is suspended until resumeInput.
	resumeAt  int
	isStalled bool
	// hasYielded and isAnalyzing also keep a stall from ending: until the next loop iteration, and until newScript is set.
	hasYielded, isAnalyzing bool
	// hasEnded: the client has sent EOF, or has gone.
	hasEnded bool
	// mayRegisterScript: a pending command may be about to add a script to the registry.
	mayRegisterScript bool
	// hasMisroutedCall: a function call has failed in the slot that was chosen for it, since the latest function reconciliation.
	hasMisroutedCall bool
	splitWait        splitWaitState
	// For overlapSweepCount more sweeps, the client is expected to send commands to slots on which it has some in flight.
	overlapSweepCount uint8
	// These are results for the command that is next in buffer: its analyzed script, a node's
	// reply to it as an unsplit command, and its call context.
	newScript       *scripts.Script
	splitCheckReply *[]byte
	fetchedContext  *fetchedContext
	preparation     *preparation
	// commandIndex counts the consumed commands, and newBodyCount those EVALs whose bodies the script store lacked.
	commandIndex uint64
	newBodyCount int
	scriptLookup *scriptLookup
	// replay is nil until a migration needs it.
	replay *replayState
	// receivedBytes counts all input, and unparsedBytes that from the current command on. reconciledBytes is the value of
	// receivedBytes before the client's latest function reconciliation.
	receivedBytes, reconciledBytes uint64
	unparsedBytes                  int
	// predictionCost is the sum of scripts.Prediction.Cost since the client last yielded for it.
	predictionCost int
}

// fetchedContext is a call's context, which is nil if it needs none, or else the error text that rejects the call.
type fetchedContext struct {
	text      []byte
	errorText string
	// commandIndex is that of the call in its client's input.
	commandIndex uint64
}

func (s *inputState) discardBuffer() { s.buffer = resp.InputBuffer{} }

func (s *inputState) isSuspended() bool { return s.isStalled && s.resumeAt < 0 }

// Received implements netloop.Handler.
func (c *client) Received(data []byte) {
	c.input.readAt = c.worker.now
	c.input.receivedBytes += uint64(len(data))
	c.worker.memory.CountGrowth(len(data))
	c.parseInput(data)
	if c.worker.isDraining {
		c.scheduleRun()
	}
}

// Drained implements netloop.Handler.
func (c *client) Drained() { c.scheduleRun() }

// parseInput dispatches the commands in the buffered input and data, until the client stalls, and sends them.
func (c *client) parseInput(data []byte) {
	if c.IsClosing() {
		return
	}
	w, parsed, commandCount, isFirstCommand := c.worker, &c.worker.parsed, 0, c.input.commandIndex == 0
	limits := resp.Limits{MaxBulk: int64(w.proxy.Limits.MaxBulk), MaxSize: int64(w.memory.GetMaxRequestSize())}
	for data = c.input.buffer.Join(data); len(data) > 0 && !c.input.isStalled && !c.IsClosing() && !c.stallIfFull(commandCount); commandCount++ {
		limits.Unauthenticated, c.input.unparsedBytes = c.isAnonymous(), len(data)
		size, err := c.input.parser.Parse(data, limits, parsed)
		if err != nil {
			c.handleProtocolError(err)
		}
		if size > 0 && data[0] != '*' && resp.IsHTTPRequestLine(parsed.Args) {
			c.closeForHTTP()
			break
		}
		pendingCount := c.replies.pendingCount
		isObserved := w.observers != nil
		if size == 0 || len(parsed.Args) > 0 && (isObserved && !c.dispatchObserved(parsed) || !isObserved && !c.dispatchCommand(parsed)) {
			break
		}
		c.chargeWindow(parsed)
		if c.input.commandIndex++; c.input.scriptLookup != nil && c.input.commandIndex >= c.input.scriptLookup.endIndex {
			c.input.scriptLookup = nil
		}
		if data = data[size:]; c.replies.pendingCount > pendingCount && !isObserved {
			if data = c.addRepeatsToBatch(parsed, data); c.replies.pendingCount > pendingCount+1 {
				c.input.scriptLookup = nil // the repeats are not counted
			}
		} else if w.cache != nil && !isObserved && c.followsCacheHit() {
			data = c.serveCachedRepeats(parsed, data)
		}
	}
	w.batchDelay.RecordRead(isFirstCommand || c.blocked != nil || c.watch != nil || c.followsCacheHit())
	c.sendOpenBatch()
	if c.IsClosing() {
		c.input.discardBuffer()
		return
	}
	if commandCount > 0 && c.transaction == nil {
		w.memory.EndPrivilege(&c.input.buffer)
	}
	c.input.buffer.Retain(data)
	c.replies.markEndOfRead()
	w.countMemoryGrowth(0)
	c.checkInputLimits()
	w.sendReadyQueues() // at once, while the requests are in the CPU cache
}

// parseBufferedInput ends a stall whose condition no longer holds, and parses the input that has waited.
func (c *client) parseBufferedInput() {
	if in := &c.input; in.isStalled && !in.hasYielded && !in.isAnalyzing && c.replies.pendingCount <= in.resumeAt && c.getBacklog() < maxBacklog {
		in.isStalled = false
		c.parseInput(nil)
	}
}

// stallInput stops parsing until at most resumeAt commands are pending.
func (c *client) stallInput(resumeAt int) { c.input.isStalled, c.input.resumeAt = true, resumeAt }

// suspendInput stops parsing until resumeInput is called.
func (c *client) suspendInput() { c.stallInput(-1) }

func (c *client) resumeInput() {
	c.input.resumeAt = c.getWindow()
	c.scheduleRun()
}

// requireIdle reports whether all earlier commands have finished. If not, it stalls the client, and
// the current command is parsed again when they have.
func (c *client) requireIdle() bool {
	if c.replies.pendingCount > 0 {
		c.stallInput(0)
	}
	return c.replies.pendingCount == 0
}

// stallIfFull stalls the client, and reports that, if its window, its memory, its backlog or its share of the loop
// iteration is full. commandCount is the number of its commands dispatched in this call of parseInput.
func (c *client) stallIfFull(commandCount int) bool {
	replies := &c.replies
	if replies.pendingCount == 0 {
		replies.extraUnits, c.input.mayRegisterScript = 0, false
	}
	if replies.getUsedUnits() >= c.getWindow() {
		c.tryLease()
	}
	switch window := c.getWindow(); {
	case replies.pendingCount >= window:
		c.stallInput(window / 2)
	case replies.getUsedUnits() >= window:
		c.stallInput(0)
	case c.usage.requestBytes > memory.SmallSize && replies.pendingCount > 0 && c.worker.memory.IsUnderPressure():
		c.stallInput(replies.pendingCount / 2)
	case commandCount%16 == 0 && c.getBacklog() >= maxBacklog:
		c.stallInput(window)
	case commandCount == maxCommandsPerIteration:
		c.yieldIteration()
	}
	return c.input.isStalled
}

// yieldIteration stops parsing until the next loop iteration.
func (c *client) yieldIteration() {
	c.stallInput(c.getWindow())
	c.input.hasYielded = true
	c.worker.yieldedClients.Push(c)
}

// endYield lets a client that used up its share of the previous loop iteration continue.
func (c *client) endYield() {
	c.input.hasYielded = false
	c.scheduleRun()
}

// checkInputLimits closes a client whose unparsed input and open transaction exceed --max-input, and
// has one that holds much memory paused if necessary.
func (c *client) checkInputLimits() {
	size := c.input.buffer.Len()
	if c.transaction != nil {
		size += c.transaction.queued.size
	} else if c.source != nil {
		size += c.source.GetState().TransactionSize
	}
	if int64(size) > int64(c.worker.proxy.Limits.MaxInput) {
		c.worker.counters.Evicted++
		c.closeWithError(resp.Error("ERR Protocol error: unprocessed input exceeds the proxy's --max-input"))
	}
	if c.input.isPaused || max(size, c.input.parser.MinSize())+c.getRequestBytes() > memory.SmallSize {
		c.updatePause()
	}
}

// handleProtocolError closes a client whose input cannot be parsed. If the input only exceeds the
// limits before authentication, it first finds out whether those apply.
func (c *client) handleProtocolError(err error) {
	if !c.isAuthRequired() && (errors.Is(err, resp.ErrUnauthenticatedCount) || errors.Is(err, resp.ErrUnauthenticatedBulk)) {
		c.startAdmission()
		return
	}
	if errors.Is(err, resp.ErrRequestTooLarge) {
		c.rejectOversizeInput()
		return
	}
	c.worker.counters.ProtocolErrors++
	c.worker.proxy.Log.Debug("protocol error", zap.String("client", c.socket.RemoteAddr()), zap.Error(err))
	c.closeWithError(resp.Error("ERR " + err.Error()))
}

func (c *client) closeForHTTP() {
	c.worker.proxy.Log.Warn("closing a client that sent an HTTP request", zap.String("client", c.socket.RemoteAddr()))
	c.Close()
}
