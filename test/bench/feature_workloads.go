//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

const (
	splitFlag     = "--cross-slot=split"
	namespaceFlag = "--namespace=shop"
	sentinelFlag  = "--sentinel-master=" + sentinelMaster
	// sentinelMaster is the name that a failover client asks for.
	sentinelMaster = "primary"
)

// featureWorkload is one row of the features set.
type featureWorkload struct {
	name string
	// flag, if set, is an additional flag for Slotwise.
	flag string
	// database is selected on the client's connections, except the listener.
	database int
	// makeData returns the commands that store the data for a size. It may be nil.
	makeData makeCommandsFunc
	// listenerSetup is sent once on the client's second connection.
	listenerSetup [][]string
	measure       measureFunc
	// isFixedSize marks a workload that ignores the size, and so runs only with the smallest.
	isFixedSize bool
}

type makeCommandsFunc func(size int) [][]string

// featureSet runs in order on one cluster. Databases and namespaces come last, because their markers remain and change
// the whole-keyspace commands of database 0. The keys a, b and c are on three shards.
var featureSet = []featureWorkload{
	{name: "SUNION", makeData: fillKeys("SADD", "#"), measure: timeCommands("SUNION a b")},
	{name: "SINTER with a set of 10", makeData: fillUnequalSets, measure: timeCommands("SINTER a c")},
	{name: "ZINTER WITHSCORES", makeData: fillKeys("ZADD", "# #"), measure: timeCommands("ZINTER 2 a b WITHSCORES")},
	{name: "PFCOUNT", makeData: fillKeys("PFADD", "#"), measure: timeCommands("PFCOUNT a b")},
	{name: "XREAD", makeData: fillStreams, measure: timeCommands("XREAD STREAMS a b 0 0")},
	{name: "SUNIONSTORE", makeData: fillKeys("SADD", "#"), measure: timeCommands("SUNIONSTORE c a b")},
	{name: "ZUNIONSTORE", makeData: fillKeys("ZADD", "# #"), measure: timeCommands("ZUNIONSTORE c 2 a b")},
	{name: "BITOP of that many bytes", makeData: fillStrings, measure: timeCommands("BITOP XOR c a b")},
	{name: "COPY of a hash", makeData: fillKeys("HSET", "# #"), measure: timeCommands("COPY a c REPLACE")},
	{name: "LPUSH, BRPOP from the second of two lists", measure: timeCommands("LPUSH a 0", "BRPOP c a 1"), isFixedSize: true},
	{name: "MSET of that many keys", measure: timePipeline(makeMSET)},

	{name: "SCAN of all keys, COUNT 1000", makeData: makeSETs, measure: timeScan},
	{name: "KEYS", makeData: makeSETs, measure: timeCommands("KEYS *")},
	{name: "DBSIZE", makeData: makeSETs, measure: timeCommands("DBSIZE")},
	{name: "INFO", makeData: makeSETs, measure: timeCommands("INFO")},
	{name: "SLOWLOG GET", measure: timeCommands("SLOWLOG GET"), isFixedSize: true},
	{name: "SET, WAIT 0", measure: timeCommands("SET a 1", "WAIT 0 0"), isFixedSize: true},
	{name: "PUBLISH of that many bytes, to receipt", listenerSetup: parseCommands("SUBSCRIBE news"), measure: timePublish("PUBLISH")},
	{name: "SPUBLISH of that many bytes, to receipt", listenerSetup: parseCommands("SSUBSCRIBE news"), measure: timePublish("SPUBLISH")},
	{
		name: "SET, to its keyspace event", measure: timeKeyspaceEvent, isFixedSize: true,
		listenerSetup: parseCommands("CONFIG SET notify-keyspace-events K$", "PSUBSCRIBE __keyspace@0__:*"),
	},
	{name: "SET, to its invalidation", listenerSetup: parseCommands("HELLO 3", "CLIENT TRACKING ON"), measure: timeInvalidation, isFixedSize: true},
	{name: "EVAL of a new script of that many bytes", measure: timePipeline(makeEVAL)},
	{name: "EVALSHA of such a script from another proxy", measure: timeStoredScript},
	{name: "FUNCTION LOAD of that many bytes", measure: timePipeline(makeFunctionLoad)},
	{name: "go-redis: connect, EXISTS", measure: timeConnect(false), isFixedSize: true},
	{name: "go-redis: ask a Sentinel, connect, EXISTS", flag: sentinelFlag, measure: timeConnect(true), isFixedSize: true},

	{name: "split: MULTI with that many SETs", flag: splitFlag, measure: timePipeline(makeTransaction)},
	{name: "split: RPOPLPUSH and back", flag: splitFlag, makeData: fillKeys("RPUSH", "#"), measure: timeCommands("RPOPLPUSH a b", "RPOPLPUSH b a")},
	{name: "split: RENAME of a hash and back", flag: splitFlag, makeData: fillKeys("HSET", "# #"), measure: timeCommands("RENAME a c", "RENAME c a")},
	{name: "split: MSETNX of 3 keys, DEL", flag: splitFlag, measure: timeCommands("MSETNX a 1 b 2 c 3", "DEL a b c"), isFixedSize: true},

	{name: "database 1: SELECT, that many SETs", measure: timePipeline(makeSETsInDatabase)},
	{name: "database 1: EVALSHA", database: 1, measure: timePipeline(repeatCommands(makeEvalSHA(incrementScript, "a"))), isFixedSize: true},
	{name: "database 1: FCALL", database: 1, measure: timeCommands("FCALL increment 1 a"), isFixedSize: true},
	{name: "database 1: SCAN of all keys", database: 1, makeData: makeSETs, measure: timeScan},
	{name: "database 1: DBSIZE", database: 1, makeData: makeSETs, measure: timeCommands("DBSIZE")},
	{name: "database 1: INFO", database: 1, makeData: makeSETs, measure: timeCommands("INFO")},
	{name: "database 1: FLUSHDB", database: 1, measure: timeFlush},

	{name: "namespace: SCAN of all keys", flag: namespaceFlag, makeData: makeSETs, measure: timeScan},
	{name: "namespace: KEYS", flag: namespaceFlag, makeData: makeSETs, measure: timeCommands("KEYS *")},
	{name: "namespace: DBSIZE", flag: namespaceFlag, makeData: makeSETs, measure: timeCommands("DBSIZE")},
	{name: "namespace: RANDOMKEY", flag: namespaceFlag, makeData: makeSETs, measure: timeCommands("RANDOMKEY")},
	{name: "namespace: INFO", flag: namespaceFlag, makeData: makeSETs, measure: timeCommands("INFO")},
	{name: "namespace: FLUSHDB", flag: namespaceFlag, measure: timeFlush},
}

