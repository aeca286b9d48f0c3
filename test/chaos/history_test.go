package chaos

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestFindViolationsClassifiesHistories(t *testing.T) {
	const (
		unknown     = "ERR outcome unknown: the connection was lost"
		notRun      = "CLUSTERDOWN not run: the cluster could not take the command"
		scriptError = "ERR Script attempted to access a non local key in a cluster node"
	)
	// Client 1 writes 1:1 to a, then 1:2 to a and b atomically. Client 2 writes 2:1 to a.
	for name, test := range map[string]struct {
		a, b string
		// reply is the error for 1:2.
		reply                   string
		withoutCrash, withCrash []ViolationKind
	}{
		"no violation":                    {a: "1:1 1:2 2:1", b: "1:2"},
		"clients interleave":              {a: "2:1 1:1 1:2", b: "1:2"},
		"repeated":                        {a: "1:1 1:2 2:1 1:1", b: "1:2", withoutCrash: []ViolationKind{Duplicate}, withCrash: []ViolationKind{Duplicate}},
		"repeated in the second key":      {a: "1:1 1:2 2:1", b: "1:2 1:2", withoutCrash: []ViolationKind{Duplicate}, withCrash: []ViolationKind{Duplicate}},
		"swapped":                         {a: "1:2 2:1 1:1", b: "1:2", withoutCrash: []ViolationKind{Reordered}, withCrash: []ViolationKind{Reordered}},
		"only the first key":              {a: "1:1 1:2 2:1", withoutCrash: []ViolationKind{PartiallyApplied}, withCrash: []ViolationKind{PartiallyApplied}},
		"only the second key":             {a: "1:1 2:1", b: "1:2", withoutCrash: []ViolationKind{PartiallyApplied}, withCrash: []ViolationKind{PartiallyApplied}},
		"acknowledged and missing":        {a: "1:2 2:1", b: "1:2", withoutCrash: []ViolationKind{Lost}},
		"on the wrong key":                {a: "1:1 1:2 2:1", b: "1:2 2:1", withoutCrash: []ViolationKind{UnexpectedEntry}, withCrash: []ViolationKind{UnexpectedEntry}},
		"outcome unknown and applied":     {a: "1:1 1:2 2:1", b: "1:2", reply: unknown, withoutCrash: []ViolationKind{ClientError}},
		"outcome unknown and not applied": {a: "1:1 2:1", reply: unknown, withoutCrash: []ViolationKind{ClientError}},
		"not run":                         {a: "1:1 2:1", reply: notRun, withoutCrash: []ViolationKind{ClientError}},
		"not run but applied":             {a: "1:1 1:2 2:1", b: "1:2", reply: notRun, withoutCrash: []ViolationKind{AppliedDespiteNotRun, ClientError}, withCrash: []ViolationKind{AppliedDespiteNotRun}},
		"script error":                    {a: "1:1 2:1", reply: scriptError, withoutCrash: []ViolationKind{ClientError}, withCrash: []ViolationKind{ClientError}},
		"redirect sent to the client":     {a: "1:1 2:1", reply: "MOVED 1 127.0.0.1:1", withoutCrash: []ViolationKind{ClientError}, withCrash: []ViolationKind{ClientError}},
	} {
		t.Run(name, func(t *testing.T) {
			for withCrash, expected := range map[bool][]ViolationKind{false: test.withoutCrash, true: test.withCrash} {
				history := History{
					Writes: []Write{
						{Client: 1, Sequence: 1, Key: "a"},
						{Client: 1, Sequence: 2, Key: "a", SecondKey: "b", Error: test.reply},
						{Client: 2, Sequence: 1, Key: "a"},
					},
					Lists:   map[string][]string{"a": strings.Fields(test.a), "b": strings.Fields(test.b)},
					Crashed: withCrash,
				}
				var actual []ViolationKind
				for _, violation := range history.FindViolations() {
					actual = append(actual, violation.Kind)
				}
				require.Equal(t, expected, actual, "crashed: %t", withCrash)
			}
		})
	}
}
