package cutover

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestErrorsNotCausedByFenceAreForwarded(t *testing.T) {
	m := newMigration(t)
	m.dialSource().MustDo("ACL", "SETUSER", "clerk", "on", ">secret", "~mine*", "+@all", "-lpush")
	conn := m.startProxy().Dial()
	conn.MustDo("AUTH", "clerk", "secret")
	replies := runPipeline(conn, "INCR mine", "LPUSH mine:list x", "INCR mine", "INCR theirs", "INCR mine",
		"MULTI", "INCR mine", "LPUSH mine:list x", "EXEC", "GET mine")
	for i, expected := range []string{"1", "(error) NOPERM", "2", "(error) NOPERM", "3", "OK", "QUEUED", "(error) NOPERM", "(error) EXECABORT", "3"} {
		require.True(t, strings.HasPrefix(replies[i], expected), "reply %d of %q", i, replies)
	}
	errorTexts := slices.Concat(forgedErrors, []string{"NOPERM this user has no permissions to run the 'eval' command"})
	for _, errorText := range errorTexts {
		require.Equal(t, errorText, conn.Do("EVAL", forgingScript, "1", "mine:log", "x", errorText).Text)
	}
	require.EqualValues(t, len(errorTexts), conn.MustDo("STRLEN", "mine:log").Int)
}

func TestMigrateCrashAfterFenceOnlyDelaysClients(t *testing.T) {
	t.Parallel()
	m := addForwarder(newPooledMigration(t, 3), "")
	m.maxPause = 2 * time.Second
	first, second := m.startProxy(), m.startProxy()
	watcher, inTransaction, blockedPop, mixed := first.Dial(), first.Dial(), first.Dial(), first.Dial()
	watcher.MustDo("WATCH", "watched")
	runPipeline(inTransaction, "MULTI", "INCR queued")
	blockedPop.Send("BLPOP", "jobs", "0")
	m.waitForBlockedClients("1")
	optIn := first.Dial()
	runPipeline(optIn, "HELLO 3", "CLIENT TRACKING ON OPTIN", "CLIENT CACHING YES")
	load := startWriteLoad(t, first, second)

	m.killMigrateAfterFence()
	fencedAt := time.Now()
	optIn.Send("GET", "cached")
	sendPipeline(watcher, "MULTI", "INCR watched", "EXEC", "MULTI", "INCR watched", "EXEC")
	sendPipeline(inTransaction, "INCR queued", "EXEC")
	sendPipeline(mixed, "INCR mixed", "INFO server", "INCR mixed", "CONFIG GET port", "TIME")

	require.Equal(t, []string{"OK", "QUEUED", "(nil)", "OK", "QUEUED", "[1]"}, harness.FormatReplies(watcher.ReadN(6)))
	require.Equal(t, []string{"QUEUED", "[1 2]"}, harness.FormatReplies(inTransaction.ReadN(2)))
	replies := harness.FormatReplies(mixed.ReadN(5))
	require.Equal(t, []string{"1", "2"}, []string{replies[0], replies[2]})
	load.waitForProgress()
	require.Less(t, time.Since(fencedAt), 10*time.Second)
	m.dialSource().MustDo("RPUSH", "jobs", "job")
	require.Equal(t, "[jobs job]", blockedPop.Read().String())
	require.True(t, optIn.Read().Nil)
	m.dialSource().MustDo("SET", "cached", "value")
	require.Equal(t, "[invalidate [cached]]", optIn.Read().String(), "the retried GET keeps its CLIENT CACHING")

	m.runCutover()
	require.Less(t, load.stopAndVerify(second.Dial()), 10*time.Second)
}

func TestSourceIsUnusedAfterCommit(t *testing.T) {
	m := newMigration(t)
	direct, blocked := m.dialSource(), m.dialSource()
	direct.MustDo("SET", "stock", "1")
	blocked.Send("BLPOP", "jobs", "0")
	m.waitForBlockedClients("1")

	m.runCutover()

	require.True(t, blocked.Read().IsError())
	for _, conn := range []*harness.Conn{direct, m.dialSource()} {
		for _, reply := range runPipeline(conn, "INCR stock", "GET stock", "EVAL return 0", "PUBLISH news x", "FLUSHALL") {
			require.Contains(t, reply, "NOPERM")
		}
	}

	m.deleteInternalKeys()
	withoutRecord := m.startProxy()
	require.EqualValues(t, 2, withoutRecord.Dial().MustDo("INCR", "stock").Int)
	withoutRecord.Stop()

	m.source.Kill()
	require.EqualValues(t, 3, m.startProxy().Dial().MustDo("INCR", "stock").Int)
}

func TestFencedSourceWithoutRecordIsUnavailableUntilAbort(t *testing.T) {
	m := addForwarder(newMigration(t), "")
	m.dialSource().MustDo("SET", "stock", "1")
	m.dialSource().Send("BLPOP", "jobs", "0")
	m.waitForBlockedClients("1")
	m.killMigrateAfterFence()
	m.deleteInternalKeys()

	require.Contains(t, m.startProxy("--wait-timeout=300ms").Dial().Do("INCR", "stock").Text, "CLUSTERDOWN not run")

	require.Zero(t, m.startMigrate("--abort").Wait())
	require.EqualValues(t, 2, m.startProxy().Dial().MustDo("INCR", "stock").Int)
	require.Equal(t, "2", m.dialSource().MustDo("GET", "stock").Text)
}

// The transaction has far more commands than a proxy sends in one batch.
func TestOpenTransactionSurvivesTwoFences(t *testing.T) {
	m := addForwarder(newMigration(t), "")
	conn := m.startProxy().Dial()
	const commandCount = 20000
	runPipeline(conn, append([]string{"MULTI"}, slices.Repeat([]string{"INCR queued"}, commandCount)...)...)
	m.dialSource().Send("BLPOP", "jobs", "0")
	m.waitForBlockedClients("1")
	m.killMigrateAfterFence()
	conn.Send("INCR", "queued")
	require.Zero(t, m.startMigrate("--abort").Wait())
	m.runCutover()
	require.Equal(t, "QUEUED", conn.Read().String())
	require.Equal(t, commandCount+1, len(conn.MustDo("EXEC").Elements))
	require.EqualValues(t, commandCount+2, conn.MustDo("INCR", "queued").Int)
}
