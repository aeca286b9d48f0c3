package fanout

import (
	"bytes"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scriptstore"
	"github.com/slotwise/slotwise/proxy/namespace"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxLookupCount is how many SHAs of one command are looked up in the script store at a time.
const maxLookupCount = 512

// markerTimeout is how long FindMarkedSHAs waits for one primary before it asks any.
const markerTimeout = 250 * time.Millisecond

// sparingFlushScript runs the FLUSHALL or FLUSHDB in ARGV[2] and later arguments, and atomically keeps the script store
// KEYS[1] and its entry in the index KEYS[2]. ARGV[1] is the client's database. KEYS[3] is a guard key, so the script does
// not start while the slot is migrating. It has no flags, so a node over maxmemory lets it finish after the flush.
const sparingFlushScript = `if not (redis.acl_check_cmd('RESTORE', KEYS[1], '0', '') and redis.acl_check_cmd('SADD', KEYS[2], '')) then
  return redis.error_reply('NOPERM the user may not restore the script store')
end
if ARGV[1] ~= '0' then redis.call('SELECT', '0') end
local payload = redis.call('DUMP', KEYS[1])
local reply = redis.call(unpack(ARGV, 2))
if payload then
  redis.call('RESTORE', KEYS[1], '0', payload)
  redis.call('SADD', KEYS[2], KEYS[2], KEYS[1])
end
return reply`

var storeExistsFrame = resp.Command("EXISTS", recordstore.ScriptStoreKey)

// findScripts returns, for each of shas, its script from the registry or the script store, or nil.
func (s *server) findScripts(t *task.Task, shas [][]byte) (found []*scripts.Script, failure []byte) {
	found = make([]*scripts.Script, len(shas))
	var unknownSHAs []string
	for _, sha := range shas {
		if normalized, isValid := scriptstore.NormalizeSHA(sha); isValid && s.ScriptStore.IsEnabled() && s.Scripts.FindBySHA(sha) == nil {
			unknownSHAs = append(unknownSHAs, normalized)
		}
	}
	var first *scripts.Script
	for batch := range slices.Chunk(unknownSHAs, maxLookupCount) {
		var err error
		timeout := t.GetDeadline() - t.Now()
		if t.RunBlocking(func() { first, _, err = s.ScriptStore.Fetch(timeout, batch) }); err != nil {
			return nil, resp.Error(scriptstore.FormatFetchError(err))
		}
	}
	for index, sha := range shas {
		if found[index] = s.Scripts.FindBySHA(sha); found[index] == nil && first != nil && bytes.EqualFold(first.Original.SHA, sha) {
			found[index] = first // the registry has no room for it
		}
	}
	return found, nil
}

// FindMarkedSHAs returns the set of those shas whose marker a node has. Such a script must not run from a node's cache.
// shas are in lower case.
func FindMarkedSHAs(t *task.Task, controlSession task.Session, shas []string) (isMarked map[string]bool) {
	if len(shas) == 0 {
		return nil
	}
	command := []string{"SCRIPT", "EXISTS"}
	for _, sha := range shas {
		command = append(command, string(scripts.NewMarker(sha).SHA))
	}
	request := task.Request{Session: controlSession, Frame: resp.Command(command...), Deadline: t.Now() + markerTimeout}
	// The store's node lacks the markers that were loaded while it was down, so another primary is asked first.
	storeNode := t.Routing.GetOwner(task.KeyTarget([]byte(recordstore.ScriptStoreKey)).Slot)
	var reply []byte
	if index := slices.IndexFunc(t.Routing.Primaries, func(n *routing.Node) bool { return n != storeNode && n.IsUsable() && !n.HasDialError() }); index >= 0 {
		if result := t.Send(request, task.Target{Node: t.Routing.Primaries[index]}); result.WasAnswered() {
			reply = result.Reply
		}
	}
	if reply == nil {
		replies, _ := t.SendToAny(request.Session, request.Frame)
		reply = replies[0]
	}
	isMarked = map[string]bool{}
	for index, element := range resp.Elements(reply) {
		if index < len(shas) && resp.Int(element) == 1 {
			isMarked[shas[index]] = true
		}
	}
	return isMarked
}

// flushSparingStore applies native, a FLUSHALL or a FLUSHDB of database 0, and keeps the script store. On the store's node
// that is one atomic script. If the client's user may not run it or the slot is migrating, the proxy writes back a copy.
func (s *server) flushSparingStore(t *task.Task, native change, counts libraryCounts) []byte {
	storeTarget := task.KeyTarget([]byte(recordstore.ScriptStoreKey))
	if !s.ScriptStore.IsEnabled() || resp.Int(t.Send(task.Request{Session: s.Worker.GetControlSession(), Frame: storeExistsFrame}, storeTarget).Reply) == 0 {
		return native.applyToTargets(t)
	}
	var ownerTarget task.Target
	for _, target := range native.targets {
		if target.Node == nil && t.Routing.GetOwner(target.Slot) == t.Routing.GetOwner(storeTarget.Slot) {
			ownerTarget = target
		}
	}
	frame := counts.formatScriptCall(t, ownerTarget, sparingFlushScript, s.KeyMapper.GetNodeDatabase(t.Database),
		recordstore.ScriptStoreKey, recordstore.MigrationIndexKey, recordstore.ScriptStoreKey+recordstore.GuardSuffix)
	result := t.Send(task.Request{Session: t.Session, Frame: frame, AtMostOnce: true}, task.Target{Slot: storeTarget.Slot})
	otherTargets := slices.DeleteFunc(slices.Clone(native.targets), func(target task.Target) bool {
		return target.Node == result.Node || target.Node == nil && t.Routing.GetOwner(target.Slot) == result.Node
	})
	if isSuccess(result) {
		return native.applyAfterFirst(t, result, otherTargets)
	}
	if !result.WasAnswered() || hasGuardFailed(result.Reply) {
		return result.Reply
	} else if failure := namespace.CheckFlush(t); failure != nil {
		return failure
	}
	var (
		snapshot *scriptstore.Snapshot
		err      error
	)
	timeout := t.Routing.WaitTimeout
	if t.RunBlocking(func() { snapshot, err = s.ScriptStore.TakeSnapshot(timeout) }); err != nil {
		return resp.Errorf("ERR not run: '%s' must keep the script store, which cannot be read: %v", t.Command.Name, err)
	}
	var reply []byte
	if len(otherTargets) == 0 {
		reply = native.applyToTargets(t)
	} else if reply = (change{targets: otherTargets, formatFrame: native.formatFrame}).applyToTargets(t); !resp.IsError(reply) {
		// The store's node is last, so that the store is not absent during a slow flush of another.
		reply = native.applyAfterFirst(t, task.Result{Reply: reply}, slices.DeleteFunc(native.targets, func(target task.Target) bool {
			return slices.Contains(otherTargets, target)
		}))
	}
	if t.RunBlocking(func() { err = snapshot.Restore(timeout) }); err != nil && !resp.IsError(reply) {
		return resp.Errorf("ERR '%s' has deleted the keys, but the script store could not be written back: %v", t.Command.Name, err)
	}
	return reply
}
