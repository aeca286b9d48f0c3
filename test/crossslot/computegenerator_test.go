package crossslot

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
)

// computeFamily describes random commands that the proxy computes, and the keys that they read.
type computeFamily struct {
	name string
	// templates are commands in which a lower-case word is a placeholder. See computeGenerator.expandWord.
	templates []string
	// keyTypes weights the arguments of computeGenerator.generateKey by repetition.
	keyTypes []string
}

var computeFamilies = []computeFamily{
	{
		"sets",
		strings.Split(`SUNION keys;SINTER keys;SDIFF keys;SUNIONSTORE key keys;SINTERSTORE key keys;SDIFFSTORE key keys;`+
			`SINTERCARD countedkeys;SINTERCARD countedkeys LIMIT integer;SINTERCARD countedkeys options`, ";"),
		strings.Fields("set set set set set set set set set set set set missing sortedset"),
	},
	{
		"sorted sets",
		strings.Split(`ZUNION countedkeys scoring WITHSCORES;ZINTER countedkeys scoring WITHSCORES;ZDIFF countedkeys WITHSCORES;`+
			`ZUNIONSTORE key countedkeys scoring;ZINTERSTORE key countedkeys scoring;ZDIFFSTORE key countedkeys;`+
			`ZUNION countedkeys scoring options;ZINTER countedkeys options scoring;ZDIFF countedkeys options;ZUNIONSTORE key countedkeys options;`+
			`ZINTERCARD countedkeys;ZINTERCARD countedkeys LIMIT integer;ZINTERCARD countedkeys options`, ";"),
		strings.Fields("sortedset sortedset sortedset sortedset sortedset sortedset sortedset sortedset sortedset set set set missing string"),
	},
	{
		"HyperLogLogs",
		strings.Split(`PFCOUNT keys;PFMERGE key keys;PFMERGE key key`, ";"),
		strings.Fields("sketch sketch sketch sketch sketch sketch sketch registers registers missing missing corrupt string set"),
	},
	{
		"strings",
		strings.Split(`BITOP operator key keys;BITOP operator key key;LCS key key;LCS key key LEN;LCS key key IDX;`+
			`LCS key key IDX WITHMATCHLEN MINMATCHLEN integer;LCS key key options`, ";"),
		strings.Fields("string string string string string string string string string missing set"),
	},
}

var (
	specialScores = strings.Fields("0 -0 1 1 2 -1 0.1 0.2 0.3 inf -inf 1e16 1e17 1e308 -1e308 5e-324 4611686018427387904 1e21 1e-7")
	weightTexts   = strings.Fields("+1 .5 5. 1E2 007 0e999 Infinity 0x10 0x.8p1 0x 1_0 1e 1e400 1e-400 nan one")
	optionWords   = strings.Fields("WITHSCORES withScores LIMIT WEIGHTS AGGREGATE MAX LEN IDX idx\x00suffix WITHMATCHLEN MINMATCHLEN 1 2 -1 BAD")
)

// computeGenerator generates keys and commands from a seed.
type computeGenerator struct {
	*rand.Rand
	keys []string
	// inputCount is the number of keys in the latest expansion of "keys".
	inputCount int
}

func (g *computeGenerator) pickOne(choices ...string) string { return choices[g.IntN(len(choices))] }

func (g *computeGenerator) generateList(count int, generateElement func() string) (list []string) {
	for range count {
		list = append(list, generateElement())
	}
	return list
}

func (g *computeGenerator) generateScore() string {
	switch g.IntN(4) {
	case 0:
		return g.pickOne(specialScores...)
	case 1:
		return strconv.Itoa(g.IntN(5))
	}
	return fmt.Sprint((g.Float64() - 0.3) * math.Pow10(g.IntN(12)-4))
}

// generateMembers returns up to about 10, 100 or 1,000 members, so that they are read in one round, in two, or looked up.
func (g *computeGenerator) generateMembers() []string {
	size, prefix := []int{6, 12, 12, 150, 400, 1200}[g.IntN(6)], g.pickOne("", "", "", "", "", "\r\n\xff")
	members := g.generateList(size, func() string { return prefix + strconv.Itoa(g.IntN(size)-2) })
	return append(members, g.pickOne("0", "1", "", "01", strings.Repeat("long", 20)))
}

