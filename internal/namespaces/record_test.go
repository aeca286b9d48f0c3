package namespaces

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

var entryGenerator = rapid.Custom(func(t *rapid.T) Entry {
	return Entry{
		Name:      rapid.StringMatching(`[ab_-]{1,2}`).Draw(t, "name"),
		Databases: rapid.SliceOfN(rapid.IntRange(0, 400), 0, 200).Draw(t, "databases"),
		Coverage:  rapid.SampledFrom([]Coverage{"", Unsearched, Complete}).Draw(t, "coverage"),
	}
})

func TestEntriesListEveryDatabaseOrOverflow(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var record Record
		expected := map[string][]int{}
		for _, added := range rapid.SliceOf(entryGenerator).Draw(t, "entries") {
			var err error
			record, err = record.withEntry(added)
			require.NoError(t, err)
			expected[added.Name] = append(expected[added.Name], added.Databases...)
		}
		decoded, err := decodeRecord(record.encodeJSON())
		require.NoError(t, err)
		require.True(t, decoded.hasSameEntries(record))
		require.Len(t, decoded.Entries, len(expected))
		for name, databases := range expected {
			entry, _ := decoded.FindEntry(name)
			listed := entry.ListDatabases()
			lacksDatabase := slices.ContainsFunc(databases, func(database int) bool { return !slices.Contains(listed, database) })
			require.Equal(t, lacksDatabase, entry.Coverage == Overflowed)
		}
	})
}

func TestLargestRecordFitsItsBound(t *testing.T) {
	entry := Entry{Added: math.MaxInt64, Coverage: Overflowed}
	for i := range MaxListedDatabases {
		entry.Databases = append(entry.Databases, math.MaxInt32-MaxListedDatabases+i)
	}
	record := Record{Created: math.MaxInt64, Generation: math.MaxInt64}
	for i := range maxEntries {
		entry.Name = fmt.Sprintf("%0*d", slots.MaxNamespaceBytes, i)
		record.Entries = append(record.Entries, entry)
	}
	require.Less(t, len(record.encodeJSON()), MaxRecordBytes)
	_, err := record.withEntry(Entry{Name: "extra"})
	require.ErrorIs(t, err, errFull)
}

func TestOnlyLostEntriesAreRestored(t *testing.T) {
	cached := Record{Created: 7, Generation: 5, Entries: []Entry{{Name: "shop", Coverage: Complete}}}
	for name, test := range map[string]struct {
		stored     Record
		isRestored bool
	}{
		"deleted key":            {Record{}, true},
		"written after a loss":   {Record{Created: 8, Generation: 9}, true},
		"rolled back":            {Record{Created: 7, Generation: 4}, true},
		"removed by an operator": {Record{Created: 7, Generation: 6}, false},
	} {
		require.Equal(t, test.isRestored, test.stored.restoreFrom(cached).ContainsKey([]byte("{shop}a")), name)
	}
}

func TestInvalidRecordsAreRejected(t *testing.T) {
	for _, entries := range []string{
		`{"name":"a b","coverage":"complete"}`, `{"name":"a"}`, `{"name":"a","coverage":"complete","databases":[3]}`,
		`{"name":"a","coverage":"complete","databases":[17,16]}`, `{"name":"b","coverage":"complete"},{"name":"a","coverage":"complete"}`, `1`,
	} {
		_, err := decodeRecord(`{"format":1,"namespaces":[` + entries + `]}`)
		require.ErrorIs(t, err, errCorrupt, entries)
	}
	_, err := decodeRecord(`{"namespaces":{},"format":2}`)
	require.ErrorIs(t, err, errNewerFormat)
}

func FuzzDecodeRecord(f *testing.F) {
	f.Add(`{"format":1,"created":1,"generation":2,"namespaces":[{"name":"a","added":1,"databases":[16],"coverage":"complete"}]}`)
	f.Add(strings.Repeat("[", 100))
	f.Fuzz(func(t *testing.T, text string) {
		if record, err := decodeRecord(text); err == nil {
			again, err := decodeRecord(record.encodeJSON())
			require.NoError(t, err)
			require.True(t, again.hasSameEntries(record))
		}
	})
}

func FuzzContainsKeyAgreesWithTheKeyMapping(f *testing.F) {
	for _, key := range []string{"{shop}", "{shop:12}a", "{shop:0}a", "{shop:012}a", "{shop:}a", "{shop:+1}", "{shop", "a{shop}", "{shop:1:2}", "{shop:2147483648}"} {
		f.Add(key)
	}
	mapping, _ := slots.NewNamespace("shop")
	record := Record{Entries: []Entry{{Name: "shop"}}}
	f.Fuzz(func(t *testing.T, key string) {
		name, database, ok := mapping.ClientName([]byte(key))
		ok = ok && database <= math.MaxInt32 // SELECT accepts no other
		require.Equal(t, ok, record.ContainsKey([]byte(key)))
		if ok {
			require.Equal(t, key, string(FormatTag("shop", database))+string(name))
		}
	})
}
