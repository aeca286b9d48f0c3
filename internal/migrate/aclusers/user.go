// Package aclusers compares the ACL users of a migration's source with those of the cluster's nodes, and copies them.
//
// It evaluates the rules of ACL LIST itself, because ACL DRYRUN needs a permission that the control user lacks, and Redis 6 does
// not have it.
package aclusers

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/slots"
)

// DefaultUser is the user of a connection that has not named one.
const DefaultUser = "default"

// User is one line of ACL LIST.
type User struct {
	Name string
	// Rules are the arguments of the ACL SETUSER that creates the user. Each selector is one element.
	Rules []string

	isEnabled, isPasswordless bool
	passwordHashes            []string
	// selectors starts with the root selector.
	selectors []selector
}

// Users has users by name.
type Users map[string]*User

// selector is a set of permissions that must allow a command as a whole.
type selector struct {
	commandRules    []string
	keyPatterns     []keyPattern
	channelPatterns []string
	// databases is nil if all are allowed.
	databases []string
}

// access is a bit set of the ways in which a key is used.
type access uint8

const (
	readAccess access = 1 << iota
	writeAccess
)

const allKeysShift = 2

type keyPattern struct {
	// rulePrefix is "~", "%R~" or "%W~".
	rulePrefix, glob string
}

func (p keyPattern) getAccess() (granted access) {
	if p.rulePrefix == "~" || strings.Contains(p.rulePrefix, "R") {
		granted |= readAccess
	}
	if p.rulePrefix == "~" || strings.Contains(p.rulePrefix, "W") {
		granted |= writeAccess
	}
	return granted
}

// parseKeyPattern reports false if rule is not a key pattern.
func parseKeyPattern(rule string) (keyPattern, bool) {
	index := strings.IndexByte(rule, '~')
	if index < 0 || index > 0 && rule[0] != '%' {
		return keyPattern{}, false
	}
	return keyPattern{rule[:index+1], rule[index+1:]}, true
}

// HashPassword returns the form in which ACL LIST shows password.
func HashPassword(password []byte) string {
	sum := sha256.Sum256(password)
	return hex.EncodeToString(sum[:])
}

// ParseUsers parses the lines of ACL LIST. It omits the users that a migration creates for itself.
func ParseUsers(lines []string) Users {
	users := Users{}
	for _, line := range lines {
		if user := parseUser(line); user != nil && !cutover.IsFenceUser(user.Name) {
			users[user.Name] = user
		}
	}
	return users
}

// parseUser returns nil unless line starts with "user NAME".
func parseUser(line string) *User {
	fields := strings.SplitN(line, " ", 3)
	if len(fields) < 3 || fields[0] != "user" {
		return nil
	}
	parts := strings.Split(fields[2], " (")
	user := &User{Name: fields[1], Rules: splitRules(parts[0])}
	if !slices.ContainsFunc(user.Rules, func(rule string) bool { return rule == "resetchannels" || rule[0] == '&' }) {
		user.Rules = append(user.Rules, "&*") // Redis 6.0 does not restrict channels
	}
	user.isEnabled, user.isPasswordless = slices.Contains(user.Rules, "on"), slices.Contains(user.Rules, "nopass")
	for _, rule := range user.Rules {
		if hash, isHash := strings.CutPrefix(rule, "#"); isHash {
			user.passwordHashes = append(user.passwordHashes, hash)
		}
	}
	user.selectors = []selector{parseSelector(user.Rules)}
	for _, part := range parts[1:] {
		user.Rules = append(user.Rules, "("+part)
		user.selectors = append(user.selectors, parseSelector(splitRules(strings.TrimSuffix(part, ")"))))
	}
	return user
}

// splitRules splits text at ASCII spaces only, since a pattern may contain other white space.
func splitRules(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ' ' })
}

func parseSelector(rules []string) (s selector) {
	for _, rule := range rules {
		switch pattern, isPattern := parseKeyPattern(rule); {
		case isPattern:
			s.keyPatterns = append(s.keyPatterns, pattern)
		case rule[0] == '+', rule[0] == '-':
			s.commandRules = append(s.commandRules, strings.ToLower(rule))
		case rule[0] == '&':
			s.channelPatterns = append(s.channelPatterns, rule[1:])
		case strings.HasPrefix(rule, "db="):
			s.databases = strings.Split(rule[len("db="):], ",")
		case rule == "resetdbs":
			s.databases = []string{}
		}
	}
	return s
}

// allowsCommand applies the rules in order to the command called name, which has categories. A rule for one first argument,
// such as +select|0, counts as allowing the command.
func (s *selector) allowsCommand(name string, categories []string) (isAllowed bool) {
	container, _, _ := strings.Cut(name, "|")
	for _, rule := range s.commandRules {
		isGrant, subject := rule[0] == '+', rule[1:]
		if subject == "@all" || subject == name || subject == container || slices.Contains(categories, subject) ||
			isGrant && strings.HasPrefix(subject, name+"|") {
			isAllowed = isGrant
		}
	}
	return isAllowed
}

// allowsKey reports whether one pattern grants required for key. A required of 0 accepts any pattern that matches.
func (s *selector) allowsKey(key string, required access) bool {
	return slices.ContainsFunc(s.keyPatterns, func(pattern keyPattern) bool {
		return pattern.getAccess()&required == required && (pattern.glob == "*" || slots.Glob([]byte(pattern.glob), []byte(key)))
	})
}

func (s *selector) allowsDatabase(database int) bool {
	return s.databases == nil || slices.Contains(s.databases, strconv.Itoa(database))
}

func (u *User) hasSelector(isMatch func(*selector) bool) bool {
	return slices.ContainsFunc(u.selectors, func(s selector) bool { return isMatch(&s) })
}

func (u *User) allowsCommand(name string, categories Categories) bool {
	return u.hasSelector(func(s *selector) bool { return s.allowsCommand(name, categories[name]) })
}

// computeDataAccess returns the ways in which u, which may be nil, can use some key. Shifted by allKeysShift, it also has those in
// which u can use every key.
func (u *User) computeDataAccess(categories Categories) (granted access) {
	if u == nil || !u.isEnabled {
		return 0
	}
	for category, required := range map[string]access{"@read": readAccess, "@write": writeAccess} {
		for name, commandCategories := range categories {
			for _, s := range u.selectors {
				if !slices.Contains(commandCategories, category) || !s.allowsCommand(name, commandCategories) {
					continue
				}
				for _, pattern := range s.keyPatterns {
					if granted |= pattern.getAccess() & required; pattern.glob == "*" {
						granted |= (pattern.getAccess() & required) << allKeysShift
					}
				}
			}
		}
	}
	return granted
}

// computeAnonymousAccess is computeDataAccess for a client that knows no password.
func (users Users) computeAnonymousAccess(categories Categories) (granted access) {
	for _, user := range users {
		if user.isPasswordless {
			granted |= user.computeDataAccess(categories)
		}
	}
	return granted
}
