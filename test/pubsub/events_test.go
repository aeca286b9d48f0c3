package pubsub_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// eventSubscriptions covers every kind of event channel, by name and by patterns that key mapping does and does not affect.
var eventSubscriptions = []string{
	"PSUBSCRIBE *", "PSUBSCRIBE __key*__:*", "PSUBSCRIBE __subkeyspace@0__:*", "PSUBSCRIBE __sub*@*__:item:*", "PSUBSCRIBE *item:2*",
	"PSUBSCRIBE __keyevent@*__:h*", "PSUBSCRIBE ?_[ks]*@0__:item:1:h*", "PSUBSCRIBE __subkeyspaceevent@0__:hset|item:*",
	"PSUBSCRIBE __key*@7__:*", "SUBSCRIBE __keyevent@7__:hset", "SUBSCRIBE __keyspace@7__:item:1:h",
	"SUBSCRIBE __keyspace@0__:item:1:h", "SUBSCRIBE __keyevent@0__:hset", "SUBSCRIBE __keyevent@0__:del",
	"SUBSCRIBE __subkeyspace@0__:item:2:h", "SUBSCRIBE __subkeyevent@0__:hdel",
	"SUBSCRIBE __subkeyspaceitem@0__:item:3:h\nf", "SUBSCRIBE __subkeyspaceevent@0__:hset|item:4:h",
}

// legacyControlUser has the rules of an earlier manual, which allow no pub/sub command.
const legacyControlUser = "ACL SETUSER control on >secret +cluster|nodes +cluster|shards +info +command +script +function +getrange +exists +smembers +asking ~*"

func TestEventsAndCountsMatchStandaloneServer(t *testing.T) {
	t.Parallel()
	cluster, server := newStableCluster(t, 0), harness.NewStandalone(t, localcluster.Options{})
	flags := "KEAm"
	if cluster.Version().AtLeast(localcluster.Redis, 8, 8) {
		flags += "STIV"
	}
	configureServers := func(command string) {
		cluster.MustDoOnAllNodes(strings.Fields(command)...)
		dialAndRun(t, server.Address(), command)
	}
	configureServers("CONFIG SET notify-keyspace-events " + flags)
	configureServers(legacyControlUser)

	for _, mapping := range []string{"plain", "namespace", "rules"} {
		t.Run(mapping, func(t *testing.T) {
			configureServers("FLUSHALL")
			proxyFlags := []string{"--workers", "2"}
			switch mapping {
			case "namespace":
				proxyFlags = append(proxyFlags, "--namespace", "shop")
			case "rules":
				proxyFlags = append(proxyFlags, cluster.RegisterKeyRules("{item:*}:*")...)
			}
			startProxy := func(seeds string) string {
				return harness.StartProxy(t, harness.ProxyOptions{Cluster: seeds, Flags: proxyFlags}).Address
			}
			f := fixture{cluster, mapping, server.Address(), startProxy(cluster.Seeds()), startProxy(cluster.Seeds()), configureServers}
			t.Run("events", f.checkEvents)
			t.Run("counts", f.checkCounts)
			t.Run("permissions", f.checkPermissions)
			f.proxy = startProxy("redis://control:secret@" + cluster.Nodes()[0].Address())
			t.Run("control user without rights", f.checkWithoutControlRights)
		})
	}
}

// fixture has the addresses of a standalone server, and of two proxies with one key mapping.
type fixture struct {
	cluster                            *harness.Cluster
	mapping, server, proxy, otherProxy string
	configureServers                   func(command string)
}

// subscribeOnBoth runs the commands in setup and then subscription, on the server and on the proxy, which must reply alike.
func (f fixture) subscribeOnBoth(t *testing.T, subscription string, setup ...string) (onServer, onProxy *harness.Conn) {
	t.Helper()
	onServer, onProxy = dialAndRun(t, f.server, setup...), dialAndRun(t, f.proxy, setup...)
	command := strings.Split(subscription, " ")
	require.Equal(t, onServer.Do(command...).Raw, onProxy.Do(command...).Raw, subscription)
	return onServer, onProxy
}

