package gather

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzParsePrefixes(f *testing.F) {
	for _, seed := range []string{"ON HASH PREFIX 2 a b SCHEMA f TEXT", "prefix 1 a prefix 1 b", "PREFIX -1", "PREFIX 9223372036854775807 a", "PREFIX"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		options := bytes.Fields(text)
		prefixes := parsePrefixes(options)
		require.Subset(t, options, prefixes)
		require.Empty(t, parsePrefixes(slices.Insert(options, 0, []byte("SCHEMA"))), "the fields' names are not options")
	})
}
