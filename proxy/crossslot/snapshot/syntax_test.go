package snapshot

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/resp"
)

func splitArguments(text string) [][]byte { return bytes.Split([]byte(text), []byte(" ")) }

func TestHasForeignSortPattern(t *testing.T) {
	formatHello := func(version string) []byte { return resp.Command("server", "redis", "version", version) }
	for options, expected := range map[string][2]bool{
		"ALPHA": {false, false}, "BY nosort": {false, false}, "STORE by": {false, false},
		"GET #": {true, false}, "BY {a}:*": {true, false}, "GET {a}:*->field": {true, false},
		"BY {b}:*": {true, true}, "GET *{a}": {true, true}, "GET ?{a}*": {true, true}, "BY {a}* GET w*": {true, true},
	} {
		args := splitArguments("SORT {a}list " + options)
		assert.Equal(t, expected, [2]bool{HasForeignSortPattern(args, formatHello("7.0.15")), HasForeignSortPattern(args, formatHello("8.0.0"))}, options)
	}
}

// FuzzSortOptions checks that a pattern's key contains the element, whatever the options are.
func FuzzSortOptions(f *testing.F) {
	for _, seed := range []string{"BY w*->f GET # LIMIT 0 1", "GET *\x00->f", "GET a*-> STORE", "BY \x00* GET ->*->\x00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		options, _ := parseSortOptions(splitArguments("SORT key " + text))
		for _, pattern := range options.patterns {
			if key := pattern.formatKey([]byte("element")); key != nil {
				require.Contains(t, string(key), "element")
			}
		}
	})
}

// FuzzGeoArguments checks that the storing command never has more than the client's arguments, nor another destination.
func FuzzGeoArguments(f *testing.F) {
	for _, seed := range []string{"STORE x STOREDIST y", "COUNT", "FROMMEMBER store STOREDIST", "STORE", "COUNT store STORE count"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for name, syntax := range geoSyntaxes {
			args := splitArguments(name + " 1 2 3 4 5 " + text)
			op, reparsed := geoOperation{syntax: syntax}, geoOperation{syntax: syntax}
			op.parseArguments(args)
			reparsed.parseArguments(op.storeArgs)
			require.LessOrEqual(t, len(op.storeArgs), len(args))
			require.Equal(t, op.storeArgs, reparsed.storeArgs)
			require.Equal(t, op.destination, reparsed.destination)
		}
	})
}
