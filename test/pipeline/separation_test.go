package pipeline_test

import (
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// These scenarios distinguish a pipeline from a transaction, inside which the
// clock is frozen and blocked clients are not served.

// limiterScript admits ARGV[1] calls per minute. Calls that read the same TIME count as one.
var limiterScript = script{name: "limiter", body: `
	local time = redis.call('TIME')
	local now = time[1] * 1000 + math.floor(time[2] / 1000)
	redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - 60000)
	if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
	redis.call('ZADD', KEYS[1], now, time[1] .. '.' .. time[2])
	` + advanceClock + `return 1`}

func checkClockAdvances(t *testing.T, server *target) {
	expected := slices.Concat(slices.Repeat([]string{"1"}, 5), slices.Repeat([]string{"0"}, 95))
	for _, limiter := range []script{limiterScript, limiterScript.withPadding()} {
		for _, form := range callForms {
			t.Run(form+" "+limiter.name, func(t *testing.T) {
				conn := server.dialClient(t)
				limiter.loadForForms(conn, form)
				// The first pipeline may find the script uncached. In the last, an unused argument makes each call distinct.
				for _, variant := range []string{"uncached", "identical", "distinct"} {
					calls := make([][]string, len(expected))
					for i := range calls {
						calls[i] = limiter.makeCall(form, 1, server.makeKey(1, form+limiter.name+variant), "5")
						if variant == "distinct" {
							calls[i] = append(calls[i], strconv.Itoa(i))
						}
					}
					require.Equal(t, expected, harness.FormatReplies(conn.Pipeline(calls...)), "%s calls", variant)
				}
			})
		}
	}
}

func checkEachScriptWakesClient(t *testing.T, server *target) {
	for _, form := range callForms {
		t.Run(form, func(t *testing.T) {
			server.resetKeyspace(t)
			conn, key := server.dialClient(t), server.makeKey(1, "marker")
			wakeScript.loadForForms(conn, form)
			var (
				workers []*harness.Conn
				calls   [][]string
			)
			for i := range 4 {
				workers = append(workers, server.startBlockedClient(t, "BZPOPMIN", key, "0"))
				calls = append(calls, wakeScript.makeCall(form, 1, key, strconv.Itoa(i)))
			}
			require.Equal(t, []string{"1", "1", "1", "1"}, harness.FormatReplies(conn.Pipeline(calls...)))
			require.Zero(t, countBlockedClients(t, server.nodes...), "clients that are still blocked")
			for i, worker := range workers {
				require.Equal(t, []string{key, "wake", strconv.Itoa(i)}, worker.Read().Strings())
			}
		})
	}
}

func checkPushIsServedBeforeDelete(t *testing.T, server *target) {
	list, other := server.makeKey(1, "a"), server.makeKey(1, "b")
	consumer := server.startBlockedClient(t, "BLPOP", list, "0")
	replies := server.dialClient(t).Pipeline([]string{"RPUSH", list, "x"}, []string{"DEL", list, other})
	require.Equal(t, []string{"1", "0"}, harness.FormatReplies(replies))
	require.Equal(t, []string{list, "x"}, consumer.Read().Strings())
}
