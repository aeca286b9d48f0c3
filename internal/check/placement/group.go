// Package placement determines whether keys that are used together share a slot, and finds key rules under which they
// do. It performs no I/O.
package placement

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/slots"
)

// KeyKind says whether a Key's name is a key, a pattern or a channel.
type KeyKind uint8

// The kinds of Key.
const (
	Plain         KeyKind = iota
	Glob                  // a pattern of KEYS or SCAN
	SortPattern           // a pattern of SORT's BY or GET
	Channel               // a shard channel, which has a slot and is never renamed
	ScriptChannel         // a shard channel in a script, whose slot matters only without a key mapping
)

// Key is a client name, before key mapping.
type Key struct {
	Name     string
	Database int32
	Kind     KeyKind
}

// String returns the name, quoted if it is not safe to print, and the database unless that is 0.
func (k Key) String() string {
	if k.Database != 0 {
		return fmt.Sprintf("%s (database %d)", finding.QuoteIfNeeded(k.Name), k.Database)
	}
	return finding.QuoteIfNeeded(k.Name)
}

var errMultiSlotPattern = errors.New("the pattern can match keys of any slot")

// ComputeTag returns the bytes that determine the slot of k under keyMapping: the hash tag, or else the whole name. It
// fails if keyMapping rejects k, or if k is a pattern that spans slots.
func (k Key) ComputeTag(keyMapping *slots.Naming) ([]byte, error) {
	// One allocation holds the name and, most often, the stored name after it.
	const usualPrefix = 32
	name := append(make([]byte, 0, 2*len(k.Name)+usualPrefix), k.Name...)
	prefix, wildcardIndex := name[len(name):], -1
	var err error
	switch k.Kind {
	case Plain:
		prefix, err = keyMapping.AppendPrefix(prefix, name, int(k.Database))
	case Glob:
		prefix, err = keyMapping.AppendGlobPrefix(prefix, name, int(k.Database))
		wildcardIndex = bytes.IndexAny(name, slots.GlobWildcards)
	case SortPattern:
		prefix, err = keyMapping.AppendSortPrefix(prefix, name, int(k.Database))
		wildcardIndex = bytes.IndexAny(name, slots.GlobWildcards)
	case Channel, ScriptChannel:
	}
	if err != nil {
		return nil, err
	}
	if wildcardIndex >= 0 {
		name = name[:wildcardIndex]
	}
	if tag, ok := slots.Tag(append(prefix, name...)); ok {
		return tag, nil
	}
	if k.Kind == Glob || wildcardIndex >= 0 {
		return nil, errMultiSlotPattern
	}
	return name, nil
}

// Group is a non-empty set of keys that are used together.
type Group struct {
	Keys []Key
	// Keyless is true for the keys of a script call that declares none. Outside a namespace, such a call works only if
	// IsRoutedTo is set and reports that the proxy runs it in the slot of those keys.
	Keyless    bool
	IsRoutedTo func(slot slots.Slot, keyMapping *slots.Naming) bool
}

// FindConflict returns one or two keys that prove that g spans slots under keyMapping, or nil. It compares tags, not
// slots, because a hash collision would not recur for the next identifier.
func (g Group) FindConflict(keyMapping *slots.Naming) []Key {
	var firstTag []byte
	firstIndex := -1
	for i, key := range g.Keys {
		switch tag, err := key.ComputeTag(keyMapping); {
		case key.Kind == ScriptChannel && keyMapping != nil:
		case err != nil:
			return g.Keys[i : i+1]
		case firstIndex < 0:
			firstIndex, firstTag = i, tag
		case !bytes.Equal(tag, firstTag):
			return []Key{g.Keys[firstIndex], key}
		}
	}
	if g.Keyless && firstIndex >= 0 && keyMapping.Namespace() == "" && (g.IsRoutedTo == nil || !g.IsRoutedTo(slots.Of(firstTag), keyMapping)) {
		return g.Keys[firstIndex : firstIndex+1]
	}
	return nil
}

// Constraint reports whether something other than a Group works under keyMapping.
type Constraint func(keyMapping *slots.Naming) bool

// Evidence is the observed key usage against which a key mapping is validated.
type Evidence struct {
	Groups []Group
	// Keys are other keys in use, which the key mapping must not reject.
	Keys        []Key
	Constraints []Constraint
	// NeedsNamespace is true if a database above slots.MaxDatabase is in use.
	NeedsNamespace bool
}

// IsSatisfiedBy reports whether keyMapping puts each group in one slot, rejects no key and meets each constraint.
func (e Evidence) IsSatisfiedBy(keyMapping *slots.Naming) bool {
	return (!e.NeedsNamespace || keyMapping.Namespace() != "") &&
		!slices.ContainsFunc(e.Groups, func(g Group) bool { return g.FindConflict(keyMapping) != nil }) &&
		!slices.ContainsFunc(e.Keys, func(k Key) bool { _, err := k.ComputeTag(keyMapping); return err != nil }) &&
		!slices.ContainsFunc(e.Constraints, func(isMet Constraint) bool { return !isMet(keyMapping) })
}

// Sample is a random subset of Total keys or key uses.
type Sample struct {
	Keys  []Key
	Total int
}

// ComputeShardShares estimates from samples the fraction of the total that each of shardCount shards gets, assuming
// equal slot ranges. Without keys, all fractions are 0.
func ComputeShardShares(samples []Sample, keyMapping *slots.Naming, shardCount int) []float64 {
	shares, sum := make([]float64, shardCount), 0.0
	for _, sample := range samples {
		for _, key := range sample.Keys {
			if tag, err := key.ComputeTag(keyMapping); err == nil {
				weight := float64(sample.Total) / float64(len(sample.Keys))
				shares[int(slots.Of(tag))*shardCount/slots.Count] += weight
				sum += weight
			}
		}
	}
	for i := range shares {
		if sum > 0 {
			shares[i] /= sum
		}
	}
	return shares
}
