//go:build linux

package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/examples"
)

const (
	// numberPlaceholder is replaced in each request by a 12-digit number below keyCount.
	numberPlaceholder = "__rand_int__"
	keyCount          = 4096
	spreadKey         = "key:" + numberPlaceholder
	hotKey            = "key:hot"

	incrementScript = "return redis.call('INCR', KEYS[1])"
	storeScript     = "return redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])"
	touchScript     = "redis.call('HSET', KEYS[1], 'seen', ARGV[1]) return redis.call('EXPIRE', KEYS[1], ARGV[2])"

	incrementLibrary = "#!lua name=bench\n" +
		"redis.register_function('increment', function(keys) return redis.call('INCR', keys[1]) end)"
)

var (
	rateLimitScript   = examples.Script("rate_limit")
	lockReleaseScript = examples.Script("lock_release")
	tenKilobyteScript = padScript(incrementScript, 230)
	largeScript       = padScript(incrementScript, 930)

	spreadMGET = append([]string{"MGET"}, slices.Repeat([]string{spreadKey}, 20)...)
)

// workload is one row of the results. It has a command, rotation, a sequence or, in the latency set, pipelineCommands.
type workload struct {
	name                       string
	clientCount, pipelineDepth int
	command                    []string
	// rotation, if set, replaces command. Each round uses the next of its commands.
	rotation [][]string
	// prefill gives every spread key a value first.
	prefill bool
	// rate, if set, is a fixed number of requests per second, instead of the maximum rate.
	rate int
	// crossSlot marks a command that only a proxy can serve.
	crossSlot bool
	// setup is sent once to each target, after prefill.
	setup [][]string
	// extraFlags are additional flags for redis-benchmark.
	extraFlags []string
	// sequence, if set, replaces command and pipelineDepth.
	sequence *commandSequence
	// pipelineCommands, repeatCount times over, are the pipeline of a single client. A round is one such pipeline.
	pipelineCommands [][]string
	repeatCount      int
	transport        transport
	// feature, if set, is measured against a Slotwise without it, instead of against the peer.
	feature *feature
	// flags are additional flags for Slotwise.
	flags []string
	// shardCount and workerCount, if set, replace the default of three primaries and one worker.
	shardCount, workerCount int
	// alwaysDirect requests a direct connection even if the peer can run the workload.
	alwaysDirect bool
}

var defaultSet = []workload{
	{name: "EVALSHA, pipeline 16", clientCount: 50, pipelineDepth: 16, rotation: makeScriptCalls(spreadKey)},
	{name: "GET, pipeline 128", clientCount: 50, pipelineDepth: 128, command: spreadGET, prefill: true},
	{name: "MGET of 20 spread keys", clientCount: 50, pipelineDepth: 1, command: spreadMGET, prefill: true, crossSlot: true},
	{name: "EVALSHA, unpipelined", clientCount: 50, pipelineDepth: 1, rotation: makeScriptCalls(spreadKey)},
	{name: "EVALSHA, hot key, differing arguments, pipeline 16", clientCount: 50, pipelineDepth: 16, rotation: makeScriptCalls(hotKey)},
	{name: "a pipeline of 15 calls of three scripts", clientCount: 50, crossSlot: true, sequence: &commandSequence{steps: []step{makeMixedCalls()}}},
	{name: "GET, 1,000 clients", clientCount: 1000, pipelineDepth: 1, command: spreadGET, prefill: true},
	{name: "SET of 16 KiB", clientCount: 50, pipelineDepth: 1, command: []string{"SET", spreadKey, strings.Repeat("v", 16<<10)}},
	{name: "EVALSHA, one client", clientCount: 1, pipelineDepth: 1, rotation: makeScriptCalls(spreadKey)},
	{name: "rate limiter (guarded)", clientCount: 50, pipelineDepth: 1, command: makeEvalSHA(rateLimitScript, spreadKey, "10", "100")},
	{
		name: "lock release, not the owner (guarded)", clientCount: 50, pipelineDepth: 1, prefill: true,
		command: makeEvalSHA(lockReleaseScript, spreadKey, "owner"),
	},
	{name: "FCALL, pipeline 16", clientCount: 50, pipelineDepth: 16, command: []string{"FCALL", "increment", "1", spreadKey}},
	{name: "EVAL of 40 KB", clientCount: 50, pipelineDepth: 1, command: []string{"EVAL", largeScript, "1", spreadKey}},
	{name: "EVALSHA at 5,000 a second", clientCount: 50, pipelineDepth: 1, rate: 5000, command: spreadEVALSHA},
}

// scriptLoadCommands are the commands that make the workloads' scripts callable.
var scriptLoadCommands = [][]string{
	{"SCRIPT", "LOAD", incrementScript},
	{"SCRIPT", "LOAD", storeScript},
	{"SCRIPT", "LOAD", touchScript},
	{"SCRIPT", "LOAD", rateLimitScript},
	{"SCRIPT", "LOAD", lockReleaseScript},
	{"SCRIPT", "LOAD", tenKilobyteScript},
	{"FUNCTION", "LOAD", "REPLACE", incrementLibrary},
}

// resetCommands prepare a server for the next workload.
var resetCommands = append([][]string{{"FLUSHALL"}}, scriptLoadCommands...)

// padScript returns script after lineCount comment lines of 44 bytes.
func padScript(script string, lineCount int) string {
	return strings.Repeat("-- A line of padding, as in a large script.\n", lineCount) + script
}

func makeEvalSHA(script, key string, args ...string) []string {
	return append([]string{"EVALSHA", redis.NewScript(script).Hash(), "1", key}, args...)
}

// makeScriptCalls returns a call of each of three scripts, with differing arguments, on a key of its own that ends in key.
func makeScriptCalls(key string) [][]string {
	return [][]string{
		makeEvalSHA(incrementScript, "count:"+key, numberPlaceholder),
		makeEvalSHA(storeScript, "value:"+key, numberPlaceholder, "600"),
		makeEvalSHA(touchScript, "session:"+key, numberPlaceholder, "600"),
	}
}

// makeMixedCalls returns a pipeline in which consecutive calls differ in script and key.
func makeMixedCalls() (calls step) {
	for _, part := range []string{"a:", "b:", "c:", "d:", "e:"} {
		calls = append(calls, makeScriptCalls(part+spreadKey)...)
	}
	return calls
}

// selectRound returns w with the command of the round at index.
func (w workload) selectRound(index int) workload {
	if w.rotation != nil {
		w.command = w.rotation[index%len(w.rotation)]
	}
	return w
}

// batchSize returns the number of requests when every client sends one pipeline or runs one iteration.
func (w workload) batchSize() int {
	if w.sequence != nil {
		return w.clientCount * max(1, w.sequence.listenerCount)
	}
	return w.clientCount * w.pipelineDepth
}

// prefixKeys returns a copy of command with prefix prepended to each word that ends in spreadKey or hotKey.
func prefixKeys(command []string, prefix string) []string {
	command = slices.Clone(command)
	for i, word := range command {
		if strings.HasSuffix(word, spreadKey) || strings.HasSuffix(word, hotKey) {
			command[i] = prefix + word
		}
	}
	return command
}

// substituteNumbers returns a copy of command in which each numberPlaceholder is a key number, counting up from number.
func substituteNumbers(command []string, number int) []string {
	command = slices.Clone(command)
	for i, word := range command {
		if prefix, ok := strings.CutSuffix(word, numberPlaceholder); ok {
			command[i] = fmt.Sprintf("%s%012d", prefix, number%keyCount)
			number++
		}
	}
	return command
}
