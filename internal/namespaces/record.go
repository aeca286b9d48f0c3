// Package namespaces keeps the cluster's record of namespaces. Proxies without a namespace read it to leave the
// namespaces' keys alone, and proxies with one to find its databases.
package namespaces

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/slots"
)

const (
	// ImplicitDatabaseCount is the number of databases, from 0, that every namespace has without listing them.
	ImplicitDatabaseCount = 16
	// MaxListedDatabases bounds Entry.Databases.
	MaxListedDatabases = 240
	// MaxRecordBytes exceeds the size of a record with maxEntries full entries.
	MaxRecordBytes = 3 << 20

	maxEntries   = 1024
	recordFormat = 1
)

var (
	errCorrupt     = errors.New("the record of namespaces in " + recordstore.NamespacesKey + " is corrupt; delete that key on its node, or run slotwise namespaces add")
	errNewerFormat = errors.New("the record of namespaces in " + recordstore.NamespacesKey + " has a newer format; upgrade Slotwise")
	errFull        = fmt.Errorf("the cluster has %d namespaces, which is the limit; see slotwise namespaces remove", maxEntries)
)

// Coverage says whether an Entry lists every database that can have keys.
type Coverage string

// The values of Coverage.
const (
	// Unsearched: the cluster has not been searched for databases that were in use before the registration.
	Unsearched Coverage = "unsearched"
	Complete   Coverage = "complete"
	// Overflowed: more than MaxListedDatabases would have to be listed.
	Overflowed Coverage = "overflowed"
)

// Entry is one namespace.
type Entry struct {
	Name string `json:"name"`
	// Added is the time of the registration, in Unix milliseconds.
	Added int64 `json:"added"`
	// Databases are those from ImplicitDatabaseCount on that have been used, in ascending order.
	Databases []int    `json:"databases,omitempty"`
	Coverage  Coverage `json:"coverage"`
}

// Record is the content of recordstore.NamespacesKey. It is immutable, and its zero value has no namespaces.
type Record struct {
	Format int `json:"format"`
	// Created, in Unix milliseconds, distinguishes the record from one that was written after a loss of the key.
	Created int64 `json:"created"`
	// Generation increases with each change.
	Generation int64 `json:"generation"`
	// Entries are sorted by name.
	Entries []Entry `json:"namespaces"`
}

// decodeRecord parses the text of the record's key, which is empty if the key does not exist.
func decodeRecord(text string) (Record, error) {
	if text == "" {
		return Record{}, nil
	}
	var r Record
	err := json.Unmarshal([]byte(text), &r) // a field of the wrong type does not stop the decoding of Format
	if r.Format > recordFormat {
		return Record{}, errNewerFormat
	}
	if err != nil || r.Format != recordFormat || len(r.Entries) > maxEntries {
		return Record{}, errCorrupt
	}
	for i, e := range r.Entries {
		if !e.isValid() || i > 0 && r.Entries[i-1].Name >= e.Name {
			return Record{}, errCorrupt
		}
	}
	return r, nil
}

func (e Entry) isValid() bool {
	previous := ImplicitDatabaseCount - 1
	for _, database := range e.Databases {
		if database <= previous {
			return false
		}
		previous = database
	}
	_, err := slots.NewNamespace(e.Name)
	return err == nil && len(e.Databases) <= MaxListedDatabases && slices.Contains([]Coverage{Unsearched, Complete, Overflowed}, e.Coverage)
}

func (r Record) encodeJSON() string {
	r.Format, r.Entries = recordFormat, append([]Entry{}, r.Entries...)
	text, _ := json.Marshal(r) // the type has nothing that can fail to encode
	return string(text)
}

func (r Record) searchEntries(name string) (index int, isFound bool) {
	return slices.BinarySearchFunc(r.Entries, name, func(e Entry, name string) int { return cmp.Compare(e.Name, name) })
}

// FindEntry returns the entry of the namespace name.
func (r Record) FindEntry(name string) (entry Entry, isFound bool) {
	index, isFound := r.searchEntries(name)
	if isFound {
		entry = r.Entries[index]
	}
	return entry, isFound
}

