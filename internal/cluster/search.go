package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// hedgeDelay is how long a search waits for a reply before it queries more candidates concurrently.
	hedgeDelay = 80 * time.Millisecond
	// maxConcurrency bounds the concurrent queries of a search. Without it, each proxy would query every node of an overloaded cluster.
	maxConcurrency = 7
	// maxViewCount is how many views a search collects when none is conclusive.
	maxViewCount = 3
)

// viewSearch is one round of querying candidates for their views.
type viewSearch struct {
	// known is the view from before the search, or nil.
	known *redisclient.View
	queue []candidate

	// The best view so far of each kind: consistent with known or newer, conflicting with known, and from a seed that
	// belongs to another cluster.
	consistent, conflicting, foreign *redisclient.View
	viewCount                        int
	// err is the most informative failure so far.
	err error
}

// queryCandidates calls query, in goroutines of tasks, for one queued candidate after another until a consistent view is
// conclusive or maxViewCount views have arrived. Each hedgeDelay raises the concurrency, up to maxConcurrency.
// Late results are dropped.
func (s *viewSearch) queryCandidates(ctx context.Context, tasks *sync.WaitGroup, query func(candidate) queryResult) {
	type reply struct {
		sender candidate
		result queryResult
	}
	replies, finished := make(chan reply), make(chan struct{})
	defer close(finished)
	hedgeTicks := time.Tick(hedgeDelay)
	var timeout <-chan time.Time

	queried := map[candidate]bool{}
	for concurrency, pendingCount := 1, 0; ; {
		for ; pendingCount < concurrency && len(s.queue) > 0; s.queue = s.queue[1:] {
			if c := s.queue[0]; !queried[c] {
				queried[c] = true
				pendingCount++
				tasks.Go(func() {
					select {
					case replies <- reply{c, query(c)}:
					case <-finished:
					}
				})
			}
		}
		if pendingCount == 0 {
			return
		}
		select {
		case r := <-replies:
			pendingCount--
			s.addResult(r.sender, r.result)
			if s.viewCount >= maxViewCount || isConclusive(s.consistent) {
				return
			}
			if timeout == nil && cmp.Or(s.consistent, s.conflicting, s.foreign) != nil {
				timeout = time.After(optionalReplyTimeout)
			}
		case <-hedgeTicks:
			concurrency = min(2*pendingCount+1, maxConcurrency)
		case <-timeout:
			return
		case <-ctx.Done():
			return
		}
	}
}

// addResult classifies the view in sender's result and keeps it if it is the best of its kind. It queues the addresses
// of a seed, and the owner of any slot on which the view conflicts with known.
func (s *viewSearch) addResult(sender candidate, result queryResult) {
	view, best := result.view, &s.consistent
	switch {
	case result.err != nil:
		s.recordError(result.err)
		return
	case view == nil:
		s.queue = slices.Concat(result.addresses, s.queue)
		return
	case hasSlots(s.known) && !sharesMember(view, s.known):
		if sender.id != "" { // addresses get reused, so only a seed can show that the cluster was replaced
			s.recordError(fmt.Errorf("%s now belongs to another cluster", sender.address))
			return
		}
		best = &s.foreign
	default:
		if owner := findConflictingOwner(view, s.known); owner != nil {
			best = &s.conflicting
			if !owner.Failed {
				s.queue = slices.Insert(s.queue, 0, newCandidate(owner))
			}
		}
		if hasSlots(view) {
			s.viewCount++
		}
	}
	if isBetterView(view, *best) {
		*best = view
	}
}

// recordError prefers an error reply to a connection failure. Ties go by text, so that the order of replies is irrelevant.
func (s *viewSearch) recordError(err error) {
	isReply, wasReply := redisclient.IsServerError(err), redisclient.IsServerError(s.err)
	if s.err == nil || isReply && !wasReply || isReply == wasReply && err.Error() < s.err.Error() {
		s.err = err
	}
}
