package nodestate

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

// startScriptedServer starts a server that gives each command in replies its raw reply, and rejects all others.
func startScriptedServer(t *testing.T, replies map[string]string) (address string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		_ = redcon.Serve(listener, func(conn redcon.Conn, command redcon.Command) {
			reply, isKnown := replies[strings.ToUpper(fmt.Sprintf("%s", command.Args))]
			switch {
			case !isKnown:
				conn.WriteError("ERR unknown command")
			case reply[0] == '-':
				conn.WriteError(reply[1:])
			default:
				conn.WriteBulkString(strings.ReplaceAll(reply, "ADDRESS", listener.Addr().String()))
			}
		}, nil, nil)
	}()
	return listener.Addr().String()
}

func TestUnsupportedSeedIsNamed(t *testing.T) {
	t.Parallel()
	const (
		nodes             = "id ADDRESS@1 myself,master - 0 0 1 connected 0-16383\n"
		unknownSubcommand = "-ERR Unknown subcommand or wrong number of arguments for 'shards'. Try CLUSTER HELP."
		oldInfo           = "redis_version:6.2.6\r\nredis_mode:cluster\r\n"
	)
	source := harness.NewStandalone(t, localcluster.Options{})
	for name, c := range map[string]struct{ seed, expected string }{
		"Redis 6.2": {
			startScriptedServer(t, map[string]string{"[CLUSTER NODES]": nodes, "[CLUSTER SHARDS]": unknownSubcommand, "[INFO SERVER]": oldInfo}),
			"runs Redis 6.2.6, and Slotwise needs Redis 7.0 or later",
		},
		"Redis 6.2 that denies CLUSTER SHARDS": {
			startScriptedServer(t, map[string]string{"[CLUSTER NODES]": nodes, "[CLUSTER SHARDS]": "-NOPERM no permissions", "[INFO SERVER]": oldInfo}),
			"runs Redis 6.2.6, and Slotwise needs Redis 7.0 or later",
		},
		"Redis 6.2 that denies INFO": {
			startScriptedServer(t, map[string]string{"[CLUSTER NODES]": nodes, "[CLUSTER SHARDS]": unknownSubcommand}),
			"Slotwise needs Redis 7.0 or later",
		},
		"Sentinel":   {startScriptedServer(t, map[string]string{"[INFO SERVER]": "redis_version:7.0.15\r\nredis_mode:sentinel\r\n"}), "this is a Sentinel"},
		"standalone": {source.Address(), "this is a standalone server"},
	} {
		t.Run(name, func(t *testing.T) {
			for _, args := range [][]string{{"status"}, {"rules", "list"}, {"rules", "add", "{a}:*"}, {"migrate", "--source", source.Address()}} {
				result := harness.Run(t, append(args, "--cluster", c.seed)...)
				assert.Equal(t, 1, result.ExitCode, args)
				assert.Contains(t, result.Stderr, c.expected, args)
			}
			admin := harness.NewAdmin(t)
			proxy := harness.StartProxy(t, harness.ProxyOptions{Cluster: c.seed, Flags: []string{"--admin", admin.Address, "--wait-timeout=50ms"}})
			proxy.WaitForLog(c.expected)
			assert.Contains(t, admin.WaitForStatus("/readyz", http.StatusServiceUnavailable), c.expected)
			assert.Contains(t, proxy.Dial().Do("GET", "a").Text, c.expected)
		})
	}
}

func TestDevNamesAnOldServerBinary(t *testing.T) {
	path := filepath.Join(t.TempDir(), "redis-server")
	script := "#!/bin/sh\n[ \"$1\" = --version ] && echo 'Redis server v=6.2.6 sha=00000000:0 bits=64'\n"
	require.NoError(t, os.WriteFile(path, []byte(script), 0o700))
	dev := harness.Start(t, []string{"REDIS_SERVER=" + path}, "dev", "--listen", harness.ReserveAddress(t))
	require.Equal(t, 1, dev.Wait())
	require.Contains(t, dev.Logs(), "is Redis 6.2.6, and Slotwise needs Redis 7.0 or later")
}
