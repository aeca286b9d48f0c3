package controluser

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
)

// testUsers requires that status and a namespace's databases work. With the documented rules, the check of ACL LOG shows
// that they could read the users.
func testUsers(t *testing.T, f *fixture) {
	require.Contains(t, f.runCommand("status"), "Healthy")
	f.createUser("app", ">secret ~* +@read +select")
	f.createUser(controlUser, "+eval +type +set +scan") // registers the namespace
	conn := f.startProxy("--namespace", "shop").Dial()
	conn.MustDo("AUTH", "app", "secret")
	conn.MustDo("SELECT", "5")
	require.True(t, conn.MustDo("GET", "k").Nil)

	mayReadUsers := f.dialPrimary("k").MustDo("ACL", "DRYRUN", controlUser, "ACL", "GETUSER", "app").Text == "OK"
	if mayReadUsers && f.cluster.Version().AtLeast(localcluster.Valkey, 9, 1) {
		f.createUser("other", ">secret ~* +@read +select db=0")
		conn.MustDo("AUTH", "other", "secret")
		require.Contains(t, conn.Do("GET", "k").Text, "NOPERM")
	}
}
