// Package traffic converts MONITOR output into groups of keys that must share a slot, and classifies them. Its findings
// have key names, but never a value.
package traffic

import (
	"crypto/sha256"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/placement"
	"github.com/slotwise/slotwise/internal/commands"
)

const (
	// useSampleSize is the size of the reservoir sample of key uses.
	useSampleSize = 50_000
	// The approximate sizes of a map entry and a placement.Key, including spare capacity.
	entryBytes, keyBytes = 160, 32
)

// findingSource identifies the kind of finding, and the command, script or transaction that it is about.
type findingSource struct {
	kind    finding.Kind
	subject string
}

// observedGroup is a distinct group of keys from one source, with its number of occurrences.
type observedGroup struct {
	placement.Group
	source findingSource
	// requiredMode serves the group if it spans slots.
	requiredMode commands.CrossSlotMode
	count        int
}

// findingKey holds the fields by which occurrences of a finding are aggregated.
type findingKey struct {
	findingSource
	level   finding.Level
	message string
}

// Record is the observed traffic. It stores every distinct group, so that a proposal is validated against all of them,
// but only a sample of the keys that were used alone.
type Record struct {
	// Commands counts the commands that clients sent, excluding those that scripts ran.
	Commands int
	// Databases counts the uses of keys in each database.
	Databases map[int]int
	// Uses samples the routing key of each command, and every key of a command that the proxy splits.
	Uses placement.Sample

	groups             []observedGroup
	groupIndexByDigest map[[sha256.Size]byte]int
	findingCounts      map[findingKey]int
	// fixedByNamespace holds those of findingCounts that do not apply in a namespace.
	fixedByNamespace map[findingKey]bool
	// gatheringCounts counts the calls of each gathering command, by its formatted name.
	gatheringCounts map[string]int
	// unmappableCounts counts the commands that scripts ran in database 0 and cannot run under a key mapping.
	unmappableCounts map[findingSource]int
	// sampledCalls holds the first call of each script or function, and each distinct call that is rejected without a key mapping.
	sampledCalls  map[[sha256.Size]byte]*sampledCall
	internedNames map[string]string
	sizeBytes     int
	random        *rand.Rand
	scratch       []byte
}

func newRecord() *Record {
	return &Record{
		Databases: map[int]int{}, groupIndexByDigest: map[[sha256.Size]byte]int{}, fixedByNamespace: map[findingKey]bool{},
		findingCounts: map[findingKey]int{}, internedNames: map[string]string{}, random: rand.New(rand.NewPCG(1, 1)),
		gatheringCounts: map[string]int{}, unmappableCounts: map[findingSource]int{}, sampledCalls: map[[sha256.Size]byte]*sampledCall{},
	}
}

// EstimateBytes returns the approximate memory that r holds.
func (r *Record) EstimateBytes() int { return r.sizeBytes }

// ListGroups returns every distinct group that must share a slot in mode.
func (r *Record) ListGroups(mode commands.CrossSlotMode) (groups []placement.Group) {
	for _, group := range r.groups {
		if group.requiredMode > mode {
			groups = append(groups, group.Group)
		}
	}
	return groups
}

// addGroup counts an occurrence of group, and stores a deduplicated copy if it is new. It ignores a single routed key,
// which cannot span slots. It reports whether it stored the group.
func (r *Record) addGroup(kind finding.Kind, subject string, group placement.Group, requiredMode commands.CrossSlotMode) bool {
	keys := deduplicateKeys(group.Keys)
	if len(keys) == 0 || len(keys) == 1 && !group.Keyless && keys[0].Kind != placement.Glob {
		return false
	}
	sum := r.computeDigest(findingSource{kind, subject}, requiredMode, group, keys)
	if i, seen := r.groupIndexByDigest[sum]; seen {
		r.groups[i].count++
		return false
	}
	keys = slices.Clone(keys)
	for i := range keys {
		keys[i].Name = r.internName(keys[i].Name)
	}
	source := findingSource{kind, r.internName(subject)}
	r.groupIndexByDigest[sum] = len(r.groups)
	group.Keys = keys
	r.groups = append(r.groups, observedGroup{group, source, requiredMode, 1})
	r.sizeBytes += 2*entryBytes + cap(keys)*keyBytes
	return true
}

// computeDigest returns the identity of a group. Strings are length-prefixed, so the encoding is unambiguous.
func (r *Record) computeDigest(source findingSource, mode commands.CrossSlotMode, group placement.Group, keys []placement.Key) [sha256.Size]byte {
	encoded := strconv.AppendBool(strconv.AppendBool(append(r.scratch[:0], byte(mode)), group.Keyless), group.IsRoutedTo != nil)
	appendText := func(text string) { encoded = append(binary.AppendUvarint(encoded, uint64(len(text))), text...) }
	appendText(string(source.kind))
	appendText(source.subject)
	for _, key := range keys {
		encoded = append(binary.AppendVarint(encoded, int64(key.Database)), byte(key.Kind))
		appendText(key.Name)
	}
	r.scratch = encoded
	return sha256.Sum256(encoded)
}

// deduplicateKeys returns the first occurrence of each of keys. The result may alias keys.
func deduplicateKeys(keys []placement.Key) []placement.Key {
	if len(keys) < 2 {
		return keys
	}
	seen := make(map[placement.Key]bool, len(keys))
	return slices.DeleteFunc(slices.Clone(keys), func(key placement.Key) bool {
		isDuplicate := seen[key]
		seen[key] = true
		return isDuplicate
	})
}

func (r *Record) internName(name string) string {
	if known, ok := r.internedNames[name]; ok {
		return known
	}
	r.internedNames[name] = name
	r.sizeBytes += entryBytes/2 + len(name)
	return name
}

// addFinding counts one occurrence of a finding that does not depend on the key mapping.
func (r *Record) addFinding(kind finding.Kind, subject string, level finding.Level, message string) {
	key := findingKey{findingSource{kind, subject}, level, message}
	if r.findingCounts[key]++; r.findingCounts[key] == 1 {
		r.sizeBytes += entryBytes + len(subject) + len(message)
	}
}

// addUse counts a use of key, and adds it to r.Uses by reservoir sampling.
func (r *Record) addUse(key placement.Key) {
	r.Databases[int(key.Database)]++
	r.Uses.Total++
	if len(r.Uses.Keys) < useSampleSize {
		r.Uses.Keys = append(r.Uses.Keys, key)
		r.sizeBytes += keyBytes + len(key.Name)
	} else if i := r.random.IntN(r.Uses.Total); i < useSampleSize {
		r.sizeBytes += len(key.Name) - len(r.Uses.Keys[i].Name)
		r.Uses.Keys[i] = key
	}
}

// AddRefusedCalls records that command, which the proxy refuses, was run calls times.
func (r *Record) AddRefusedCalls(command *commands.Command, calls int) {
	source := findingSource{finding.RefusedCommand, formatCommandName(command)}
	r.findingCounts[findingKey{source, finding.Breaks, "the proxy refuses it: " + command.Reason}] += calls
}

// addRefusal counts a finding for command inside a transaction or script, where a namespace serves some whole-keyspace commands.
func (r *Record) addRefusal(command *commands.Command, kind finding.Kind, subject, message string) {
	r.addFinding(kind, subject, finding.Breaks, message)
	if slices.Contains([]string{"keys", "dbsize", "randomkey", "flushdb"}, command.Name) {
		r.fixedByNamespace[findingKey{findingSource{kind, subject}, finding.Breaks, message}] = true
	}
}
