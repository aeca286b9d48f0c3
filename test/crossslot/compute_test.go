package crossslot

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

var computeSeedCount = flag.Uint64("compute-seeds", 4, "how many random pipelines of each family of computed commands are sent in each protocol")

// requireSameComputedReplies sends commands to both connections, and requires replies that are identical byte for
// byte, except for the order of a set's members.
func requireSameComputedReplies(t *testing.T, reference, conn *harness.Conn, commands ...[]string) {
	t.Helper()
	expected, actual := reference.Pipeline(commands...), conn.Pipeline(commands...)
	for i, command := range commands {
		if slices.Contains([]string{"SUNION", "SINTER", "SDIFF", "SMEMBERS"}, command[0]) && !expected[i].IsError() {
			require.Equal(t, expected[i].Kind, actual[i].Kind, "%.80q: %s", command, actual[i].Text)
			require.Equal(t, slices.Sorted(slices.Values(expected[i].Strings())), slices.Sorted(slices.Values(actual[i].Strings())), "%.80q", command)
		} else if expected[i].Raw != actual[i].Raw {
			require.Equal(t, expected[i].Strings(), actual[i].Strings(), "%.80q", command) // for a readable difference
			require.Equal(t, expected[i].Raw, actual[i].Raw, "%.80q", command)
		}
	}
}

// generateDoubleCommands returns commands that print and store scores of every magnitude, in both notations.
func generateDoubleCommands(random *rand.Rand, count int) [][]string {
	add := []string{"ZADD", "a"}
	for i := range count {
		score := math.Float64frombits(random.Uint64N(math.Float64bits(math.Inf(1))))
		switch i % 4 {
		case 0:
			score = math.Ldexp(1, random.IntN(2098)-1074)
		case 1:
			score, _ = strconv.ParseFloat(fmt.Sprint(random.Uint64N(1e17)>>random.IntN(56), "e", random.IntN(40)-25), 64)
		}
		add = append(add, fmt.Sprint(score), strconv.Itoa(i))
	}
	return [][]string{
		{"DEL", "a", "b", "c"}, add,
		strings.Fields("ZUNION 2 a b WITHSCORES"),
		strings.Fields("ZUNIONSTORE c 1 a WEIGHTS -0.7"), strings.Fields("ZRANGE c 0 -1 WITHSCORES"),
		strings.Fields("ZUNIONSTORE c 1 a WEIGHTS -0"), strings.Fields("ZRANGE c 0 -1 WITHSCORES"),
	}
}

// generateLongStringCommands returns commands on strings that take a second round of reads.
func generateLongStringCommands(g *computeGenerator) [][]string {
	commands := [][]string{{"SET", "a", g.generateText(70_001, "abc\xff")}, {"SET", "b", g.generateText(1<<16, "abc")}, {"SET", "c", "cab"}}
	for line := range strings.SplitSeq("LCS a b;LCS a c IDX;LCS c b IDX;BITOP XOR d a b c;GET d;BITOP NOT d b;GET d", ";") {
		commands = append(commands, strings.Fields(line))
	}
	return commands
}

func TestComputedCommandsMatchStandaloneServer(t *testing.T) {
	t.Parallel()
	server := harness.NewStandalone(t, localcluster.Options{})
	_, proxy := startProxy(t, "safe", "--key-rule", "{item:*}:*")
	keys := []string{"a", "b", "c", "d", "{a}\r\n", "", "item:1:x"}
	for _, protocol := range []string{"2", "3"} {
		runSeeds := func(name string, seedCount uint64, generate func(*computeGenerator) [][]string) {
			for seed := range seedCount {
				t.Run(fmt.Sprintf("RESP%s/%s/seed%d", protocol, name, seed), func(t *testing.T) {
					reference, conn := harness.Dial(t, server.Address()), harness.Dial(t, proxy.Address)
					for _, c := range []*harness.Conn{reference, conn} {
						mustRunCommands(c, "HELLO "+protocol, fmt.Sprint("SELECT ", seed%2))
					}
					g := &computeGenerator{Rand: rand.New(rand.NewPCG(seed, uint64(protocol[0]))), keys: keys}
					requireSameComputedReplies(t, reference, conn, generate(g)...)
				})
			}
		}
		for _, family := range computeFamilies {
			runSeeds(family.name, *computeSeedCount, func(g *computeGenerator) [][]string { return g.generatePipeline(family) })
		}
		runSeeds("doubles", 1+*computeSeedCount/16, func(g *computeGenerator) [][]string { return generateDoubleCommands(g.Rand, 4000) })
		runSeeds("long strings", 1, generateLongStringCommands)
	}
}
