package check_test

import (
	"bufio"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/lint"
	"github.com/slotwise/slotwise/internal/check/monitor"
	"github.com/slotwise/slotwise/internal/check/traffic"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/slots"
	"github.com/slotwise/slotwise/test/harness"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// keyMappingCase is a key mapping under which check is compared with the proxy.
type keyMappingCase struct {
	name       string
	keyMapping *slots.Naming
}

func listKeyMappings(t *testing.T, rules []string) []keyMappingCase {
	withRules, err := slots.NewRules(rules)
	require.NoError(t, err)
	namespace, err := slots.NewNamespace("app")
	require.NoError(t, err)
	mappings := []keyMappingCase{{"no mapping", nil}, {"rules", withRules}, {"namespace", namespace}}
	if withRules == nil {
		return slices.Delete(mappings, 1, 2)
	}
	return mappings
}

// startMappedProxy empties cluster and starts a proxy with keyMapping.
func startMappedProxy(cluster *harness.Cluster, keyMapping *slots.Naming) *harness.Proxy {
	cluster.Reset()
	switch {
	case keyMapping.Namespace() != "":
		return cluster.StartProxy("--namespace", keyMapping.Namespace())
	case keyMapping != nil:
		return cluster.StartProxy(cluster.RegisterKeyRules(keyMapping.Rules()...)...)
	}
	return cluster.StartProxy()
}

// monitoredServer is a standalone server with a connection for commands and one for MONITOR.
type monitoredServer struct {
	*harness.Conn
	t     *testing.T
	lines *monitor.Reader
	// monitorSocket carries lines.
	monitorSocket net.Conn
}

func startMonitoredServer(t *testing.T) *monitoredServer {
	address := harness.NewStandalone(t, localcluster.Options{}).Address()
	conn := harness.Dial(t, address)
	conn.MustDo("MONITOR")
	return &monitoredServer{harness.Dial(t, address), t, monitor.NewReader(bufio.NewReader(conn.Socket)), conn.Socket}
}

// observeCommands runs pipeline, passes its MONITOR lines to observer, and returns the replies.
func (s *monitoredServer) observeCommands(observer *traffic.Observer, pipeline ...[]string) []harness.Reply {
	const beginMarker, endMarker = "begin-of-observation", "end-of-observation"
	replies := s.Pipeline(slices.Concat([][]string{{"ECHO", beginMarker}}, pipeline, [][]string{{"ECHO", endMarker}})...)
	require.NoError(s.t, s.monitorSocket.SetReadDeadline(time.Now().Add(harness.Timeout)))
	for hasBegun := false; ; {
		line, err := s.lines.Next()
		require.NoError(s.t, err)
		switch lastArgument := string(line.Args[len(line.Args)-1]); {
		case lastArgument == endMarker:
			return replies[1 : len(replies)-1]
		case hasBegun:
			observer.ObserveLine(line)
		default:
			hasBegun = lastArgument == beginMarker
		}
	}
}

// passLevel stands for all findings that give exit status 0.
const passLevel finding.Level = "pass"

func getWorstLevel(findings []finding.Finding) finding.Level {
	for _, level := range []finding.Level{finding.Breaks, finding.Unknown} {
		if finding.CountLevel(findings, level) > 0 {
			return level
		}
	}
	return passLevel
}

// contradictsOutcome reports whether level is wrong for a script whose first error through the proxy was errorText, if any.
func contradictsOutcome(level finding.Level, errorText string) bool {
	return level == passLevel && errorText != "" || level == finding.Breaks && errorText == ""
}

// findFirstError returns the text of the first error in replies or their elements, or "".
func findFirstError(replies []harness.Reply) string {
	for _, reply := range replies {
		if reply.IsError() {
			return reply.Text
		}
		if text := findFirstError(reply.Elements); text != "" {
			return text
		}
	}
	return ""
}

const functionPrefix = "function("

// agreementCase is a script, or a function if code begins with functionPrefix.
type agreementCase struct {
	code string
	// arguments begin with the number of keys. The call is repeated with several values for ID, to reach every shard.
	arguments string
	// fileLevels and trafficLevels have the initial of the expected level without a mapping, under rules and in a namespace.
	fileLevels, trafficLevels string
}

var agreementRules = []string{"{product:*}:*", "{bull}:*"}

var agreementCases = []agreementCase{
	// Declared keys, and keys beside them.
	{"return redis.call('incr', KEYS[1])", "1 user:ID", "ppp", "ppp"},
	{"redis.call('incr', KEYS[1]) return redis.call('incr', 'total')", "1 user:ID", "bbp", "bbp"},
	{"redis.call('get', KEYS[1]) return redis.call('get', 'count:{' .. KEYS[1] .. '}')", "1 user:ID", "uup", "ppp"},
	{"redis.call('get', KEYS[1]) return redis.call('get', 'count:{' .. KEYS[1] .. '}')", "1 {user:ID}:a", "uup", "bbp"},
	{"redis.call('get', KEYS[1]) return redis.call('get', 'count:{' .. KEYS[1] .. '}')", "1 bull:ID", "uup", "pbp"},
	{"return redis.call('get', 'lock:' .. KEYS[1])", "1 {user:ID}", "uup", "ppp"},
	{"return redis.call('get', KEYS[1] .. ':lock')", "1 product:ID:stock", "uup", "bpp"},
	{"redis.call('get', KEYS[1]) return redis.call('get', '{shop}:total')", "1 {shop}:ID", "uup", "ppp"},
	{"redis.call('get', KEYS[1]) return redis.call('get', 'sold:{' .. ARGV[1] .. '}')", "1 stock:{ID} ID", "uup", "ppp"},
	{"redis.call('get', KEYS[1]) return redis.call('get', 'product:' .. ARGV[1] .. ':sold')", "1 product:ID:stock ID", "bpp", "bpp"},
	{"redis.call('get', KEYS[1]) return redis.call('get', 'product:' .. ARGV[1])", "1 product:ID:stock ID:sold", "bup", "bpp"},
	{"return redis.call('get', 'product:' .. redis.call('incr', KEYS[1]) .. ':sold')", "1 product:ID:next", "bup", "bbp"},
	{"redis.call('get', KEYS[1]) redis.call('get', 'bull:a') return redis.call('get', 'product:' .. ARGV[1] .. ':a')", "1 bull:ID ID", "bup", "bbp"},
	{"return redis.call('get', ARGV[1] .. redis.call('incr', KEYS[1]))", "1 bull:ID:id bull:ID:", "uup", "bpp"},
	{"return redis.call('get', ARGV[1] .. redis.call('incr', KEYS[1]))", "1 {ID}:id {ID}:", "uup", "ppp"},
	{"redis.call('get', KEYS[1]) return redis.call('get', '{bull}bull:a')", "1 {bull}ID", "ubp", "pbp"},
	{"local parent = ARGV[1] or '' if parent ~= '' then redis.call('get', parent .. ':a') end return KEYS", "1 {ID} {ID}", "uup", "ppp"},

	// No declared keys.
	{"return redis.call('get', 'stock:' .. ARGV[1])", "0 ID", "ppp", "ppp"},
	{"return redis.call('incr', 'total')", "0", "ppp", "ppp"},
	{"return redis.call('get', 'product:' .. ARGV[1] .. ':sold')", "0 ID", "ppp", "ppp"},
	{"redis.call('get', 'product:' .. ARGV[1] .. ':sold') return redis.call('get', 'product:' .. ARGV[1] .. ':stock')", "0 ID", "bpp", "bpp"},
	{"redis.call('get', 'sold:' .. ARGV[1]) return redis.call('get', 'stock:' .. ARGV[1])", "0 ID", "bbp", "bbp"},
	{"redis.call('get', 'sold:{' .. ARGV[1] .. '}') return redis.call('get', 'stock:{' .. ARGV[1] .. '}')", "0 ID", "ppp", "ppp"},
	{"redis.call('get', ARGV[1]) return redis.call('get', ARGV[2])", "0 bull:ID:a bull:ID:b", "uup", "bpp"},
	{"redis.call('get', ARGV[1]) return redis.call('get', 'count:{' .. ARGV[1] .. '}')", "0 {ID}a", "uup", "bbp"},
	{"local keys = {'stock:' .. ARGV[1], string.format('sold:%s', ARGV[1])} redis.call('get', keys[1]) redis.call('get', keys[2])", "0 ID", "bbp", "bbp"},
	{"return redis.call('get', string.format('stock:%s', ARGV[1]))", "0 ID", "ppp", "ppp"},
	{"return redis.call('get', 'stock:' .. (tonumber(ARGV[1]) + 1))", "0 ID", "uup", "ppp"},
	{"redis.call('get', 'stock:' .. ARGV[1] % 2) return redis.call('get', 'stock:' .. ARGV[1] % 3)", "0 ID", "uup", "bbp"},
	{"return redis.call('get', cjson.decode(ARGV[1]).key)", `0 {"key":"ID"}`, "uup", "bbp"},
	{"for _, key in ipairs(ARGV) do redis.call('get', key) end", "0 {ID}a {ID}b", "uup", "ppp"},
	{"if ARGV[1] == '1' then return redis.call('get', 'a') else return redis.call('get', 'b') end", "0 ID", "uup", "ppp"},
	{"return redis.call('get', 'product:' .. redis.call('echo', ARGV[1]) .. ':sold')", "0 ID", "bbp", "bbp"},
	{"redis.call('incr', 'bull:id') return redis.call('get', 'bull:' .. redis.call('echo', ARGV[1]))", "0 ID", "bpp", "bpp"},

	// Commands other than those on plain keys.
	{"return redis.call('sort', KEYS[1], 'by', 'nosort')", "1 list:ID", "ppp", "ppp"},
	{"return redis.call('sort', KEYS[1], 'by', 'w_*')", "1 list:ID", "bbu", "bbu"},
	{"return redis.call('sort', KEYS[1], 'by', ARGV[1])", "1 {ID}list {ID}w_*", "uuu", "uuu"},
	{"return redis.call('sort', KEYS[1], 'get', '#')", "1 list:ID", "uuu", "uuu"},
	{"return redis.call('keys', 'cache:*')", "0", "bbp", "bbp"},
	{"return redis.call('keys', KEYS[1] .. '*')", "1 {ID}", "uup", "ppp"},
	{"if ARGV[1] == 'reset' then redis.call('flushdb') end return redis.call('get', KEYS[1])", "1 user:ID get", "bbp", "bbp"},
	{"if ARGV[1] == 'reset' then redis.call('flushall') end return redis.call('get', KEYS[1])", "1 user:ID get", "bbb", "bbb"},
	{"redis.call('select', ARGV[1]) return redis.call('get', KEYS[1])", "1 user:ID 0", "uuu", "ppp"},
	{"return redis.call('swapdb', 1, 2)", "0", "bbb", "bbb"},
	{"redis.call('get', KEYS[1]) return redis.call('spublish', 'news', 'text')", "1 user:ID", "bpp", "bpp"},
	{"#!lua flags=no-cluster\nreturn 1", "0", "bbb", "bbb"},
	{"#!lua flags=allow-cross-slot-keys\nreturn redis.call('get', KEYS[1])", "1 user:ID", "uup", "uup"},

	// Functions.
	{"function(_, args) return redis.call('get', 'stock:' .. args[1]) end", "0 ID", "ppp", "ppp"},
	{"function(_, args) redis.call('get', 'product:' .. args[1] .. ':a') return redis.call('get', 'product:' .. args[1] .. ':b') end", "0 ID", "bpp", "bpp"},
	{"function(keys) redis.call('get', keys[1]) return redis.call('get', 'total') end", "1 user:ID", "bbp", "bbp"},
	{"function(keys) return redis.call('keys', string.lower(keys[1]) .. '*') end", "1 {ID}", "uup", "bpp"},
}

// buildCommands returns the source of c, and the commands that load and call it. index makes its names unique.
func (c agreementCase) buildCommands(index int) (source string, pipeline [][]string) {
	source = c.code
	load, call := []string{"SCRIPT", "LOAD", source}, []string{"EVALSHA", scripts.SHA([]byte(source))}
	if strings.HasPrefix(source, functionPrefix) {
		name := fmt.Sprint("f", index)
		source = fmt.Sprintf("#!lua name=%s\nredis.register_function('%[1]s', %s)", name, c.code)
		load, call = []string{"FUNCTION", "LOAD", source}, []string{"FCALL", name}
	}
	pipeline = [][]string{load}
	for id := range 8 {
		pipeline = append(pipeline, slices.Concat(call, strings.Fields(strings.ReplaceAll(c.arguments, "ID", fmt.Sprint(id)))))
	}
	return source, pipeline
}

func TestLevelsAgreeWithRunsThroughTheProxy(t *testing.T) {
	t.Parallel()
	server := startMonitoredServer(t)
	records := make([]*traffic.Record, len(agreementCases))
	for i, c := range agreementCases {
		source, pipeline := c.buildCommands(i)
		observer := traffic.NewObserver(commands.Builtin())
		if strings.HasPrefix(c.code, functionPrefix) {
			observer.AddSource([]byte(source))
		}
		require.Empty(t, findFirstError(server.observeCommands(observer, pipeline...)), c.code)
		records[i] = observer.Finish()
	}

	cluster := harness.NewCluster(t, localcluster.Options{NodeTimeout: time.Minute})
	for column, mapping := range listKeyMappings(t, agreementRules) {
		proxy := startMappedProxy(cluster, mapping.keyMapping)
		conn := proxy.Dial()
		for i, c := range agreementCases {
			source, pipeline := c.buildCommands(i)
			errorText := findFirstError(conn.Pipeline(pipeline...))
			fileResult, err := lint.Source{Code: []byte(source)}.Check(commands.Builtin(), mapping.keyMapping)
			require.NoError(t, err)
			assertLevel := func(input, expectedLevels string, findings []finding.Finding) {
				level := getWorstLevel(findings)
				assert.True(t, level[0] == expectedLevels[column] && !contradictsOutcome(level, errorText),
					"%s, %s: %s with %s: expected %c, got %s; the proxy's error is %q; findings: %v",
					input, mapping.name, c.code, c.arguments, expectedLevels[column], level, errorText, findings)
			}
			assertLevel("file", c.fileLevels, fileResult.Findings)
			assertLevel("traffic", c.trafficLevels, records[i].CollectFindings(mapping.keyMapping, commands.CrossSlotSafe))
		}
		proxy.Stop()
	}
}