// runOnBoth runs commands on the server and on the other proxy, which must reply alike.
func (f fixture) runOnBoth(t *testing.T, commands ...string) {
	t.Helper()
	server, proxy := dialAndRun(t, f.server), dialAndRun(t, f.otherProxy)
	for _, command := range commands {
		require.Equal(t, runCommand(server, command), runCommand(proxy, command), command)
	}
}

// waitForNoSubscribers waits until the subscribers of earlier subtests are gone, and their messages have crossed the cluster bus.
func (f fixture) waitForNoSubscribers(t *testing.T) {
	t.Helper()
	drainClusterBus(t, f.cluster)
	for _, address := range []string{f.server, f.cluster.Shards()[0].Address()} {
		conn := dialAndRun(t, address)
		waitForReply(t, conn, "PUBSUB NUMPAT", "0")
		waitForReply(t, conn, "PUBSUB CHANNELS", "[]")
	}
}

func (f fixture) checkEvents(t *testing.T) {
	f.waitForNoSubscribers(t)
	var onServer, onProxy []*harness.Conn
	for i, subscription := range eventSubscriptions {
		expected, actual := f.subscribeOnBoth(t, subscription, fmt.Sprint("HELLO ", 2+i%2))
		onServer, onProxy = append(onServer, expected), append(onProxy, actual)
	}

	hiddenKeys := []string{"slotwise:handover:x", "{a}:slotwise:guard"}
	hiddenKeys = append(hiddenKeys, map[string][]string{"namespace": {"item:1:h", "{other}item:1:h"}, "rules": {"item:1:h"}}[f.mapping]...)
	for _, key := range hiddenKeys {
		dialAndRun(t, f.cluster.PrimaryOf(key).Address(), "HSET "+key+" f hidden", "DEL "+key)
	}
	var commands []string
	for i := range 8 {
		commands = append(commands, fmt.Sprintf("HSET item:%d:h f 1 g 2", i), fmt.Sprintf("HDEL item:%d:h g", i), fmt.Sprintf("HSET a|b:%d f 1", i))
	}
	commands = append(commands, "DEL item:1:h", "DEL item:2:h", "PUBLISH news plain", "PUBLISH __keyspace@0__:item:1:h published",
		"PUBLISH __keyevent@0__:del item:9:published", "PUBLISH __subkeyevent@0__:hdel malformed")
	if f.mapping == "namespace" {
		commands = append(commands, "SELECT 7", "HSET item:1:h f 1")
	}
	f.runOnBoth(t, commands...)

	for i, subscription := range eventSubscriptions {
		requireMessages(t, onProxy[i], readUntilPong(t, onServer[i]), subscription)
	}
}

func (f fixture) checkCounts(t *testing.T) {
	f.waitForNoSubscribers(t)
	var subscribers []*harness.Conn
	for _, subscription := range []string{
		"SUBSCRIBE news", "SUBSCRIBE news", "SUBSCRIBE news", "PSUBSCRIBE n*", "PSUBSCRIBE n*", "PSUBSCRIBE *", "PSUBSCRIBE other*",
		"SUBSCRIBE __keyspace@0__:item:1:h", "SUBSCRIBE __keyspace@0__:item:1:h", "SUBSCRIBE __keyevent@0__:del",
	} {
		onServer, onProxy := f.subscribeOnBoth(t, subscription)
		subscribers = append(subscribers, onServer, onProxy)
	}
	queries := []string{
		"PUBLISH news 1", "PUBLISH none 2", "PUBLISH __keyspace@0__:item:1:h set", "PUBLISH __keyevent@0__:del item:1:h", "PUBSUB NUMPAT",
		"PUBSUB NUMSUB news none __keyspace@0__:item:1:h __keyevent@0__:del __keyevent@0__:restore", "PUBSUB CHANNELS *s*:*h", "PUBSUB CHANNELS __sl*",
	}
	requireCounts := func() {
		f.runOnBoth(t, queries...)
		for shard := range 3 {
			f.runOnBoth(t, slices.Concat([]string{"MULTI", "SET " + f.cluster.KeyOnShard(shard, "k") + " v"}, queries, []string{"EXEC"})...)
		}
	}
	requireCounts()
	for _, conn := range slices.Concat(subscribers[:2], subscribers[6:8], subscribers[14:16]) {
		conn.Send("UNSUBSCRIBE")
		reply := conn.MustDo("PUNSUBSCRIBE")
		for reply.Elements[0].Text != "punsubscribe" { // messages that cross the cluster bus can arrive at any time
			reply = conn.Read()
		}
		require.Zero(t, reply.Elements[2].Int)
	}
	requireCounts()
}

