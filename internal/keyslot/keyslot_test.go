package keyslot

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/slots"
)

func TestReport(t *testing.T) {
	var out strings.Builder
	require.NoError(t, WriteDatabaseReport(&out, []string{"foo", "{foo}\t\xff"}, nil, 0))
	require.Equal(t, `SLOT   TAG    KEY
12182  -      "foo"
12182  "foo"  "{foo}\t\xff"
The keys are in one slot, so they can share a script.
`, out.String())

	out.Reset()
	require.ErrorIs(t, WriteDatabaseReport(&out, []string{"foo", "bar"}, nil, 0), ErrCrossSlot)
	require.Contains(t, out.String(), `5061   -    "bar"`)
	require.NotContains(t, out.String(), "can share")
}

func TestReportWithRules(t *testing.T) {
	keys := []string{"product:555:stock", "product:555:sold"}
	var out strings.Builder
	require.ErrorContains(t, WriteDatabaseReport(&out, keys, nil, 0), "use --key-rule '{product:*}:*', or")
	require.ErrorContains(t, WriteDatabaseReport(&out, []string{"it's:a", "it's:b"}, nil, 0), `'{it'\''s}:*'`)
	require.ErrorContains(t, WriteDatabaseReport(&out, []string{"foo", "bar"}, nil, 0), "use --namespace")

	keyMapping, err := slots.NewRules([]string{"{foo}:*", "product:*:{*}"})
	require.NoError(t, err)
	require.ErrorContains(t, WriteDatabaseReport(&out, keys, keyMapping, 0), "in place of the rules")
	require.ErrorContains(t, WriteDatabaseReport(&out, []string{"{foo}foo:a"}, keyMapping, 0), "stores another key")

	out.Reset()
	require.NoError(t, WriteDatabaseReport(&out, []string{"foo:a", "foo"}, keyMapping, 0))
	require.Equal(t, `SLOT   TAG    KEY      STORED AS
12182  "foo"  "foo:a"  "{foo}foo:a"
12182  -      "foo"    "foo"
The keys are in one slot, so they can share a script.
`, out.String())
}
