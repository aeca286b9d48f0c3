package fanout

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// This file serves DBSIZE and KEYS for the databases that share the nodes' database 0: the emulated ones, and database 0
// beside them. A node's own command would visit the keys of all of them at once.

// keysProbeFrame gets the reply 1 if the user may run KEYS. A node cannot be sent a KEYS that visits no keys.
var keysProbeFrame = resp.Command("EVAL_RO", "return redis.acl_check_cmd('keys', '')", "0")

// sharesNodeDatabase reports whether the selected database of t is known to be stored together with another.
func (s *server) sharesNodeDatabase(t *task.Task) bool {
	return s.KeyMapper.IsEmulated(t.Database) || t.Database == 0 && !s.KeyMapper.IsNamespace() && len(s.Namespaces.GetDatabases().ListMarked()) > 0
}

// hasNeverHadKeys reports whether the selected database of t, which is emulated, still has no marker in the cluster.
func (s *server) hasNeverHadKeys(t *task.Task) bool {
	registry := s.Namespaces.GetDatabases()
	if registry.IsMarked(t.Database) {
		return false
	}
	_, failure := s.Namespaces.ReadRecord(t)
	return failure == nil && !registry.IsMarked(t.Database)
}

// findDatabase returns the database to which storedKey, a key of the nodes' database 0, belongs. ok is false for a reserved
// key, and for one of a namespace in record.
func (s *server) findDatabase(record namespaces.Record, storedKey []byte) (database int, ok bool) {
	_, database = slots.CutDatabasePrefix(storedKey)
	return database, database != 0 || !recordstore.IsReserved(storedKey) && !s.Namespaces.IsHidden(record, storedKey)
}

// countSharedDatabase serves DBSIZE if sharesNodeDatabase is true. record has the namespaces.
func (s *server) countSharedDatabase(t *task.Task, record namespaces.Record) []byte {
	if reply := t.QueryAny(t.Frame); resp.IsError(reply) { // checks the user's permission
		return reply
	}
	if t.Database != 0 && s.hasNeverHadKeys(t) {
		return resp.Integer(0)
	}
	m := s.requestMeasurement(t, measurementScope{session: t.Session, database: t.Database}, record)
	if m.awaitEnd(t, task.Never); m.failure != nil && redisclient.IsDeniedReply(m.failure) {
		return resp.Errorf("NOPERM 'dbsize' needs SCAN in a cluster with emulated databases, for this user or the control user (%s)", resp.DescribeError(m.failure))
	} else if m.failure != nil {
		return m.failure
	}
	return resp.Integer(m.databases[t.Database].Keys)
}

// listSharedDatabase serves KEYS with scans if sharesNodeDatabase is true. It returns nil if the user's permissions, or a slot
// that keeps moving, leave only the nodes' own KEYS.
func (s *server) listSharedDatabase(t *task.Task) []byte {
	if reply := t.QueryAny(keysProbeFrame); resp.IsError(reply) || resp.Int(reply) != 1 {
		return nil
	}
	pattern := t.Args[1]
	walk := keyWalk[[][]byte]{server: s, pattern: s.KeyMapper.MapPattern(pattern, t.Database), retainsKeys: true, addKey: func(keys *[][]byte, key []byte, _ int64) {
		if _, database := slots.CutDatabasePrefix(key); database == t.Database {
			*keys = append(*keys, resp.AppendBulk(nil, key))
		}
	}}
	lists, failure := walk.collectAggregates(t)
	if failure != nil && (redisclient.IsDeniedReply(failure) || bytes.Equal(failure, keysMovingReply)) {
		t.RestartTimeout(t.Now())
		return nil
	} else if failure != nil {
		return failure
	}
	var keys [][]byte
	for _, list := range lists {
		keys = append(keys, *list...)
	}
	return resp.Array(s.KeyMapper.RestoreKeyList(keys, pattern, t.Database)...)
}