// parseCommands splits each text into arguments at its spaces.
func parseCommands(texts ...string) (commands [][]string) {
	for _, text := range texts {
		commands = append(commands, strings.Fields(text))
	}
	return commands
}

// repeatCommands returns the same commands for every size.
func repeatCommands(commands ...[]string) makeCommandsFunc {
	return func(int) [][]string { return commands }
}

// expandArguments appends template to command for each number from first up to end, with that number in place of #.
func expandArguments(command []string, template string, first, end int) []string {
	for number := first; number < end; number++ {
		command = append(command, strings.Fields(strings.ReplaceAll(template, "#", strconv.Itoa(number)))...)
	}
	return command
}

// fillKeys adds elements to a and b with the command name. Half of them are in both keys.
func fillKeys(name, template string) makeCommandsFunc {
	const batchSize = 1000
	return func(count int) (commands [][]string) {
		for first := 0; first < count; first += batchSize {
			end := min(first+batchSize, count)
			commands = append(commands, expandArguments([]string{name, "a"}, template, first, end),
				expandArguments([]string{name, "b"}, template, first+count/2, end+count/2))
		}
		return commands
	}
}

func fillUnequalSets(count int) [][]string {
	return append(fillKeys("SADD", "#")(count), expandArguments([]string{"SADD", "c"}, "#", 0, 10))
}

func fillStreams(count int) [][]string {
	return slices.Repeat(parseCommands("XADD a * field value", "XADD b * field value"), count)
}

func fillStrings(count int) [][]string {
	return [][]string{{"SET", "a", strings.Repeat("a", count)}, {"SET", "b", strings.Repeat("b", count)}}
}

