package databases

import (
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// In a template, $K is any key, $T a key with the hash tag t, $D a database, $S one that is not too high for SELECT and
// $V a value. Commands are separated by "; ".
var commandTemplates = []string{
	"SELECT $S", "SELECT $S", "SELECT $S", "SET $K $V", "SET $K $V EX 1000000", "GET $K", "INCR $K", "DEL $K $K", "EXISTS $K $K", "TYPE $K",
	"PERSIST $K", "MGET $K $K $K", "MSET $K $V $K $V", "RPUSH $K $V $V", "LRANGE $K 0 -1", "LMPOP 2 $T $T LEFT", "RPUSH $T $V; BLPOP $T $T 0.001",
	"ZADD $K 1 $V", "ZMPOP 1 $K MIN", "XADD $K 1-* f $V", "XREAD STREAMS $T 0", "XPENDING $K group", "RENAME $T $T", "SORT $T BY nosort STORE $T",
	"MOVE $K $D", "MOVE $K $D", "COPY $K $K DB $D", "COPY $T $T DB $D REPLACE", "COPY $T $T DB $D DB $D", "COPY $T $T DB", "COPY $T $T X DB $D",
	"MULTI; INCR $T; MOVE $T $D; COPY $T $T DB $D; LMPOP 1 $T LEFT; EXEC", "MULTI; SET $T $V; SELECT $S; GET $T; EXEC",
	"EVAL return{KEYS[1],redis.pcall('TYPE',KEYS[1])} 1 $K", "EVAL return(redis.pcall('APPEND',ARGV[1],1)) 0 $K",
	"DBSIZE", "KEYS *", "KEYS {t}*", "KEYS job:?",
}

var templateValues = map[string][]string{
	"$K": {"a", "b", "c", "d", "job:1", "job:2", "{t}1", "{t}2", "x{}y"},
	"$T": {"{t}1", "{t}2", "{t}3"},
	"$D": {"0", "0", "0", "1", "1", "1", "2", "2", "15", "15", "16", "-1", "x", "01"},
	"$S": {"0", "0", "0", "1", "1", "1", "2", "2", "15", "15", "-1", "x", "01"},
	"$V": {"1", "2", "text"},
}

var placeholderPattern = regexp.MustCompile(`\$[A-Z]`)

func TestRandomCommandsAgreeWithStandaloneServer(t *testing.T) {
	for protocol, rules := range map[string][]string{"2": nil, "3": {"{job}:*"}} {
		t.Run("RESP"+protocol, func(t *testing.T) {
			cluster := harness.AcquireSharedCluster(t)
			conn := cluster.StartProxy(cluster.RegisterKeyRules(rules...)...).Dial()
			oracle := harness.Dial(t, harness.NewStandalone(t, localcluster.Options{}).Address())
			conn.MustDo("HELLO", protocol)
			oracle.MustDo("HELLO", protocol)
			random := rand.New(rand.NewPCG(1, uint64(protocol[0])))
			for range 40 {
				var pipeline [][]string
				for range 1 + random.IntN(40) {
					text := placeholderPattern.ReplaceAllStringFunc(commandTemplates[random.IntN(len(commandTemplates))], func(placeholder string) string {
						return templateValues[placeholder][random.IntN(len(templateValues[placeholder]))]
					})
					for command := range strings.SplitSeq(text, "; ") {
						pipeline = append(pipeline, strings.Fields(command))
					}
				}
				if random.IntN(4) == 0 {
					pipeline = append(pipeline, []string{"FLUSHDB"})
				}
				expected, actual := oracle.Pipeline(pipeline...), conn.Pipeline(pipeline...)
				for i, command := range pipeline {
					require.Equal(t, formatReply(command, expected[i]), formatReply(command, actual[i]), "the last of %v", pipeline[:i+1])
				}
			}
		})
	}
}

// formatReply returns a text that is equal for all correct replies to command.
func formatReply(command []string, reply harness.Reply) string {
	if command[0] == "KEYS" {
		return strings.Join(slices.Sorted(slices.Values(reply.Strings())), " ")
	}
	return reply.String()
}
