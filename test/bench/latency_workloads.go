//go:build linux

package main

import (
	"slices"
	"strings"
)

// oneSlotKey differs in each repetition, and always hashes to the same slot.
const oneSlotKey = "{slot}:" + numberPlaceholder

var (
	spreadSET         = []string{"SET", spreadKey, "a sixteen-byte v"}
	oneSlotEVALSHA    = makeEvalSHA(incrementScript, oneSlotKey, numberPlaceholder)
	oneSlotEXPIRE     = []string{"EXPIRE", oneSlotKey, "600"}
	hundredKeyMGET    = append([]string{"MGET"}, slices.Repeat([]string{spreadKey}, 100)...)
	allSpreadKeysMSET = substituteNumbers(append([]string{"MSET"}, slices.Repeat(spreadSET[1:], keyCount)...), 0)
)

var latencySet = []workload{
	{name: "1,000 SET on one slot", repeatCount: 1000, pipelineCommands: [][]string{{"SET", oneSlotKey, "a sixteen-byte v"}}},
	{name: "1,000 SET on spread keys", repeatCount: 1000, pipelineCommands: [][]string{spreadSET}},
	{name: "1,000 GET on spread keys", repeatCount: 1000, pipelineCommands: [][]string{spreadGET}, prefill: true},
	{name: "1,000 EVALSHA on one slot", repeatCount: 1000, pipelineCommands: [][]string{oneSlotEVALSHA}},
	{name: "1,000 EVALSHA of a 10 KB script on one slot", repeatCount: 1000, pipelineCommands: [][]string{makeEvalSHA(tenKilobyteScript, oneSlotKey, numberPlaceholder)}},
	{name: "1,000 FCALL on one slot", repeatCount: 1000, pipelineCommands: [][]string{{"FCALL", "increment", "1", oneSlotKey}}},
	{name: "100 MGET of 100 spread keys", repeatCount: 100, pipelineCommands: [][]string{hundredKeyMGET}, prefill: true},
	{name: "250 x MULTI, INCR, EXPIRE, EXEC on one slot", repeatCount: 250, pipelineCommands: [][]string{{"MULTI"}, {"INCR", oneSlotKey}, oneSlotEXPIRE, {"EXEC"}}},
	{name: "500 x EVALSHA, EXPIRE on one slot", repeatCount: 500, pipelineCommands: [][]string{oneSlotEVALSHA, oneSlotEXPIRE}},
	{name: "500 x SET, PUBLISH", repeatCount: 500, pipelineCommands: [][]string{spreadSET, {"PUBLISH", "news", spreadKey}}},
	{name: "500 x HSET (spread), LPUSH (one queue)", repeatCount: 500, pipelineCommands: [][]string{{"HSET", spreadKey, "field", "value"}, {"LPUSH", "queue", spreadKey}}},
	{name: "500 x LPUSH, LTRIM on spread keys", repeatCount: 500, pipelineCommands: [][]string{{"LPUSH", spreadKey, "element"}, {"LTRIM", spreadKey, "0", "99"}}},
}

// encodePipeline encodes all repetitions. The commands of one repetition use the same key numbers, and the next
// repetition continues after the highest.
func (w workload) encodePipeline() encodedPipeline {
	stride := 0
	for _, command := range w.pipelineCommands {
		stride = max(stride, strings.Count(strings.Join(command, " "), numberPlaceholder))
	}
	var commands [][]string
	for repetition := range w.repeatCount {
		for _, command := range w.pipelineCommands {
			commands = append(commands, substituteNumbers(command, repetition*stride))
		}
	}
	return encodeCommands(commands...)
}
