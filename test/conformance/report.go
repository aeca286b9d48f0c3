package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
)

// runResult is the parsed output of a test runner for one file.
type runResult struct {
	// passed lists test names in order. Tests in a loop can have the same name.
	passed []string
	// failed maps a test name to the runner's failure message.
	failed map[string]string
	// abortOutput is the tail of the output if the run stopped before the end of the file, and otherwise empty.
	abortOutput string
}

// newAbortedResult returns the result of a run that printed output, before any of that is parsed.
func newAbortedResult(output string) runResult {
	return runResult{failed: map[string]string{}, abortOutput: cmp.Or(output[max(0, len(output)-600):], "no output")}
}

type comparison struct {
	file                string
	standalone, proxied runResult
}

// listProxyFailures returns the tests that pass only on the standalone server. A test that passes only through the
// proxy does not offset them.
func (c comparison) listProxyFailures() (names []string) {
	unmatched := slices.Clone(c.proxied.passed)
	for _, name := range c.standalone.passed {
		if index := slices.Index(unmatched, name); index >= 0 {
			unmatched = slices.Delete(unmatched, index, index+1)
		} else {
			names = append(names, name)
		}
	}
	return names
}

// printReport prints the failures and the counts, and returns an error if the pass rate is below minimumPercentage.
func printReport(out io.Writer, comparisons []comparison, minimumPercentage float64, verbose bool) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	rows := "\nFile\tStandalone\tSlotwise\n"
	var totalCount, passedCount int
	for _, c := range comparisons {
		if c.standalone.abortOutput != "" {
			return fmt.Errorf("%s did not run to its end on a standalone server, so there is nothing to compare with:\n%s", c.file, c.standalone.abortOutput)
		}
		failures := c.listProxyFailures()
		for _, name := range failures {
			message := cmp.Or(c.proxied.failed[name], "not reached")
			if !verbose {
				message, _, _ = strings.Cut(fmt.Sprintf("%.200s", message), "\n")
			}
			fmt.Fprintf(out, "FAIL %s: %s\n     %s\n", c.file, name, message)
		}
		if c.proxied.abortOutput != "" {
			fmt.Fprintf(out, "STOPPED %s:\n%s\n", c.file, c.proxied.abortOutput)
		}
		count := len(c.standalone.passed)
		totalCount, passedCount = totalCount+count, passedCount+count-len(failures)
		rows += fmt.Sprintf("%s\t%d\t%d\n", c.file, count, count-len(failures))
	}
	percentage := 100 * float64(passedCount) / float64(max(totalCount, 1))
	fmt.Fprintf(table, "%stotal\t%d\t%d (%.1f%%)\n", rows, totalCount, passedCount, percentage)
	if err := table.Flush(); err != nil {
		return err
	}
	if percentage < minimumPercentage {
		return fmt.Errorf("%.2f%% is below the required %v%%", percentage, minimumPercentage)
	}
	return nil
}
