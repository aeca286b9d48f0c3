package cluster_test

import (
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"

	"github.com/slotwise/slotwise/internal/cluster"
)

// After a failover, a node can keep the demoted primary as the owner, with the successor's epoch, and list the successor
// without slots. A topology with both as primaries would deliver each keyspace event twice.
func TestViewThatMissedAFailoverIsReplaced(t *testing.T) {
	t.Parallel()
	listeners := map[string]net.Listener{}
	for _, id := range []string{"demoted", "successor", "stale"} {
		listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		listeners[id] = listener
	}
	formatLine := func(id, selfID, role, slots string) string {
		if id == selfID {
			role = "myself," + role
		}
		epoch := map[string]int{"demoted": 5, "successor": 5, "stale": 2}[id]
		return fmt.Sprintf("%s %s@1 %s 0 0 %d connected %s\n", id, listeners[id].Addr(), role, epoch, slots)
	}
	var staleViewCount atomic.Int64
	var servers sync.WaitGroup
	t.Cleanup(servers.Wait)
	for id, listener := range listeners {
		view := formatLine("demoted", id, "slave successor", "") + formatLine("successor", id, "master -", "0-99")
		if id == "stale" {
			view = formatLine("demoted", id, "master -", "0-99") + formatLine("successor", id, "master -", "")
		}
		view += formatLine("stale", id, "master -", "100-16383")
		info := "role:master\r\n"
		if id == "demoted" {
			info = "role:slave\r\nmaster_host:" + strings.Replace(listeners["successor"].Addr().String(), ":", "\r\nmaster_port:", 1) + "\r\n"
		}
		t.Cleanup(func() { _ = listener.Close() })
		servers.Go(func() {
			_ = redcon.Serve(listener, func(conn redcon.Conn, command redcon.Command) {
				switch name := string(command.Args[0]); {
				case strings.EqualFold(name, "info"):
					conn.WriteBulkString(info)
				case strings.EqualFold(name, "cluster") && strings.EqualFold(string(command.Args[1]), "nodes"):
					if id == "stale" {
						staleViewCount.Add(1)
					}
					conn.WriteBulkString(view)
				default:
					conn.WriteError("ERR unknown command")
				}
			}, nil, nil)
		})
	}

	staleAddress := listeners["stale"].Addr().String()
	plane, _ := startControlPlane(t, cluster.Options{Seeds: []string{staleAddress}, Interval: time.Hour})
	waitUntil(t, "the successor to own the slots", func() bool {
		plane.Refresh(staleAddress)
		topology := plane.Topology()
		return topology != nil && topology.Shards[0].Primary.ID == "successor"
	})
	version, viewCount := plane.Topology().Version, staleViewCount.Load()
	waitUntil(t, "further stale views", func() bool {
		plane.Refresh(staleAddress)
		return staleViewCount.Load() > viewCount+3
	})
	assert.Equal(t, version, plane.Topology().Version)
}
