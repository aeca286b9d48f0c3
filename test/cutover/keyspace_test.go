package cutover

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

func TestInternalMigrationKeysAreHidden(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{"plain": nil, "namespace": {namespaceFlag}, "rule": {"--key-rule={stock}:*"}} {
		t.Run(name, func(t *testing.T) {
			m := newMigration(t, flags...)
			withSource, withoutSource := m.startProxy().Dial(), m.cluster.StartProxy(flags...).Dial()
			keys := []string{"stock:1", "a", "b", "c"}
			for _, key := range keys {
				withSource.MustDo("EVAL", appendScript, "1", key, "x")
			}
			requireOnlyClientKeys := func(conn *harness.Conn) {
				t.Helper()
				require.NotEmpty(t, m.listInternalKeys())
				require.ElementsMatch(t, keys, conn.MustDo("KEYS", "*").Strings())
				require.EqualValues(t, len(keys), conn.MustDo("DBSIZE").Int)
				var scanned []string
				for cursor := ""; cursor != "0"; {
					page := conn.MustDo("SCAN", max(cursor, "0")).Elements
					cursor, scanned = page[0].Text, append(scanned, page[1].Strings()...)
				}
				require.ElementsMatch(t, keys, scanned)
				for range 20 {
					require.Contains(t, keys, conn.MustDo("RANDOMKEY").Text)
				}
			}
			require.Zero(t, m.startMigrate("--once").Wait())
			requireOnlyClientKeys(withSource)
			requireOnlyClientKeys(withoutSource)
			m.runCutover()
			requireOnlyClientKeys(withSource)
			requireOnlyClientKeys(withoutSource)
		})
	}
}
