package access

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// A node rejects the second removal of a password, so repeating the command must not fail it.
func TestConcurrentPasswordRemovalsSucceed(t *testing.T) {
	t.Parallel()
	const connCount, roundCount = 8, 25
	cluster := harness.AcquireSharedCluster(t)
	proxy := cluster.StartProxy()
	conns := make([]*harness.Conn, connCount)
	for i := range conns {
		conns[i] = proxy.Dial()
	}
	addPasswords := []string{"ACL", "SETUSER", "carol"}
	for i := range connCount * roundCount {
		addPasswords = append(addPasswords, fmt.Sprint(">password", i))
	}
	conns[0].MustDo(addPasswords...)
	for i := range connCount * roundCount {
		conns[i%connCount].Send("ACL", "SETUSER", "carol", fmt.Sprint("<password", i))
	}
	for i := range connCount * roundCount {
		require.Equal(t, "OK", conns[i%connCount].Read().String(), "password %d", i)
	}
	for _, node := range cluster.Nodes() {
		require.NotRegexp(t, "[0-9a-f]{64}", harness.Dial(t, node.Address()).MustDo("ACL", "GETUSER", "carol").String())
	}
}
