package crossslot

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRefusalNamesTheModeThatServes(t *testing.T) {
	t.Parallel()
	cluster, proxy := startProxy(t, "reject")
	rejecting, byDefault := proxy.Dial(), cluster.StartProxy().Dial()
	for _, command := range []string{"MGET a b", "MSET a 1 b 1", "DEL a b", "EXISTS a b", "SUNION a b", "COPY a b", "BRPOP a b 0"} {
		assert.Regexp(t, `CROSSSLOT .*"a" is in slot 15495 and "b" is in slot 3300.* --cross-slot safe or with `, runCommand(rejecting, command), command)
	}
	for _, command := range []string{"RENAME a b", "SMOVE a b member", "RPOPLPUSH a b", "MSETNX a 1 b 1"} {
		assert.Regexp(t, `CROSSSLOT .* --cross-slot split or with `, runCommand(rejecting, command), command)
		assert.Regexp(t, `CROSSSLOT .* --cross-slot split or with `, runCommand(byDefault, command), command)
	}
	for _, command := range []string{"EVAL return 2 a b", "WATCH a b"} {
		assert.Regexp(t, `CROSSSLOT .* run the proxy with --(namespace|key-rule)`, runCommand(byDefault, command), command)
	}
	require.Empty(t, listStoredKeys(t, cluster))
	mustRunCommands(rejecting, "MSET {a}1 1 {a}2 2", "MGET {a}1 {a}2")
}
