package controluser

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

const besideNamespacesFeature = "Restricted users beside namespaces or databases"

func testNamespaces(t *testing.T, f *fixture) {
	shop := f.startProxy("--namespace", "shop")
	shop.Dial().Pipeline([]string{"SELECT", "40"}, []string{"SET", "a", "1"})
	shop.Stop()
	f.startProxy().Dial().MustDo("FLUSHALL")
	require.Regexp(t, `(?m)^shop +40 .* 1$`, f.runCommand("status"))
	f.runCommand("namespaces", "remove", "shop")
}

func testRestrictedUsersBesideNamespaces(t *testing.T, f *fixture) {
	require.Zero(t, harness.Run(t, "namespaces", "add", "shop", "--cluster", f.cluster.Seeds()).ExitCode)
	f.dialPrimary("{shop}a").MustDo("SET", "{shop}a", "1")
	f.createUser("cache", ">secret ~cache:* +set +get +flushall +select")
	client := f.startProxy().Dial()
	client.MustDo("AUTH", "cache", "secret")
	if f.hasDatabases {
		client.MustDo("SELECT", "1")
	}
	client.MustDo("SET", "cache:a", "1")
	client.MustDo("FLUSHALL")
	require.Equal(t, "(nil)", client.MustDo("GET", "cache:a").String())
	require.EqualValues(t, 1, f.dialPrimary("{shop}a").MustDo("EXISTS", "{shop}a").Int)
}
