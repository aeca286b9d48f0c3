package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestReportCountsOnlyTestsThatPassOnBothTargets(t *testing.T) {
	const done = "[1/1 done]: unit/a (0 seconds)\n"
	complete := parseTclOutput("[ok]: loop (1 ms)\n[ok]: loop (0 ms)\n[ok]: in (a) set (2 ms)\n[ignore]: other\n[ok]: last (0 ms)\n" + done)
	proxied := parseTclOutput("[ok]: loop (1 ms)\n[ok]: extra (0 ms)\n[ok]: in (a) set (9 ms)\n" +
		"[err]: loop in tests/unit/a.tcl\nExpected 1\nstack\n[exception]: I/O error\n")
	comparisons := []comparison{{file: "a", standalone: complete, proxied: proxied}}

	var out strings.Builder
	require.EqualError(t, printReport(&out, comparisons, 98, false), "50.00% is below the required 98%")
	require.Contains(t, out.String(), "FAIL a: loop\n     Expected 1\nFAIL a: last\n     not reached\nSTOPPED a:")
	require.Regexp(t, `total +4 +2 \(50.0%\)`, out.String())
	require.NoError(t, printReport(&out, comparisons, 50, false))

	require.ErrorContains(t, printReport(&out, []comparison{{file: "a", standalone: parseTclOutput("")}}, 0, false), "did not run to its end")
}

func TestCompatibilityOutputIsParsed(t *testing.T) {
	const cases = "connecting\ntest: del command passed\ntest: move command failed\ntest: new command version skipped\ntest: del command passed\n"
	result := parseCompatibilityOutput(cases + "Summary: version: 7.0.0\nFailedTest(name='move command', reason='CROSSSLOT')\n")
	require.Equal(t, runResult{passed: []string{"del command", "del command"}, failed: map[string]string{"move command": "'CROSSSLOT'"}}, result)
	require.NotEmpty(t, parseCompatibilityOutput(cases).abortOutput)
}
