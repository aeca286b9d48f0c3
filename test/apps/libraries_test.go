//go:build apps

package apps

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/test/harness"
)

// keyMapping is a proxy flag that maps keys, and the prefix of every key that the proxy then stores.
type keyMapping struct {
	flag, storedPrefix string
}

var (
	shopNamespace = keyMapping{"--namespace=shop", "{shop}"}
	bullRule      = keyMapping{"--key-rule={bull}:*", "{bull}bull:"}
	perQueueRule  = keyMapping{"--key-rule={bull:*}:*", "{bull:mail}bull:mail:"}
	rqRule        = keyMapping{"--key-rule={rq}:*", "{rq}rq:"}
)

func TestLibrariesRunUnchanged(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		name    string
		mapping keyMapping
		file    string
		args    []string
	}{
		{"BullMQ in a namespace", shopNamespace, "bullmq.js", nil},
		{"BullMQ under a rule", bullRule, "bullmq.js", nil},
		{"BullMQ with a slot for each queue", perQueueRule, "bullmq.js", nil},
		{"BullMQ cross-queue flow in a namespace", shopNamespace, "bullmq.js", []string{"cross"}},
		{"BullMQ cross-queue flow under a rule", bullRule, "bullmq.js", []string{"cross"}},
		{"RQ in a namespace", shopNamespace, "rq_jobs.py", nil},
		{"RQ under a rule", rqRule, "rq_jobs.py", nil},
		{"Sidekiq in a namespace", shopNamespace, "sidekiq_jobs.rb", nil},
	} {
		t.Run(test.name, func(t *testing.T) {
			cluster := harness.AcquireSharedCluster(t)
			proxy := cluster.StartProxy(test.mapping.flag)
			startProgram(t, proxy.Address, test.file, test.args...).requireSuccess()
			requireOnlyMappedKeys(t, cluster, proxy, test.mapping)
		})
	}
}

func TestSidekiqRunsOnAllShardsInModeSplit(t *testing.T) {
	t.Parallel()
	cluster := harness.AcquireSharedCluster(t)
	startProgram(t, cluster.StartProxy("--cross-slot=split").Address, "sidekiq_jobs.rb").requireSuccess()
	for _, primary := range cluster.Shards() {
		require.Contains(t, harness.Dial(t, primary.Address()).MustDo("INFO", "commandstats").Text, "cmdstat_exec:", "%s ran no transaction", primary)
	}
}

// requireOnlyMappedKeys requires that every key on the nodes has mapping.storedPrefix, and that KEYS through the proxy
// returns no key with a hash tag.
func requireOnlyMappedKeys(t *testing.T, cluster *harness.Cluster, proxy *harness.Proxy, mapping keyMapping) {
	t.Helper()
	for _, primary := range cluster.Shards() {
		for _, key := range harness.Dial(t, primary.Address()).MustDo("KEYS", "*").Strings() {
			if !recordstore.IsReserved([]byte(key)) {
				require.True(t, strings.HasPrefix(key, mapping.storedPrefix), "key %q lacks the stored prefix", key)
			}
		}
	}
	for _, key := range proxy.Dial().MustDo("KEYS", "*").Strings() {
		require.NotContains(t, key, "{", "KEYS returned a stored key name")
	}
}
