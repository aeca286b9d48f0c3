package cutover

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	// A cleaner runs every memberRetention, plus liveEntryDelay for each live entry. Their total cost thus does not grow with the
	// square of the number of proxies.
	liveEntryDelay = time.Second
	// maxCleanedCount bounds the keys of one script call.
	maxCleanedCount = 512
)

// entryKeyPattern matches the key of a roster entry, and captures that of its roster.
var entryKeyPattern = regexp.MustCompile(`^(` + recordstore.MigrationPrefix + `\{[^}]+\}` + rosterSuffix + `):\d+$`)

// deleteEntriesScript deletes the entries in KEYS that are over ARGV[1] milliseconds old. It returns the number of those that
// are under ARGV[2] milliseconds old, followed by the KEYS that no longer exist.
const deleteEntriesScript = `local time = redis.call('TIME')
local now, reply = time[1] * 1000 + math.floor(time[2] / 1000), {0}
for _, key in ipairs(KEYS) do
  local prefix = redis.call('GETRANGE', key, 0, 31)
  local age = now - tonumber(string.match(prefix, '^{"seen_at":(%d+)') or now)
  if prefix == '' or age > tonumber(ARGV[1]) then
    redis.call('DEL', key)
    reply[#reply + 1] = key
  elseif age < tonumber(ARGV[2]) then
    reply[1] = reply[1] + 1
  end
end
return reply`

// removeMembersScript removes ARGV from the index KEYS[1]. It rewrites the set, because a control user need not have SREM.
// The first SADD fails before anything is deleted if the user or the node does not allow it.
const removeMembersScript = `local isRemoved = {}
for _, key in ipairs(ARGV) do isRemoved[key] = true end
redis.call('SADD', KEYS[1], KEYS[1])
local members = redis.call('SMEMBERS', KEYS[1])
redis.call('DEL', KEYS[1])
for _, key in ipairs(members) do
  if not isRemoved[key] then redis.call('SADD', KEYS[1], key) end
end`

// RosterCleaner deletes the expired entries of all rosters, each of which would cost every DBSIZE and INFO a command.
// A proxy without a source runs one. The others reuse such entries.
type RosterCleaner struct {
	Router *redisclient.Router
	Log    *zap.Logger

	nextRunAt time.Time
}

// PollRosters is a recordstore.PollFunc.
func (c *RosterCleaner) PollRosters(ctx context.Context) (interval time.Duration, isComplete bool) {
	if !time.Now().Before(c.nextRunAt) {
		ctx, cancel := context.WithTimeout(ctx, recordstore.Timeout)
		defer cancel()
		liveCount, err := c.deleteExpiredEntries(ctx)
		if err != nil {
			c.Log.Debug("cannot delete the expired entries of migration rosters", zap.Error(err))
		}
		c.nextRunAt = time.Now().Add(redisclient.ApplyJitter(memberRetention + time.Duration(liveCount)*liveEntryDelay))
	}
	return time.Until(c.nextRunAt), true
}

// deleteExpiredEntries deletes the entries that are older than memberRetention, and removes all missing entries from the index.
func (c *RosterCleaner) deleteExpiredEntries(ctx context.Context) (liveCount int64, err error) {
	indexedKeys, err := ListIndexKeys(ctx, c.Router)
	if err != nil {
		return 0, err
	}
	missingKeys, liveCount, err := c.deleteEntries(ctx, indexedKeys)
	if err != nil || len(missingKeys) == 0 {
		return liveCount, err
	}
	return liveCount, c.removeFromIndex(ctx, missingKeys)
}

// deleteEntries runs deleteEntriesScript on those of keys that name entries, and combines its results.
func (c *RosterCleaner) deleteEntries(ctx context.Context, keys []string) (missingKeys []string, liveCount int64, err error) {
	keysByRoster := map[string][]string{}
	for _, key := range keys {
		if match := entryKeyPattern.FindStringSubmatch(key); match != nil {
			keysByRoster[match[1]] = append(keysByRoster[match[1]], key)
		}
	}
	ages := []string{strconv.FormatInt(memberRetention.Milliseconds(), 10), strconv.FormatInt(MemberTimeout.Milliseconds(), 10)}
	for rosterKey, entryKeys := range keysByRoster {
		for keys := range slices.Chunk(entryKeys, maxCleanedCount) {
			reply, err := c.Router.DoIdempotent(ctx, rosterKey, slices.Concat([]string{"EVAL", deleteEntriesScript, strconv.Itoa(len(keys))}, keys, ages)...)
			elements := resp.Elements(reply)
			if len(elements) == 0 {
				return nil, liveCount, err
			}
			liveCount += resp.Int(elements[0])
			missingKeys = append(missingKeys, redisclient.ParseStrings(reply)[1:]...)
		}
	}
	return missingKeys, liveCount, nil
}

// removeFromIndex removes entryKeys, which were missing, from the index. It then adds again those that a proxy has taken meanwhile, or
// all if it cannot tell. A proxy that takes one later adds it itself.
func (c *RosterCleaner) removeFromIndex(ctx context.Context, entryKeys []string) error {
	const indexKey = recordstore.MigrationIndexKey
	_, removeErr := c.Router.DoIdempotent(ctx, indexKey, append([]string{"EVAL", removeMembersScript, "1", indexKey}, entryKeys...)...)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), recordstore.Timeout) // a script that has timed out may have run
	defer cancel()
	missingKeys, _, err := c.deleteEntries(ctx, entryKeys)
	slices.Sort(missingKeys)
	takenKeys := slices.DeleteFunc(entryKeys, func(key string) bool {
		_, isMissing := slices.BinarySearch(missingKeys, key)
		return isMissing
	})
	if len(takenKeys) > 0 {
		err = errors.Join(err, updateIndex(ctx, c.Router, "SADD", takenKeys))
	}
	return errors.Join(removeErr, err)
}
