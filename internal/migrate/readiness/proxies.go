package readiness

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	rosterPollInterval = 20 * time.Millisecond
	// reportTimeout exceeds cutover.MemberTimeout, so that a proxy that has died is not reported as slow.
	reportTimeout = 2 * cutover.MemberTimeout
)

// proxyState is a live member of the roster.
type proxyState struct {
	member cutover.Member
	report gate.ProxyReport
	// isStale: the latest wait for a new report has timed out.
	isStale bool
}

func (s *inspection) readProxies(ctx context.Context) (proxies []proxyState, err error) {
	members, err := s.Store.ReadLiveMembers(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot read the roster of proxies: %w", err)
	}
	for _, member := range members {
		proxy := proxyState{member: member}
		if isFound, err := member.DecodePart(gate.ProxyReportPart, &proxy.report); isFound && err == nil {
			proxies = append(proxies, proxy)
		}
	}
	return proxies, nil
}

// refreshProxies sets s.proxies once the counter that getSequence returns has changed twice in each report. The first change may
// only publish what was computed before this call.
func (s *inspection) refreshProxies(ctx context.Context, getSequence func(*gate.ProxyReport) uint64) (err error) {
	sequencesByID := map[string][]uint64{}
	for deadline := time.Now().Add(reportTimeout); ; {
		if s.proxies, err = s.readProxies(ctx); err != nil {
			return err
		}
		for i := range s.proxies {
			const requiredValueCount = 3
			proxy := &s.proxies[i]
			sequences := slices.Compact(append(sequencesByID[proxy.member.ID], getSequence(&proxy.report)))
			sequencesByID[proxy.member.ID], proxy.isStale = sequences, len(sequences) < requiredValueCount
		}
		if !slices.ContainsFunc(s.proxies, func(p proxyState) bool { return p.isStale }) || time.Now().After(deadline) {
			return nil
		}
		if err := redisclient.Sleep(ctx, rosterPollInterval); err != nil {
			return err
		}
	}
}

// checkTraffic reports the commands that the proxies expect to fail.
func (s *inspection) checkTraffic(context.Context) (findings []gate.Finding, _ error) {
	var evaluatedCount uint64
	for _, proxy := range s.proxies {
		report := &proxy.report
		if evaluatedCount += report.EvaluatedCount; proxy.isStale {
			findings = append(findings, gate.Unchecked.NewFinding("proxy %s has not updated its report for %s", proxy.member, reportTimeout))
		}
		var remedy string
		if report.ProposedFlags != "" {
			remedy = fmt.Sprintf("Restart the proxies with %s, and give migrate the same key mapping. slotwise check says what that gives up.", report.ProposedFlags)
		}
		for _, failure := range report.Failures {
			findings = append(findings, gate.Finding{Cause: gate.Traffic, Detail: fmt.Sprintf("%s on proxy %s", failure, proxy.member), Remedy: remedy})
		}
	}
	if len(s.proxies) > 0 && evaluatedCount == 0 {
		s.Gate.PrintNote("the proxies have evaluated no commands yet.")
	}
	return findings, nil
}
