package functions

import (
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// parseSnapshot builds a snapshot of nodes a, b, c... from descriptions separated by "|".
// Upper-case words are libraries, with a version after the first letter.
func parseSnapshot(text string) snapshot {
	var c snapshot
	for i, description := range strings.Split(text, "|") {
		id := string(rune('a' + i))
		p := primaryState{Node: &redisclient.Node{ID: id, Address: id}, ownsSlots: true}
		contents := &inventory{callCounts: callCounts{runID: "first"}, libraries: map[string]library{}}
		p.inventory = contents
		for word := range strings.FieldsSeq(description) {
			key, value, _ := strings.Cut(word, "=")
			number, _ := strconv.Atoi(value)
			switch key {
			case "slotless":
				p.ownsSlots = false
			case "down":
				p.inventory, p.err = nil, errors.New("down")
			case "run":
				contents.runID = value
			case "loads":
				contents.loads = number
			case "deletes":
				contents.deletes = number
			case "flushes":
				contents.flushes = number
			case "up":
				contents.uptime = time.Duration(number) * time.Second
			default:
				contents.libraries[word[:1]] = library{digest: word, sourceDigest: word}
			}
		}
		c = append(c, p)
	}
	return c
}

func formatCopies(copies []libraryCopy) string {
	var words []string
	for _, c := range copies {
		words = append(words, c.name+">"+c.target.ID)
	}
	return strings.Join(words, " ")
}

func TestPlanCopies(t *testing.T) {
	for _, c := range []struct {
		name      string
		snapshots []string
		expected  string
	}{
		{"new shard", []string{"L M | L M | slotless"}, "L>c M>c"},
		{"new shard that owns slots already", []string{"L | L | "}, "L>c"},
		{"cluster doubled", []string{"L loads=1 | "}, "L>b"},
		{"cluster doubled long after a restart", []string{"L up=90 | up=5"}, "L>b"},
		{"holders deleted other libraries", []string{"L deletes=4 | L flushes=1 | "}, "L>c"},
		{"versions differ", []string{"L1 | L2 | L1 | slotless"}, ""},
		{"deletion in progress", []string{"deletes=1 | L | L"}, ""},
		{"deletion in progress and a shard joins", []string{"deletes=1 | L | L | slotless"}, ""},
		{"one node flushed", []string{"flushes=1 | L | L"}, "L>a"},
		{"two nodes flushed", []string{"flushes=1 | flushes=1 | L loads=1"}, ""},
		{"half flushed", []string{"flushes=1 | L loads=1"}, ""},
		{"flushed and given another set", []string{"flushes=1 M | L M | L M"}, ""},
		{"flushed after older deletions", []string{"L deletes=2 | L | L", "deletes=2 flushes=1 | L | L"}, "L>a"},
		{"flushed after deletions, without an earlier snapshot", []string{"deletes=2 flushes=1 | L | L"}, ""},
		{"library is newer than the deletions", []string{"deletes=1 | deletes=1", "L loads=1 deletes=1 | deletes=1"}, "L>b"},
		{"stale holder returns", []string{"deletes=1 | deletes=1 | down", "deletes=1 | deletes=1 | L loads=1"}, ""},
		{"stale holder returns from disk to restarted nodes", []string{"up=60 | up=60 | L up=1"}, ""},
		{"stale holder joins", []string{" | | slotless L loads=1"}, ""},
		{"deletion is remembered after restarts reset the counts", []string{"L | L | L loads=1", "deletes=1 | deletes=1 | down", "run=2 | run=2 | L loads=1"}, ""},
		{"deleted and loaded again", []string{"L | L", "deletes=1 | deletes=1", "L loads=1 deletes=1 | L loads=1 deletes=1 | "}, "L>c"},
		{"new shard while a primary is unreachable", []string{"L | down | slotless"}, "L>c"},
		{"restarted while a primary is unreachable", []string{"L | L | L | down | "}, "L>e"},
		{"an unreachable primary may have recorded a deletion", []string{"L loads=1 | down | "}, ""},
		{"an unreachable primary does not count toward a majority", []string{"L | L | down | flushes=1"}, ""},
		{"INFO is denied", []string{"L run= | L run= | run="}, ""},
	} {
		history := newLibraryHistory()
		var last snapshot
		for _, text := range c.snapshots {
			last = parseSnapshot(text)
			history.addSnapshot(last)
		}
		assert.Equal(t, c.expected, formatCopies(history.planCopies(last)), c.name)
	}
}

func TestMustRevertCopy(t *testing.T) {
	for after, expected := range map[string]bool{
		"L | L | L | L":                         false,
		"down | L | L | L":                      false,
		"flushes=1 | L | L | L":                 false,
		"deletes=1 | L | L | L":                 true,
		"flushes=1 | flushes=1 | flushes=1 | L": true,
		"L | L | L | L flushes=1":               false,
		"L | L | L | L deletes=1":               true,
		"deletes=1 | L | L | L2":                false,
	} {
		history, before := newLibraryHistory(), parseSnapshot("L | L | L | slotless")
		history.addSnapshot(before)
		copied := history.planCopies(before)[0]
		c := parseSnapshot(after + " slotless")
		history.addSnapshot(c)
		assert.Equal(t, expected, history.mustRevertCopy(copied, c), after)
	}
}

func TestDetectCopiesIgnoresNewLibraries(t *testing.T) {
	for _, c := range []struct{ before, after, expected string }{
		{"L | ", "L | L loads=1", "L>b"},
		{"L | L", "L | L flushes=1 loads=1", "L>b"},
		{"L | L", "L | L run=2 loads=1", "L>b"},
		{"L | L", "L | L run=2", ""},
		{"L | L", "L loads=1 | L loads=1", ""},
		{" | ", "L loads=1 | L loads=1", ""},
		{"L | L", "L flushes=1 loads=1 | L flushes=1 loads=1", ""},
	} {
		history := newLibraryHistory()
		history.addSnapshot(parseSnapshot(c.before))
		assert.Equal(t, c.expected, formatCopies(detectCopies(history.latest, parseSnapshot(c.after))), c)
	}
}

// No library is copied to a node that deleted it, under any interleaving of deletions, proxy restarts, unreachable nodes
// and new shards.
func TestDeletedLibraryIsNeverRestored(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		nodes := make([]string, rapid.IntRange(2, 6).Draw(t, "nodes"))
		for i := range nodes {
			nodes[i] = "L loads=1"
		}
		history := newLibraryHistory()
		t.Repeat(map[string]func(*rapid.T){
			"delete": func(t *rapid.T) {
				nodes[rapid.IntRange(0, len(nodes)-1).Draw(t, "node")] = "deletes=1" + rapid.SampledFrom([]string{"", " flushes=1", " M"}).Draw(t, "also")
			},
			"join":      func(*rapid.T) { nodes = append(nodes, "slotless") },
			"new proxy": func(*rapid.T) { history = newLibraryHistory() },
			"pass": func(t *rapid.T) {
				c := parseSnapshot(strings.Join(nodes, "|"))
				if down := rapid.IntRange(-1, len(c)-1).Draw(t, "down"); down >= 0 {
					c[down].inventory = nil
				}
				history.addSnapshot(c)
				for _, r := range history.planCopies(c) {
					require.False(t, r.name == "L" && r.target.deletes > 0)
				}
			},
		})
	})
}

