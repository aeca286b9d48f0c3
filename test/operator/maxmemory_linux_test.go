package operator

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// maxResidentMebibytes bounds the peak resident memory of a proxy with --max-memory 256MiB.
const maxResidentMebibytes = 384

// limitedProxy is a proxy with --max-memory 256MiB, on which a bystander keeps sending small commands to every shard.
type limitedProxy struct {
	*harness.Proxy
	t     *testing.T
	admin *harness.Admin
}

// startLimitedProxy returns a proxy whose peak memory and bystander are checked when the test ends.
func startLimitedProxy(t *testing.T, cluster *harness.Cluster, flags ...string) *limitedProxy {
	t.Helper()
	proxy, admin := startProxyWithAdmin(t, cluster.Seeds(), append([]string{"--max-memory", "256MiB", "--workers", "2"}, flags...)...)
	admin.WaitForStatus("/readyz", http.StatusOK)
	var bystanders sync.WaitGroup
	for worker := range 2 {
		conn := proxy.Dial()
		bystanders.Go(func() {
			for round := int64(1); t.Context().Err() == nil; round++ {
				for shard := range cluster.Shards() {
					reply, err := conn.TryDo("INCR", cluster.KeyOnShard(shard, fmt.Sprint(t.Name(), worker)))
					if !assert.NoError(t, err) || !assert.Equal(t, round, reply.Int, "%s", reply) {
						return
					}
				}
				time.Sleep(time.Millisecond)
			}
		})
	}
	t.Cleanup(func() {
		bystanders.Wait()
		peak := readStatusKibibytes(t, proxy, "VmHWM") >> 10
		t.Logf("resident peak: %d MiB; evictions: %v", peak, admin.ScrapeMetrics()["slotwise_memory_evictions_total"])
		require.Less(t, peak, maxResidentMebibytes)
	})
	return &limitedProxy{proxy, t, admin}
}

func (p *limitedProxy) waitForEvictions(count int) {
	p.t.Helper()
	harness.WaitUntil(p.t, "evictions", func() bool { return p.admin.ScrapeMetrics()["slotwise_memory_evictions_total"] >= float64(count) })
	p.WaitForLog(`"limit":"--max-memory"`)
}

func (p *limitedProxy) requireNoEviction() {
	p.t.Helper()
	require.Zero(p.t, p.admin.ScrapeMetrics()["slotwise_clients_evicted_total"], "%s", p.Logs())
}

// readRepeats returns an error unless the next bytes from conn are prefix, and then count times unit.
func readRepeats(conn *harness.Conn, prefix, unit string, count int) error {
	_ = conn.Socket.SetReadDeadline(time.Now().Add(2 * time.Minute))
	reader := bufio.NewReaderSize(conn.Socket, 16)
	actual := make([]byte, max(len(prefix), len(unit)))
	for i := -1; i < count; i++ {
		expected := unit
		if i < 0 {
			expected = prefix
		}
		if _, err := io.ReadFull(reader, actual[:len(expected)]); err != nil {
			return fmt.Errorf("read repeat %d: %w", i, err)
		}
		if string(actual[:len(expected)]) != expected {
			return fmt.Errorf("repeat %d is %.100q", i, actual)
		}
	}
	return nil
}

func encodeBulk(text string) string { return "$" + strconv.Itoa(len(text)) + "\r\n" + text + "\r\n" }

func TestMaxMemoryBoundsResidentMemory(t *testing.T) {
	harness.UseReleaseBinary(t)
	t.Run("replies", testMaxMemoryBoundsReplies)
	t.Run("requests", testMaxMemoryBoundsRequests)
	t.Run("subscribers", testMaxMemoryBoundsSubscribers)
}

