package pipeline_test

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
)

// clockScript counts the distinct values of TIME that its calls have read.
var clockScript = script{name: "clock", body: "local time = redis.call('TIME') " +
	"redis.call('SADD', KEYS[1], time[1] .. '.' .. time[2]) " + advanceClock + "return redis.call('SCARD', KEYS[1])"}

var pushScript = script{name: "push", body: "redis.call('RPUSH', KEYS[1], ARGV[1]) return redis.call('LLEN', KEYS[1])"}

var randomScripts = []script{
	appendScript, rewriteScript, rewriteScript.withPadding(), readScript, wakeScript, pushScript, clockScript, spinScript,
}

const randomChannel = "channel"

// A template is commands separated by semicolons. In it, @name calls that script
// in a random form, $name is that key in the current group, ?name is that key in
// a random group, and # is a unique number. Every key has one type, and no
// outcome depends on the order of commands in different slots.
var (
	// slotTemplates may also appear inside a transaction.
	slotTemplates = []string{
		"GET $a", "SET $a #", "APPEND $b #", "GETDEL $b", "INCR $counter", "LPUSH $counter #",
		"MGET $a $b", "MSET $a # $b #", "COPY $a $b REPLACE", "DEL $a $b", "DEL $list $zset", "EXISTS $list $zset $stream",
		"RPUSH $list #", "LPUSH $list # #", "LPOP $list", "LLEN $list", "LMOVE $list $backlog LEFT RIGHT", "LMOVE $backlog $list LEFT RIGHT",
		"ZADD $zset # wake", "ZPOPMIN $zset", "XADD $stream 1-* field #", "XLEN $stream",
		"@append 1 $a #", "@rewrite 1 $a #", "@rewrite_large 1 $b #", "@read 2 $a $b",
		"@push 1 $list #", "@wake 1 $zset #", "@clock 1 $clock",
		"@wake 1 $zset #;@wake 1 $zset #", "@clock 1 $clock;@clock 1 $clock", "RPUSH $list #;DEL $list $backlog",
	}
	topLevelTemplates = []string{
		"PUBLISH " + randomChannel + " #", "PUBLISH " + randomChannel + " #", "MGET ?a ?b ?counter", "MSET ?a # ?b #", "DEL ?a ?list",
		"SET $volatile #;PEXPIRE $volatile 1;@spin 1 $volatile 5;GET $volatile",
		"RPUSH $ready #;BLPOP $ready 0", "DBSIZE",
	}
	blockingTemplates = []string{"BLPOP $list 0", "BZPOPMIN $zset 0", "BZPOPMIN $zset 0", "XREAD BLOCK 0 STREAMS $stream 0"}
)

// generator expands templates with a seeded random source.
type generator struct {
	random  *rand.Rand
	mapping keyMapping
	group   int
	number  int
}

func (g *generator) pickOne(choices []string) string { return choices[g.random.IntN(len(choices))] }

func (g *generator) expandTemplate(template string) (commands [][]string) {
	for line := range strings.SplitSeq(template, ";") {
		words := strings.Fields(line)
		for i, word := range words {
			switch word[0] {
			case '$':
				words[i] = g.mapping.makeKey(g.group, word[1:])
			case '?':
				words[i] = g.mapping.makeKey(g.random.IntN(shardCount), word[1:])
			case '#':
				g.number++
				words[i] = strconv.Itoa(g.number)
			}
		}
		if name, isCall := strings.CutPrefix(words[0], "@"); isCall {
			code := randomScripts[slices.IndexFunc(randomScripts, func(code script) bool { return code.name == name })]
			words = append(code.makeCall(g.pickOne(callForms), 0)[:2], words[1:]...)
		}
		commands = append(commands, words)
	}
	return commands
}

// expandInEveryGroup expands template once for each group.
func (g *generator) expandInEveryGroup(template string) (commands [][]string) {
	for g.group = range shardCount {
		commands = append(commands, g.expandTemplate(template)...)
	}
	return commands
}

func (g *generator) generateBlockingCommands() (commands [][]string) {
	for range 2 + g.random.IntN(5) {
		g.switchGroup()
		commands = append(commands, g.expandTemplate(g.pickOne(blockingTemplates))...)
	}
	return commands
}

// switchGroup sometimes changes the group, so that runs of commands share a slot.
func (g *generator) switchGroup() {
	if g.random.IntN(5) == 0 {
		g.group = g.random.IntN(shardCount)
	}
}

// generatePipeline returns at least minimumLength commands.
func (g *generator) generatePipeline(minimumLength int) (commands [][]string) {
	for len(commands) < minimumLength {
		g.switchGroup()
		template := g.pickOne(slotTemplates)
		switch percentile := g.random.IntN(100); {
		case percentile < 10:
			template = "MULTI;" + template + ";" + g.pickOne(slotTemplates) + ";EXEC"
		case percentile < 25:
			template = g.pickOne(topLevelTemplates)
		}
		commands = append(commands, g.expandTemplate(template)...)
	}
	return commands
}
