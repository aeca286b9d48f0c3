package keyrules

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// A pending rule is renewed every renewalInterval while its scan runs. Any proxy withdraws a pending rule that has
	// been unchanged for pendingLifetime on its own clock.
	renewalInterval = 5 * time.Second
	pendingLifetime = 20 * time.Second
	// A rejected rule is retried after retryInterval, or after retryFactor times the duration of its scans if that is
	// longer, which bounds the load on a large cluster.
	retryInterval = 5 * time.Second
	retryFactor   = 10
)

// ruleRegistration activates a proxy's own rules. Only the polling goroutine calls startIfDue and getRuleErrors; each
// attempt runs in its own goroutine, so that polling continues.
type ruleRegistration struct {
	store *store
	// onProgress requests a new State.
	onProgress func()
	startTask  func(func())

	// startGeneration is the generation at the first poll. This proxy must not register a rule that was removed after
	// that, or that is in wasActive.
	startGeneration int64
	wasActive       map[string]bool
	// firstSeen has the time at which each pending entry was first read.
	firstSeen map[entry]time.Time

	mutex       sync.Mutex
	running     bool
	nextAttempt time.Time
	// rejections has, by rule, the reason why the last attempt rejected it.
	rejections map[string]string
}

func newRuleRegistration(store *store, startTask func(func()), onProgress func()) *ruleRegistration {
	return &ruleRegistration{store: store, startTask: startTask, onProgress: onProgress, wasActive: map[string]bool{}, rejections: map[string]string{}}
}

// wasRemoved reports whether an operator has removed the rule of e since this proxy started.
func (g *ruleRegistration) wasRemoved(e entry) bool {
	return e.Phase == removed && e.Changed > g.startGeneration || e.Phase.isRetired() && g.wasActive[e.Rule]
}

// getRuleErrors returns, by rule, why each own rule that is not live in r cannot be registered, or "" if no reason is
// known.
func (g *ruleRegistration) getRuleErrors(r record) map[string]string {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	ruleErrors := map[string]string{}
	for _, rule := range g.store.ownRules {
		switch e := r.findEntry(rule); {
		case g.wasRemoved(e):
			ruleErrors[rule] = fmt.Sprintf("key rule '%s' was removed from the cluster; "+
				"restart this proxy without it, or run slotwise rules add '%[1]s'", rule)
		case e.Phase.isLive():
			delete(g.rejections, rule)
		default:
			ruleErrors[rule] = g.rejections[rule]
		}
	}
	return ruleErrors
}

// startIfDue starts an attempt to register the own rules that are not active, unless one is running or nextAttempt is
// in the future. It then renews or withdraws the pending entries.
func (g *ruleRegistration) startIfDue(ctx context.Context) {
	r := g.store.getCached().record
	if g.startGeneration == 0 {
		if g.startGeneration = r.Generation; g.startGeneration == 0 {
			g.startGeneration = time.Now().UnixMilli()
		}
	}
	var unregistered []string
	for _, rule := range g.store.ownRules {
		if e := r.findEntry(rule); e.Phase == active {
			g.wasActive[rule] = true
		} else if !e.Phase.isChanging() && !g.wasRemoved(e) && !slices.Contains(unregistered, rule) {
			unregistered = append(unregistered, rule)
		}
	}
	g.mutex.Lock()
	if len(unregistered) > 0 && !g.running && time.Now().After(g.nextAttempt) {
		g.running = true
		g.startTask(func() { g.runAttempt(ctx, r, unregistered) })
	}
	running := g.running
	g.mutex.Unlock()
	if !running {
		unregistered = nil
	}
	g.renewOrExpirePending(ctx, r, unregistered)
}

// renewOrExpirePending renews the pending rules of r that are in inProgress, and withdraws the others once they expire.
func (g *ruleRegistration) renewOrExpirePending(ctx context.Context, r record, inProgress []string) {
	previous := g.firstSeen
	g.firstSeen = map[entry]time.Time{}
	for _, e := range r.Rules {
		if e.Phase != pending {
			continue
		}
		since, seen := previous[e]
		if !seen {
			since = time.Now()
		}
		g.firstSeen[e] = since
		next, timeout := withdrawn, pendingLifetime
		if slices.Contains(inProgress, e.Rule) {
			next, timeout = pending, renewalInterval
		}
		if time.Since(since) > timeout {
			_, _ = g.store.updateRecord(ctx, func(r record) (record, error) { // the next poll tries again
				if r.findEntry(e.Rule) == e {
					r = r.withPhase(e.Rule, next)
				}
				return r, nil
			})
		}
	}
}

