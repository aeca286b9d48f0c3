package cutover

import (
	"context"
	"flag"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

const fillLargeKeysScript = `redis.call('XGROUP', 'CREATE', KEYS[3], 'g', '0', 'MKSTREAM')
for i = 1, 4000 do
	local value = string.rep(redis.sha1hex(i), 8)
	redis.call('RPUSH', KEYS[1], value)
	redis.call('ZADD', KEYS[2], i, value)
	redis.call('XADD', KEYS[3], '0-' .. i, 'f', value)
end`

// runWithLargeKeys calls each of steps while a client of m's proxy sends templates, in which $N is a sequence number. After
// each step, the client must read the same values as from a standalone server that has run the same commands.
func runWithLargeKeys(t *testing.T, m *migration, templates []string, steps ...func()) {
	client, oracle := m.startProxy().Dial(), harness.Dial(t, harness.NewStandalone(t, localcluster.Options{}).Address())
	conns := []*harness.Conn{client, oracle}
	for _, conn := range conns {
		conn.MustDo("EVAL", fillLargeKeysScript, "3", "{a}list", "{a}zset", "{a}stream")
	}
	sequence := 0
	for _, step := range steps {
		ctx, cancel := context.WithCancel(t.Context())
		var writer errgroup.Group
		writer.Go(func() error {
			for ticks := time.Tick(20 * time.Millisecond); ctx.Err() == nil; <-ticks {
				sequence++
				for _, template := range templates {
					for _, conn := range conns {
						if _, err := conn.TryDo(strings.Fields(strings.ReplaceAll(template, "$N", strconv.Itoa(sequence)))...); err != nil {
							return err
						}
					}
				}
			}
			return nil
		})
		step()
		cancel()
		require.NoError(t, writer.Wait())
		for _, line := range []string{"LRANGE {a}list 0 -1", "ZRANGE {a}zset 0 -1 WITHSCORES", "XRANGE {a}stream - +", "XPENDING {a}stream g"} {
			isEqual := oracle.MustDo(strings.Fields(line)...).Raw == client.MustDo(strings.Fields(line)...).Raw
			require.True(t, isEqual, "%s differs", line)
		}
	}
}

var largeKeyTemplates = []string{
	"RPUSH {a}list a$N b$N", "ZADD {a}zset $N.5 m$N", "ZPOPMIN {a}zset", "XADD {a}stream MAXLEN 4000 $N-1 f v",
	"XREADGROUP GROUP g c COUNT 3 STREAMS {a}stream >", "XACK {a}stream g 0-$N",
}

func TestLargeBusyKeysSurviveCutoverAndRollback(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 3, namespaceFlag)
	templates := append([]string{"LPOP {a}list", "LMOVE {a}list {a}list RIGHT LEFT"}, largeKeyTemplates...)
	runWithLargeKeys(t, m, templates, m.runCutover, func() { m.completeRollback() }, m.runCutover)
}

var testsReportedLargeKeys = flag.Bool("reported-large-keys", false, "run TestLargeBusyKeysFollowProxyReports, which copies everything several times")

func TestLargeBusyKeysFollowProxyReports(t *testing.T) {
	if !*testsReportedLargeKeys {
		t.Skip("set -reported-large-keys")
	}
	t.Parallel()
	source := harness.NewStandalone(t, localcluster.Options{Args: []string{"--rename-command", "PSYNC", ""}})
	m := &migration{t: t, source: source, cluster: harness.NewCluster(t, localcluster.Options{NodeTimeout: time.Minute}),
		flags: []string{namespaceFlag, "--source=" + source.Address()}}
	runWithLargeKeys(t, m, largeKeyTemplates, func() {
		process := m.startCutover()
		for !process.Exited() { // which may take longer than harness.Timeout
			time.Sleep(10 * time.Millisecond)
		}
		m.requireCommit(process)
		t.Log(process.Stdout())
	})
}
