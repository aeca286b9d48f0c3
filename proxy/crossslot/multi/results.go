package multi

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/slotwise/slotwise/internal/resp"
)

// outcome says whether the commands of a part have run.
type outcome uint8

const (
	hasRun outcome = iota
	notRun
	unknown
	outcomeCount
)

const (
	notRunPrefix  = "ERR not run: "
	unknownPrefix = "ERR outcome unknown: "
	skippedCause  = "it had to follow commands in another slot, which failed"
)

// Results reads the results of a transaction's commands, in order, from the replies to its parts.
type Results struct {
	parts  []partResult
	counts [outcomeCount]int
}

type partResult struct {
	outcome outcome
	// frames has the unread results of a part that has run. For any other, it is the error reply, or nil if it was not sent.
	frames []byte
}

// NewResults takes each part's reply to EXEC, which is nil if the part was not sent. Any error reply other than one for
// an unknown outcome must mean that the part did not run.
func NewResults(replies [][]byte) *Results {
	r := &Results{parts: make([]partResult, len(replies))}
	for i, reply := range replies {
		part := partResult{notRun, reply}
		if bytes.HasPrefix(reply, []byte("-"+unknownPrefix)) {
			part.outcome = unknown
		} else if reply != nil && !resp.IsError(reply) {
			_, frames := resp.Contents(reply)
			part = partResult{hasRun, frames}
		}
		r.parts[i] = part
		r.counts[part.outcome]++
	}
	return r
}

// HasRunNothing reports whether every part is known not to have run.
func (r *Results) HasRunNothing() bool { return r.counts[notRun] == len(r.parts) }

// HasRun reports whether part is known to have run.
func (r *Results) HasRun(part int) bool { return r.parts[part].outcome == hasRun }

// ReadResult returns the result of the next command of part. If that part has failed, it is an error that says whether
// the command may have run.
func (r *Results) ReadResult(part int) (result []byte) {
	switch p := &r.parts[part]; p.outcome {
	case hasRun:
		result, p.frames = resp.Cut(p.frames)
		return result
	case notRun:
		return r.formatFailure(notRunPrefix, part)
	default:
		return r.formatFailure(unknownPrefix, part)
	}
}

// ReadPieces is ReadResult for the command name, which was divided into one piece in each of parts. It returns the
// pieces' results if all have run, and otherwise the command's error reply.
func (r *Results) ReadPieces(name string, isWrite bool, parts []int32) (results [][]byte, failure []byte) {
	failedPart := -1
	for _, index := range parts {
		if part := int(index); r.HasRun(part) {
			results = append(results, r.ReadResult(part))
		} else if failedPart < 0 || r.parts[part].outcome > r.parts[failedPart].outcome {
			failedPart = part
		}
	}
	switch {
	case failedPart < 0:
		return results, nil
	case !isWrite || results == nil || r.parts[failedPart].outcome == unknown:
		return nil, r.ReadResult(failedPart)
	}
	return nil, r.formatFailure(fmt.Sprintf("ERR '%s' is only partly done, in %d of its %d slots: ", name, len(results), len(parts)), failedPart)
}

// ReadSteps is ReadResult for a command that was queued as one step in each of parts: first those that prepare it, then the
// command itself, then one that cleans up. If its part has run, an error in a preparing step replaces its result.
func (r *Results) ReadSteps(parts []int32) (result []byte) {
	commandIndex := len(parts) - 2
	hasCommandRun := r.HasRun(int(parts[commandIndex]))
	for index, part := range parts {
		stepResult := r.ReadResult(int(part))
		if result == nil && (index == commandIndex || hasCommandRun && resp.IsError(stepResult)) {
			result = stepResult
		}
	}
	return result
}

// formatFailure returns an error reply of prefix, the cause of the failure of part, and the outcomes of all parts.
func (r *Results) formatFailure(prefix string, part int) []byte {
	cause := skippedCause
	if reply := r.parts[part].frames; reply != nil {
		cause = string(resp.Text(reply))
		for _, redundant := range []string{resp.ExecAbortPrefix, notRunPrefix, unknownPrefix, "CLUSTERDOWN not run: "} {
			cause = strings.TrimPrefix(cause, redundant)
		}
	}
	return resp.Errorf("%s%s (the transaction was split by slot; parts run: %d, not run: %d, unknown: %d)",
		prefix, cause, r.counts[hasRun], r.counts[notRun], r.counts[unknown])
}
