package standalone_test

import (
	"crypto/sha1"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

var seedCount = flag.Uint64("seeds", 4, "how many random sequences the differential test sends in each protocol")

// In a template, a lower-case word is a placeholder for a random value: key for a key in the command's slot, anykey for
// a key in any slot, and so on. See generator.expandWord.
var (
	oneSlotTemplates = strings.Split(`GET key;SET key text;SET key number;SET key text NX GET;APPEND key text;INCR key;INCRBY key number;`+
		`INCRBYFLOAT key number;GETDEL key;GETRANGE key number number;STRLEN key;SETBIT key 9 1;BITCOUNT key;BITOP OR key key key;`+
		`MSETNX key text key text;MGET key key;DEL key key;TYPE key;EXPIREAT key 9999999999;EXPIRETIME key;PERSIST key;`+
		`RENAME key key;RENAMENX key key;COPY key key REPLACE;HSET key text text;HGETALL key;HINCRBY key text number;HDEL key text;`+
		`RPUSH key text text;LPOP key;RPOP key number;LRANGE key 0 -1;LMOVE key key LEFT RIGHT;LMPOP 2 key key LEFT;SORT key ALPHA STORE key;`+
		`SADD key 1 2;SREM key 1;SMEMBERS key;SINTERCARD 2 key key;SMISMEMBER key 1 3;ZADD key number text;ZSCORE key text;ZPOPMIN key;`+
		`ZRANGE key 0 -1 WITHSCORES;ZUNIONSTORE key 2 key key;ZUNION number key key;XADD key 1-* f text;XRANGE key - +;XREAD STREAMS key key 0 0;`+
		`EVAL script 2 key key text;EVAL_RO script 2 key key text;EVALSHA sha 2 key key text;EVAL script -1;EVAL script 3 key;`+
		`FCALL push 1 key text;FCALL_RO push 1 key text;FCALL missing 1 key;SCRIPT LOAD script;`+
		`PING;ECHO text;PUBLISH text text;SELECT 0;UNWATCH;GET;SET key text BAD;NONSENSE text;OBJECT NONSENSE;MSET key text key`, ";")
	topLevelTemplates = strings.Split(`MGET anykey anykey anykey;MSET anykey text anykey number;DEL anykey anykey;UNLINK anykey anykey;`+
		`EXISTS anykey anykey anykey;TOUCH anykey anykey;DBSIZE;KEYS *;EXEC;DISCARD;SCRIPT EXISTS sha sha;CLIENT SETNAME text;CLIENT GETNAME;`+
		`BLPOP key BAD;BLPOP key -1;XREAD BLOCK BAD STREAMS key $;SCAN BAD;SELECT BAD;PING text text;WAIT BAD 0;FLUSHDB BAD;`+
		`CLIENT REPLY BAD;CLIENT UNBLOCK BAD;CLIENT UNBLOCK 999999 BAD;SLOWLOG GET BAD;CONFIG GET maxmemory;HELLO 9`, ";")
	rareTemplates = []string{"FLUSHALL", "SCRIPT FLUSH"}

	scripts = []string{
		"return redis.call('GET', KEYS[1])",
		"redis.call('SET', KEYS[1], ARGV[1]); return redis.call('INCR', KEYS[2])",
		"redis.call('DEL', KEYS[1]); return {redis.pcall('RPUSH', KEYS[2], ARGV[1]), KEYS, 1.5, true, false}",
		"redis.setresp(3); return redis.call('HGETALL', KEYS[1])",
		"redis.call('APPEND', KEYS[1], 'x'); return redis.error_reply('TRYAGAIN ' .. #ARGV[1])",
		"error('failed')",
		"return (",
	}
)

const libraryCode = "#!lua name=lists\nredis.register_function('push', function(keys, args) return redis.call('RPUSH', keys[1], args[1]) end)"

// generator generates commands that a cluster can serve: only commands that the proxy splits have keys in several
// slots.
type generator struct {
	*rand.Rand
	// tags are key prefixes that each determine a slot, and tag is the current one.
	tags []string
	tag  string
}

func (g *generator) pickOne(choices ...string) string { return choices[g.IntN(len(choices))] }

func (g *generator) pickTag() string { return g.pickOne(g.tags...) }

// expandWord returns a random value for a placeholder, and any other word unchanged.
func (g *generator) expandWord(word string) string {
	switch word {
	case "key":
		return g.tag + g.pickOne("1", "2", "3", "\r\n")
	case "anykey":
		return g.pickTag() + g.pickOne("1", "2", "3")
	case "text":
		return g.pickOne("", "x", "y", "7", "two words", "\r\n\x00\xff")
	case "number":
		return g.pickOne("0", "1", "2", "-1", "1.5", "01")
	case "script":
		return g.pickOne(scripts...)
	case "sha":
		return fmt.Sprintf("%x", sha1.Sum([]byte(g.pickOne(scripts...))))
	}
	return word
}

func (g *generator) generateCommand(templates ...string) []string {
	words := strings.Fields(g.pickOne(templates...))
	for i := range words {
		words[i] = g.expandWord(words[i])
	}
	return words
}

func (g *generator) generateTransaction() (commands [][]string) {
	if g.IntN(3) == 0 {
		commands = append(commands, g.generateCommand("WATCH key key"), g.generateCommand(oneSlotTemplates...))
	}
	commands = append(commands, g.generateCommand("MULTI"))
	for range g.IntN(5) {
		commands = append(commands, g.generateCommand(slices.Concat(oneSlotTemplates, []string{"BLPOP key key 0", "BZPOPMIN key 0"})...))
	}
	return append(commands, g.generateCommand("EXEC", "EXEC", "EXEC", "DISCARD"))
}

func (g *generator) generatePipeline() (commands [][]string) {
	for range 1 + g.IntN(2)*g.IntN(30) {
		g.tag = g.pickTag()
		switch percentile := g.IntN(100); {
		case percentile < 1:
			commands = append(commands, g.generateCommand(rareTemplates...))
		case percentile < 12:
			commands = append(commands, g.generateTransaction()...)
		case percentile < 35:
			commands = append(commands, g.generateCommand(topLevelTemplates...))
		default:
			commands = append(commands, g.generateCommand(oneSlotTemplates...))
		}
	}
	return commands
}

func TestRandomCommandsMatchStandaloneServer(t *testing.T) {
	cluster, server := harness.AcquireSharedCluster(t), harness.NewStandalone(t, localcluster.Options{})
	for _, mapping := range []struct {
		name        string
		flags, tags []string
	}{
		{"plain", nil, []string{"{a}", "{b}", "{c}", "{d}"}},
		{"namespace", []string{"--namespace", "shop"}, []string{"a", "{b}", "{shop}", "}{"}},
		{"rules", []string{"--key-rule", "{item:*}:*"}, []string{"item:1:", "item:2:", "item:3:{x}", "{d}"}},
	} {
		t.Run(mapping.name, func(t *testing.T) {
			proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: cluster.Seeds(), Flags: mapping.flags})
			compareWithStandalone(t, proxy, server, mapping.tags)
		})
	}
}

