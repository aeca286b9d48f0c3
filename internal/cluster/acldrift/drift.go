// Package acldrift finds ACL users whose definitions differ between the nodes of a cluster, which does not replicate
// them. A definition includes password hashes, so none leaves this package.
package acldrift

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// readTimeout bounds the read of one node's users, dialling included.
const readTimeout = 2 * time.Second

// Drift is a user that is missing from some nodes or differs between them.
type Drift struct {
	User string `json:"user"`
	// Missing are the addresses of the nodes that lack the user.
	Missing []string `json:"missing"`
	// Versions are the addresses of the other nodes, grouped by their definition of the user.
	Versions [][]string `json:"versions"`
}

// String describes the drift and its fix on one line.
func (d Drift) String() string {
	var findings []string
	for i, addresses := range d.Versions {
		findings = append(findings, fmt.Sprintf("definition %d on %s", i+1, strings.Join(addresses, ", ")))
	}
	if len(d.Missing) > 0 {
		findings = append(findings, "none on "+strings.Join(d.Missing, ", "))
	}
	return fmt.Sprintf("ACL user %q differs between nodes (%s); through Slotwise, send ACL SETUSER with reset and the "+
		"right rules, or ACL DELUSER", d.User, strings.Join(findings, "; "))
}

// Report is one comparison of the nodes' users.
type Report struct {
	// Drift is sorted by user.
	Drift []Drift
	// Unchecked has the address, or else the ID, of each node whose users could not be read.
	Unchecked []string
	// IsDenied is true if a node denied ACL LIST.
	IsDenied bool
}

// Fingerprint is the hash of a normalized definition.
type Fingerprint [sha256.Size]byte

// nodeUsers is the users of the node at address, by name. users is nil if they could not be read.
type nodeUsers struct {
	address  string
	users    map[string]Fingerprint
	isDenied bool
}

// ReadReport compares the users of nodes, and changes nothing.
func ReadReport(ctx context.Context, pool *redisclient.Pool, nodes []*redisclient.Node) Report {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	states := make([]nodeUsers, len(nodes))
	var reads sync.WaitGroup
	for i, node := range nodes {
		reads.Go(func() { states[i] = readUsers(ctx, pool, node) })
	}
	reads.Wait()
	return compareUsers(states)
}

func readUsers(ctx context.Context, pool *redisclient.Pool, node *redisclient.Node) nodeUsers {
	if node.Address == "" {
		return nodeUsers{address: node.ID}
	}
	state := nodeUsers{address: node.Address}
	// The health checks report why a node cannot be reached.
	_ = pool.WithClient(ctx, node.Address, node.ServerName, func(client *redis.Client) error {
		lines, err := client.ACLList(ctx).Result()
		if state.isDenied = redisclient.IsDenied(err); state.isDenied {
			return nil // which keeps the connection
		}
		if err == nil {
			state.users = ParseUsers(lines, nil)
		}
		return err
	})
	return state
}

// ParseUsers returns the fingerprint of each user in the lines of ACL LIST, unless isSelected is set and rejects its name.
func ParseUsers(lines []string, isSelected func(name string) bool) map[string]Fingerprint {
	users := map[string]Fingerprint{}
	for _, line := range lines {
		if name, rules, _ := strings.Cut(strings.TrimPrefix(line, "user "), " "); isSelected == nil || isSelected(name) {
			users[name] = sha256.Sum256([]byte(normalizeRules(rules)))
		}
	}
	return users
}

// normalizeRules removes from a user's rules what grants nothing: the order of selectors, passwords and patterns, and
// flags that only some server versions list.
func normalizeRules(rules string) string {
	selectors := strings.Split(rules, " (")
	for i, selector := range selectors {
		if i > 0 {
			selector = strings.TrimSuffix(selector, ")")
		}
		var commandRules, otherRules []string
		for rule := range strings.FieldsSeq(selector) {
			switch {
			case rule == "sanitize-payload" || rule == "resetchannels" || rule == "alldbs":
			case rule[0] == '+' || rule[0] == '-':
				commandRules = append(commandRules, rule)
			default:
				otherRules = append(otherRules, rule)
			}
		}
		slices.Sort(otherRules)
		sortCommandRules(commandRules)
		selectors[i] = strings.Join(append(otherRules, commandRules...), " ")
	}
	slices.Sort(selectors[1:])
	return strings.Join(selectors, "\n")
}

// sortCommandRules sorts each run of rules whose order has no effect: categories with the same sign, or commands, of
// which a server lists each at most once and before its subcommands. Redis 7.0's order differs between processes.
func sortCommandRules(rules []string) {
	getKind := func(rule string) string {
		if strings.HasPrefix(rule[1:], "@") {
			return rule[:1]
		}
		return ""
	}
	for len(rules) > 0 {
		count := 1
		for count < len(rules) && getKind(rules[count]) == getKind(rules[0]) {
			count++
		}
		slices.SortFunc(rules[:count], func(a, b string) int { return strings.Compare(a[1:], b[1:]) })
		rules = rules[count:]
	}
}

func compareUsers(states []nodeUsers) (report Report) {
	names := map[string]Fingerprint{}
	for _, state := range states {
		if maps.Copy(names, state.users); state.users == nil {
			report.Unchecked = append(report.Unchecked, state.address)
		}
		report.IsDenied = report.IsDenied || state.isDenied
	}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		drift := Drift{User: name, Missing: []string{}}
		var versions []Fingerprint
		for _, state := range states {
			version, exists := state.users[name]
			switch index := slices.Index(versions, version); {
			case state.users == nil:
			case !exists:
				drift.Missing = append(drift.Missing, state.address)
			case index < 0:
				versions, drift.Versions = append(versions, version), append(drift.Versions, []string{state.address})
			default:
				drift.Versions[index] = append(drift.Versions[index], state.address)
			}
		}
		if len(drift.Missing) > 0 || len(drift.Versions) > 1 {
			report.Drift = append(report.Drift, drift)
		}
	}
	return report
}
