package config

import (
	"errors"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/slotwise/slotwise/slots"
)

// KeyMapping holds the settings that map clients' key names to stored names.
type KeyMapping struct {
	KeyRules  []KeyRule `name:"key-rule" sep:"none" placeholder:"RULE" help:"Store matching keys with the part in braces as their hash tag, as in {product:*}:*. Repeatable."`
	Namespace Namespace `placeholder:"NAME" help:"Store every key in one slot, in a keyspace of this name."`

	naming *slots.Naming
}

// Naming returns the key mapping that Parse built from the settings. It is nil if they rename nothing.
func (r *KeyMapping) Naming() *slots.Naming { return r.naming }

// resolveSettings validates the namespace or key rules, and builds the key mapping.
func (r *KeyMapping) resolveSettings() (err error) {
	if r.Namespace != "" {
		r.naming, _ = slots.NewNamespace(string(r.Namespace)) // UnmarshalText has validated the name
		return rejectIf(len(r.KeyRules) > 0, "namespace", "puts every key in one slot, so it cannot be used with key-rule; keep one")
	}
	var rules []string
	for _, rule := range r.KeyRules {
		if slices.Contains(rules, string(rule)) {
			return &settingError{"key-rule", "'" + string(rule) + "' is given twice"}
		}
		rules = append(rules, string(rule))
	}
	if r.naming, err = slots.NewRules(rules); err != nil {
		return &settingError{"key-rule", err.Error()}
	}
	return nil
}

// Namespace is the name of a namespace. Given on the command line it cannot be empty, since an unset shell variable
// must not put an application among the keys that have no namespace.
type Namespace string

// UnmarshalText implements encoding.TextUnmarshaler.
func (n *Namespace) UnmarshalText(text []byte) error {
	*n = Namespace(text)
	_, err := slots.NewNamespace(string(text))
	return err
}

// KeyRule is the text of one valid key rule.
type KeyRule string

// UnmarshalText implements encoding.TextUnmarshaler.
func (k *KeyRule) UnmarshalText(text []byte) error {
	rule := string(text)
	if _, err := slots.NewRules([]string{rule}); err != nil {
		return err
	}
	// The record of rules is JSON, and kong has already replaced the bytes that JSON cannot hold.
	if strings.ContainsRune(rule, utf8.RuneError) {
		return errors.New("a key rule must be valid UTF-8")
	}
	*k = KeyRule(rule)
	return nil
}

// Rules holds the settings of the rules command.
type Rules struct {
	List   Access     `cmd:"" help:"Show the rules that are recorded in the cluster."`
	Add    RuleChange `cmd:"" help:"Activate a rule, after the recorded rules."`
	Remove RuleChange `cmd:"" help:"Deactivate a rule."`
}

// RuleChange holds the settings of rules add and rules remove.
type RuleChange struct {
	Access

	Rule     KeyRule `arg:"" help:"The rule, in quotes."`
	MoveKeys bool    `help:"Rename the keys that the change would hide, instead of refusing."`
}

// Namespaces holds the settings of the namespaces command.
type Namespaces struct {
	Add    NamespaceChange `cmd:"" help:"Register a namespace, so that proxies without one leave its keys alone."`
	Remove NamespaceChange `cmd:"" help:"Unregister a namespace that no proxy serves. Its keys remain."`
}

// NamespaceChange holds the settings of namespaces add and namespaces remove.
type NamespaceChange struct {
	Access

	Name Namespace `arg:"" help:"The name of the namespace."`
}
