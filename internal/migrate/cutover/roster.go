package cutover

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	rosterFormat = 1
	// MemberTimeout is the time without a heartbeat after which a member is not waited for. It exceeds leaseDuration by
	// a margin for steps of the node's clock and for writes in transit.
	MemberTimeout = 5 * time.Second
	// memberRetention is how long the entry of a member that sends no heartbeats is kept, at least.
	memberRetention = time.Minute
	rosterSuffix    = ":roster"
	// maxEntryCount bounds the counter that ReadRoster accepts.
	maxEntryCount = 1 << 16
	// maxCandidateCount bounds the available entries among which a joining proxy chooses.
	maxCandidateCount = 256
)

// The roster is a counter and that many entry keys, numbered from 0. They are strings, because a control user need not have HSET.

// writeEntryScript stores the JSON object ARGV[2], with the node's time as seen_at, in KEYS[2], which is the entry with the index
// ARGV[1] of the roster KEYS[1]. It returns that index, and 1 if the key is new. If the entry belongs to a member
// other than ARGV[3] and is at most ARGV[4] milliseconds old, it writes nothing, and returns the index of the available
// entry that follows ARGV[5] other available ones.
const writeEntryScript = recordstore.IgnoreMaxMemory + `local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function isAvailable(key)
  local entry = redis.call('GET', key) or ''
  return now - tonumber(string.match(entry, '^{"seen_at":(%d+)') or 0) > tonumber(ARGV[4]) or string.find(entry, '"id":"' .. ARGV[3], 1, true)
end
if not isAvailable(KEYS[2]) then
  local index = -1
  for _ = 0, tonumber(ARGV[5]) do
    repeat index = index + 1 until isAvailable(KEYS[1] .. ':' .. index)
  end
  return {index, 0}
end
local index = tonumber(ARGV[1])
if tonumber(redis.call('GET', KEYS[1]) or 0) <= index then redis.call('SET', KEYS[1], index + 1) end
local previous = redis.call('SET', KEYS[2], string.format('{"seen_at":%.0f,', now) .. string.sub(ARGV[2], 2), 'GET')
return {index, previous and 0 or 1}`

// readEntriesScript returns the node's time, followed by the values of those KEYS that exist.
const readEntriesScript = `local time = redis.call('TIME')
local reply = {time[1] * 1000 + math.floor(time[2] / 1000)}
for _, key in ipairs(KEYS) do reply[#reply + 1] = redis.call('GET', key) or nil end
return reply`

// Member is the entry of one proxy in the roster. Its JSON form is a storage format.
type Member struct {
	// SeenAt is the time of the last heartbeat, in Unix milliseconds on the clock of the roster's node.
	SeenAt  int64 `json:"seen_at,omitempty"`
	Version int   `json:"version"`
	Identity
	// ID is random for each process, and Name is "hostname:pid".
	ID    string `json:"id"`
	Name  string `json:"name"`
	Phase Phase  `json:"phase"`
	Epoch uint64 `json:"epoch"`
	// HasSwitched is true once no client uses the side that served before Epoch.
	HasSwitched bool `json:"switched,omitempty"`
	// QuietFence is the last attempt under whose lease fence only blocked commands were in flight, and AcknowledgedFence
	// the last under which none were.
	QuietFence        string `json:"quiet,omitempty"`
	AcknowledgedFence string `json:"acknowledged,omitempty"`
	// HasStopped is true after a clean exit.
	HasStopped bool `json:"stopped,omitempty"`
	// Parts holds the data of Watcher.AddPart, by name.
	Parts map[string]json.RawMessage `json:"parts,omitempty"`

	// Age is the time from SeenAt until the roster was read.
	Age time.Duration `json:"-"`
}

// IsLive reports whether the proxy may hold a lease from its heartbeats.
func (m Member) IsLive() bool { return !m.HasStopped && m.Age < MemberTimeout }

// DecodePart parses the part called name into value, if the entry has it.
func (m Member) DecodePart[T any](name string, value *T) (isFound bool, err error) {
	part, isFound := m.Parts[name]
	if !isFound {
		return false, nil
	}
	return true, json.Unmarshal(part, value)
}

// String returns the proxy's name.
func (m Member) String() string { return m.Name }

