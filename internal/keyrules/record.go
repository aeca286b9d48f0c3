// Package keyrules maintains the record of the key rules that are active in a cluster, so that no proxy hides data by
// mapping a key differently from the others, and changes those rules safely.
package keyrules

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/slots"
)

const (
	recordKey      = recordstore.KeyRulesKey
	recordFormat   = 1
	maxRecordBytes = 256 << 10
	// maxRetired bounds the removed and withdrawn rules in a record.
	maxRetired = 64
)

var (
	errCorrupt      = errors.New("the record of key rules is corrupt")
	errNewerFormat  = errors.New("the record of key rules was written by a newer Slotwise; upgrade this one")
	errTooManyRules = fmt.Errorf("a cluster takes at most %d key rules", slots.MaxRules)
)

// phase is the lifecycle state of a rule. Only an active rule's keys may be used.
type phase string

const (
	// pending is being registered by a proxy, and expires unless a proxy renews it.
	pending phase = "pending"
	active  phase = "active"
	// adding and removing are an operator's changes. Keys may be under either name, so these never expire.
	adding   phase = "adding"
	removing phase = "removing"
	// removed and withdrawn are tombstones, so that an older copy of the record cannot restore the rule. A withdrawn
	// rule was never active.
	removed   phase = "removed"
	withdrawn phase = "withdrawn"
)

// isLive reports whether a rule in phase p reserves the keys that it matches.
func (p phase) isLive() bool { return p == pending || p == active || p.isChanging() }

func (p phase) isChanging() bool { return p == adding || p == removing }

func (p phase) isRetired() bool { return p == removed || p == withdrawn }

// entry is one rule. Added, which orders the rules, and Changed are generations.
type entry struct {
	Rule    string `json:"rule"`
	Phase   phase  `json:"state"`
	Added   int64  `json:"added"`
	Changed int64  `json:"changed"`
}

// record is the stored format. Its rules are valid, distinct and ordered by Added. Methods return a new record and do
// not modify the receiver. The zero value represents a cluster that never had rules.
type record struct {
	Format int `json:"format"`
	// Generation rises with each change, to at least the Unix time in milliseconds, so that a record that is recreated
	// after a loss is still newer than the lost one.
	Generation int64   `json:"generation"`
	Rules      []entry `json:"rules"`
}

// decodeRecord parses and validates text. It fails with errNewerFormat or errCorrupt.
func decodeRecord(text string) (record, error) {
	var r record
	err := json.Unmarshal([]byte(text), &r) // fills in Format even if another field has a new type
	if r.Format > recordFormat {
		return record{}, errNewerFormat
	}
	if err != nil || r.Format != recordFormat || r.Generation <= 0 || r.Generation > 1<<53 {
		return record{}, errCorrupt
	}
	seen := map[string]bool{}
	for _, e := range r.Rules {
		_, err := slots.NewRules([]string{e.Rule})
		if err != nil || seen[e.Rule] || !e.Phase.isLive() && !e.Phase.isRetired() || max(e.Added, e.Changed) > r.Generation {
			return record{}, errCorrupt
		}
		seen[e.Rule] = true
	}
	if r = r.normalizeRules(); r.exceedsRuleLimit() {
		return record{}, errCorrupt
	}
	return r, nil
}

func (r record) encodeJSON() string {
	r.Format = recordFormat
	text, _ := json.Marshal(r) // strings and numbers cannot fail
	return string(text)
}

// findEntry returns the entry of rule, whose phase is "" if there is none.
func (r record) findEntry(rule string) entry {
	if i := slices.IndexFunc(r.Rules, func(e entry) bool { return e.Rule == rule }); i >= 0 {
		return r.Rules[i]
	}
	return entry{Rule: rule}
}

// withPhase returns the next generation of r, with rule in phase next. A rule that was not live goes last.
func (r record) withPhase(rule string, next phase) record {
	r.Generation = max(r.Generation+1, time.Now().UnixMilli())
	e := r.findEntry(rule)
	if !e.Phase.isLive() {
		e.Added = r.Generation
	}
	e.Phase, e.Changed = next, r.Generation
	return r.withEntry(e).normalizeRules()
}

func (r record) withEntry(e entry) record {
	r = r.withoutRule(e.Rule)
	r.Rules = append(r.Rules, e)
	return r
}

func (r record) withoutRule(rule string) record {
	r.Rules = slices.DeleteFunc(slices.Clone(r.Rules), func(e entry) bool { return e.Rule == rule })
	return r
}

// mergeRecord keeps the newer of r's and other's entries for each rule, so that all copies converge on one record.
func (r record) mergeRecord(other record) record {
	r.Generation = max(r.Generation, other.Generation)
	for _, e := range other.Rules {
		if existing := r.findEntry(e.Rule); existing.Phase == "" || e.Changed > existing.Changed {
			r = r.withEntry(e)
		}
	}
	return r.normalizeRules()
}

// normalizeRules sorts the rules, and drops the oldest retired ones beyond maxRetired.
func (r record) normalizeRules() record {
	retired := slices.DeleteFunc(slices.Clone(r.Rules), func(e entry) bool { return e.Phase.isLive() })
	slices.SortFunc(retired, func(a, b entry) int {
		return cmp.Or(cmp.Compare(b.Changed, a.Changed), strings.Compare(a.Rule, b.Rule))
	})
	for _, e := range retired[min(len(retired), maxRetired):] {
		r = r.withoutRule(e.Rule)
	}
	r.Rules = slices.SortedFunc(slices.Values(r.Rules), func(a, b entry) int {
		return cmp.Or(cmp.Compare(a.Added, b.Added), strings.Compare(a.Rule, b.Rule))
	})
	return r
}

func (r record) listLiveEntries() []entry {
	return slices.DeleteFunc(slices.Clone(r.Rules), func(e entry) bool { return !e.Phase.isLive() })
}

func (r record) exceedsRuleLimit() bool { return len(r.listLiveEntries()) > slots.MaxRules }

// buildKeyMapping returns the mapping of the rules whose phase include accepts. r must not exceed the rule limit.
func (r record) buildKeyMapping(include func(phase) bool) *slots.Naming {
	var rules []string
	for _, e := range r.Rules {
		if include(e.Phase) {
			rules = append(rules, e.Rule)
		}
	}
	mapping, _ := slots.NewRules(rules) // they are valid
	return mapping
}

var braceRemover = strings.NewReplacer("{", "", "}", "")

// toGlob returns the pattern of the client key names that rule matches. A rule contains nothing that needs escaping.
func toGlob(rule string) string { return braceRemover.Replace(rule) }
