// Package replicaread decides whether a replica's reply shows that the replica has the keys that were read.
//
// A replica replies as if a key did not exist while it awaits its first synchronization, and after the key has left
// a migrating slot. Only the primary knows better, so any reply without evidence of the keys must come from there.
package replicaread

import (
	"bytes"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
)

// singleKeyReads are the commands whose reply for one missing key never satisfies containsData.
var singleKeyReads = func() map[string]bool {
	names := map[string]bool{}
	for name := range strings.FieldsSeq(`
		exists type ttl pttl expiretime pexpiretime dump memory|usage object|encoding
		get getrange substr strlen getbit bitcount bitpos bitfield_ro pfcount
		hget hmget hgetall hkeys hvals hlen hexists hstrlen hrandfield
		lindex llen lpos lrange
		scard sismember smismember smembers srandmember
		zcard zcount zlexcount zscore zmscore zrank zrevrank zrandmember
		zrange zrangebylex zrangebyscore zrevrange zrevrangebylex zrevrangebyscore
		geodist geohash geopos geosearch georadius_ro georadiusbymember_ro
		xlen xrange xrevrange xread json.get`) {
		names[name] = true
	}
	return names
}()

// IsSelfEvident reports whether ProvesKeysExist can classify the replies of command. hasSeveralKeys describes the call.
func IsSelfEvident(command *commands.Command, hasSeveralKeys bool) bool {
	return hasValuePerKey(command) || !hasSeveralKeys && singleKeyReads[command.Name]
}

func hasValuePerKey(command *commands.Command) bool {
	return command.Name == "mget" || command.Name == "json.mget"
}

// ProvesKeysExist reports whether a server that lacks any of the keys of a self-evident command cannot have sent
// reply, which is not an error.
func ProvesKeysExist(command *commands.Command, reply []byte) bool {
	if !hasValuePerKey(command) {
		return containsData(reply)
	}
	for _, frames := resp.Contents(reply); len(frames) > 0; {
		var value []byte
		if value, frames = resp.Cut(frames); resp.IsNull(value) {
			return false
		}
	}
	return true
}

// containsData reports whether reply is or contains a positive integer, a double, or a string other than "" and TYPE's "none".
func containsData(reply []byte) bool {
	switch reply[0] {
	case ':':
		return resp.Int(reply) > 0
	case ',':
		return true
	case '$', '=':
		return !resp.IsNull(reply) && len(resp.Text(reply)) > 0
	case '+':
		return !bytes.Equal(resp.Text(reply), []byte("none"))
	}
	for _, frames := resp.Contents(reply); len(frames) > 0; {
		var element []byte
		if element, frames = resp.Cut(frames); containsData(element) {
			return true
		}
	}
	return false
}
