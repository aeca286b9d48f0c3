package keyrules

import (
	"bytes"
	"context"
	"crypto/sha1" //nolint:gosec // the only digest that Lua has, used to detect a change
	"encoding/hex"
	"fmt"
	"strconv"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// digestScript returns a digest of a key's type, expiry and contents, or "" if the key does not exist. DUMP alone is not
// enough, since equal hashes, sets and lists can have different encodings.
const digestScript = `local key = KEYS[1]
local kind = redis.call('TYPE', key).ok
if kind == 'none' then return '' end
local parts
if kind == 'hash' then
  local flat = redis.call('HGETALL', key)
  parts = {}
  for i = 1, #flat, 2 do parts[#parts + 1] = redis.sha1hex(flat[i]) .. flat[i + 1] end
elseif kind == 'set' then parts = redis.call('SMEMBERS', key)
elseif kind == 'zset' then parts = redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
elseif kind == 'list' then parts = redis.call('LRANGE', key, 0, -1)
elseif kind == 'string' then parts = {redis.call('GET', key)}
else parts = {redis.call('DUMP', key)} end
for i = 1, #parts do parts[i] = redis.sha1hex(parts[i]) end
if kind == 'hash' or kind == 'set' then table.sort(parts) end
return kind .. redis.call('PEXPIRETIME', key) .. redis.sha1hex(table.concat(parts))`

// deleteScript deletes a key if the SHA-1 of its DUMP is ARGV[1].
const deleteScript = `local payload = redis.call('DUMP', KEYS[1])
if payload and redis.sha1hex(payload) == ARGV[1] then return redis.call('UNLINK', KEYS[1]) end
return 0`

// runCommand runs command at most once, in database on the owner of routingKey, and returns the reply frame.
func (k keyspace) runCommand(ctx context.Context, database int, routingKey string, command ...string) ([]byte, error) {
	return redisclient.Batch{Database: database}.Do(ctx, k.Router, routingKey, command...)
}

// isCopied reports whether key.target already holds a copy of the key, as after an interrupted rename. It fails if key
// has no valid target, or if the target holds a different value.
func (k keyspace) isCopied(ctx context.Context, key affectedKey) (bool, error) {
	if key.mappingError != nil {
		return false, key.mappingError
	}
	if exists, err := k.runCommand(ctx, key.database, key.target, "EXISTS", key.target); err != nil || resp.Int(exists) == 0 {
		return false, err
	}
	targetDigest, err := k.runCommand(ctx, key.database, key.target, "EVAL", digestScript, "1", key.target)
	if err != nil || len(resp.Text(targetDigest)) == 0 {
		return false, err
	}
	sourceDigest, err := k.runCommand(ctx, key.database, key.name, "EVAL", digestScript, "1", key.name)
	if err == nil && len(resp.Text(sourceDigest)) > 0 && !bytes.Equal(sourceDigest, targetDigest) {
		err = fmt.Errorf("%.100q exists and differs from it; delete one of the two on the cluster itself", key.target)
	}
	return err == nil, err
}

// copyKey ensures that key.target holds a copy of the key, with its expiry, and overwrites nothing. It returns the key's
// DUMP, or nil if the key must not be deleted in this pass.
func (k keyspace) copyKey(ctx context.Context, key affectedKey) (payload []byte, err error) {
	reply, err := k.runCommand(ctx, key.database, key.name, "DUMP", key.name)
	if err != nil || resp.IsNull(reply) {
		return nil, err
	}
	payload = resp.Text(reply)
	if copied, err := k.isCopied(ctx, key); err != nil || copied {
		return payload, err
	}
	reply, err = k.runCommand(ctx, key.database, key.name, "PEXPIRETIME", key.name)
	if err != nil || resp.Int(reply) == -2 { // the key no longer exists
		return nil, err
	}
	expiry := strconv.FormatInt(max(resp.Int(reply), 0), 10)
	_, err = k.runCommand(ctx, key.database, key.target, "RESTORE", key.target, expiry, string(payload), "ABSTTL")
	if redisclient.HasCode(err, "BUSYKEY") { // SCAN may return a key twice; the next pass compares the two values
		return nil, nil
	}
	return payload, err
}

// deleteIfUnchanged deletes key if its DUMP is still payload, and reports whether it did.
func (k keyspace) deleteIfUnchanged(ctx context.Context, key affectedKey, payload []byte) (bool, error) {
	digest := sha1.Sum(payload) //nolint:gosec // see the import
	reply, err := k.runCommand(ctx, key.database, key.name, "EVAL", deleteScript, "1", key.name, hex.EncodeToString(digest[:]))
	return resp.Int(reply) == 1, err
}
