package chaos

import (
	"fmt"
	"strings"
)

// Write is one attempt to append an entry, and its result.
type Write struct {
	// Sequence increases with each write of one Client.
	Client, Sequence int
	// Method is the name of the writeMethod.
	Method string
	Key    string
	// SecondKey, if not empty, is a second list that gets the entry in the same atomic step.
	SecondKey string
	// Error is the text of the error reply, or empty after success.
	Error string
}

// Entry returns the value that the write appends.
func (w Write) Entry() string { return fmt.Sprintf("%d:%d", w.Client, w.Sequence) }

func (w Write) isNotRun() bool { return strings.Contains(w.Error, " not run: ") }

func (w Write) isOutcomeUnknown() bool { return strings.HasPrefix(w.Error, "ERR outcome unknown: ") }

// History is every write to a set of initially empty lists, and their contents after the last reply.
type History struct {
	Writes []Write
	// Lists holds the final entries of each key.
	Lists map[string][]string
	// Crashed is true if a node crashed. The cluster may then lose acknowledged writes, and the proxy may reply
	// "outcome unknown" or "not run".
	Crashed bool
}

// ViolationKind identifies the guarantee that a write violated.
type ViolationKind string

// The kinds of violation.
const (
	Duplicate            ViolationKind = "duplicate"
	Reordered            ViolationKind = "reordered"
	PartiallyApplied     ViolationKind = "partially applied"
	AppliedDespiteNotRun ViolationKind = `ran despite "not run"`
	Lost                 ViolationKind = "lost"
	ClientError          ViolationKind = "client error"
	UnexpectedEntry      ViolationKind = "never sent to this key"
)

// Violation is one breach of a guarantee.
type Violation struct {
	Kind   ViolationKind
	Detail string
}

// listEntry is an entry in one list.
type listEntry struct{ key, entry string }

// FindViolations returns every violation in the history.
func (h History) FindViolations() []Violation {
	sent := map[listEntry]Write{}
	for _, w := range h.Writes {
		sent[listEntry{w.Key, w.Entry()}] = w
		if w.SecondKey != "" {
			sent[listEntry{w.SecondKey, w.Entry()}] = w
		}
	}
	var violations []Violation
	stored := map[listEntry]bool{}
	for key, entries := range h.Lists {
		latest := map[int]Write{}
		for _, entry := range entries {
			current := listEntry{key, entry}
			w, known := sent[current]
			switch {
			case !known:
				violations = append(violations, Violation{UnexpectedEntry, fmt.Sprintf("%q in %s", entry, key)})
			case stored[current]:
				violations = append(violations, Violation{Duplicate, fmt.Sprintf("%+v in %s", w, key)})
			case w.Sequence < latest[w.Client].Sequence:
				violations = append(violations, Violation{Reordered, fmt.Sprintf("%+v after %+v in %s", w, latest[w.Client], key)})
			default:
				latest[w.Client] = w
			}
			stored[current] = true
		}
	}
	for _, w := range h.Writes {
		for _, kind := range h.classifyWrite(w, stored) {
			violations = append(violations, Violation{kind, fmt.Sprintf("%+v", w)})
		}
	}
	return violations
}

// classifyWrite returns the violations that follow from comparing the reply to w with the stored entries.
func (h History) classifyWrite(w Write, stored map[listEntry]bool) (kinds []ViolationKind) {
	applied := stored[listEntry{w.Key, w.Entry()}]
	if w.SecondKey != "" && applied != stored[listEntry{w.SecondKey, w.Entry()}] {
		kinds, applied = append(kinds, PartiallyApplied), true
	}
	if applied && w.isNotRun() {
		kinds = append(kinds, AppliedDespiteNotRun)
	}
	if !applied && w.Error == "" && !h.Crashed {
		kinds = append(kinds, Lost)
	}
	if allowed := h.Crashed && (w.isNotRun() || w.isOutcomeUnknown()); w.Error != "" && !allowed {
		kinds = append(kinds, ClientError)
	}
	return kinds
}
