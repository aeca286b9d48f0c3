package nodestate

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/localcluster/relay"
	"github.com/slotwise/slotwise/test/harness"
)

// announcedHost is the endpoint that the nodes give to clients. The test listens on it, and closes each connection.
const announcedHost = "127.0.0.2"

// startRelay returns the address of a new relay on host to node.
func startRelay(t *testing.T, host string, node *localcluster.Node) string {
	forwarder, err := relay.Start(net.JoinHostPort(host, "0"), node.Address(), 0)
	require.NoError(t, err)
	t.Cleanup(forwarder.Close)
	return net.JoinHostPort(host, strconv.Itoa(forwarder.Port()))
}

// refuseConnections closes each connection to address, and counts it in refusedCount.
func refuseConnections(t *testing.T, address string, refusedCount *atomic.Int64) {
	listener, err := net.Listen("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for socket, err := listener.Accept(); err == nil; socket, err = listener.Accept() {
			refusedCount.Add(1)
			_ = socket.Close()
		}
	}()
}

func TestAddressMap(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 2, Replicas: 1, NodeTimeout: time.Minute, Args: []string{
		"--cluster-announce-hostname", announcedHost, "--cluster-preferred-endpoint-type", "hostname", "--notify-keyspace-events", "K$",
	}})
	var refusedCount atomic.Int64
	var entries []string
	announced, relayed := map[*localcluster.Node]string{}, map[*localcluster.Node]string{}
	for _, node := range cluster.Nodes() {
		announced[node], relayed[node] = fmt.Sprint(announcedHost, ":", node.Port()), startRelay(t, "127.0.0.1", node)
		refuseConnections(t, announced[node], &refusedCount)
		entries = append(entries, announced[node]+"="+relayed[node])
	}
	for _, node := range cluster.Nodes() {
		harness.WaitUntil(t, "gossip to spread the host names", func() bool {
			return strings.Count(node.Client().ClusterNodes(t.Context()).Val(), ","+announcedHost) == len(announced)
		})
	}
	first, second := cluster.Shards()[0], cluster.Shards()[1]
	seed, mapFlag := relayed[first], "--cluster-address-map="+strings.Join(entries, ",")
	firstKey, secondKey := cluster.KeyOnShard(0, "key"), cluster.KeyOnShard(1, "key")

	t.Run("every dial is mapped", func(t *testing.T) {
		configPath := filepath.Join(t.TempDir(), "slotwise.yaml")
		require.NoError(t, os.WriteFile(configPath, []byte("cluster-address-map: ["+strings.Join(entries, ", ")+"]"), 0o600))
		source := harness.NewStandalone(t, localcluster.Options{})
		harness.Dial(t, source.Address()).MustDo("SET", "migrated", "1")
		for _, args := range [][]string{
			{"migrate", "--offline", "--source", source.Address(), mapFlag},
			{"status", "--config", configPath},
			{"status", "--cluster-address-map", announcedHost + "=localhost"},
			{"status", "--cluster-address-map", announcedHost + "/32=127.0.0.1"},
			{"rules", "list", mapFlag},
		} {
			result := harness.Run(t, append(args, "--cluster", seed)...)
			require.Zero(t, result.ExitCode, "%v: %s%s", args, result.Stdout, result.Stderr)
		}
		proxy := harness.StartProxy(t, harness.ProxyOptions{
			Cluster: announced[first], Flags: []string{"--replica-reads"}, Env: []string{"SLOTWISE_CLUSTER_ADDRESS_MAP=" + strings.Join(entries, ",")},
		})
		conn, subscriber, consumer, tracked := proxy.Dial(), proxy.Dial(), proxy.Dial(), proxy.Dial()
		require.Equal(t, "1", conn.MustDo("GET", "migrated").String())
		subscriber.MustDo("SUBSCRIBE", "__keyspace@0__:"+secondKey)
		tracked.MustDo("HELLO", "3")
		tracked.MustDo("CLIENT", "TRACKING", "ON")
		tracked.MustDo("GET", secondKey)
		consumer.Send("BLPOP", firstKey+"queue", "0")
		conn.MustDo("MSET", firstKey, "1", secondKey, "2")
		require.Contains(t, subscriber.Read().Strings(), "set")
		require.Contains(t, tracked.Read().String(), "invalidate")
		sha := conn.MustDo("SCRIPT", "LOAD", "return redis.call('INCR', KEYS[1])").String()

		promoted, err := cluster.Failover(t.Context(), second)
		require.NoError(t, err)
		second = promoted
		require.Equal(t, "3", conn.MustDo("EVALSHA", sha, "1", secondKey).String())
		migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf(firstKey), second)
		require.NoError(t, err)
		require.NoError(t, migration.MigrateKeys(t.Context(), firstKey))
		require.Equal(t, "2", conn.MustDo("INCR", firstKey).String(), "after ASK")
		require.NoError(t, migration.Finish(t.Context()))
		require.Equal(t, "3", conn.MustDo("EVALSHA", sha, "1", firstKey).String(), "after MOVED")
		conn.MustDo("RPUSH", firstKey+"queue", "job")
		require.Contains(t, consumer.Read().Strings(), "job")
		require.Zero(t, refusedCount.Load())
	})

	t.Run("an unknown endpoint is mapped by its IP address", func(t *testing.T) {
		cluster.MustDoOnAllNodes("CONFIG", "SET", "cluster-preferred-endpoint-type", "unknown-endpoint")
		defer cluster.MustDoOnAllNodes("CONFIG", "SET", "cluster-preferred-endpoint-type", "hostname")
		// Without the map, the other nodes would be dialed on the seed's host.
		result := harness.Run(t, "status", "--cluster", startRelay(t, announcedHost, first), "--cluster-address-map", "127.0.0.1=localhost")
		require.Zero(t, result.ExitCode, result.Stdout+result.Stderr)
		require.Zero(t, refusedCount.Load())
	})

	t.Run("migrate writes nothing to a server that a wrong entry names", func(t *testing.T) {
		source, unrelated := harness.NewStandalone(t, localcluster.Options{}), harness.NewStandalone(t, localcluster.Options{})
		harness.Dial(t, source.Address()).CreateKeys([]string{firstKey + "new", secondKey + "new"})
		result := harness.Run(t, "migrate", "--offline", "--source", source.Address(), "--cluster", seed, strings.Replace(mapFlag, relayed[second], unrelated.Address(), 1))
		require.Contains(t, result.Stderr, "a standalone server answers instead of node")
		require.Equal(t, "0", harness.Dial(t, unrelated.Address()).MustDo("DBSIZE").String())
	})

	t.Run("errors name the setting", func(t *testing.T) {
		swapped := strings.NewReplacer(relayed[first], relayed[second], relayed[second], relayed[first]).Replace(mapFlag)
		for expected, flags := range map[string][]string{
			"set cluster-address-map":                       nil,
			"answers instead of node":                       {swapped},
			"would both be dialed at " + relayed[first]:     {strings.Replace(mapFlag, relayed[second], relayed[first], 1)},
			"cluster-address-map maps " + announced[second]: {strings.Replace(mapFlag, relayed[second], announced[second], 1)},
		} {
			result := harness.Run(t, append([]string{"status", "--cluster", seed}, flags...)...)
			require.NotZero(t, result.ExitCode)
			require.Contains(t, result.Stdout+result.Stderr, expected)
			proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: seed, Flags: append(flags, "--wait-timeout=100ms")})
			proxy.WaitForLog(expected)
			harness.WaitUntil(t, "an error with "+expected, func() bool {
				conn := proxy.Dial()
				defer conn.Close()
				reply := conn.Do("SET", secondKey, "1")
				require.True(t, reply.IsError())
				return strings.Contains(reply.String(), expected)
			})
			proxy.Kill()
		}
	})
}

func TestAddressMapKeepsTLSServerName(t *testing.T) {
	t.Parallel()
	files := harness.NewTLSFiles(t)
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 1, TLS: files})
	node := cluster.Shards()[0]
	// The certificate is not valid for the relay's host.
	proxy := cluster.StartProxy("--cluster-tls", "--cluster-ca", files.CA, "--cluster-address-map", node.Address()+"="+startRelay(t, "127.0.0.3", node))
	require.Equal(t, "1", proxy.Dial().MustDo("INCR", "key").String())
}
