package commands

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Timeout locates the argument that says how long a command blocks.
type Timeout struct {
	// Index is 0 if the position is unknown, as for most modules' commands.
	Index int
	Unit  time.Duration
}

// FindTimeout locates the timeout in the args of a Blocking command, and reports whether this call may block.
func (c *Command) FindTimeout(args [][]byte) (timeout Timeout, mayBlock bool) {
	switch {
	case c.Finder() == StreamOptions:
		timeout.Unit = time.Millisecond
		for i := 1; i+1 < len(args) && !strings.EqualFold(string(args[i]), "streams"); i++ {
			if strings.EqualFold(string(args[i]), "group") {
				i += 2
			} else if strings.EqualFold(string(args[i]), "block") {
				timeout.Index = i + 1
			}
		}
		return timeout, timeout.Index > 0
	case c.Name == "ts.read":
		const firstOption = 3
		for i := firstOption; i+1 < len(args); i++ {
			if matchesOption(args[i], "block") {
				return Timeout{i + 1, time.Millisecond}, true
			}
		}
		return Timeout{}, false
	case c.Name == "blmpop" || c.Name == "bzmpop":
		return Timeout{1, time.Second}, true
	case slices.Contains([]string{"blpop", "brpop", "brpoplpush", "blmove", "bzpopmin", "bzpopmax"}, c.Name):
		return Timeout{len(args) - 1, time.Second}, true
	}
	return Timeout{}, true
}

// GetDeadline returns now plus the timeout in args. It returns the maximum duration for a timeout
// that is unlimited, unknown or invalid; a node rejects an invalid one.
func (t Timeout) GetDeadline(args [][]byte, now time.Duration) time.Duration {
	if t.Index > 0 {
		count, err := strconv.ParseFloat(string(args[t.Index]), 64)
		if duration := count * float64(t.Unit); err == nil && duration > 0 && duration < math.MaxInt64/2 {
			return now + time.Duration(duration)
		}
	}
	return math.MaxInt64
}

// Format returns the argument for a timeout of duration, rounded up to whole milliseconds and at least one.
func (t Timeout) Format(duration time.Duration) []byte {
	milliseconds := max(math.Ceil(float64(duration)/float64(time.Millisecond)), 1)
	return strconv.AppendFloat(nil, milliseconds*float64(time.Millisecond)/float64(t.Unit), 'f', -1, 64)
}
