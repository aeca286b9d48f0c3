package namespace

import (
	"cmp"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot/move"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

var infoKeyspaceFrame = resp.Command("INFO", "keyspace")

// formatUnlinkProbe returns a command that gets CROSSSLOT, rather than NOPERM, if the user may unlink any key of database,
// which is emulated or 0.
func formatUnlinkProbe(database int) []byte {
	keys := [][]byte{[]byte("\x01{a}" + recordstore.GuardSuffix + "\x01"), []byte("\xfe{b}" + recordstore.GuardSuffix + "\xfe")}
	for i, key := range keys {
		if database != 0 {
			keys[i] = slots.AppendDatabaseKey(nil, key, database)
		}
	}
	return formatMultiKeyFrame("UNLINK", keys)
}

// getEmulatedDatabase returns the only database that the command concerns if that is emulated, and otherwise 0.
func (o *operation) getEmulatedDatabase() int {
	if o.t.Command.Name == "flushall" {
		return 0
	}
	return o.t.Database
}

// getScanPattern returns a pattern that matches the stored keys that the command concerns.
func (o *operation) getScanPattern() string {
	if database := o.getEmulatedDatabase(); database != 0 {
		return string(slots.AppendDatabasePattern(nil, []byte("*"), database))
	}
	return "*"
}

// FlushPlainKeys serves FLUSHALL, or FLUSHDB in database 0 or an emulated one, for a proxy without a namespace. It spares
// the reserved keys and the namespaces of record. Keys of a slot that migrates meanwhile can be missed.
func (k *Keyspace) FlushPlainKeys(t *task.Task, record namespaces.Record) []byte {
	if failure := CheckFlush(t); failure != nil {
		return failure
	}
	o := k.newOperation(t)
	// The recovery of a move could otherwise write a key that the scan has already passed.
	if !move.AwaitMoves(t, k.worker.GetControlSession(), func(storedKey []byte, _ int) bool {
		_, database := slots.CutDatabasePrefix(storedKey)
		return !k.IsHidden(record, storedKey) && (t.Command.Name == "flushall" || database == t.Database)
	}) {
		return resp.Errorf("ERR not run: '%s' has timed out waiting for an unfinished cross-slot move", t.Command.Name)
	}
	writer, err := o.chooseWriter()
	var databases []int
	if err == nil {
		err = o.retryAttempts(func() (err error) {
			databases, err = o.listDatabasesToFlush()
			return err
		})
	}
	for _, database := range databases {
		if err != nil {
			break
		}
		k.worker.UseDatabase(writer, database, func(writer task.Session) {
			k.worker.UseDatabase(k.worker.GetControlSession(), database, func(control task.Session) {
				o.readers = []task.Session{writer, control}
				err = o.flushPlainDatabase(writer, database, record)
			})
		})
	}
	if redisclient.IsDenied(err) && !t.IsCommitted() {
		return resp.Errorf("NOPERM '%s' must spare the cluster's namespaces or other databases, so it needs SCAN and UNLINK on all keys, for this user or the control user (%v)",
			t.Command.Name, err)
	} else if err != nil {
		return o.formatError(err)
	}
	clear(k.measurements) // they have counted the deleted keys in the slots of namespaces
	return resp.OKReply
}

// chooseWriter returns the first reader that may unlink any key. A flush ignores its user's key patterns, so the
// control user does no more for the client than a node would.
func (o *operation) chooseWriter() (writer task.Session, err error) {
	for _, session := range o.readers {
		replies, wasAnswered := o.t.SendToAny(session, formatUnlinkProbe(o.getEmulatedDatabase()))
		if !wasAnswered {
			return nil, redisclient.ParseError(replies[0])
		} else if !redisclient.IsDeniedReply(replies[0]) {
			return session, nil
		}
		err = cmp.Or(err, redisclient.ParseError(replies[0]))
	}
	return nil, err
}

// listDatabasesToFlush returns 0 and, for FLUSHALL, each database in which a primary has keys. It fails unless all
// primaries answer.
func (o *operation) listDatabasesToFlush() ([]int, error) {
	keyCounts := map[int]int64{0: 0}
	err := o.visitPrimaries(func(o *operation, n *routing.Node) error {
		reply, err := o.readReply(n, infoKeyspaceFrame)
		if err == nil && o.t.Command.Name == "flushall" {
			maps.Copy(keyCounts, redisclient.ParseInfo(string(resp.Text(reply))).KeyCounts())
		}
		return err
	})
	return slices.Sorted(maps.Keys(keyCounts)), err
}

// flushPlainDatabase deletes the plain keys of database, which writer and the readers have selected.
func (o *operation) flushPlainDatabase(writer task.Session, database int, record namespaces.Record) error {
	return o.retryAttempts(func() error {
		return o.visitPrimaries(func(o *operation, n *routing.Node) error { return o.flushPlainNode(writer, n, database, record) })
	})
}

// flushPlainNode is flushPlainDatabase for the keys on n.
func (o *operation) flushPlainNode(writer task.Session, n *routing.Node, database int, record namespaces.Record) error {
	return o.scanNode(n, o.getScanPattern(), func(n *routing.Node, keys [][]byte) error {
		if o.t.Command.Name == "flushdb" {
			keys = slices.DeleteFunc(keys, func(key []byte) bool {
				_, keyDatabase := slots.CutDatabasePrefix(key)
				return keyDatabase != o.t.Database
			})
		}
		if database == 0 && slices.ContainsFunc(keys, func(key []byte) bool { return o.mayBeNewNamespace(record, key) }) {
			var failure []byte
			if record, failure = o.ReadRecord(o.t); failure != nil {
				return redisclient.ParseError(failure)
			}
		}
		return o.unlinkEach(writer, n, slices.DeleteFunc(keys, func(key []byte) bool { return database == 0 && !o.isPlain(record, key) }))
	})
}

// mayBeNewNamespace reports whether key could belong to a namespace that has been registered since record was read.
func (o *operation) mayBeNewNamespace(record namespaces.Record, key []byte) bool {
	_, _, isTagged := namespaces.ParseKey(key)
	return isTagged && !slots.HasDatabasePrefix(key) && !record.ContainsKey(key)
}

// unlinkEach deletes keys, which were on n and can be in any slots.
func (o *operation) unlinkEach(writer task.Session, n *routing.Node, keys [][]byte) error {
	for _, batch := range splitBySize(keys) {
		frames := formatKeyFrames("UNLINK", batch)
		replies, err := o.sendFrames(writer, n, true, frames...)
		if err != nil {
			return err
		}
		o.t.Commit()
		for i, reply := range replies {
			err := o.checkReply(n, reply)
			if errors.Is(err, errUnstable) {
				err = redisclient.ParseError(o.t.Send(task.Request{Session: writer, Frame: frames[i], AtMostOnce: true}, task.KeyTarget(batch[i])).Reply)
				o.restartTimeout()
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// errFound ends a scan early.
var errFound = errors.New("found")

// FindPlainKey scans the nodes' database 0, from a random position, for a key that getName accepts and that belongs to no namespace of record. It returns
// the reply to RANDOMKEY.
func (k *Keyspace) FindPlainKey(t *task.Task, record namespaces.Record, getName func(storedKey []byte) (name []byte, isVisible bool)) []byte {
	o := k.newOperation(t)
	var names [][]byte
	collectNames := func(_ *routing.Node, keys [][]byte) error {
		for _, key := range keys {
			if name, isVisible := getName(key); isVisible && k.isPlain(record, key) {
				names = append(names, name)
			}
		}
		if len(names) > 0 {
			return errFound
		}
		return nil
	}
	err := o.retryAttempts(func() error {
		primaries, err := o.listPrimaries()
		rand.Shuffle(len(primaries), func(i, j int) { primaries[i], primaries[j] = primaries[j], primaries[i] })
		for _, n := range primaries {
			// A node accepts any cursor. The first scan ends with its table, and the second covers the rest.
			for _, start := range []uint32{rand.Uint32(), 0} {
				if err == nil {
					err = o.scanNodeFrom(n, uint64(start), o.getScanPattern(), collectNames)
				}
			}
		}
		return err
	})
	switch {
	case len(names) > 0:
		return resp.AppendBulk(nil, names[rand.IntN(len(names))])
	case err != nil:
		return o.formatError(err)
	}
	return t.Protocol.Null()
}