func (s *Store) getRosterKey() string { return s.records.Key + rosterSuffix }

func formatEntryKey(rosterKey string, index int) string { return rosterKey + ":" + strconv.Itoa(index) }

// writeEntry stores entry, the JSON of the member with id, at index in the roster. If another member has that index, it only
// returns an availableIndex that differs, which follows skipCount other available ones. isNew is true if the entry's key did not exist.
func (s *Store) writeEntry(ctx context.Context, index, skipCount int, id string, entry []byte) (availableIndex int, isNew bool, err error) {
	reply, err := s.runCommand(ctx, "EVAL", writeEntryScript, "2", s.getRosterKey(), formatEntryKey(s.getRosterKey(), index),
		strconv.Itoa(index), string(entry), id, strconv.FormatInt(memberRetention.Milliseconds(), 10), strconv.Itoa(skipCount))
	if elements := resp.Elements(reply); len(elements) == 2 {
		return int(resp.Int(elements[0])), resp.Int(elements[1]) == 1, err
	}
	return index, false, cmp.Or(err, fmt.Errorf("unexpected reply %.40q for the roster %s", reply, s.getRosterKey()))
}

// listEntryKeys returns the entry keys of the roster at rosterKey.
func listEntryKeys(ctx context.Context, router *redisclient.Router, rosterKey string) (keys []string, err error) {
	reply, err := router.DoIdempotent(ctx, rosterKey, "GET", rosterKey)
	if err != nil || resp.IsNull(reply) {
		return nil, err
	}
	count, err := strconv.Atoi(string(resp.Text(reply)))
	if err != nil || count > maxEntryCount {
		return nil, fmt.Errorf("the key %s does not hold a count of at most %d", rosterKey, maxEntryCount)
	}
	for index := range count {
		keys = append(keys, formatEntryKey(rosterKey, index))
	}
	return keys, nil
}

// ReadRoster returns all members, live or not, sorted by name.
func (s *Store) ReadRoster(ctx context.Context) ([]Member, error) {
	return ReadRoster(ctx, s.router, s.records.Key)
}

// ReadLiveMembers is ReadRoster for the members that are live.
func (s *Store) ReadLiveMembers(ctx context.Context) ([]Member, error) {
	members, err := s.ReadRoster(ctx)
	return slices.DeleteFunc(members, func(m Member) bool { return !m.IsLive() }), err
}

// ReadRoster is Store.ReadRoster for the migration whose record is at recordKey.
func ReadRoster(ctx context.Context, router *redisclient.Router, recordKey string) ([]Member, error) {
	key := recordKey + rosterSuffix
	entryKeys, err := listEntryKeys(ctx, router, key)
	var reply []byte
	if err == nil {
		reply, err = router.DoIdempotent(ctx, key, append([]string{"EVAL", readEntriesScript, strconv.Itoa(len(entryKeys))}, entryKeys...)...)
	}
	if err != nil {
		return nil, fmt.Errorf("the roster of proxies: %w", err)
	}
	elements := resp.Elements(reply)
	if len(elements) == 0 {
		return nil, fmt.Errorf("unexpected reply %.40q for the roster %s", reply, key)
	}
	nodeTime, members := resp.Int(elements[0]), make([]Member, len(elements)-1)
	for i, entry := range elements[1:] {
		if json.Unmarshal(resp.Text(entry), &members[i]) != nil || members[i].Version != rosterFormat {
			return nil, fmt.Errorf("the key %s has an entry that is not in format %d; a newer Slotwise may have written it", key, rosterFormat)
		}
		members[i].Age = time.Duration(nodeTime-members[i].SeenAt) * time.Millisecond
	}
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	return members, nil
}

// waitForMembers polls the roster until each live member satisfies isDone. On an error, it also returns those that did
// not at the last poll.
func (s *Store) waitForMembers(ctx context.Context, interval time.Duration, isDone func(Member) bool) (pending []Member, err error) {
	for {
		members, err := s.ReadLiveMembers(ctx)
		if err != nil {
			return pending, err
		}
		if pending = slices.DeleteFunc(members, isDone); len(pending) == 0 {
			return nil, nil
		}
		if err := redisclient.Sleep(ctx, interval); err != nil {
			return pending, err
		}
	}
}
