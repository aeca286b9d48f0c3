package fanout

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/redisclient"
)

func TestInfoFieldsMerge(t *testing.T) {
	for _, test := range []struct{ section, first, second, expected string }{
		{"Keyspace", "db0:keys=3,expires=1,avg_ttl=100", "db0:keys=5,expires=3,avg_ttl=200", "db0:keys=8,expires=4,avg_ttl=175"},
		{"Keyspace", "", "db0:keys=5,expires=0,avg_ttl=0", "db0:keys=5,expires=0,avg_ttl=0"},
		{
			"Commandstats", "cmdstat_get:calls=1,usec=10,usec_per_call=10.00", "cmdstat_get:calls=3,usec=6,usec_per_call=2.00",
			"cmdstat_get:calls=4,usec=16,usec_per_call=4.00",
		},
		{"Memory", "used_memory:1024\nused_memory_human:1.00K", "used_memory:2048\nused_memory_human:2.00K", "used_memory:3072\nused_memory_human:3.00K"},
		{"Memory", "maxmemory_policy:noeviction\nmem_fragmentation_ratio:1.50", "maxmemory_policy:noeviction\nmem_fragmentation_ratio:2.00",
			"maxmemory_policy:noeviction\nmem_fragmentation_ratio:1.50"},
		{"CPU", "used_cpu_sys:0.250000", "used_cpu_sys:1.500000", "used_cpu_sys:1.750000"},
		{"Persistence", "rdb_last_bgsave_status:ok", "rdb_last_bgsave_status:err", "rdb_last_bgsave_status:err"},
		{"Replication", "connected_slaves:2\nslave0:ip=127.0.0.1", "connected_slaves:1", "connected_slaves:1"},
		{"Errorstats", "errorstat_MOVED:count=9\nerrorstat_ERR:count=1", "errorstat_ERR:count=2", "errorstat_ERR:count=3"},
		{"Cluster", "cluster_enabled:1", "cluster_enabled:1", "cluster_enabled:0"},
	} {
		parseSection := func(fields string) *infoSection { return parseInfo("# " + test.section + "\r\n" + fields + "\r\n")[0] }
		merged := parseSection(test.first)
		merged.mergeFields(parseSection(test.second))
		merged.convertToStandalone(map[string]string{"cluster_enabled": "0"}, true)
		require.Equal(t, parseSection(test.expected), merged)
	}
}

func TestInfoOmitsSumsThatMissAShard(t *testing.T) {
	section := parseInfo("# Memory\r\nused_memory:1\r\nmaxmemory_policy:noeviction\r\n")[0]
	section.convertToStandalone(nil, false)
	require.Equal(t, []redisclient.InfoField{{Name: "maxmemory_policy", Value: "noeviction"}}, section.Fields)
}
