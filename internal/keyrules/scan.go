package keyrules

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/databases"
	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// keyspace scans and renames the keys of a cluster. It is safe for concurrent use.
type keyspace struct{ *redisclient.Router }

// mappingChange is the key mapping before and after rule is added or removed.
type mappingChange struct {
	rule          string
	add           bool
	before, after *slots.Naming
	// namespaces have keys that a rule can match, but that are in no keyspace of its clients.
	namespaces namespaces.Record
	// hasEmulatedDatabases is false if no key has a database prefix.
	hasEmulatedDatabases bool
}

// newMappingChange compares the active rules of r with and without rule, which keeps its index in r or else goes last.
func newMappingChange(r record, rule string, add bool) (mappingChange, error) {
	withRule := r.withPhase(rule, active)
	if withRule.exceedsRuleLimit() {
		return mappingChange{}, errTooManyRules
	}
	isActive := func(p phase) bool { return p == active }
	c := mappingChange{rule: rule, add: add, before: r.withoutRule(rule).buildKeyMapping(isActive), after: withRule.buildKeyMapping(isActive)}
	if !add {
		c.before, c.after = c.after, c.before
	}
	return c, nil
}

// getScanPattern returns a glob that matches every stored name that c can affect.
func (c mappingChange) getScanPattern() string {
	if !c.add {
		return "{*}" + toGlob(c.rule)
	}
	if rules := c.after.Rules(); rules[len(rules)-1] != c.rule {
		return "*" + toGlob(c.rule) // some of the keys may be stored under a later rule
	}
	return toGlob(c.rule)
}

// listScanPatterns returns globs that together match every stored name in the nodes' database that c can affect.
func (c mappingChange) listScanPatterns(database int) []string {
	patterns := []string{c.getScanPattern()}
	if database == 0 && c.hasEmulatedDatabases && !strings.HasPrefix(patterns[0], "*") {
		patterns = append(patterns, strings.TrimSuffix(slots.AllDatabasesPattern, "*")+patterns[0])
	}
	return patterns
}

// affectedKey is a stored key that a mappingChange would hide from clients.
type affectedKey struct {
	// database is that of the nodes, which is 0 for an emulated one.
	database int
	name     string
	// target is the stored name that the key needs after the change, unless mappingError says why it can have none.
	target       string
	mappingError error
}

func (k affectedKey) String() string {
	name, database := []byte(k.name), k.database
	if database == 0 {
		name, database = slots.CutDatabasePrefix(name)
	}
	if database != 0 {
		return fmt.Sprintf("%.100q in database %d", name, database)
	}
	return fmt.Sprintf("%.100q", k.name)
}

// classifyKey reports whether c would hide the key storedName in database, and if so describes that key.
func (c mappingChange) classifyKey(database int, storedName []byte) (key affectedKey, affected bool) {
	base, emulatedDatabase := storedName, 0
	if database == 0 {
		base, emulatedDatabase = slots.CutDatabasePrefix(storedName)
	}
	clientName, _, visible := c.before.ClientName(base)
	if !visible || recordstore.IsReserved(storedName) {
		return affectedKey{}, false
	}
	if database == 0 && len(clientName) == len(storedName) && c.namespaces.ContainsKey(storedName) {
		return affectedKey{}, false
	}
	if nameAfter, _, ok := c.after.ClientName(base); c.add && ok && len(nameAfter) < len(base) {
		// The key is already stored under a rule: renamed by an earlier run, or left from a lost record.
		return affectedKey{}, false
	}
	prefix, err := c.after.AppendPrefix(nil, clientName, 0)
	target := slices.Concat(prefix, clientName)
	if emulatedDatabase != 0 {
		target = slots.AppendDatabaseKey(nil, target, emulatedDatabase)
	}
	key = affectedKey{database, string(storedName), string(target), err}
	return key, err != nil || key.target != key.name
}

// scanAffectedKeys passes visit each non-empty page of the keys that c would hide, from every primary and database.
// Primaries without slots are included, since they hold the keys of slots that they are importing.
func (k keyspace) scanAffectedKeys(ctx context.Context, c mappingChange, visit func([]affectedKey) error) error {
	var err error
	if c.namespaces, err = namespaces.Read(ctx, k.Router); err != nil && !redisclient.IsDenied(err) {
		return err
	}
	emulated, err := databases.ReadMarked(ctx, k.Router)
	c.hasEmulatedDatabases = err != nil || len(emulated) > 0
	for _, shard := range k.GetShards() {
		if err := k.scanNode(ctx, shard.Primary, c, visit); err != nil {
			return err
		}
	}
	return nil
}

// scanNode is scanAffectedKeys for one primary. It holds no connection during visit, which can outlast the node's timeout.
func (k keyspace) scanNode(ctx context.Context, node *redisclient.Node, c mappingChange, visit func([]affectedKey) error) error {
	info, err := k.DoOnNode(ctx, node, 0, "INFO", "keyspace")
	if err != nil {
		return err
	}
	for _, database := range slices.Sorted(maps.Keys(redisclient.ParseInfo(string(resp.Text(info))).KeyCounts())) {
		for _, pattern := range c.listScanPatterns(database) {
			if err := k.scanDatabase(ctx, node, database, pattern, c, visit); err != nil {
				return err
			}
		}
	}
	return nil
}

// scanDatabase is scanNode for the keys of one of the node's databases that match pattern.
func (k keyspace) scanDatabase(ctx context.Context, node *redisclient.Node, database int, pattern string, c mappingChange, visit func([]affectedKey) error) error {
	for cursor, done := "0", false; !done; done = cursor == "0" {
		reply, err := k.DoOnNode(ctx, node, database, "SCAN", cursor, "MATCH", pattern, "COUNT", "1000")
		var names [][]byte
		var page []affectedKey
		cursor, names = redisclient.ParseScanPage(reply)
		for _, name := range names {
			if key, affected := c.classifyKey(database, name); affected {
				page = append(page, key)
			}
		}
		if len(page) > 0 {
			err = visit(page)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// hiddenKeyError says that a mappingChange would hide keys.
// Its text names one, so it is only for the operator.
type hiddenKeyError struct{ error }

// describeHiddenKeys is the reason why rule cannot be added, for clients and /readyz. It names no key, since they may
// lack the permission to list keys.
func describeHiddenKeys(rule string) string {
	return fmt.Sprintf("key rule '%s' would hide keys that are stored under their plain names; slotwise rules add '%[1]s' "+
		"names one, and renames them with --move-keys", rule)
}

func isHiddenKeyError(err error) bool {
	_, ok := errors.AsType[hiddenKeyError](err)
	return ok
}

// checkNoKeysHidden returns a hiddenKeyError if adding rule to r, or removing it if add is false, would hide a key.
func (k keyspace) checkNoKeysHidden(ctx context.Context, r record, rule string, add bool) error {
	change, err := newMappingChange(r, rule, add)
	if err != nil {
		return err
	}
	return k.scanAffectedKeys(ctx, change, func(page []affectedKey) error {
		if add {
			return hiddenKeyError{fmt.Errorf("key rule '%s' would hide keys that are stored under their plain names, such as %s; "+
				"delete them, or rename them with slotwise rules add --move-keys '%[1]s'", rule, page[0])}
		}
		return hiddenKeyError{fmt.Errorf("keys are stored under key rule '%s', such as %s; "+
			"delete them, or rename them with slotwise rules remove --move-keys '%[1]s'", rule, page[0])}
	})
}
