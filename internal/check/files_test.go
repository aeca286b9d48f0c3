package check_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/test/harness"
)

func TestInvalidFilesAreFindingsAndOtherFilesAreChecked(t *testing.T) {
	t.Parallel()
	directory := t.TempDir()
	for name, code := range map[string]string{
		"engine.lua":    "#!js\nreturn 1",
		"oversized.lua": strings.Repeat(" ", scripts.MaxLibraryBytes+1),
		"template.lua":  "local limit = 1\nlocal key = {{ .Key }}",
		"valid.lua":     "return redis.call('rename', KEYS[1], 'total')",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(directory, name), []byte(code), 0o600))
	}
	require.NoError(t, os.Symlink("missing", filepath.Join(directory, "dangling.lua")))
	expected := []string{
		"dangling.lua:1 unknown invalid-file", "engine.lua:1 unknown invalid-file", "oversized.lua:1 unknown invalid-file",
		"template.lua:2 unknown invalid-file", "valid.lua:1 breaks hard-coded-key",
	}
	requireFindings := func(result harness.Result) {
		report := parseReport(t, result)
		var actual []string
		for _, f := range report.Findings {
			actual = append(actual, fmt.Sprintf("%s:%d %s %s", filepath.Base(f.File), f.Line, f.Level, f.Kind))
		}
		require.Equal(t, expected, actual)
		require.Equal(t, 1, report.Sources)
	}

	result := harness.Run(t, "check", "--json", directory)
	requireFindings(result)
	require.Equal(t, 1, result.ExitCode)
	require.Equal(t, 1, harness.Run(t, "check", "--namespace=app", directory).ExitCode)
	require.Zero(t, harness.Run(t, "check", "--namespace=app", "--allow-unknown", directory).ExitCode)

	for name, expectedError := range map[string]string{"template.lua": "template.lua:2: ", "oversized.lua": "at most 4194304"} {
		result = harness.Run(t, "check", "--json", "--allow-unknown", directory, filepath.Join(directory, name))
		requireFindings(result)
		require.Contains(t, result.Stderr, expectedError)
		require.Equal(t, 2, result.ExitCode)
	}
}

func TestFileSuppliesTheSourceOfAScriptThatWasLoadedBeforeMonitoring(t *testing.T) {
	t.Parallel()
	const code = "redis.call('get', 'product:' .. ARGV[1] .. ':sold') return redis.call('get', 'product:' .. ARGV[1] .. ':stock')"
	path := filepath.Join(t.TempDir(), "sell.lua")
	require.NoError(t, os.WriteFile(path, []byte(code+"\r\n"), 0o600))
	server := harness.NewStandalone(t, localcluster.Options{})
	loader := harness.Dial(t, server.Address())
	trimmedSHA, savedSHA := loader.MustDo("script", "load", code).Text, loader.MustDo("script", "load", code+"\r\n").Text
	callScript := func(c *harness.Conn) {
		c.MustDo("evalsha", trimmedSHA, "0", "555", secretValue)
		c.MustDo("evalsha", savedSHA, "0", "555", secretValue)
	}

	report := parseReport(t, runMonitoredCheck(t, server, callScript, "--json", "--key-rule={product:*}:*"))
	require.Equal(t, finding.Unknown, getWorstLevel(report.Findings))
	require.Equal(t, "app", report.Proposal.Namespace)

	report = parseReport(t, runMonitoredCheck(t, server, callScript, "--json", path))
	require.Equal(t, finding.Breaks, getWorstLevel(report.Findings))
	require.Equal(t, []string{"{product:*}:*"}, report.Proposal.KeyRules)
	require.Empty(t, report.Proposal.Remaining)
	require.Zero(t, runMonitoredCheck(t, server, callScript, "--key-rule={product:*}:*", path).ExitCode)
}

func TestSortPatternsPassOnlyIfTheSourceServerIsNew(t *testing.T) {
	t.Parallel()
	server := harness.NewStandalone(t, localcluster.Options{})
	result := runMonitoredCheck(t, server, func(c *harness.Conn) { sendCommands(c, "multi; sort list by w_*; exec") }, "--namespace=app")
	isRedis7 := strings.Contains(server.Client().Info(t.Context(), "server").Val(), "redis_version:7.0")
	require.Equal(t, isRedis7, strings.Contains(result.Stdout, "[server-version]"), result.Stdout)
	require.Equal(t, isRedis7, result.ExitCode == 1)
}

func TestSourcesWithSeveralDeclaredKeysAreListedAsNotChecked(t *testing.T) {
	t.Parallel()
	directory := t.TempDir()
	for name, code := range map[string]string{
		"first.lua":   "return redis.call('set', KEYS[1], ARGV[2])",
		"keyless.lua": "return redis.call('get', 'stock:' .. ARGV[1])",
		"library.lua": "#!lua name=l\nredis.register_function('f', function(keys) return redis.call('del', unpack(keys)) end)",
		"loop.lua":    "for _, key in ipairs(KEYS) do redis.call('incr', key) end",
		"second.lua":  "local lock = KEYS[2] return redis.call('get', lock)",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(directory, name), []byte(code), 0o600))
	}
	expected := []string{filepath.Join(directory, "library.lua"), filepath.Join(directory, "loop.lua"), filepath.Join(directory, "second.lua")}
	require.Equal(t, expected, parseReport(t, harness.Run(t, "check", "--json", directory)).MultiKeySources)
	result := harness.Run(t, "check", directory)
	require.Zero(t, result.ExitCode)
	require.Regexp(t, "Not checked: .* 3 sources .* CROSSSLOT", result.Stdout)
	require.Contains(t, result.Stdout, strings.Join(expected, "\n    "))

	// A namespace leaves nothing unchecked, and does not count as the fix for a key that is routed without it.
	report := parseReport(t, harness.Run(t, "check", "--json", "--namespace=app", directory))
	require.Empty(t, report.MultiKeySources)
	require.Len(t, report.Findings, 1)
	require.Equal(t, finding.Harmless, report.Findings[0].Level)
}
