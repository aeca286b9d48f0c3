package cursors_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// luaScans are Lua bodies that return one page of a scan. ARGV has the command's name, the cursor and the options.
var luaScans = map[string]string{
	"literal":  `return redis.call('SSCAN', KEYS[1], ARGV[2], 'COUNT', ARGV[4])`,
	"computed": `return redis.pcall(ARGV[1], KEYS[1], unpack(ARGV, 2))`,
	"alias":    `local client = {send = redis.call} return client.send(ARGV[1]:lower(), KEYS[1], tonumber(ARGV[2]), unpack(ARGV, 3))`,
}

func formatLibrary(name, body string) string {
	return fmt.Sprintf("#!lua name=%s\nredis.register_function('%[1]s', function(KEYS, ARGV) %s end)", name, body)
}

func TestLuaScansReturnEveryMember(t *testing.T) {
	t.Parallel()
	cluster, members := newStableCluster(t, 0), harness.FormatNames("member:", 1000)
	conn, namespaceConn := cluster.StartProxy().Dial(), cluster.StartProxy("--namespace", "app").Dial()
	serverConn := harness.Dial(t, harness.NewStandalone(t, localcluster.Options{}).Address())
	commands := conn.CreateCollections("{app}", members)

	// These libraries arrive by FUNCTION RESTORE.
	for name, body := range luaScans {
		serverConn.MustDo("FUNCTION", "LOAD", formatLibrary("restored_"+name, body))
	}
	conn.MustDo("FUNCTION", "RESTORE", serverConn.MustDo("FUNCTION", "DUMP").Text)
	const readFingerprint = "return tonumber(string.match(tostring(string), '%x+$'), 16) % 16381"
	libraries := []string{formatLibrary("fingerprint", readFingerprint)}
	for name, body := range luaScans {
		libraries = append(libraries, formatLibrary("loaded_"+name, body))
	}
	for _, code := range libraries {
		conn.MustDo("FUNCTION", "LOAD", code)
		serverConn.MustDo("FUNCTION", "LOAD", code)
	}

	t.Run("clients see the libraries that they have loaded", func(t *testing.T) {
		listLibraries := func(conn *harness.Conn) []string {
			return slices.Sorted(slices.Values(harness.FormatReplies(conn.MustDo("FUNCTION", "LIST", "WITHCODE").Elements)))
		}
		expected := listLibraries(serverConn)
		require.Equal(t, expected, listLibraries(conn))
		serverConn.MustDo("FUNCTION", "RESTORE", conn.MustDo("FUNCTION", "DUMP").Text, "FLUSH")
		require.Equal(t, expected, listLibraries(serverConn))
		require.Contains(t, listLibraries(harness.Dial(t, cluster.PrimaryOf("app").Address()))[0], readFingerprint+" end)", "a library without scans")
	})

	for name, body := range luaScans {
		namespaceConn.MustDo("FUNCTION", "LOAD", formatLibrary("mapped_"+name, body))
	}
	// Wrapper functions must survive a backup through a proxy without a key mapping.
	conn.MustDo("FUNCTION", "RESTORE", conn.MustDo("FUNCTION", "DUMP").Text, "FLUSH")

	var finishers []func()
	startScans := func(name string, conn *harness.Conn, call ...string) {
		sendCall := func(command []string) harness.Reply {
			key := command[1]
			if conn == namespaceConn {
				key = strings.TrimPrefix(key, "{app}")
			}
			return conn.Do(slices.Concat(call, []string{"1", key, command[0]}, command[2:])...)
		}
		for _, command := range commands {
			if name == "literal" && command[0] != "SSCAN" {
				continue
			}
			scan := &harness.Scan{Command: command, Options: []string{"COUNT", "250"}}
			advanceScan(t, scan, sendCall, len(members)/2)
			finishers = append(finishers, func() {
				t.Run(fmt.Sprint(name, " ", command[0], " ", call), func(t *testing.T) {
					finishScan(t, scan, sendCall, members)
					requireSmallCursors(t, scan)
				})
			})
		}
	}
	for name, body := range luaScans {
		startScans(name, conn, "FCALL", "restored_"+name)
		startScans(name, conn, "FCALL", "loaded_"+name)
		for _, conn := range []*harness.Conn{conn, namespaceConn} {
			startScans(name, conn, "FCALL", "mapped_"+name)
			for _, script := range []string{body, body + " --" + strings.Repeat("x", 256<<10)} {
				startScans(name, conn, "EVALSHA", conn.MustDo("SCRIPT", "LOAD", script).Text)
			}
		}
	}

	readFingerprints := func() []harness.Reply {
		return conn.Pipeline([]string{"EVAL", readFingerprint, "1", "app"}, []string{"FCALL", "fingerprint", "1", "app"})
	}
	before := readFingerprints()
	require.NoError(t, cluster.MigrateSlot(t.Context(), harness.SlotOf("app"), cluster.OtherPrimary("app")))
	if after := readFingerprints(); before[0].Int == after[0].Int || before[1].Int == after[1].Int {
		t.Skip("the two processes have the same fingerprint, as one pair in 16,381 does")
	}
	for _, finish := range finishers {
		finish()
	}
}
