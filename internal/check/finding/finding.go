// Package finding defines the results of slotwise check. Their JSON encoding is a public format.
package finding

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// Level is the severity of a finding for a migration to a cluster.
type Level string

// The levels.
const (
	Breaks   Level = "breaks"
	Unknown  Level = "unknown" // the effect cannot be determined
	Fixed    Level = "mended"  // would break without the given settings
	Harmless Level = "fine"    // informational: works unchanged
)

// Kind is the category of a finding.
type Kind string

// The kinds.
const (
	HardCodedKey         Kind = "hard-coded-key"
	KeyFromArguments     Kind = "key-from-argv"
	ComputedKey          Kind = "computed-key"
	WholeKeyspace        Kind = "whole-keyspace"
	Flag                 Kind = "flag"
	Unanalysed           Kind = "unanalysed"
	InvalidFile          Kind = "invalid-file"
	CrossSlotScript      Kind = "cross-slot-script"
	CrossSlotTransaction Kind = "cross-slot-transaction"
	CrossSlotCommand     Kind = "cross-slot-command"
	UndeclaredKey        Kind = "undeclared-key"
	RefusedCommand       Kind = "refused-command"
	RefusedScript        Kind = "refused-script"
	RefusedKey           Kind = "refused-key"
	Database             Kind = "database"
	ServerVersion        Kind = "server-version"
	Coverage             Kind = "coverage"
)

// Finding is one result of a check. It may contain key names, but never a value.
type Finding struct {
	Level Level `json:"level"`
	Kind  Kind  `json:"kind"`
	// File and Line locate a finding in Lua source. Subject identifies any other finding.
	File    string `json:"file,omitempty"`
	Line    int    `json:"line,omitempty"`
	Subject string `json:"subject,omitempty"`
	Message string `json:"message"`
	// Count is the number of occurrences in traffic.
	Count int `json:"count,omitempty"`
	// Examples are sets of keys that were used together.
	Examples [][]string `json:"examples,omitempty"`
}

// CountLevel returns the number of findings that have level.
func CountLevel(findings []Finding, level Level) int {
	count := 0
	for _, f := range findings {
		if f.Level == level {
			count++
		}
	}
	return count
}

// QuoteIfNeeded makes text safe for one line of a terminal: it quotes text that is empty or has spaces or unprintable
// characters, and truncates long text.
func QuoteIfNeeded(text string) string {
	const maxLength = 200
	if len(text) > maxLength {
		return strconv.Quote(text[:maxLength]) + "..."
	}
	if text == "" || text[0] == '"' || !utf8.ValidString(text) ||
		strings.ContainsFunc(text, func(r rune) bool { return r == ' ' || !strconv.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}