// ContainsKey reports whether storedKey belongs to one of the namespaces.
func (r Record) ContainsKey(storedKey []byte) bool {
	name, _, ok := ParseKey(storedKey)
	if ok {
		_, ok = r.searchEntries(string(name))
	}
	return ok
}

// withEntry returns r with added merged into it. It returns r and errFull if that needs one entry too many.
func (r Record) withEntry(added Entry) (Record, error) {
	index, isFound := r.searchEntries(added.Name)
	if !isFound && len(r.Entries) == maxEntries {
		return r, errFull
	}
	if r.Entries = slices.Clone(r.Entries); !isFound {
		r.Entries = slices.Insert(r.Entries, index, Entry{Name: added.Name, Added: added.Added, Coverage: Unsearched})
	}
	r.Entries[index] = r.Entries[index].withDatabases(added.Databases, added.Coverage)
	return r, nil
}

// withMarkers returns r with an entry for each of names, regardless of maxEntries. The result must not be stored.
func (r Record) withMarkers(names []string) Record {
	for _, name := range names {
		if index, isFound := r.searchEntries(name); !isFound {
			r.Entries = slices.Insert(slices.Clip(r.Entries), index, Entry{Name: name, Coverage: Unsearched})
		}
	}
	return r
}

// withDatabases returns e with more databases. coverage applies unless it is Unsearched or e has overflowed.
func (e Entry) withDatabases(databases []int, coverage Coverage) Entry {
	if e.Coverage != Overflowed && (coverage == Complete || coverage == Overflowed) {
		e.Coverage = coverage
	}
	e.Databases = slices.Clone(e.Databases)
	for _, database := range databases {
		switch index, isListed := slices.BinarySearch(e.Databases, database); {
		case isListed || database < ImplicitDatabaseCount:
		case len(e.Databases) == MaxListedDatabases:
			e.Coverage = Overflowed
		default:
			e.Databases = slices.Insert(e.Databases, index, database)
		}
	}
	return e
}

func (r Record) withoutEntry(name string) Record {
	r.Entries = slices.DeleteFunc(slices.Clone(r.Entries), func(e Entry) bool { return e.Name == name })
	return r
}

// restoreFrom returns r, the stored record, with the entries of the earlier reading cached. It adds none if r is a
// successor of cached, since an entry that r lacks has then been removed on purpose.
func (r Record) restoreFrom(cached Record) Record {
	if r.Created != cached.Created || r.Generation < cached.Generation {
		for _, e := range cached.Entries {
			r, _ = r.withEntry(e) // a full record keeps the entries that it has
		}
	}
	return r
}

func (r Record) hasSameEntries(other Record) bool {
	return slices.EqualFunc(r.Entries, other.Entries, func(a, b Entry) bool {
		return a.Name == b.Name && a.Coverage == b.Coverage && slices.Equal(a.Databases, b.Databases)
	})
}

// ListDatabases returns the implicit and the listed databases, in ascending order.
func (e Entry) ListDatabases() (databases []int) {
	for database := range ImplicitDatabaseCount {
		databases = append(databases, database)
	}
	return append(databases, e.Databases...)
}

// FormatTag returns the "{tag}" that begins the stored keys of a database of the valid namespace name.
func FormatTag(name string, database int) []byte {
	if database == 0 {
		return []byte("{" + name + "}")
	}
	return fmt.Appendf(nil, "{%s:%d}", name, database)
}

// ParseKey returns the namespace and database that storedKey would belong to. It does not validate name.
func ParseKey(storedKey []byte) (name []byte, database int, ok bool) {
	rest, hasBrace := bytes.CutPrefix(storedKey, []byte("{"))
	if !hasBrace {
		return nil, 0, false
	}
	tag, _, isClosed := bytes.Cut(rest, []byte("}"))
	name, number, isNumbered := bytes.Cut(tag, []byte(":"))
	if !isClosed || !isNumbered {
		return name, 0, isClosed
	}
	parsed, err := strconv.ParseInt(string(number), 10, 32)
	return name, int(parsed), err == nil && number[0] >= '1' // neither a sign nor a leading zero
}
