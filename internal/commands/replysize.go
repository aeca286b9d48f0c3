package commands

import (
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/resp"
)

// smallReplyWrites has the writes whose reply is a number, a status or an ID, whatever is stored.
var smallReplyWrites = func() map[string]bool {
	names := map[string]bool{}
	for name := range strings.FieldsSeq(`append copy decr decrby del expire expireat geoadd hdel hincrby hincrbyfloat hmset hset hsetnx
		incr incrby incrbyfloat linsert lpush lpushx lrem lset ltrim mset msetnx persist pexpire pexpireat pfadd psetex publish
		rename renamenx rpush rpushx sadd set setbit setex setnx setrange smove spublish srem unlink xack xadd xdel xtrim
		zadd zincrby zrem zremrangebylex zremrangebyrank zremrangebyscore`) {
		names[name] = true
	}
	return names
}()

// IsSmallReplyWrite reports whether the command in frame is a write whose reply is always small. It may overwrite parsed.
func (c *Command) IsSmallReplyWrite(frame []byte, parsed *resp.Request) bool {
	if c.Name != "set" {
		return smallReplyWrites[c.Name]
	}
	parsed.Index(frame)
	return !slices.ContainsFunc(parsed.Args[3:], func(option []byte) bool { return resp.IsKeyword(option, "get") })
}