// runAttempt registers rules, stores any rejections and schedules the next attempt. r is the current record.
func (g *ruleRegistration) runAttempt(ctx context.Context, r record, rules []string) {
	started := time.Now()
	rejected, err := g.registerRules(ctx, r, rules)
	if isDenied(err) || errors.Is(err, errTooManyRules) || redisclient.HasCode(err, "OOM") {
		setRegistrationErrors(rejected, rules, err)
	}
	defer g.onProgress()
	g.mutex.Lock()
	defer g.mutex.Unlock()
	for rule, reason := range rejected {
		if g.rejections[rule] == "" {
			g.store.log.Error("a key rule was rejected", zap.String("reason", reason))
		}
		g.rejections[rule] = reason
	}
	g.running = false
	if len(rejected) > 0 {
		g.nextAttempt = time.Now().Add(max(retryInterval, retryFactor*(time.Since(started)-recordstore.PropagationDelay)))
	} else if err != nil && ctx.Err() == nil {
		g.nextAttempt = time.Now().Add(recordstore.PollInterval)
		g.store.log.Warn("key rules are not registered yet", zap.Error(err))
	}
}

// registerRules validates rules against r, marks them pending, waits for other proxies to stop using their keys,
// validates them again and activates them. Any number of proxies may register one rule concurrently. The result has the
// reason for each rejected rule, even with an error.
func (g *ruleRegistration) registerRules(ctx context.Context, r record, rules []string) (map[string]string, error) {
	rejected := map[string]string{}
	// A rule that is already pending needs only the second scan.
	if err := g.validateRules(ctx, r, rules, rejected, func(e entry) bool { return e.Phase != pending }); err != nil {
		return rejected, err
	}
	announced, err := g.store.updateRecord(ctx, func(current record) (record, error) {
		for _, rule := range rules {
			if e := current.findEntry(rule); rejected[rule] == "" && !e.Phase.isLive() && e == r.findEntry(rule) {
				current = current.withPhase(rule, pending)
			}
		}
		return current, nil
	})
	isPending := func(rule string) bool { return announced.findEntry(rule).Phase == pending }
	if err != nil || !slices.ContainsFunc(rules, isPending) {
		return rejected, err
	}
	g.onProgress()
	if err := redisclient.Sleep(ctx, recordstore.PropagationDelay); err != nil {
		return rejected, err
	}
	if err := g.validateRules(ctx, announced, rules, rejected, func(e entry) bool { return e.Phase == pending }); err != nil {
		return rejected, err
	}
	_, err = g.store.updateRecord(ctx, func(current record) (record, error) {
		for _, rule := range rules {
			// Added differs if the rule expired meanwhile, which let other proxies write its keys.
			if e := current.findEntry(rule); !isPending(rule) || e.Phase != pending || e.Added != announced.findEntry(rule).Added {
				continue
			}
			if rejected[rule] == "" {
				current = current.withPhase(rule, active)
			} else {
				current = current.withPhase(rule, withdrawn)
			}
		}
		return current, nil
	})
	return rejected, err
}

// validateRules adds to rejected each of rules that isSelected accepts and that would hide keys. It also rejects a rule
// that may overlap an earlier rejected one, or the two would be recorded in the wrong order.
func (g *ruleRegistration) validateRules(ctx context.Context, r record, rules []string, rejected map[string]string,
	isSelected func(entry) bool) error {
	for i, rule := range rules {
		if rejected[rule] != "" || !isSelected(r.findEntry(rule)) {
			continue
		}
		isBlocker := func(earlier string) bool { return rejected[earlier] != "" && mayOverlap(earlier, rule) }
		if blockerIndex := slices.IndexFunc(rules[:i], isBlocker); blockerIndex >= 0 {
			rejected[rule] = fmt.Sprintf("key rule '%s' must follow '%s', which is refused", rule, rules[blockerIndex])
		} else if err := g.store.keyspace.checkNoKeysHidden(ctx, r, rule, true); isHiddenKeyError(err) {
			rejected[rule] = describeHiddenKeys(rule)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// setRegistrationErrors sets the entry of ruleErrors for each of rules to a description of err.
func setRegistrationErrors(ruleErrors map[string]string, rules []string, err error) {
	for _, rule := range rules {
		ruleErrors[rule] = fmt.Sprintf("key rule '%s' cannot be registered: %v", rule, err)
	}
}

// isDenied reports whether err is a failed login, or says that the ACL or configuration withholds a command or key.
func isDenied(err error) bool {
	return redisclient.IsDenied(err) || redisclient.HasCode(err, "NOAUTH", "WRONGPASS")
}

// mayOverlap returns false only if no key can match both the rules a and b.
func mayOverlap(a, b string) bool {
	a, _, _ = strings.Cut(toGlob(a), "*")
	b, _, _ = strings.Cut(toGlob(b), "*")
	return strings.HasPrefix(a, b) || strings.HasPrefix(b, a)
}
