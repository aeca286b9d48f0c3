package cutover

import (
	"crypto/sha1"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func makeIncrementScript(amount int) (body, sha string) {
	body = fmt.Sprintf("return redis.call('INCRBY', KEYS[1], %d)", amount)
	return body, fmt.Sprintf("%x", sha1.Sum([]byte(body)))
}

func TestScriptsFromEitherProxyRunOnBoth(t *testing.T) {
	forEachMapping(t, func(t *testing.T, m *migration) {
		first, second := m.startProxy().Dial(), m.startProxy().Dial()
		loaded, loadedSHA := makeIncrementScript(1)
		evaluated, evaluatedSHA := makeIncrementScript(10)
		first.MustDo("SCRIPT", "LOAD", loaded)
		second.MustDo("EVAL", evaluated, "1", "sum")
		first.MustDo("FUNCTION", "LOAD", "#!lua name=sums\nredis.register_function('add', function(keys) return redis.call('INCRBY', keys[1], 100) end)")

		m.runCutover()

		for _, conn := range []*harness.Conn{first, second, m.startProxy().Dial()} {
			conn.MustDo("EVALSHA", loadedSHA, "1", "sum")
			conn.MustDo("EVALSHA", evaluatedSHA, "1", "sum")
			conn.MustDo("FCALL", "add", "1", "sum")
		}
		require.Equal(t, "343", first.MustDo("GET", "sum").Text)
	})
}

func TestUnknownScriptBodyBlocksCutover(t *testing.T) {
	m := newMigration(t, namespaceFlag)
	body, sha := makeIncrementScript(1)
	direct := m.dialSource()
	direct.MustDo("SCRIPT", "LOAD", body)
	if m.source.Version().AtLeast(localcluster.Valkey, 8, 0) { // otherwise SCRIPT SHOW would return the body
		direct.MustDo("ACL", "SETUSER", "default", "-script|show")
	}
	caller := m.startProxy().Dial()
	caller.MustDo("EVALSHA", sha, "1", "sum")
	harness.WaitUntil(t, "the proxy to request the script body", func() bool { return strings.Contains(fmt.Sprint(m.listInternalKeys()), ":wanted") })

	migrate := m.startCutover()
	harness.WaitUntil(t, "the script to be listed", func() bool { return strings.Contains(migrate.Stdout(), sha) })
	require.EqualValues(t, 2, direct.MustDo("EVALSHA", sha, "1", "sum").Int, "the source must not be fenced yet")
	require.False(t, migrate.Exited())

	m.startProxy().Dial().MustDo("SCRIPT", "LOAD", body)
	m.requireCommit(migrate)
	require.EqualValues(t, 3, caller.MustDo("EVALSHA", sha, "1", "sum").Int)
}
