package slots

import (
	"bytes"
	"fmt"
	"regexp"
	"strconv"
)

const (
	// MaxRules is the most rules that a Naming takes.
	MaxRules = 64
	// MaxNamespaceBytes is the length of the longest name of a namespace.
	MaxNamespaceBytes = 128
)

// Naming maps the names that clients use to the names that are stored: a "{tag}" followed by the client's whole name,
// or that name alone. Two client names never share a stored name.
//
// It is immutable. A nil *Naming renames nothing, and supports every method.
type Naming struct {
	namespace string
	rules     []Rule
	// emulatesDatabases: a key of a database above 0 also gets a database prefix.
	emulatesDatabases bool
}

// NewRules returns the mapping of the given key rules, or nil if there are none. The first rule that matches a key
// decides.
func NewRules(texts []string) (*Naming, error) {
	if len(texts) == 0 {
		return nil, nil
	}
	if len(texts) > MaxRules {
		return nil, fmt.Errorf("there are %d key rules, and at most %d are allowed", len(texts), MaxRules)
	}
	n := &Naming{}
	for _, text := range texts {
		rule, err := parseRule(text)
		if err != nil {
			return nil, err
		}
		n.rules = append(n.rules, rule)
	}
	return n, nil
}

var namespacePattern = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

// NewNamespace returns the mapping that gives every key the tag name, or "name:12" in database 12.
func NewNamespace(name string) (*Naming, error) {
	if len(name) > MaxNamespaceBytes || !namespacePattern.MatchString(name) {
		return nil, fmt.Errorf("namespace %.*q: use 1 to %[1]d letters, digits, - and _", MaxNamespaceBytes, name)
	}
	return &Naming{namespace: name}, nil
}

// WithEmulatedDatabases returns the mapping that also gives each key of a database above 0 its database prefix, before the
// "{tag}" of a rule. It returns a namespace unchanged.
func (n *Naming) WithEmulatedDatabases() *Naming {
	if n.Namespace() != "" {
		return n
	}
	return &Naming{rules: n.ParsedRules(), emulatesDatabases: true}
}

// EmulatesDatabases reports whether WithEmulatedDatabases has created n.
func (n *Naming) EmulatesDatabases() bool { return n != nil && n.emulatesDatabases }

// Namespace returns the name of the namespace, or "" if there is none.
func (n *Naming) Namespace() string {
	if n == nil {
		return ""
	}
	return n.namespace
}

// Rules returns the texts of the key rules, in order.
func (n *Naming) Rules() []string {
	var texts []string
	for _, rule := range n.ParsedRules() {
		texts = append(texts, rule.Text)
	}
	return texts
}

// ParsedRules returns the key rules, for code that matches them elsewhere.
func (n *Naming) ParsedRules() []Rule {
	if n == nil {
		return nil
	}
	return n.rules
}

// AppendPrefix appends the "{tag}" to prepend to key, or nothing if the key keeps its name. Only a namespace and
// emulated databases use database. It fails, and appends nothing, for a key that equals another key's stored name and for a
// capture that cannot be a tag. It allocates only for an error.
func (n *Naming) AppendPrefix(dst, key []byte, database int) ([]byte, error) {
	if n == nil {
		return dst, nil
	}
	if n.namespace != "" {
		dst = append(append(dst, '{'), n.namespace...)
		if database != 0 {
			dst = strconv.AppendInt(append(dst, ':'), int64(database), 10)
		}
		return append(dst, '}'), nil
	}
	if rule, _ := n.findRenamingRule(key); rule != nil {
		return dst, fmt.Errorf("key %.100q is the name under which key rule '%s' stores another key", key, rule.Text)
	}
	rule, capture := n.findMatchingRule(key)
	switch {
	case rule == nil:
		return n.appendDatabasePrefix(dst, key, database), nil
	case !isValidTag(capture):
		return dst, fmt.Errorf("key %.100q gives key rule '%s' a hash tag that is empty or holds a brace", key, rule.Text)
	case capture[0] == '.' && HasDatabasePrefix(append(appendTag(dst, capture), key...)[len(dst):]):
		return dst, fmt.Errorf("key rule '%s' would store key %.100q under a name that is reserved for emulated databases", rule.Text, key)
	}
	return appendTag(n.appendDatabasePrefix(dst, capture, database), capture), nil
}

// appendDatabasePrefix appends the prefix, if any, of the keys of database that are in the slot of name.
func (n *Naming) appendDatabasePrefix(dst, name []byte, database int) []byte {
	if !n.emulatesDatabases || database == 0 {
		return dst
	}
	return AppendDatabasePrefix(dst, Of(name), database)
}

func appendTag(dst, tag []byte) []byte {
	return append(append(append(dst, '{'), tag...), '}')
}

// findMatchingRule returns the first rule that matches key and the text that its braces capture, or nil.
func (n *Naming) findMatchingRule(key []byte) (*Rule, []byte) {
	for i := range n.rules {
		if start, end, ok := n.rules[i].matchKey(key); ok {
			return &n.rules[i], key[start:end]
		}
	}
	return nil, nil
}

// cutTag splits a name that begins with "{tag}".
func cutTag(stored []byte) (tag, name []byte, ok bool) {
	if len(stored) == 0 || stored[0] != '{' {
		return nil, nil, false
	}
	return bytes.Cut(stored[1:], []byte("}"))
}

// findRenamingRule returns the rule that maps some client name to stored, and that name, or nil.
func (n *Naming) findRenamingRule(stored []byte) (*Rule, []byte) {
	if tag, name, ok := cutTag(stored); ok && isValidTag(tag) {
		if rule, capture := n.findMatchingRule(name); bytes.Equal(capture, tag) {
			return rule, name
		}
	}
	return nil, nil
}

// ClientName is the inverse of AppendPrefix. name is a suffix of stored. It reports false for a stored name that no
// client name maps to.
func (n *Naming) ClientName(stored []byte) (name []byte, database int, ok bool) {
	if n == nil {
		return stored, 0, true
	}
	if n.namespace != "" {
		return n.stripNamespace(stored)
	}
	if n.emulatesDatabases {
		stored, database = CutDatabasePrefix(stored)
	}
	var conflictingRule *Rule
	if rule, rest := n.findRenamingRule(stored); rule != nil {
		name = rest
		conflictingRule, _ = n.findRenamingRule(rest)
	} else {
		name = stored
		conflictingRule, _ = n.findMatchingRule(stored)
	}
	if conflictingRule != nil {
		return nil, 0, false
	}
	return name, database, true
}

// stripNamespace is ClientName for a namespace.
func (n *Naming) stripNamespace(stored []byte) (name []byte, database int, ok bool) {
	tag, name, ok := cutTag(stored)
	namespace, number, numbered := bytes.Cut(tag, []byte(":"))
	if !ok || string(namespace) != n.namespace {
		return nil, 0, false
	}
	if !numbered {
		return name, 0, true
	}
	database, err := strconv.Atoi(string(number))
	if err != nil || number[0] < '1' { // a sign or a leading zero
		return nil, 0, false
	}
	return name, database, true
}
