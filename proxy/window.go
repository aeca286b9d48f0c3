package proxy

import "github.com/slotwise/slotwise/internal/resp"

// A shared connection must be read whether or not a client reads, so memory is bounded by how many
// commands a client may have pending: its window. The window grows while replies are small, and
// shrinks to about windowBytes when they are large.
const (
	initialWindow = 32
	maxWindow     = 128
	windowBytes   = 16 << 20
	// leasedWindow replaces the window during a lease. A command then takes one more
	// unit of it for each leasedUnitBytes of its size.
	leasedWindow    = 32 << 10
	leasedUnitBytes = windowBytes / leasedWindow
)

func (c *client) getWindow() int {
	if c.lease != nil {
		return leasedWindow
	}
	return c.replies.window
}

// getUsedUnits returns how much of the window the pending commands take.
func (q *replyQueue) getUsedUnits() int { return q.pendingCount + q.extraUnits }

// adjustWindow updates the window after a reply of replySize bytes.
func (q *replyQueue) adjustWindow(replySize int) {
	if replySize > windowBytes/maxWindow {
		q.window = max(2, min(q.window+1, windowBytes/replySize))
	} else if q.window < maxWindow {
		q.window++
	}
}

// countMGETUnits returns the units of the window that an MGET takes. Each further key can return as large a value as a GET,
// and counts twice, because joining the parts copies them.
func countMGETUnits(keyCount int) int { return 1 + 2*(keyCount-1) }

// chargeWindow counts what a pending command takes beyond one unit of the window, until nothing is pending.
func (c *client) chargeWindow(parsed *resp.Request) {
	if args := parsed.Args; len(args) > 2 && resp.IsKeyword(args[0], "mget") {
		c.replies.extraUnits += countMGETUnits(len(args)-1) - 1
	}
	if c.lease != nil {
		c.replies.extraUnits += len(parsed.Frame) / leasedUnitBytes
	}
}
