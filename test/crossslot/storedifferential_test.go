package crossslot

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// storeGenerator makes random commands that a node computes from the source "a", and that write "b" or "d".
type storeGenerator struct{ *rand.Rand }

func (g storeGenerator) pickOne(choices ...string) string { return choices[g.IntN(len(choices))] }

// pickOptions joins up to three of options, and rarely one of invalidOptions.
func (g storeGenerator) pickOptions(options, invalidOptions []string) (text string) {
	for range g.IntN(4) {
		text += " " + g.pickOne(options...)
	}
	if g.IntN(8) == 0 {
		text += " " + g.pickOne(invalidOptions...)
	}
	return text
}

// generateKey returns the commands that replace key with a random value of keyType.
func (g storeGenerator) generateKey(key, keyType string) []string {
	var add strings.Builder
	add.WriteString(map[string]string{"list": "RPUSH", "set": "SADD", "hash": "HSET", "geo": "GEOADD", "zset": "ZADD", "lex": "ZADD"}[keyType] + " " + key)
	for index := range []int{1, 5, 12, 200}[g.IntN(4)] {
		member := strconv.Itoa(g.IntN(30))
		switch keyType {
		case "hash":
			member += " value"
		case "geo":
			member = fmt.Sprint(13+g.Float64(), " ", 38+g.Float64(), " m", index)
		case "zset":
			member = g.pickOne("1", "2", "0.1", "-inf", "1e100", "3.3333333333333335") + " " + member
		case "lex":
			member = "7.5 " + member
		}
		add.WriteString(" " + member)
	}
	commands := []string{"DEL " + key}
	switch keyType {
	case "none":
	case "string":
		commands = append(commands, "SET "+key+" text")
	case "stream":
		commands = append(commands, "XADD "+key+" 1-1 field value", "XGROUP CREATE "+key+" group 0")
	default:
		commands = append(commands, add.String())
	}
	if g.IntN(3) == 0 {
		commands = append(commands, fmt.Sprint("PEXPIREAT ", key, " ", 99999999999999+g.IntN(1000)))
	}
	return commands
}

func (g storeGenerator) pickType(likelyTypes ...string) string {
	if len(likelyTypes) > 0 && g.IntN(6) > 0 {
		return g.pickOne(likelyTypes...)
	}
	return g.pickOne("none", "none", "string", "list", "set", "hash", "zset", "stream")
}

func (g storeGenerator) generateCopy(destination string) []string {
	return append(g.generateKey("a", g.pickType()),
		"COPY a "+destination+g.pickOptions([]string{"REPLACE", "replace", "DB 0"}, []string{"DB", "DB x", "DB -1", "DB 99999999999", "other"}))
}

func (g storeGenerator) generateRangeStore(destination string) []string {
	selection := g.pickOne("0 -1", "1 3", "-3 -2", "5 1", "0 9223372036854775807", "-inf +inf BYSCORE", "(1 3 BYSCORE", "+inf 0 BYSCORE REV",
		"- + BYLEX", "[1 (5 BYLEX", "(7 [12 BYLEX REV", "x y", "x y BYSCORE", "x y BYLEX")
	keyType := g.pickType("zset", "lex")
	if keyType == "zset" && strings.Contains(selection, "BYLEX") {
		selection = "- + BYLEX" // other ranges over several scores are unspecified
	}
	return append(g.generateKey("a", keyType), "ZRANGESTORE "+destination+" a "+selection+
		g.pickOptions([]string{"", "", "REV", "LIMIT 1 2", "LIMIT 2 -1", "LIMIT -1 1"}, []string{"WITHSCORES", "LIMIT 1", "LIMIT x 1", "BYSCORE", "other"}))
}

func (g storeGenerator) generateGeoStore(destination string) []string {
	options := g.pickOptions([]string{"ASC", "DESC", "COUNT 3", "COUNT 2 ANY", "COUNT 100000"},
		[]string{"ANY", "WITHDIST", "WITHHASH", "WITHCOORD", "COUNT 0", "COUNT", "COUNT x", "FROMMEMBER", "other"})
	radius, center := g.pickOne("30 km", "20 mi", "500 km", "0 m", "40000 m", "60 km", "-1 km", "1 parsec"), g.pickOne("m0", "m0", "m3", "storedist")
	store := " " + g.pickOne("STORE", "STOREDIST", "STORE c STOREDIST", "STOREDIST c STORE") + " " + destination
	return append(g.generateKey("a", g.pickType("geo")), g.pickOne(
		"GEORADIUS a 13.5 38.5 "+radius+store+options,
		"GEORADIUSBYMEMBER a "+center+" "+radius+store+options,
		"GEOSEARCHSTORE "+destination+" a"+g.pickOne(" FROMMEMBER "+center, " FROMLONLAT 13.5 38.5", " FROMLONLAT 13.2 38.9", " FROMLONLAT 200 0", "")+
			g.pickOne(" BYRADIUS "+radius, " BYBOX 50 70 km")+g.pickOne("", " STOREDIST")+" ASC ASC"+options))
}