func testMaxMemoryBoundsReplies(t *testing.T) {
	cluster, value := harness.AcquireSharedCluster(t), strings.Repeat("x", 10*mebibyte)
	keys := strings.Fields("a b c d e f g h i j")
	for _, key := range keys {
		require.NoError(t, cluster.PrimaryOf(key).Client().Set(t.Context(), key, value, 0).Err())
	}
	get := harness.EncodeCommand("GET", "a")

	t.Run("two clients with unread GETs", func(t *testing.T) {
		proxy := startLimitedProxy(t, cluster)
		for range 2 {
			proxy.Dial().Write(strings.Repeat(get, 128))
		}
		waitForBackpressure(t, cluster, proxy.Proxy, keys)
	})

	t.Run("a client that reads its pipeline", func(t *testing.T) {
		proxy := startLimitedProxy(t, cluster)
		conn := proxy.Dial()
		for range 4 {
			for _, key := range keys {
				conn.Send("GET", key)
			}
		}
		require.NoError(t, readRepeats(conn, "", encodeBulk(value), 4*len(keys)))
		proxy.requireNoEviction()
	})

	t.Run("a split MGET that exceeds the limit", func(t *testing.T) {
		proxy := startLimitedProxy(t, cluster)
		conn, mget := proxy.Dial(), []string{"MGET"}
		for i := range 400 {
			mget = append(mget, fmt.Sprint("mget", i))
			conn.MustDo("SETRANGE", mget[i+1], strconv.Itoa(mebibyte-1), "x")
		}
		conn.Send(mget...)
		require.NoError(t, readRepeats(conn, "*400\r\n", encodeBulk(strings.Repeat("\x00", mebibyte-1)+"x"), 400))
		require.EqualValues(t, 400, conn.MustDo(append([]string{"DEL"}, mget[1:]...)...).Int)
		proxy.requireNoEviction()
	})

	t.Run("KEYS that exceeds the limit", func(t *testing.T) {
		conn := startLimitedProxy(t, cluster).Dial()
		for i := range 40 {
			conn.MustDo("SET", fmt.Sprint("long", i, value[:mebibyte]), "")
		}
		require.Contains(t, conn.Do("KEYS", "long*").Text, "--max-memory")
		require.Len(t, conn.MustDo("KEYS", "long1*").Elements, 11)
	})

	t.Run("a source's replies", func(t *testing.T) {
		source := harness.NewStandalone(t, localcluster.Options{})
		require.NoError(t, source.Client().Set(t.Context(), "a", value, 0).Err())
		proxy := startLimitedProxy(t, cluster, "--source", source.Address())
		proxy.Dial().Write(strings.Repeat(get, 128))
		conn := proxy.Dial()
		conn.Write(strings.Repeat(get, 40))
		require.NoError(t, readRepeats(conn, "", encodeBulk(value), 40))
		proxy.requireNoEviction()
	})

	t.Run("a transaction's reply that exceeds the limit", func(t *testing.T) {
		proxy := startLimitedProxy(t, cluster)
		conn := proxy.Dial()
		conn.Write(harness.EncodeCommand("MULTI") + harness.EncodeCommand("INCR", "{a}runs") + strings.Repeat(get, 8) + harness.EncodeCommand("EXEC"))
		require.Contains(t, conn.ReadN(11)[10].Text, "ERR outcome unknown: the command has run, but its reply does not fit into the proxy's --max-memory")
		require.Equal(t, "1", conn.MustDo("GET", "{a}runs").Text)
		proxy.admin.WaitForMetric("slotwise_memory_discarded_replies_total", 1)
	})
}

