package check_test

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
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
	"github.com/slotwise/slotwise/test/harness"
	"github.com/stretchr/testify/require"
)

// recordingsVariable names a directory. Each NAME.monitor in it is the output of `redis-cli monitor` while a library ran
// on an empty server with an empty script cache. An optional NAME.rules has the library's key rules, one per line.
const recordingsVariable = "SLOTWISE_TEST_RECORDINGS"

// readRecording returns the commands that clients sent in the recording at path.
func readRecording(t *testing.T, path string) (recorded [][]string) {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	var frames strings.Builder
	for line := range strings.Lines(strings.TrimPrefix(string(text), "OK\n")) {
		frames.WriteString("+" + strings.TrimRight(line, "\r\n") + "\r\n")
	}
	for lines := monitor.NewReader(bufio.NewReader(strings.NewReader(frames.String() + "+OK\r\n"))); ; {
		line, err := lines.Next()
		if errors.Is(err, io.EOF) {
			return recorded
		}
		require.NoError(t, err)
		if line.Client != monitor.ScriptClient {
			command := make([]string, len(line.Args))
			for i, argument := range line.Args {
				command[i] = string(argument)
			}
			recorded = append(recorded, command)
		}
	}
}

// copyKeys replaces all keys of destination with those of source, without their expiry times.
func copyKeys(t *testing.T, source, destination *harness.Conn) {
	pipeline := [][]string{{"FLUSHALL"}}
	for _, key := range source.MustDo("KEYS", "*").Elements {
		if payload := source.MustDo("DUMP", key.Text).Text; payload != "" {
			pipeline = append(pipeline, []string{"RESTORE", key.Text, "0", payload})
		}
	}
	require.Empty(t, findFirstError(destination.Pipeline(pipeline...)))
}

// replayedScript holds the calls of one script of a recording.
type replayedScript struct {
	body     string
	observer *traffic.Observer
	// errorText is the first error of a call that failed only through the proxy.
	errorText string
}

// replayRecording runs recorded on server, and each script call also through proxy, on a copy of the server's keys. It
// returns the scripts that were called, by SHA.
func replayRecording(t *testing.T, recorded [][]string, server *monitoredServer, proxy *harness.Conn) map[string]*replayedScript {
	bodies, called := map[string]string{}, map[string]*replayedScript{}
	server.MustDo("FLUSHALL")
	for _, command := range recorded {
		name := strings.ToLower(command[0])
		switch class := commands.Builtin().LookupName(name); {
		case name == "script" && strings.EqualFold(command[1], "load"):
			bodies[scripts.SHA([]byte(command[2]))] = command[2]
		case name == "eval", name == "evalsha" && bodies[command[1]] != "":
			body := cmp.Or(bodies[command[1]], command[1])
			sha, call := scripts.SHA([]byte(body)), slices.Concat([]string{"EVAL", body}, command[2:])
			if bodies[sha] = body; called[sha] == nil {
				called[sha] = &replayedScript{body: body, observer: traffic.NewObserver(commands.Builtin())}
			}
			copyKeys(t, server.Conn, proxy)
			if expected, actual := server.observeCommands(called[sha].observer, call)[0], proxy.Do(call...); actual.IsError() && !expected.IsError() {
				called[sha].errorText = cmp.Or(called[sha].errorText, actual.Text)
			}
		case class != nil && len(class.KeySpecs()) > 0 && class.Class != commands.Script && class.Class <= commands.Blocking:
			server.Pipeline([]string{"MULTI"}, command, []string{"EXEC"}) // a blocking command does not block inside MULTI
		}
	}
	return called
}

func TestLevelsAgreeWithRecordedLibraries(t *testing.T) {
	directory := os.Getenv(recordingsVariable)
	if directory == "" {
		t.Skip(recordingsVariable + " is not set")
	}
	paths, err := filepath.Glob(filepath.Join(directory, "*.monitor"))
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	// With many shards, a key in another slot is seldom on the same node, where a script could use it.
	server, cluster := startMonitoredServer(t), harness.NewCluster(t, localcluster.Options{Primaries: 12, NodeTimeout: time.Minute})
	counts := map[string]int{}
	for _, path := range paths {
		rules, err := os.ReadFile(strings.TrimSuffix(path, "monitor") + "rules")
		if !errors.Is(err, fs.ErrNotExist) {
			require.NoError(t, err)
		}
		recorded := readRecording(t, path)
		for _, mapping := range listKeyMappings(t, strings.Fields(string(rules))) {
			proxy := startMappedProxy(cluster, mapping.keyMapping)
			for sha, script := range replayRecording(t, recorded, server, proxy.Dial()) {
				fileResult, err := lint.Source{Code: []byte(script.body)}.Check(commands.Builtin(), mapping.keyMapping)
				require.NoError(t, err)
				trafficFindings := script.observer.Finish().CollectFindings(mapping.keyMapping, commands.CrossSlotSafe)
				for input, findings := range map[string][]finding.Finding{"file": fileResult.Findings, "traffic": trafficFindings} {
					level := getWorstLevel(findings)
					counts[fmt.Sprintf("%s, %s: %s, and works=%t", input, mapping.name, level, script.errorText == "")]++
					// A file does not show whether the declared keys share a slot.
					if input == "file" && level == passLevel && slices.ContainsFunc(trafficFindings, isCrossSlotCall) {
						t.Logf("%s, %s: script %s passes as a file, but its declared keys span slots; listed as not checked: %t",
							filepath.Base(path), mapping.name, sha, fileResult.UsesSeveralKeys)
					} else if contradictsOutcome(level, script.errorText) {
						t.Errorf("%s, %s, %s: script %s has level %s; the proxy's error is %q; findings: %v",
							filepath.Base(path), mapping.name, input, sha, level, script.errorText, findings)
					}
				}
			}
			proxy.Stop()
		}
	}
	for _, row := range slices.Sorted(maps.Keys(counts)) {
		t.Logf("%s: %d scripts", row, counts[row])
	}
}

func isCrossSlotCall(f finding.Finding) bool {
	return f.Kind == finding.CrossSlotScript && f.Level == finding.Breaks
}
