package pipeline_test

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// Data and notifications are on different shards, and neither is on shard 0, which serves PUBLISH.
const dataGroup, queueGroup = 1, 2

// silencePeriod is how long a consumer is watched for a notification that must not arrive.
const silencePeriod = 15 * time.Millisecond

// dataWrite is a pipeline that stores data, and a read that returns "1" once it has run.
type dataWrite struct {
	name   string
	writes [][]string
	read   []string
}

// notification is a pipeline that wakes a consumer, which has sent the command consume.
type notification struct {
	name    string
	notify  [][]string
	consume []string
}

// makeJobWrites returns three rate-limit checks followed by the HSET of job.
func makeJobWrites(server *target, job string) [][]string {
	counter := server.makeKey(dataGroup, "counter")
	check := [][]string{rewriteScript.makeCall("EVALSHA", 1, counter, "x"), {"EXPIRE", counter, "600"}}
	return append(slices.Repeat(check, 3), []string{"HSET", job, "state", "1"})
}

func makeDataWrites(server *target) []dataWrite {
	key := server.makeKey(dataGroup, "job")
	return []dataWrite{
		{"scripts and HSET", makeJobWrites(server, key), []string{"HGET", key, "state"}},
		{"script", [][]string{rewriteScript.makeCall("EVALSHA", 1, key, "1")}, []string{"GET", key}},
		{"SET", [][]string{{"SET", key, "1"}}, []string{"GET", key}},
		{"MSET", [][]string{{"MSET", server.makeKey(queueGroup, "job"), "1", key, "1"}}, []string{"GET", key}},
		{"transaction", [][]string{{"MULTI"}, {"SET", key, "0"}, {"INCR", key}, {"EXEC"}}, []string{"GET", key}},
	}
}

func makeNotifications(server *target) []notification {
	queue, source := server.makeKey(queueGroup, "jobs"), server.makeKey(queueGroup, "source")
	channel := "{" + shardTags[queueGroup] + "}channel"
	pop := []string{"BRPOP", queue, "0"}
	return []notification{
		{"LPUSH", [][]string{{"LPUSH", queue, "job"}}, pop},
		{"LMOVE", [][]string{{"LMOVE", source, queue, "LEFT", "LEFT"}}, pop},
		{"LPUSH in MULTI", [][]string{{"MULTI"}, {"LPUSH", queue, "job"}, {"EXEC"}}, pop},
		{"XADD", [][]string{{"XADD", queue, "*", "name", "job"}}, []string{"XREAD", "BLOCK", "0", "STREAMS", queue, "0"}},
		{"ZADD", [][]string{{"ZADD", queue, "1", "job"}}, []string{"BZPOPMIN", queue, "0"}},
		{"PUBLISH", [][]string{{"PUBLISH", channel, "job"}}, []string{"SUBSCRIBE", channel}},
		{"SPUBLISH", [][]string{{"SPUBLISH", channel, "job"}}, []string{"SSUBSCRIBE", channel}},
	}
}

func checkNotificationWaitsForData(t *testing.T, server *target) {
	rewriteScript.loadForForms(server.dialClient(t), "EVALSHA")
	for _, signal := range makeNotifications(server) {
		writes := makeDataWrites(server)
		if signal.name == "PUBLISH" {
			list := server.makeKey(dataGroup, "list")
			writes = append(writes, dataWrite{"RPUSH", [][]string{{"RPUSH", list, "job"}}, []string{"LLEN", list}})
		}
		for _, data := range writes {
			t.Run(signal.name+" after "+data.name, func(t *testing.T) { checkPausedWriteDelaysNotification(t, server, data, signal) })
		}
	}
}

func checkPausedWriteDelaysNotification(t *testing.T, server *target, data dataWrite, signal notification) {
	server.resetKeyspace(t)
	producer, reader := server.dialClient(t), server.dialClient(t)
	producer.MustDo("RPUSH", server.makeKey(queueGroup, "source"), "job")
	var consumer *harness.Conn
	if command := signal.consume[0]; command == "SUBSCRIBE" || command == "SSUBSCRIBE" {
		consumer = server.dialClient(t)
		consumer.MustDo(signal.consume...)
	} else {
		consumer = server.startBlockedClient(t, signal.consume...)
	}

	dataNode := server.getNode(dataGroup)
	control, blockedCount := harness.Dial(t, dataNode.Address()), countBlockedClients(t, dataNode)
	control.MustDo("CLIENT", "PAUSE", "60000", "WRITE")
	defer control.MustDo("CLIENT", "UNPAUSE")
	commands := slices.Concat(data.writes, signal.notify)
	producer.SendPipeline(commands...)
	harness.WaitUntil(t, "the write to reach the paused node", func() bool { return countBlockedClients(t, dataNode) > blockedCount })
	consumer.RequireNoReply(silencePeriod)

	control.MustDo("CLIENT", "UNPAUSE")
	require.Contains(t, consumer.Read().String(), "job")
	require.Equal(t, "1", reader.Do(data.read...).String())
	requireNoErrors(t, producer.ReadN(len(commands)))
}

// Half of the jobs share the slot of their scripts, and every second one finds the nodes' script caches empty.
func checkConsumerFindsEveryJob(t *testing.T, server *target) {
	producer, consumer, queue := server.dialClient(t), server.dialClient(t), server.makeKey(queueGroup, "jobs")
	rewriteScript.loadForForms(producer, "EVALSHA")
	for i := range 50 {
		if i%2 == 1 && server.cluster != nil {
			server.runOnNodes(t, "SCRIPT", "FLUSH")
		}
		job := server.makeKey(dataGroup, "job")
		if i%4 < 2 {
			job = "job"
		}
		job += ":" + strconv.Itoa(i)
		consumer.Send("BRPOP", queue, "0")
		commands := append(makeJobWrites(server, job), []string{"LPUSH", queue, job})
		producer.SendPipeline(commands...)
		require.Equal(t, []string{queue, job}, consumer.Read().Strings())
		require.Equal(t, "1", consumer.Do("HGET", job, "state").String(), job)
		requireNoErrors(t, producer.ReadN(len(commands)))
	}
}