func makeSETs(count int) (commands [][]string) {
	for number := range count {
		commands = append(commands, expandArguments([]string{"SET"}, "key:# #", number, number+1))
	}
	return commands
}

func makeSETsInDatabase(count int) [][]string {
	return slices.Concat(parseCommands("SELECT 1"), makeSETs(count), parseCommands("SELECT 0"))
}

func makeMSET(count int) [][]string {
	return [][]string{expandArguments([]string{"MSET"}, "key:# #", 0, count)}
}

func makeTransaction(count int) [][]string {
	return slices.Concat(parseCommands("MULTI"), makeSETs(count), parseCommands("EXEC"))
}

// makeUniqueScript returns Lua code of at least byteCount bytes that differs in each call.
func makeUniqueScript(byteCount int) string {
	var script strings.Builder
	for number := 0; script.Len() < byteCount; number++ {
		fmt.Fprintf(&script, "if ARGV[1] == '%s' then return redis.call('HINCRBY', KEYS[1], 'field', %d) end\n", rand.Text(), number)
	}
	return script.String()
}

func makeEVAL(byteCount int) [][]string {
	return [][]string{{"EVAL", makeUniqueScript(byteCount), "1", "a"}}
}

func makeFunctionLoad(byteCount int) [][]string {
	library := "#!lua name=sized\nredis.register_function('sized', function(KEYS, ARGV)\n" + makeUniqueScript(byteCount) + "end)"
	return [][]string{{"FUNCTION", "LOAD", "REPLACE", library}}
}

func timeCommands(texts ...string) measureFunc {
	return timePipeline(repeatCommands(parseCommands(texts...)...))
}

func timePipeline(makeCommands makeCommandsFunc) measureFunc {
	return func(ctx context.Context, c *featureClient) (float64, error) {
		return c.sender.measureCommands(ctx, makeCommands(c.size)...)
	}
}

func timeFlush(ctx context.Context, c *featureClient) (float64, error) {
	if _, err := c.sender.measureCommands(ctx, makeSETs(c.size)...); err != nil {
		return 0, err
	}
	return c.sender.measureCommands(ctx, []string{"FLUSHDB"})
}

func timeStoredScript(ctx context.Context, c *featureClient) (float64, error) {
	script := makeUniqueScript(c.size)
	if _, err := c.listener.measureCommands(ctx, []string{"SCRIPT", "LOAD", script}); err != nil {
		return 0, err
	}
	return c.sender.measureCommands(ctx, makeEvalSHA(script, "a"))
}

func timePublish(name string) measureFunc {
	return func(_ context.Context, c *featureClient) (float64, error) {
		return c.measureDelivery(name, "news", strings.Repeat("m", c.size))
	}
}

func timeKeyspaceEvent(_ context.Context, c *featureClient) (float64, error) {
	return c.measureDelivery("SET", "a", "1")
}

func timeInvalidation(_ context.Context, c *featureClient) (float64, error) {
	if err := c.listener.roundTrip(encodeCommands([]string{"EXISTS", "a"})); err != nil {
		return 0, err
	}
	return c.measureDelivery("SET", "a", "1")
}

func timeScan(ctx context.Context, c *featureClient) (float64, error) {
	return measureCall(func() error {
		keyCount := 0
		for cursor := uint64(0); ; {
			keys, nextCursor, err := c.goRedis.Scan(ctx, cursor, "", 1000).Result()
			if err != nil {
				return err
			}
			if keyCount, cursor = keyCount+len(keys), nextCursor; cursor == 0 {
				break
			}
		}
		if keyCount < c.size {
			return fmt.Errorf("SCAN returned %d of %d keys", keyCount, c.size)
		}
		return nil
	})
}

// timeConnect times the first command of a new client. A standalone server has no Sentinel, and is dialled directly.
func timeConnect(useSentinel bool) measureFunc {
	return func(ctx context.Context, c *featureClient) (float64, error) {
		options := redis.UniversalOptions{Addrs: []string{c.goRedis.Options().Addr}}
		if useSentinel && c.isProxied {
			options.MasterName = sentinelMaster
		}
		client := redis.NewUniversalClient(&options)
		defer client.Close()
		return measureCall(func() error { return client.Exists(ctx, "a").Err() })
	}
}
