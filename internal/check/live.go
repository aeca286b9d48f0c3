package check

import (
	"cmp"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/traffic"
	"github.com/slotwise/slotwise/internal/commands"
)

// The limits of the sample from which a LiveEvaluator proposes settings. Failures and successes have separate limits.
const (
	maxSamplesPerShape = 32
	maxSampleBytes     = 512 << 10
	shapeBucketCount   = 1024
)

// LiveEvaluator applies the checks of Run to the commands that a proxy forwards, in bounded memory. It is not safe for
// concurrent use.
type LiveEvaluator struct {
	options    traffic.LiveOptions
	configured settings
	// current observes one command or transaction at a time, and sample accumulates some of them.
	current, sample *traffic.Observer
	failed, passed  sampleQuota
	proposedFlags   string
	isProposalStale bool
	hasFailure      bool
}

// sampleQuota counts what has been added to a sample.
type sampleQuota struct {
	counts    [shapeBucketCount]uint8
	byteCount int
}

// NewLiveEvaluator returns an evaluator for a proxy with mode and options.KeyMapping.
func NewLiveEvaluator(table *commands.Table, mode commands.CrossSlotMode, options traffic.LiveOptions) *LiveEvaluator {
	current := traffic.NewObserver(table)
	current.Mode = mode
	return &LiveEvaluator{
		options: options, configured: settings{options.KeyMapping, mode}, current: current, sample: current.ShareSources(),
	}
}

// AddLibrary makes the functions of the library code known, so that the keys that they build are evaluated.
func (e *LiveEvaluator) AddLibrary(code []byte) { e.current.AddSource(code) }

// HasFunction reports whether AddLibrary has been given the library of function.
func (e *LiveEvaluator) HasFunction(function []byte) bool { return e.current.HasFunction(function) }

// EvaluateCalls returns the findings of level finding.Breaks for calls, which are one command or one transaction. Calls with
// equal shapeHash are taken to be alike when the sample is chosen. A finding.ServerVersion is returned too if
// options.RejectsSortPatterns returns true.
func (e *LiveEvaluator) EvaluateCalls(calls []traffic.Call, shapeHash uint64) []finding.Finding {
	defer e.current.ResetRecord()
	e.current.ObserveCalls(calls, &e.options)
	o := observation{record: e.current.GetRecord()}
	findings := slices.DeleteFunc(o.collectFindings(o.record.Uses.Keys, e.configured), func(f finding.Finding) bool {
		return f.Level != finding.Breaks && (f.Kind != finding.ServerVersion || !e.options.RejectsSortPatterns())
	})
	quota := &e.passed
	if len(findings) > 0 {
		quota, e.hasFailure = &e.failed, true
	}
	if count := &quota.counts[shapeHash%shapeBucketCount]; *count < maxSamplesPerShape && quota.byteCount+o.record.EstimateBytes() <= maxSampleBytes {
		options, sizeBefore := e.options, e.sample.GetRecord().EstimateBytes()
		options.VisitCommand = nil
		e.sample.ObserveCalls(calls, &options)
		*count, e.isProposalStale = *count+1, true
		quota.byteCount += e.sample.GetRecord().EstimateBytes() - sizeBefore
	}
	return findings
}

// ProposeFlags returns the flags of the settings that Run would propose for the sample. It returns "" if nothing has failed, or
// if no settings are better than the configured ones.
func (e *LiveEvaluator) ProposeFlags() string {
	if e.isProposalStale && e.hasFailure {
		o := observation{record: e.sample.GetRecord()}
		e.proposedFlags, e.isProposalStale = "", false
		if proposed := o.proposeSettings(o.record.Uses.Keys, e.configured); proposed != e.configured {
			// If all settings are defaults, the flag for the mode is given nevertheless.
			e.proposedFlags = cmp.Or(strings.TrimPrefix(proposed.newProposal().formatFlags(), " "), "--cross-slot "+proposed.mode.String())
		}
	}
	return e.proposedFlags
}
