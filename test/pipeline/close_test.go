package pipeline_test

import (
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// makeSets returns count SET commands that cover every group, and an EXISTS of all their keys.
func makeSets(server *target, count int) (sets [][]string, exists []string) {
	exists = []string{"EXISTS"}
	for i := range count {
		key := server.makeKey(i%shardCount, strconv.Itoa(i))
		sets, exists = append(sets, []string{"SET", key, "1"}), append(exists, key)
	}
	return sets, exists
}

func checkCloseDuringSlowScript(t *testing.T, server *target) {
	other, writer := server.dialClient(t), server.dialClient(t)
	sets, exists := makeSets(server, 1000)
	key := server.makeKey(1, "slow")
	// The first call caches the script, so that the second reaches the node before the SETs.
	other.MustDo(spinScript.makeCall("EVAL", 1, key, "0")...)
	other.Send(spinScript.makeCall("EVAL", 1, key, "400")...)
	writer.Send("CLIENT", "REPLY", "OFF")
	writer.SendPipeline(sets...)
	writer.Close()
	require.Equal(t, "1", other.Read().String())
	harness.WaitUntil(t, "1000 stored keys", func() bool { return other.MustDo(exists...).Int == 1000 })
}

func checkHalfCloseDuringSlowFlush(t *testing.T, server *target) {
	writer := server.dialClient(t)
	sets, exists := makeSets(server, 1000)
	writer.MustDo("SET", server.makeKey(1, "flushed"), "1")
	server.stallNodes(t)
	// Without ASYNC, Redis 8 blocks the client, and discards a blocked client's input at EOF.
	writer.SendPipeline(slices.Concat([][]string{{"FLUSHALL", "ASYNC"}}, sets)...)
	writer.CloseWrite()
	require.Equal(t, slices.Repeat([]string{"OK"}, 1001), harness.FormatReplies(writer.ReadN(1001)))
	writer.RequireClosed()
	require.Equal(t, []string{"1000", "1000"}, harness.FormatReplies(server.dialClient(t).Pipeline(exists, []string{"DBSIZE"})))
}

func checkHalfCloseWithReadyPop(t *testing.T, server *target) {
	writer, queue, after := server.dialClient(t), server.makeKey(1, "queue"), server.makeKey(2, "after")
	writer.SendPipeline([][]string{{"RPUSH", queue, "x"}, {"BLPOP", queue, "0"}, {"SET", after, "1"}}...)
	writer.CloseWrite()
	require.Equal(t, []string{"1", "[" + queue + " x]", "OK"}, harness.FormatReplies(writer.ReadN(3)))
	writer.RequireClosed()
	require.Equal(t, "[(nil) 1]", server.dialClient(t).Do("MGET", queue, after).String())
}

func checkHalfCloseWithBlockedPop(t *testing.T, server *target) {
	queue, before, after := server.makeKey(1, "queue"), server.makeKey(0, "before"), server.makeKey(2, "after")
	for _, order := range []string{"EOF with the pipeline", "EOF once blocked"} {
		t.Run(order, func(t *testing.T) {
			server.resetKeyspace(t)
			writer := server.dialClient(t)
			writer.SendPipeline([][]string{{"SET", before, "1"}, {"BLPOP", queue, "0"}, {"SET", after, "1"}}...)
			if order == "EOF once blocked" {
				server.waitForBlockedClients(t, 1)
			}
			writer.CloseWrite()
			require.Equal(t, "OK", writer.Read().String())
			writer.RequireClosed()
			server.waitForBlockedClients(t, 0)
			replies := server.dialClient(t).Pipeline([][]string{{"RPUSH", queue, "x"}, {"LLEN", queue}, {"MGET", before, after}}...)
			require.Equal(t, []string{"1", "1", "[1 (nil)]"}, harness.FormatReplies(replies))
		})
	}
}
