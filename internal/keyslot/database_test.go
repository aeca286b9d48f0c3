package keyslot_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/keyslot"
	"github.com/slotwise/slotwise/slots"
)

func TestReportShowsStoredNamesOfEmulatedDatabases(t *testing.T) {
	var out strings.Builder
	require.NoError(t, keyslot.WriteDatabaseReport(&out, []string{"queues", "{queues}:1"}, nil, 1))
	require.Regexp(t, `\n\d+ +- +"queues" +"\{\.15u2\}v1db0001:queues"\n\d+ +"queues" +"\{queues\}:1" +"\{\.15u2\}v1db0001:\{queues\}:1"\n`, out.String())
	require.ErrorContains(t, keyslot.WriteDatabaseReport(&out, []string{"a"}, nil, slots.MaxDatabase+1), "out of range")
}