func (g storeGenerator) generateSort(destination string) []string {
	keyType := g.pickType("list", "set", "zset")
	commands := g.generateKey("a", keyType)
	for element := range 30 {
		// Weights are distinct as text, since the order of equal ones is unspecified for ALPHA.
		commands = append(commands, fmt.Sprintf("SET weight:%d %s", element, fmt.Sprint(g.IntN(5), ".", strings.Repeat("0", element+1))),
			fmt.Sprintf("HSET object:%d rank %d name name%d", element, 100*g.IntN(9)+element, element))
	}
	commands = append(commands, g.pickOne("DEL weight:3", "SET weight:3 text", "DEL object:3", "SET weight:3 0x10"))
	options := []string{"DESC", "ASC", "ALPHA", "LIMIT 1 3", "LIMIT -2 -1", "LIMIT 4 0", "BY weight:*", "BY object:*->rank",
		"GET #", "GET object:*->name", "GET weight:*", "GET object:*", "GET constant", "GET *", "GET weight:*->"}
	store := g.pickOne("", " STORE "+destination, " STORE c STORE "+destination)
	if store != "" || keyType != "set" { // the order of a set is unspecified
		options = append(options, "BY nosort", "BY nosort")
	}
	name := "SORT"
	if store == "" {
		name = g.pickOne("SORT", "SORT_RO")
	}
	return append(commands, name+" a"+g.pickOptions(options, []string{"ALPHA"})+store+g.pickOptions(options, []string{"LIMIT 1", "LIMIT x 1", "GET", "other"}))
}

// describeKey returns the type, expiry and value of key.
func describeKey(conn *harness.Conn, key string) []string {
	keyType := conn.Do("TYPE", key).Text
	value := conn.Do(strings.Fields(fmt.Sprintf(map[string]string{
		"none": "GET %s", "string": "GET %s", "list": "LRANGE %s 0 -1", "set": "SORT %s ALPHA", "hash": "HGETALL %s",
		"zset": "ZRANGE %s 0 -1 WITHSCORES", "stream": "XINFO GROUPS %s",
	}[keyType], key))...)
	return slices.Concat([]string{keyType, conn.Do("PEXPIRETIME", key).String()}, value.Strings(), []string{value.Text})
}

func TestStoredResultsMatchStandaloneServer(t *testing.T) {
	t.Parallel()
	server := harness.NewStandalone(t, localcluster.Options{})
	cluster, proxy := startProxy(t, "safe")
	for _, protocol := range []int{2, 3} {
		reference, conn := harness.Dial(t, server.Address()), proxy.Dial()
		for _, c := range []*harness.Conn{reference, conn} {
			c.MustDo("HELLO", strconv.Itoa(protocol))
		}
		g := storeGenerator{rand.New(rand.NewPCG(1, uint64(protocol)))}
		generators := []func(string) []string{g.generateCopy, g.generateRangeStore, g.generateGeoStore, g.generateSort}
		for index := range 30 * int(*computeSeedCount) {
			destination := g.pickOne("b", "d")
			var commands [][]string
			for _, command := range append(g.generateKey(destination, g.pickType()), generators[index%len(generators)](destination)...) {
				commands = append(commands, strings.Fields(command))
			}
			last := len(commands) - 1
			require.Equal(t, reference.Pipeline(commands...)[last].Raw, conn.Pipeline(commands...)[last].Raw, "%s\nafter %.400s", commands[last], fmt.Sprint(commands))
			require.Equal(t, describeKey(reference, destination), describeKey(conn, destination), "%s\nafter %.400s", commands[last], fmt.Sprint(commands))
		}
	}
	require.NotContains(t, strings.Join(listStoredKeys(t, cluster), " "), ":result")
}

func TestLargeStoredResults(t *testing.T) {
	t.Parallel()
	cluster, proxy := startProxy(t, "safe")
	conn := proxy.Dial()
	// The list takes several batches, and a search for 1,500 members exceeds its first limit. Half the scores have a fraction.
	conn.MustDo("EVAL", `for i = 1, 3000 do
		redis.call('RPUSH', KEYS[1], i)
		redis.call('GEOADD', KEYS[2], 13 + i % 2, 38 + i / 1e6, i)
		redis.call('ZINCRBY', KEYS[2], i % 4 / 4, i) end`, "2", "a", "{a}geo")
	mustRunCommands(conn, "SET b old EX 1000")
	assert.Equal(t, "3000", runCommand(conn, "SORT a BY nosort DESC STORE b"))
	assert.Equal(t, "[3000 -1 3000 1]", fmt.Sprint(harness.FormatReplies(conn.Pipeline(
		[]string{"LLEN", "b"}, []string{"TTL", "b"}, []string{"LINDEX", "b", "0"}, []string{"LINDEX", "b", "-1"}))))
	for _, option := range []string{"", "STOREDIST"} {
		for _, destination := range []string{"b", "{a}expected"} {
			assert.Equal(t, "1500", runCommand(conn, "GEOSEARCHSTORE "+destination+" {a}geo FROMMEMBER 2 BYRADIUS 5 km "+option))
		}
		assert.Equal(t, describeKey(conn, "{a}expected"), describeKey(conn, "b"))
	}
	assert.NotContains(t, strings.Join(listStoredKeys(t, cluster), " "), ":result")
}