func testMaxMemoryBoundsRequests(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	const argumentSize = 100 * mebibyte
	largeSet := []byte(harness.EncodeCommand("SET", "large", strings.Repeat("x", argumentSize)))

	t.Run("18 partial arguments", func(t *testing.T) {
		proxy := startLimitedProxy(t, cluster)
		errorTexts := make(chan string, 18)
		for range cap(errorTexts) {
			conn := proxy.Dial()
			go func() {
				_, _ = conn.Socket.Write(largeSet[:argumentSize-mebibyte])
				reply, _ := conn.TryRead()
				errorTexts <- reply.Text
			}()
		}
		for range 3 {
			require.Contains(t, <-errorTexts, "ERR not run: the proxy is at its --max-memory")
		}
		proxy.waitForEvictions(3)
	})

	for name, flags := range map[string][]string{"with no mapping": nil, "in a namespace": {"--namespace", "large"}} {
		t.Run("concurrent large arguments "+name, func(t *testing.T) {
			proxy := startLimitedProxy(t, cluster, flags...)
			var writers sync.WaitGroup
			for range 4 {
				conn := proxy.Dial()
				writers.Go(func() {
					_, err := io.Copy(conn.Socket, io.MultiReader(bytes.NewReader(largeSet), strings.NewReader(harness.EncodeCommand("STRLEN", "large"))))
					assert.NoError(t, err)
					assert.NoError(t, readRepeats(conn, "+OK\r\n", fmt.Sprintf(":%d\r\n", argumentSize), 1))
				})
			}
			writers.Wait()
			proxy.requireNoEviction()
		})
	}

	t.Run("a transaction of 40 MiB", func(t *testing.T) {
		proxy := startLimitedProxy(t, cluster)
		conn, command := proxy.Dial(), harness.EncodeCommand("SET", "transaction-key", "value")
		count := 40 * mebibyte / len(command)
		conn.Write(harness.EncodeCommand("MULTI") + strings.Repeat(command, count) + harness.EncodeCommand("EXEC"))
		expected := "+OK\r\n" + strings.Repeat("+QUEUED\r\n", count) + fmt.Sprintf("*%d\r\n", count)
		require.NoError(t, readRepeats(conn, expected, strings.Repeat("+OK\r\n", count), 1))
	})

	t.Run("code at its size limit", func(t *testing.T) {
		conn := startLimitedProxy(t, cluster, "--namespace", "code").Dial()
		conn.Timeout = 4 * harness.Timeout // wrapping the script takes seconds of CPU time
		formatStatements := func(size int) string { return strings.Repeat("x=redis.call('PING')\n", size/21) }
		formatLibrary := func(size int) string {
			return "#!lua name=large\nredis.register_function('large', function() local x " + formatStatements(size) + " end)"
		}
		// No code takes more memory to analyse than calls of one-letter names.
		const maxLibrarySize = 256 * mebibyte / 224
		conn.MustDo("FUNCTION", "LOAD", strings.Replace(formatLibrary(0), "local x ", "local x "+strings.Repeat("x()", (maxLibrarySize-100)/3), 1))
		conn.MustDo("EVAL", "local x if ARGV[1] then return end "+formatStatements(16*mebibyte-100), "0", "skip")
		require.Contains(t, conn.Do("FUNCTION", "LOAD", formatLibrary(maxLibrarySize)).Text, "--max-memory")
		require.Contains(t, conn.Do("EVAL", formatStatements(17*mebibyte), "0").Text, "--max-memory")
		conn.MustDo("FUNCTION", "DELETE", "large")
	})

	t.Run("input that can never fit", func(t *testing.T) {
		proxy := startLimitedProxy(t, cluster)
		for _, input := range []string{
			"*2\r\n$4\r\nECHO\r\n$200000000\r\n",
			"*20000000\r\n$3\r\nDEL\r\n" + strings.Repeat(encodeBulk(""), 2_000_000),
			harness.EncodeCommand("MULTI") + strings.Repeat(harness.EncodeCommand("SET", "k", strings.Repeat("x", 10*mebibyte)), 12),
		} {
			conn := proxy.Dial()
			conn.MustDo("PING")
			_ = conn.TryWrite(input)
			reply := conn.Read()
			for !reply.IsError() {
				reply = conn.Read()
			}
			require.Contains(t, reply.Text, "--max-memory")
			conn.RequireClosed()
		}
	})
}

func testMaxMemoryBoundsSubscribers(t *testing.T) {
	cluster := harness.AcquireSharedCluster(t)
	subscribe := func(proxy *limitedProxy, channel string, count int) (conns []*harness.Conn) {
		for range count {
			conns = append(conns, proxy.Dial())
			conns[len(conns)-1].MustDo("SUBSCRIBE", channel)
		}
		return conns
	}

	for _, messageSize := range []int{8 << 10, mebibyte} {
		t.Run(fmt.Sprintf("200 that do not read messages of %d bytes", messageSize), func(t *testing.T) {
			proxy, message := startLimitedProxy(t, cluster), strings.Repeat("x", messageSize)
			subscribe(proxy, "news", 200)
			reader, publisher := subscribe(proxy, "news", 1)[0], proxy.Dial()
			for range 18 * mebibyte / messageSize {
				publisher.MustDo("PUBLISH", "news", message)
				require.Len(t, reader.Read().Elements[2].Text, messageSize)
			}
			if messageSize == mebibyte {
				proxy.requireNoEviction() // large messages are stored once
			} else {
				proxy.waitForEvictions(100)
			}
		})
	}

	t.Run("40 that read one large message", func(t *testing.T) {
		proxy, message := startLimitedProxy(t, cluster), strings.Repeat("x", 12*mebibyte)
		var readers sync.WaitGroup
		expected := harness.EncodeCommand("message", "large", message)
		for _, conn := range subscribe(proxy, "large", 40) {
			readers.Go(func() { assert.NoError(t, readRepeats(conn, "", expected, 1)) })
		}
		proxy.Dial().MustDo("PUBLISH", "large", message)
		readers.Wait()
		proxy.requireNoEviction()
	})
}

func TestMaxMemoryDefaultsToShareOfAvailableMemory(t *testing.T) {
	t.Parallel()
	_, admin := startProxyWithAdmin(t, harness.AcquireSharedCluster(t).Seeds())
	var machineKibibytes float64
	_, err := fmt.Sscanf(readFile(t, "/proc/meminfo"), "MemTotal: %f", &machineKibibytes)
	require.NoError(t, err)
	metrics := admin.ScrapeMetrics()
	require.Positive(t, metrics["slotwise_memory_limit_bytes"])
	require.Less(t, metrics["slotwise_memory_limit_bytes"], machineKibibytes*1024)
	require.InDelta(t, metrics["slotwise_memory_limit_bytes"], metrics["go_gc_gomemlimit_bytes"], 0)
}
