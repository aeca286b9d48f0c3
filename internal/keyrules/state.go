package keyrules

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/slotwise/slotwise/slots"
)

// ErrRegistering is wrapped by the error of Watcher.Ready while the registration of a rule is in progress.
var ErrRegistering = errors.New("being registered")

// State compares one proxy's rules with the record at one moment. It is immutable.
type State struct {
	// Stored is true if the record's key exists, so that DBSIZE must not count it.
	Stored bool

	agrees                      bool
	ownMapping, recordedMapping *slots.Naming
	// ownRules and recordedRules are the rules of ownMapping and recordedMapping, in order.
	ownRules, recordedRules []ruleStatus
}

// ruleStatus is a rule with its phase in the record.
type ruleStatus struct {
	rule  string
	glob  []byte
	phase phase
	// errorText says why one of the proxy's own rules cannot be registered.
	errorText string
}

// newState compares ownMapping with r. ruleErrors has the errorText of own rules, by rule.
func newState(ownMapping *slots.Naming, r record, stored bool, ruleErrors map[string]string) *State {
	s := &State{Stored: stored, ownMapping: ownMapping, recordedMapping: r.buildKeyMapping(phase.isLive)}
	for _, e := range r.listLiveEntries() {
		s.recordedRules = append(s.recordedRules, ruleStatus{rule: e.Rule, glob: []byte(toGlob(e.Rule)), phase: e.Phase})
	}
	for _, rule := range ownMapping.Rules() {
		if !slices.ContainsFunc(s.ownRules, func(status ruleStatus) bool { return status.rule == rule }) {
			s.ownRules = append(s.ownRules, ruleStatus{rule, []byte(toGlob(rule)), r.findEntry(rule).Phase, ruleErrors[rule]})
		}
	}
	s.agrees = slices.EqualFunc(s.ownRules, s.recordedRules, func(own, recorded ruleStatus) bool {
		return own.rule == recorded.rule && recorded.phase == active
	})
	return s
}

// MatchesRecord reports whether the record and this proxy have the same rules, all active, so that CheckKey
// would accept every key that the proxy's own mapping accepts.
func (s *State) MatchesRecord() bool { return s.agrees }

// CheckKey validates key, a client's name for a key. It returns an error reply, without the "-", if this proxy would store
// key differently from the record, or if key is another key's stored name. It returns wait while this proxy's rule for
// key is being registered; a later State decides. It does not allocate for an accepted key.
func (s *State) CheckKey(key []byte) (errorReply string, wait bool) {
	if len(key) > 0 && key[0] == '{' {
		var buffer [slots.MaxRuleBytes]byte
		if _, err := s.recordedMapping.AppendPrefix(buffer[:0], key, 0); err != nil {
			return "ERR " + err.Error() + "; use the key's own name, through a proxy with that --key-rule", false
		}
	}
	own, recorded := findFirstMatch(s.ownRules, key), findFirstMatch(s.recordedRules, key)
	switch {
	case own == nil && recorded == nil:
		return "", false
	case recorded != nil && recorded.phase.isChanging():
		return formatKeyError(key, describeChangeInProgress(recorded.rule, recorded.phase)), false
	case own == nil:
		return formatKeyError(key, fmt.Sprintf("key rule '%s' is %s in this cluster, and this proxy lacks it; "+
			"start the proxy with --key-rule '%[1]s'", recorded.rule, recorded.phase)), false
	case recorded == nil || recorded.phase == pending:
		if own.errorText != "" {
			return formatKeyError(key, own.errorText), false
		}
		return "", true
	case own.rule == recorded.rule || s.hasSameStoredName(key):
		return "", false
	}
	return formatKeyError(key, fmt.Sprintf("the cluster stores it by key rule '%s', but this proxy would use '%s'; "+
		"give the proxy the rules in the order of slotwise rules list", recorded.rule, own.rule)), false
}

// findFirstMatch returns the first of rules that matches key, or nil.
func findFirstMatch(rules []ruleStatus, key []byte) *ruleStatus {
	for i := range rules {
		if slots.Glob(rules[i].glob, key) {
			return &rules[i]
		}
	}
	return nil
}

// hasSameStoredName reports whether the own and recorded mappings give key the same prefix.
func (s *State) hasSameStoredName(key []byte) bool {
	var ownBuffer, recordedBuffer [slots.MaxRuleBytes]byte
	own, _ := s.ownMapping.AppendPrefix(ownBuffer[:0], key, 0)
	recorded, _ := s.recordedMapping.AppendPrefix(recordedBuffer[:0], key, 0)
	return bytes.Equal(own, recorded)
}

func formatKeyError(key []byte, reason string) string {
	return fmt.Sprintf("ERR key %.100q is refused: %s", key, reason)
}

// describeChangeInProgress returns the error text for rule, which an operator has put in phase p.
func describeChangeInProgress(rule string, p phase) string {
	return fmt.Sprintf("slotwise rules is %s key rule '%s'; wait for it, or run it again if it was interrupted", p, rule)
}

// checkOwnRules returns why one of the proxy's own rules is not active, or nil.
func (s *State) checkOwnRules() error {
	for _, status := range s.ownRules {
		switch {
		case status.phase == active:
		case status.phase.isChanging():
			return errors.New(describeChangeInProgress(status.rule, status.phase))
		case status.errorText != "":
			return errors.New(status.errorText)
		default:
			return fmt.Errorf("key rule '%s' is %w", status.rule, ErrRegistering)
		}
	}
	return nil
}