func TestFingerprintReflectsEveryChange(t *testing.T) {
	info := "# Server\r\nrun_id:r\r\nuptime_in_seconds:7\r\nrole:master\r\n" +
		"cmdstat_function|load:calls=3,usec=9\r\ncmdstat_function|delete:calls=2,usec=1\r\ncmdstat_function|flush:calls=1,usec=1\r\n"
	base := parseInventory(redisclient.ParseInfo(info))
	assert.Equal(t, callCounts{runID: "r", loads: 3, deletes: 2, flushes: 1}, base.callCounts)
	for field, value := range map[string]string{
		"run_id": "s", "master_replid": "x", "cmdstat_function|load": "calls=3,usec=8", "cmdstat_function|restore": "calls=1",
	} {
		other := parseInventory(redisclient.ParseInfo(field + ":" + value + "\r\n" + info)) // the first occurrence is read
		assert.NotEqual(t, base.fingerprint, other.fingerprint, field)
	}
}

func TestDriftDescriptionIncludesTheFix(t *testing.T) {
	drift := parseSnapshot("L1 M | L2 M | L1 M | M | down").findDrift()
	require.Equal(t, []Drift{{"L", []string{"d"}, [][]string{{"a", "c"}, {"b"}}}}, drift)
	assert.Contains(t, drift[0].String(), `library "L" has 2 versions (a, c | b) but is missing from d; `)
	assert.Contains(t, drift[0].String(), "FUNCTION LOAD REPLACE")
}
