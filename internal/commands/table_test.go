package commands

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func splitName(c *Command) []string { return strings.Split(c.Name, "|") }

func TestLookupFindsEveryCommandInAnyCase(t *testing.T) {
	for _, c := range Builtin().All() {
		for _, name := range []string{c.Name, strings.ToUpper(c.Name), strings.ToUpper(c.Name[:2]) + c.Name[2:]} {
			assert.Same(t, c, Builtin().Lookup(toArgs(strings.Split(name, "|")...)), name)
		}
	}
	assert.Nil(t, Builtin().Lookup(nil))
	assert.Nil(t, Builtin().Lookup(toArgs("")))
	assert.Nil(t, Builtin().Lookup(toArgs("script|load")))
}

// Every change of one byte, in names of each length that packing treats differently.
func TestLookupDistinguishesSimilarNames(t *testing.T) {
	const longest = "az_.-0123@[`{bcdefghijkl"
	for length := 1; length <= len(longest); length++ {
		name, command := longest[:length], &Command{Name: "container|" + longest[:length]}
		x := newNameIndex(map[string]*Command{name: command})
		for position := range length {
			for b := range 256 {
				changed := []byte(name)
				changed[position] = byte(b)
				same := byte(b) == name[position] || byte(b) == strings.ToUpper(name)[position]
				if found := x.findCommand(changed) != nil; found != same {
					t.Fatalf("lookup of %q in [%q]: found is %v", changed, name, found)
				}
			}
		}
		assert.Nil(t, x.findCommand([]byte(name+name[length-1:])))
	}
}

func TestRoutingAllocatesNothing(t *testing.T) {
	table, keys := Builtin(), make([]int, 0, 8)
	for _, line := range []string{
		"GET k", "EVALSHA sha 2 a b c", "MSET a 1 b 2", "ZUNIONSTORE d 2 a b", "OBJECT ENCODING k",
		"GEORADIUSBYMEMBER k m 1 km STORE d", "SORT k BY w STORE d", "XREAD COUNT 1 STREAMS a 0",
	} {
		args := toArgs(strings.Fields(line)...)
		assert.Zero(t, testing.AllocsPerRun(100, func() { keys, _ = table.Lookup(args).Keys(args, keys[:0]) }), line)
		assert.NotEmpty(t, keys, line)
	}
}

func TestCallErrorsMatchTheServer(t *testing.T) {
	client := startServer(t)
	table := fetchServerTable(t, client)
	assert.Empty(t, table.FormatCallError(toArgs("get", "key")))

	for _, c := range table.All() {
		for _, count := range []int{c.getMinArgCount() - 1, c.getMinArgCount() + 1} {
			if words := splitName(c); count >= len(words) && !c.AcceptsCount(count) {
				words = append(words, make([]string, count-len(words))...)
				require.EqualError(t, sendCommand(t, client, words...).Err(), table.FormatCallError(toArgs(words...)))
			}
		}
	}

	piece := rapid.SampledFrom([]string{"a", "B", "'", "%s", " ", "\r\n", "\x00", "\xff", "é", strings.Repeat("x", 61)})
	text := rapid.Map(rapid.SliceOfN(piece, 0, 6), func(pieces []string) string { return strings.Join(pieces, "") })
	rapid.Check(t, func(r *rapid.T) {
		words := rapid.SliceOfN(text, 1, 8).Draw(r, "words")
		if container := rapid.SampledFrom([]string{"", "", "Client", "command"}).Draw(r, "container"); container != "" {
			words = append([]string{container}, words...)
		}
		require.EqualError(r, sendCommand(t, client, words...).Err(), table.FormatCallError(toArgs(words...)))
	})
	require.EqualError(t, sendCommand(t, client, "bare").Err(), table.FormatCallError(toArgs("bare")))
}

func BenchmarkLookup(b *testing.B) {
	table, args := Builtin(), toArgs("EVALSHA", "sha", "1", "key")
	for b.Loop() {
		table.Lookup(args)
	}
}
