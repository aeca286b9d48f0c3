package operator

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// With --max-memory 32MiB, a library may have 146 KiB, and a payload 2 MiB.
func TestMaxMemoryBoundsFunctionLibraries(t *testing.T) {
	harness.UseReleaseBinary(t)
	const libraryCount, maxAnonymousMebibytes = 200, 48
	cluster := harness.AcquireSharedCluster(t)
	formatLibrary := func(name, body string, paddingSize int) string {
		padding := strings.Repeat("x", paddingSize)
		return fmt.Sprintf("#!lua name=%s\nredis.register_function('%[1]s', function() %s end) --%s", name, body, padding)
	}
	loadOnPrimaries := func(libraries ...string) {
		for _, primary := range cluster.Shards() {
			for _, code := range libraries {
				require.NoError(t, primary.Client().FunctionLoad(t.Context(), code).Err())
			}
		}
	}
	proxy, admin := startProxyWithAdmin(t, cluster.Seeds(), "--max-memory", "32MiB", "--workers", "2")
	admin.WaitForStatus("/readyz", http.StatusOK)
	conn := proxy.Dial()

	t.Run("libraries that exceed the limit", func(t *testing.T) {
		loadOnPrimaries(formatLibrary("large", "return redis.call('dbsize')", 300<<10), formatLibrary("harmless", "return 1", 300<<10))
		dump := harness.Dial(t, cluster.Shards()[0].Address()).MustDo("FUNCTION", "DUMP").Text
		require.Regexp(t, `^ERR not run: a library has \d+ bytes, .*--max-memory`, conn.Do("FUNCTION", "RESTORE", dump, "REPLACE").Text)

		loadOnPrimaries(formatLibrary("unreadable", "return 1", 3*mebibyte))
		require.Contains(t, conn.Do("FUNCTION", "DUMP").Text, "--max-memory") // which reconciles first
		require.Regexp(t, `^ERR not run: .*--max-memory allows \d+ bytes for its code`, conn.Do("FCALL", "large", "0").Text)
		require.EqualValues(t, 1, conn.MustDo("FCALL", "harmless", "0").Int)
		require.EqualValues(t, 1, conn.MustDo("FCALL", "unreadable", "0").Int)
		conn.MustDo("FUNCTION", "FLUSH")
	})

	t.Run("a payload that exceeds the limit", func(t *testing.T) {
		payload := make([]byte, 3*mebibyte)
		_, _ = rand.NewChaCha8([32]byte{}).Read(payload)
		require.Contains(t, conn.Do("FUNCTION", "RESTORE", string(payload)).Text, "--max-memory allows 2097152")
	})

	t.Run("libraries whose sum exceeds the limit are checked and copied", func(t *testing.T) {
		for index := range libraryCount {
			loadOnPrimaries(formatLibrary(fmt.Sprint("l", index), "return 1", 140<<10))
		}
		conn.MustDo("FUNCTION", "LOAD", formatLibrary("counting", "return redis.call('dbsize')", 0))
		require.Contains(t, conn.Do("FCALL", "counting", "0").Text, "would cover only one shard")

		flushed := cluster.Shards()[1].Client()
		require.NoError(t, flushed.FunctionFlush(t.Context()).Err())
		require.EqualValues(t, 1, conn.MustDo("FCALL", "l99", "1", cluster.KeyOnShard(1, "key")).Int)
		require.Len(t, conn.MustDo("FUNCTION", "LIST").Elements, libraryCount+1)
		require.Contains(t, conn.Do("FUNCTION", "LIST", "WITHCODE").Text, "--max-memory")
	})

	peak := (readStatusKibibytes(t, proxy, "VmHWM") - readStatusKibibytes(t, proxy, "RssFile")) >> 10
	t.Logf("anonymous resident peak: %d MiB", peak)
	require.Less(t, peak, maxAnonymousMebibytes)
}
