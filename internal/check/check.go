// Package check reports what would break if an application migrated from a standalone server to a cluster, and the
// settings that fix it.
package check

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/lint"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
)

// Options configure Run.
type Options struct {
	// Paths are Lua files and directories.
	Paths []string
	// KeyMapping is the key mapping to evaluate, or nil.
	KeyMapping *slots.Naming
	// CrossSlot is the mode to evaluate.
	CrossSlot commands.CrossSlotMode

	// Server is the server to monitor, or nil to check only Paths. The remaining options apply only to it.
	Server   *redisclient.Endpoint
	Duration time.Duration
	// Memory limits the recorded traffic, in bytes.
	Memory int
	Shards int
	// Progress receives a message when monitoring starts.
	Progress io.Writer
}

// Run checks options.Paths and options.Server. Cancelling ctx stops monitoring, and Run reports the traffic so far.
func Run(ctx context.Context, options *Options) (*Report, error) {
	sources, err := lint.ReadSources(options.Paths)
	if err != nil {
		return nil, err
	}
	// An invalid file fails before monitoring starts.
	if options.Server == nil || slices.ContainsFunc(sources, func(s lint.Source) bool { return s.IsExplicit && !s.IsValid() }) {
		return checkSources(sources, commands.Builtin(), options.KeyMapping), nil
	}
	o, err := observeServer(ctx, sources, options)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", options.Server.GetName(), redisclient.Redact(err))
	}
	return o.buildReport(append(sources, o.libraries...), options), nil
}

// checkSources lints sources in parallel, and returns a report with the findings in the order of sources.
func checkSources(sources []lint.Source, table *commands.Table, keyMapping *slots.Naming) *Report {
	results, errs := make([]lint.Result, len(sources)), make([]error, len(sources))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, source := range sources {
		group.Go(func() error {
			results[i], errs[i] = source.Check(table, keyMapping)
			return nil
		})
	}
	_ = group.Wait()                                 // errs has the errors
	report := &Report{Findings: []finding.Finding{}} // non-nil, to encode as [] in JSON
	for i, err := range errs {
		report.Findings = append(report.Findings, results[i].Findings...)
		if results[i].UsesSeveralKeys && keyMapping.Namespace() == "" {
			report.MultiKeySources = append(report.MultiKeySources, sources[i].Name)
		}
		if err == nil {
			report.Sources++
		} else if sources[i].IsExplicit {
			report.InputError = cmp.Or(report.InputError, err)
		}
	}
	return report
}