func (f fixture) checkPermissions(t *testing.T) {
	f.waitForNoSubscribers(t)
	f.checkUser(t, "&__keyevent@0__:*", "SUBSCRIBE __keyevent@0__:set", "PSUBSCRIBE __keyevent@0__:*")
	f.checkUser(t, "&__keyspace@0__:item:1:s", "SUBSCRIBE __keyspace@0__:item:1:s")
	f.checkUser(t, "&__key*@0__:item:*", "PSUBSCRIBE __key*@0__:item:*", "SUBSCRIBE __keyspace@0__:item:2:s")

	// A user who may only publish still gets the count.
	f.configureServers("ACL SETUSER publisher reset on >secret ~* &news +publish +multi +exec +set")
	f.subscribeOnBoth(t, "PSUBSCRIBE n*")
	f.runOnBoth(t, "AUTH publisher secret", "MULTI", "SET "+f.cluster.KeyOnShard(2, "k")+" v", "PUBLISH news 1", "EXEC")
}

func (f fixture) checkWithoutControlRights(t *testing.T) {
	f.waitForNoSubscribers(t)
	f.checkUser(t, "&__keyevent@0__:*", "SUBSCRIBE __keyevent@0__:set", "SUBSCRIBE __keyevent@0__:del", "PSUBSCRIBE __keyevent@0__:*")
	f.checkUser(t, "&__keyspace@0__:*", "SUBSCRIBE __keyspace@0__:item:1:s", "PSUBSCRIBE __keyspace@0__:*")
	if f.mapping != "plain" {
		f.configureServers("ACL SETUSER listener resetchannels &__keyspace@0__:item:*")
		conn := dialAndRun(t, f.proxy, "AUTH listener secret")
		require.Regexp(t, "NOPERM .*control user", runCommand(conn, "PSUBSCRIBE __keyspace@0__:item:*"))
		require.Equal(t, "PONG", runCommand(conn, "PING"))
	}
}

// checkUser checks that a user with the ACL rule channels receives the events for allowed, and cannot subscribe to others.
func (f fixture) checkUser(t *testing.T, channels string, allowed ...string) {
	t.Helper()
	f.configureServers("ACL SETUSER listener reset on >secret +subscribe +psubscribe +ping " + channels)
	for _, denied := range []string{"PSUBSCRIBE *", "SUBSCRIBE __keyspace@1__:item:1:s", "PSUBSCRIBE __keyevent@0__:s*"} {
		_, onProxy := f.subscribeOnBoth(t, denied, "AUTH listener secret")
		require.Equal(t, "PONG", runCommand(onProxy, "PING"), "%s is denied", denied)
	}
	for _, subscription := range allowed {
		onServer, onProxy := f.subscribeOnBoth(t, subscription, "AUTH listener secret")
		f.runOnBoth(t, "SET item:1:s v", "SET item:2:s v", "SET item:3:s v", "DEL item:3:s")
		expected := readUntilPong(t, onServer)
		require.NotEmpty(t, expected, subscription)
		requireMessages(t, onProxy, expected, subscription)
		onServer.Close()
		onProxy.Close()
	}
}
