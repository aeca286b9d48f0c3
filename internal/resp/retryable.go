package resp

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/slots"
)

// RetryCause is a reason why a node rejected a command that can succeed later.
type RetryCause uint8

// The retry causes.
const (
	NotRetryable RetryCause = iota // any other reply
	Moved                          // MOVED: another node owns the slot
	Ask                            // ASK: the slot is migrating, and the keys are not on its source
	TryAgain                       // TRYAGAIN: the slot is migrating, and only some keys are present
	Unavailable                    // the node or the cluster cannot serve for now
	NoScript                       // the node's cache lacks the script
	NoFunction                     // the node lacks the function
)

// RetryableError is a parsed error reply. Its zero value stands for any other reply.
type RetryableError struct {
	Cause RetryCause
	// Slot, Host and Port are set for Moved and Ask. Host may be empty.
	Slot       slots.Slot
	Host, Port string
}

// Whole messages are matched, never prefixes: an error that a script raises after
// writing can start with anything, but the server appends to its end.
var (
	retryCauses = map[string]RetryCause{
		"TRYAGAIN Multiple keys request during rehashing of slot":                                      TryAgain,
		"TRYAGAIN Slot is being trimmed":                                                               TryAgain,
		"CLUSTERDOWN The cluster is down":                                                              Unavailable,
		"CLUSTERDOWN The cluster is down and only accepts read commands":                               Unavailable,
		"CLUSTERDOWN Hash slot not served":                                                             Unavailable,
		"LOADING Redis is loading the dataset in memory":                                               Unavailable,
		"LOADING Valkey is loading the dataset in memory":                                              Unavailable,
		"MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.":             Unavailable,
		"UNBLOCKED force unblock from blocking operation, instance state changed (master -> replica?)": Unavailable,
		"NOSCRIPT No matching script. Please use EVAL.":                                                NoScript,
		"NOSCRIPT No matching script.":                                                                 NoScript,
		"ERR Function not found":                                                                       NoFunction,
	}
	redirectPattern = regexp.MustCompile(`^(MOVED|ASK) (\d{1,5}) (\S*):(\d{1,5})$`)
)

// ParseRetryable classifies reply, which may be of any type.
func ParseRetryable(reply []byte) RetryableError {
	if !IsError(reply) {
		return RetryableError{}
	}
	text := Text(reply)
	if cause, ok := retryCauses[string(text)]; ok || !HasAnyCode(reply, "MOVED", "ASK") {
		return RetryableError{Cause: cause}
	}
	match := redirectPattern.FindStringSubmatch(string(text))
	if match == nil {
		return RetryableError{}
	}
	slot, _ := strconv.Atoi(match[2])
	if slot >= slots.Count {
		return RetryableError{}
	}
	cause := Moved
	if match[1] == "ASK" {
		cause = Ask
	}
	return RetryableError{Cause: cause, Slot: slots.Slot(slot), Host: strings.Trim(match[3], "[]?"), Port: match[4]}
}

// IsClusterError reports whether the state of the node or the slot caused the error, whatever the command.
func (e RetryableError) IsClusterError() bool { return e.Cause >= Moved && e.Cause <= Unavailable }

// DescribeError returns the text of an error reply, reworded so that a client never sees a redirect.
func DescribeError(reply []byte) string {
	switch ParseRetryable(reply).Cause {
	case Moved:
		return "the slot is changing owner"
	case Ask, TryAgain:
		return "the slot is being moved"
	}
	return string(Text(reply))
}
