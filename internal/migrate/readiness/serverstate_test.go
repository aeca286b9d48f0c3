package readiness

import (
	"bytes"
	"context"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// mockReplies has the reply to each command of a mock server, which stands in for modules that the tested servers lack.
type mockReplies map[string][]byte

func startMockServer(t *testing.T, replies mockReplies) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		_ = redcon.Serve(listener, func(conn redcon.Conn, command redcon.Command) {
			if reply := replies[string(bytes.Join(command.Args, []byte(" ")))]; reply != nil {
				conn.WriteRaw(reply)
			} else {
				conn.WriteError("ERR unknown command")
			}
		}, nil, nil)
	}()
	return listener.Addr().String()
}

func TestStateThatDumpDoesNotCarry(t *testing.T) {
	denied := resp.Error("NOPERM this user has no permissions")
	const scan = "SCAN 0 COUNT 1024 TYPE TSDB-TYPE"
	scanPage, noSeries := resp.Array(resp.Bulk("0"), resp.Command("raw", "hourly")), resp.Error("ERR TSDB: the key does not exist")
	withRule := resp.Array(resp.Bulk("rules"), resp.Array(resp.Command("hourly", "3600000", "AVG")))
	withoutRule := resp.Array(resp.Bulk("rules"), resp.Array())
	const getEvents = "CONFIG GET notify-keyspace-events"
	for name, test := range map[string]struct {
		source, node mockReplies
		expected     string
	}{
		"no modules":     {},
		"unused modules": {source: mockReplies{"FT._LIST": resp.Array(), "TS.INFO " + cutover.ProbeKey: denied, scan: resp.Array(resp.Bulk("0"), resp.Array())}},
		"missing index": {
			mockReplies{"FT._LIST": resp.Command("books", "films")}, mockReplies{"FT._LIST": resp.Command("books")}, "search-indexes: the cluster lacks index films",
		},
		"recreated index":      {source: mockReplies{"FT._LIST": resp.Command("books")}, node: mockReplies{"FT._LIST": resp.Command("books")}},
		"denied, but no index": {source: mockReplies{"FT._LIST": denied, "INFO everything": resp.Bulk("search_number_of_indexes:0\r\n")}},
		"denied, with an index": {
			source: mockReplies{"FT._LIST": denied, "INFO everything": resp.Bulk("search_number_of_indexes:2\r\n")}, expected: "search-indexes: the source has 2",
		},
		"compaction rule": {
			source:   mockReplies{"TS.INFO " + cutover.ProbeKey: noSeries, scan: scanPage, "TS.INFO raw": withRule, "TS.INFO hourly": withoutRule},
			expected: "compaction-rules: raw to hourly in database 0",
		},
		"compaction rule on Redis 5": {
			source:   mockReplies{"TS.INFO " + cutover.ProbeKey: noSeries, "SCAN 0 COUNT 1024": scanPage, "TS.INFO raw": withRule, "TS.INFO hourly": noSeries},
			expected: "compaction-rules: raw to hourly",
		},
		"denied series": {source: mockReplies{"TS.INFO " + cutover.ProbeKey: denied, scan: scanPage, "TS.INFO raw": denied}, expected: "unchecked: compaction rules"},
		"triggers":      {source: mockReplies{"TFUNCTION LIST": resp.Command("library")}, expected: "module-state: TFUNCTION LIST has 1"},
		"more events": {
			source: mockReplies{getEvents: resp.Command("notify-keyspace-events", "xE")}, node: mockReplies{getEvents: resp.Command("notify-keyspace-events", "AKE")},
		},
		"fewer events": {
			mockReplies{getEvents: resp.Command("notify-keyspace-events", "xE")}, mockReplies{getEvents: resp.Command("notify-keyspace-events", "AK")},
			`server-settings: notify-keyspace-events is "AK"`,
		},
		"eviction": {
			mockReplies{"INFO memory": resp.Bulk("maxmemory_policy:noeviction\r\n")},
			mockReplies{"INFO memory": resp.Bulk("maxmemory:1\r\nmaxmemory_policy:allkeys-lru\r\n")}, "server-settings: maxmemory-policy is allkeys-lru",
		},
	} {
		t.Run(name, func(t *testing.T) {
			source, err := redisclient.Endpoint{Address: startMockServer(t, test.source)}.Dial(t.Context())
			require.NoError(t, err)
			s := &inspection{
				Inspector: &Inspector{}, source: source, router: &redisclient.Router{}, databases: []int{0},
				shards: []*redisclient.Shard{{Primary: &redisclient.Node{Address: startMockServer(t, test.node)}}},
			}
			defer s.closeConnections()
			findings, err := gate.RunChecks(context.Background(), s.checkSearchIndexes, s.checkCompactionRules, s.checkModuleState, s.checkSettings)
			require.NoError(t, err)
			if test.expected == "" {
				assert.Empty(t, findings)
			} else if assert.Len(t, findings, 1) {
				assert.Contains(t, findings[0].Cause.Name+": "+findings[0].Detail, test.expected)
			}
		})
	}
}

func TestClassificationOfClients(t *testing.T) {
	s := &inspection{Inspector: &Inspector{Commands: commands.Builtin()}}
	s.clients.all = []client{{"addr": "10.0.0.9:1", "flags": "S"}}
	for line, expected := range map[string]bool{
		"cmd=get": true, "cmd=evalsha": true, "cmd=exec": true, "cmd=publish": true, "cmd=flushdb": true, "cmd=ping sub=1": true, "cmd=blpop flags=b": true,
		"cmd=spublish addr=10.0.0.1:2": true, "cmd=spublish addr=10.0.0.9:2": false,
		"cmd=ping": false, "cmd=info": false, "cmd=NULL": false, "cmd=llen": false, "cmd=memory|usage": false, "cmd=scan": false, "cmd=set flags=M": false,
		"cmd=get name=sentinel-api":              true,
		"cmd=publish name=sentinel-1234abcd-cmd": false, "cmd=get name=slotwise-migrate": false, "cmd=multi user=slotwise-temporary-A": false,
	} {
		c := client{}
		for field := range strings.FieldsSeq(line) {
			name, value, _ := strings.Cut(field, "=")
			c[name] = value
		}
		assert.Equal(t, expected, s.isApplication(c), line)
	}
}
