package check

import "github.com/slotwise/slotwise/internal/check/finding"

// Report is the outcome of a check. Its JSON is a public format.
type Report struct {
	// Sources counts the files and libraries that were analysed.
	Sources  int               `json:"sources"`
	Findings []finding.Finding `json:"findings"`
	// MultiKeySources names the sources that fail unless their callers declare keys of one slot, which was not checked.
	MultiKeySources []string  `json:"multi_key_sources,omitempty"`
	Traffic         *Traffic  `json:"traffic,omitempty"`
	Proposal        *Proposal `json:"proposal,omitempty"`
	// Shards is the estimated load under Proposal or, without one, under the configured key mapping.
	Shards []Shard `json:"shards,omitempty"`
	// InputError is the error of the first file in Options.Paths itself that is unreadable or not valid Lua. The server is
	// not monitored then.
	InputError error `json:"-"`
}

// Traffic summarizes the monitored commands.
type Traffic struct {
	Seconds  float64 `json:"seconds"`
	Commands int     `json:"commands"`
	// Groups counts the distinct sets of keys that are used together.
	Groups    int        `json:"groups"`
	Databases []Database `json:"databases"`
}

// Database describes a database that has keys or was used.
type Database struct {
	Number int `json:"number"`
	Keys   int `json:"keys"`
	Uses   int `json:"uses"`
}

// Proposal has settings to replace the configured ones: a mode, and key rules or a namespace or neither.
type Proposal struct {
	CrossSlot string   `json:"cross_slot"`
	KeyRules  []string `json:"key_rules,omitempty"`
	Namespace string   `json:"namespace,omitempty"`
	// Tradeoffs has an element for each setting that differs from the default.
	Tradeoffs []Tradeoff `json:"tradeoffs,omitempty"`
	// ProvenGroups counts the groups that share a slot under the proposal, or that its mode serves.
	ProvenGroups int `json:"proven_groups"`
	// Remaining holds the findings that still break under the proposal.
	Remaining []finding.Finding `json:"remaining"`
}

// Tradeoff says what a setting gives up.
type Tradeoff struct {
	// Setting is the name of a flag.
	Setting string `json:"setting"`
	GivesUp string `json:"gives_up"`
}

// Shard is one shard's fractions of all keys and of all traffic.
type Shard struct {
	Keys    float64 `json:"keys"`
	Traffic float64 `json:"traffic"`
}

// Passes reports whether no finding has the level Breaks or, unless allowUnknown is set, Unknown.
func (r *Report) Passes(allowUnknown bool) bool {
	return finding.CountLevel(r.Findings, finding.Breaks) == 0 &&
		(allowUnknown || finding.CountLevel(r.Findings, finding.Unknown) == 0)
}
