package migrate

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestChangeSetOverflowRequestsFullPass(t *testing.T) {
	var c changeSet
	const nameBytes = 1 << 16
	for i := range maxChangedBytes/nameBytes + 1 {
		c.addKey(0, fmt.Appendf(nil, "%0*d", nameBytes, i))
	}
	require.Empty(t, c.keys)
	require.True(t, c.isPending(0, []byte("any")))
	require.NotEmpty(t, c.takeFullPassReason())

	c.addKey(1, []byte("a"))
	keys, libraries := c.takeChanges()
	require.Equal(t, keySet{1: {"a": {}}}, keys)
	require.True(t, libraries)
	require.False(t, c.isPending(1, []byte("a")))
}
