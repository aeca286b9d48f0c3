package migrate

import (
	"cmp"
	"sync"

	"github.com/slotwise/slotwise/internal/migrate/largekeys"
	"github.com/slotwise/slotwise/internal/recordstore"
)

const (
	// maxChangedBytes bounds a changeSet, in which a key costs its name plus keyOverheadBytes. Beyond this limit, a
	// full pass replaces the set.
	maxChangedBytes  = 32 << 20
	keyOverheadBytes = 64
)

// keySet holds the names of keys by database.
type keySet map[int]map[string]struct{}

// changeSet records the keys and libraries that must be copied again. It is safe for concurrent use.
type changeSet struct {
	mutex            sync.Mutex
	keys             keySet
	keyBytes         int
	librariesChanged bool
	// fullPassReason is non-empty if a full pass is needed, in which case no keys are recorded.
	fullPassReason string

	// largeKeys has the details of the changes of large keys. They are recorded before the key is scheduled, so that the
	// copy which takes the key finds them.
	largeKeys largekeys.Tracker
}

// addKey records that the key name in database has changed in an unknown way.
func (c *changeSet) addKey(database int, name []byte) {
	c.largeKeys.Invalidate(database, name)
	c.scheduleKey(database, name)
}

// addCommand records that the command in change has been run on the key name in database.
func (c *changeSet) addCommand(database int, name []byte, change largekeys.Change) {
	c.largeKeys.Record(database, name, change)
	c.scheduleKey(database, name)
}

// scheduleKey makes takeChanges return the key name in database.
func (c *changeSet) scheduleKey(database int, name []byte) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if _, recorded := c.keys[database][string(name)]; recorded || c.fullPassReason != "" || recordstore.IsMigrationKey(name) {
		return
	}
	if c.keyBytes += len(name) + keyOverheadBytes; c.keyBytes > maxChangedBytes && len(c.keys) > 0 {
		c.keys, c.fullPassReason = nil, "keys changed faster than they were copied"
		return
	}
	if c.keys == nil {
		c.keys = keySet{}
	}
	if c.keys[database] == nil {
		c.keys[database] = map[string]struct{}{}
	}
	c.keys[database][string(name)] = struct{}{}
}

func (c *changeSet) markLibrariesChanged() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.librariesChanged = true
}

// requestFullPass discards the recorded keys in favour of a full pass. An earlier reason takes precedence.
func (c *changeSet) requestFullPass(reason string) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.keys, c.fullPassReason = nil, cmp.Or(c.fullPassReason, reason)
}

// isPending reports whether the key name in database will be copied again.
func (c *changeSet) isPending(database int, name []byte) bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	_, recorded := c.keys[database][string(name)]
	return recorded || c.fullPassReason != ""
}

// getFullPassReason returns why a full pass is needed, or "".
func (c *changeSet) getFullPassReason() string {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.fullPassReason
}

// takeFullPassReason is getFullPassReason, and clears the request. The caller must run the pass.
func (c *changeSet) takeFullPassReason() string {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	reason := c.fullPassReason
	if reason != "" {
		c.fullPassReason, c.keyBytes, c.librariesChanged = "", 0, true
		c.largeKeys.Reset()
	}
	return reason
}

// takeChanges returns and clears the changed keys, and whether libraries have changed.
func (c *changeSet) takeChanges() (keys keySet, libraries bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	keys, libraries = c.keys, c.librariesChanged
	c.keys, c.keyBytes, c.librariesChanged = nil, 0, false
	return keys, libraries
}

// restoreChanges undoes takeChanges.
func (c *changeSet) restoreChanges(keys keySet, libraries bool) {
	for database, names := range keys {
		for name := range names {
			c.scheduleKey(database, []byte(name))
		}
	}
	if libraries {
		c.markLibrariesChanged()
	}
}
