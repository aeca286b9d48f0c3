package pop

import (
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// maxTimeout, in milliseconds, is where a server's addition of the Unix time starts to overflow, to within decades.
	maxTimeout = math.MaxInt64 - 1<<40
	// maxFiniteTimeout, in milliseconds, is where a timeout counts as unlimited.
	maxFiniteTimeout = float64(task.Never / 2 / time.Millisecond)
)

// ParseTimeout returns the deadline of the command in e, whose argument seconds is its timeout, or a server's error.
func ParseTimeout(e *crossslot.Executor, seconds []byte) (deadline time.Duration, errorReply []byte) {
	milliseconds, isNumber := parseMilliseconds(string(seconds))
	if !isNumber {
		return 0, resp.Error("ERR timeout is not a float or out of range")
	}
	return computeDeadline(e.Now(), milliseconds)
}

// parseMilliseconds converts seconds, in the syntax of C's strtold, and rounds up.
func parseMilliseconds(seconds string) (milliseconds float64, isNumber bool) {
	if lower := strings.ToLower(seconds); strings.Contains(lower, "0x") && !strings.Contains(lower, "p") {
		seconds += "p0" // Go requires the exponent
	}
	value, err := strconv.ParseFloat(seconds, 64)
	isNumber = (err == nil || errors.Is(err, strconv.ErrRange)) && !math.IsNaN(value) && !strings.Contains(seconds, "_")
	return math.Ceil(value * 1000), isNumber
}

func computeDeadline(now time.Duration, milliseconds float64) (deadline time.Duration, errorReply []byte) {
	switch {
	case milliseconds < 0:
		return 0, resp.Error("ERR timeout is negative")
	case milliseconds > maxTimeout:
		return 0, resp.Error("ERR timeout is out of range")
	case milliseconds == 0 || milliseconds > maxFiniteTimeout:
		return task.Never, nil
	}
	return now + time.Duration(milliseconds)*time.Millisecond, nil
}