// normalizeReply returns the raw reply without the hint that Redis and the proxy add to NOSCRIPT and Valkey omits.
func normalizeReply(reply harness.Reply) string {
	return strings.ReplaceAll(reply.Raw, " Please use EVAL.", "")
}

// compareWithStandalone sends the same random pipelines to proxy and to server, and requires identical replies.
func compareWithStandalone(t *testing.T, proxy *harness.Proxy, server *localcluster.Node, tags []string) {
	forEachProtocol(t, func(t *testing.T, protocol string) {
		for seed := range *seedCount {
			t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
				reference, conn := harness.Dial(t, server.Address()), harness.Dial(t, proxy.Address)
				for _, c := range []*harness.Conn{reference, conn} {
					runPipeline(c, "HELLO "+protocol, "FLUSHALL", "SCRIPT FLUSH")
					c.MustDo("FUNCTION", "LOAD", "REPLACE", libraryCode)
				}
				g := generator{Rand: rand.New(rand.NewPCG(seed, uint64(protocol[0]))), tags: tags}
				for range 60 {
					commands := g.generatePipeline()
					expected, actual := reference.Pipeline(commands...), conn.Pipeline(commands...)
					for i, command := range commands {
						if command[0] == "KEYS" {
							require.Equal(t, sortElements(expected[i]), sortElements(actual[i]))
						} else {
							require.Equal(t, normalizeReply(expected[i]), normalizeReply(actual[i]), "the last of %q", commands[max(0, i-8):i+1])
						}
					}
				}
			})
		}
	})
}
