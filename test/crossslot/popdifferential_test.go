package crossslot

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// popGenerator returns random pops and stream reads, and the writes that feed them.
type popGenerator struct {
	*rand.Rand
	lastID int
}

func (g *popGenerator) pickWord(choices ...string) string { return choices[g.IntN(len(choices))] }

// pickMostly returns usual, or rarely one of unusual.
func (g *popGenerator) pickMostly(usual string, unusual ...string) string {
	if g.IntN(12) > 0 {
		return usual
	}
	return g.pickWord(unusual...)
}

// pickKey returns a key of the type with the given name, or rarely of another.
func (g *popGenerator) pickKey(typeName string) string {
	return g.pickMostly(typeName, "list", "zset", "stream") + g.pickWord(":1", ":2", ":3", ":4")
}

func (g *popGenerator) generateCommand() string {
	keyCount := 2 + g.IntN(3)
	repeat := func(pick func() string) (words string) {
		for range keyCount {
			words += " " + pick()
		}
		return words + " "
	}
	keys := func(typeName string) string { return repeat(func() string { return g.pickKey(typeName) }) }
	timeout := g.pickMostly("0.001", "1e-4", ".002", "0x.001", "-1", "x", "nan", "1_0", "1s")
	count := g.pickMostly(g.pickWord("", " COUNT 1", " count 3"), " COUNT 0", " COUNT -1", " COUNT x", " COUNT", " COUNT 1 COUNT 2", " OTHER")
	block := g.pickMostly(g.pickWord("", " BLOCK 1"), " BLOCK -1", " BLOCK 0.5", " NOACK", " BLOCK 1 BLOCK 2")
	oldID := func() string { return g.pickMostly(fmt.Sprint(g.IntN(g.lastID+1)), "$", "+", ">", "x", "1-", "0-0") }
	switch g.lastID++; g.IntN(14) {
	case 0:
		return fmt.Sprintf("RPUSH list:%d x%d y%[2]d", 1+g.IntN(4), g.lastID)
	case 1:
		return fmt.Sprintf("ZADD zset:%d %s x%d 1.5 y%[3]d", 1+g.IntN(4), g.pickWord("1", "-inf", "0.1", "1e30"), g.lastID)
	case 2, 3:
		return fmt.Sprintf("XADD stream:%d %d-1 field value", 1+g.IntN(4), g.lastID)
	case 4:
		return g.pickMostly("XGROUP CREATE "+g.pickKey("stream")+" group 0 MKSTREAM", "DEL "+g.pickKey("stream"))
	case 5:
		return g.pickWord("BLPOP", "brpop") + keys("list") + timeout
	case 6:
		return g.pickWord("BZPOPMIN", "BZPOPMAX") + keys("zset") + timeout
	case 7:
		return fmt.Sprint(g.pickWord("LMPOP ", "BLMPOP "+timeout+" "), keyCount, keys("list"), g.pickMostly(g.pickWord("LEFT", "right"), "MIN"), count)
	case 8:
		return fmt.Sprint(g.pickWord("ZMPOP ", "BZMPOP "+timeout+" "), keyCount, keys("zset"), g.pickMostly(g.pickWord("MIN", "max"), "LEFT"), count)
	case 9, 10:
		return "XREAD" + strings.TrimSuffix(count, " COUNT") + block + " STREAMS" + keys("stream") + repeat(oldID)
	case 11, 12:
		return "XREADGROUP GROUP group " + g.pickWord("one", "two") + strings.TrimSuffix(count, " COUNT") + block + " STREAMS" + keys("stream") +
			repeat(func() string { return g.pickMostly(">", oldID()) })
	}
	return "XPENDING " + g.pickKey("stream") + " group"
}

func TestPopsAndStreamReadsMatchStandalone(t *testing.T) {
	t.Parallel()
	standalone := harness.NewStandalone(t, localcluster.Options{Args: []string{"--hz", "500"}})
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy(cluster.RegisterKeyRules("{stream}:1", "{list}:1")...)
	for seed, setup := range [][]string{{"HELLO 2"}, {"HELLO 3", "SELECT 3"}} {
		expected, actual := harness.Dial(t, standalone.Address()), proxy.Dial()
		mustRunCommands(expected, setup...)
		mustRunCommands(actual, setup...)
		generator := &popGenerator{Rand: rand.New(rand.NewPCG(uint64(seed), 16))}
		for range 400 {
			command := strings.Fields(generator.generateCommand())
			require.Equal(t, expected.Do(command...).Raw, actual.Do(command...).Raw, "%v after %v", command, setup)
		}
	}
}