func (g *computeGenerator) generateText(length int, alphabet string) string {
	return strings.Join(g.generateList(length, func() string { return alphabet[g.IntN(len(alphabet)):][:1] }), "")
}

// generateKey returns commands that replace key with a random value of keyType.
func (g *computeGenerator) generateKey(key, keyType string) [][]string {
	const sparseHeader, denseHeader = "HYLL\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x80", "HYLL\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x80"
	var command []string
	switch keyType {
	case "missing":
		command = []string{"EXISTS", key}
	case "set":
		command = append([]string{"SADD", key}, g.generateMembers()...)
	case "sortedset":
		command = []string{"ZADD", key}
		for _, member := range g.generateMembers() {
			command = append(command, g.generateScore(), member)
		}
	case "string":
		command = []string{"SET", key, g.generateText([]int{0, 3, 9, 64, 130, 300}[g.IntN(6)]+g.IntN(2), g.pickOne("ab", "abc\x00\xff", "12"))}
	case "sketch":
		command = append([]string{"PFADD", key}, g.generateList([]int{0, 5, 200, 900, 2000}[g.IntN(5)], func() string { return strconv.Itoa(g.IntN(1e4)) })...)
	case "registers": // of more elements than a test can add
		command = []string{"SET", key, denseHeader + g.generateText(12288, g.pickOne("\x00\x01\x41", "\x11\x45\x14\x51", "\xf3\x3c\xcf", "\xff"))}
	case "corrupt":
		command = []string{"SET", key, g.pickOne("", "HYLL", sparseHeader, sparseHeader+"\x7f\xfe", sparseHeader+"\x7f\xff\x00", sparseHeader+"\x7f\xfe\x83",
			sparseHeader+"\x7f\xfe\x40", denseHeader+"\x7f\xff", "HYLL\x02"+sparseHeader[5:]+"\x7f\xff")}
	}
	return [][]string{{"DEL", key}, command, {"PEXPIREAT", key, "99999999999999"}}
}

// expandWord returns random arguments for a placeholder, and any other word unchanged.
func (g *computeGenerator) expandWord(word string) []string {
	switch word {
	case "key":
		return []string{g.pickOne(g.keys...)}
	case "keys":
		g.inputCount = 1 + g.IntN(2) + g.IntN(3)
		return g.generateList(g.inputCount, func() string { return g.pickOne(g.keys...) })
	case "countedkeys":
		keys := g.expandWord("keys")
		if g.IntN(20) == 0 {
			return append([]string{g.pickOne("0", "-1", "02", "two", "99", "9223372036854775807")}, keys...)
		}
		return append([]string{strconv.Itoa(len(keys))}, keys...)
	case "scoring":
		weights := append([]string{"WEIGHTS"}, g.generateList(g.inputCount, g.generateScore)...)
		if g.IntN(5) == 0 {
			weights[1] = g.pickOne(weightTexts...)
		}
		aggregate := []string{"AGGREGATE", g.pickOne("SUM", "sum", "MIN", "MAX", "COUNT")}
		return slices.Concat(weights[:g.IntN(2)*len(weights)], aggregate[:g.IntN(2)*len(aggregate)])
	case "options":
		return g.generateList(g.IntN(3), func() string { return g.pickOne(optionWords...) })
	case "integer":
		return []string{g.pickOne("0", "1", "2", "3", "100", "-1", "01")}
	case "operator":
		return []string{g.pickOne("AND", "or", "XOR", "NOT", "DIFF", "diff1", "ANDOR", "ONE", "BAD")}
	}
	return []string{word}
}

// generatePipeline returns commands that set every key, and then random commands of family. A command that may
// write is followed by reads of its destination.
func (g *computeGenerator) generatePipeline(family computeFamily) (commands [][]string) {
	for _, key := range g.keys {
		commands = append(commands, g.generateKey(key, g.pickOne(family.keyTypes...))...)
	}
	for range 12 {
		var command []string
		words := strings.Fields(g.pickOne(family.templates...))
		for _, word := range words {
			command = append(command, g.expandWord(word)...)
		}
		commands = append(commands, command)
		if index := slices.Index(words, "key"); index > 0 {
			key := command[index]
			commands = append(commands, []string{"PEXPIRETIME", key}, []string{"GET", key}, []string{"SMEMBERS", key}, []string{"ZRANGE", key, "0", "-1", "WITHSCORES"})
		}
	}
	return commands
}
