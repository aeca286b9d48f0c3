package cutover

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// recordPollResult stores err in lastErr, which is sourceErr or recordErr, and logs the first of a series of errors.
func (w *Watcher) recordPollResult(ctx context.Context, lastErr *error, err error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if err != nil && *lastErr == nil && ctx.Err() == nil && !errors.Is(err, errInProgress) {
		w.log.Warn("cannot follow the migration", zap.Error(err))
	}
	*lastErr = err
}

// copyState returns a copy of the proxy's state.
func (w *Watcher) copyState() (state proxyState) {
	withLock(&w.mutex, func() { state = w.state })
	return state
}

// getPollInterval shortens defaultInterval while a fence is recent or an outcomeRequest is waiting.
func (w *Watcher) getPollInterval(defaultInterval time.Duration) time.Duration {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	isFenced := w.state.status.Fence != "" || w.state.source.marker != nil && getEpochPhase(w.state.epoch) == OnSource
	if isFenced && time.Since(w.markerSeenAt) < pollTimeout {
		return fencedInterval
	}
	if len(w.requests) > 0 {
		return min(defaultInterval, activeInterval)
	}
	return defaultInterval
}

// watchSource polls the source until ctx ends. While the cluster serves, it does so only if the heartbeats fail.
func (w *Watcher) watchSource(ctx context.Context) {
	var conn *redisclient.Conn
	defer func() { conn.Close() }()
	for ctx.Err() == nil {
		state := w.copyState()
		isNeeded := getEpochPhase(state.epoch) == OnSource || state.needsWitness(time.Now())
		if w.mustRedial.Swap(false) || !isNeeded {
			conn.Close()
			conn = nil
		}
		if isNeeded {
			polledAt := time.Now()
			status, err := w.pollSource(ctx, &conn)
			w.applySourcePoll(ctx, status, err, polledAt)
		}
		_ = redisclient.SleepUntilSignal(ctx, redisclient.ApplyJitter(w.getPollInterval(idleInterval)), w.wakeSource)
	}
}

// pollSource reads the source's status over *conn, which it dials if nil and resets to nil after an error.
func (w *Watcher) pollSource(ctx context.Context, conn **redisclient.Conn) (status sourceStatus, err error) {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	clientName := watcherNamePrefix + w.store.Identity.ID() + "-" + formatDatabase(w.source) + "-" + w.id
	withLock(&w.mutex, func() {
		if w.recordErr != nil {
			clientName += RecordErrorNameSuffix
		}
	})
	if *conn == nil {
		if *conn, err = dialSource(ctx, w.source, clientName); err != nil {
			return status, err
		}
	} else if clientName != w.sourceClientName {
		_, _ = (*conn).Do(ctx, "CLIENT", "SETNAME", clientName) // as in dialSource
	}
	w.sourceClientName = clientName
	if status, err = readSourceStatus(ctx, *conn, w.store.Identity); err != nil {
		(*conn).Close()
		*conn = nil
		return sourceStatus{}, err
	}
	return status, nil
}

// applySourcePoll updates the state with the result of pollSource and, if the source is not fenced, completes requests.
func (w *Watcher) applySourcePoll(ctx context.Context, status sourceStatus, err error, polledAt time.Time) {
	if ctx.Err() != nil {
		return
	}
	if w.GetStatus().Phase != OnCluster { // the source may have been shut down
		w.recordPollResult(ctx, &w.sourceErr, err)
	}
	w.updateState(ctx, func(state *proxyState, now time.Time) {
		if previous := state.source.marker; status.marker != nil && (previous == nil || previous.Attempt != status.marker.Attempt) {
			w.markerSeenAt = polledAt
			w.SendHeartbeat()
		}
		if state.applySource(status, err == nil, polledAt, now); state.needsWitness(now) && !state.hasLease(now) {
			redisclient.SendSignal(w.wakeWitnesses)
		}
	})
	isUnfenced := err == nil && status.marker == nil
	w.completeRequests(func(request *outcomeRequest) (Outcome, bool) {
		switch {
		case request.isLoss || !isUnfenced || request.requestedAt.After(polledAt):
			return Undecided, time.Since(request.requestedAt) > OutcomeTimeout
		case status.liftedAt.Before(request.commandSentAt):
			return Unrelated, true
		}
		return Aborted, true
	})
}

// watchWitnesses renews the lease from the witness keys in the cluster while the heartbeats do not, until ctx ends.
func (w *Watcher) watchWitnesses(ctx context.Context) {
	allKeys := w.store.Identity.listWitnessKeys()
	keys := allKeys
	for redisclient.SleepUntilSignal(ctx, idleInterval, w.wakeWitnesses) == nil {
		if state := w.copyState(); !state.needsWitness(time.Now()) {
			keys = allKeys
		} else if absentKey := w.pollWitnesses(ctx, keys); absentKey != nil {
			keys = []string{*absentKey}
		} else {
			keys = allKeys
		}
	}
}

// pollWitnesses reads keys concurrently, applies each absence at once, and returns an absent key or nil.
func (w *Watcher) pollWitnesses(ctx context.Context, keys []string) *string {
	polledAt := time.Now()
	pollContext, cancel := context.WithTimeout(ctx, leaseDuration/2)
	defer cancel()
	var absentKey atomic.Pointer[string]
	var reads sync.WaitGroup
	for _, key := range keys {
		reads.Go(func() {
			if reply, err := w.pollRouter.DoIdempotent(pollContext, key, "GET", key); err == nil && resp.IsNull(reply) && absentKey.CompareAndSwap(nil, &key) {
				w.updateState(ctx, func(state *proxyState, now time.Time) { state.applyAbsentWitness(polledAt, now) })
			}
		})
	}
	reads.Wait()
	return absentKey.Load()
}

// recordPoller is the state of the goroutine that sends heartbeats and reads the record.
type recordPoller struct {
	*Watcher

	isIndexed, hasJoined, hasWarned bool
	maintainedAt, keysReadAt        time.Time
	// entryIndex is the index of the proxy's entry in the roster.
	entryIndex int
}

// watchRecord sends heartbeats and polls the record until ctx ends.
func (p *recordPoller) watchRecord(ctx context.Context) {
	for ctx.Err() == nil {
		p.recordPollResult(ctx, &p.recordErr, p.pollRecord(ctx))
		defaultInterval := idleInterval
		if p.GetRecord().State.isClaimed() {
			defaultInterval = activeInterval
		}
		_ = redisclient.SleepUntilSignal(ctx, redisclient.ApplyJitter(p.getPollInterval(defaultInterval)), p.wakeRecord)
	}
}

// writeMember stores the proxy's entry in the roster, under another index if a member has taken its own.
func (p *recordPoller) writeMember(ctx context.Context) error {
	var member Member
	withLock(&p.mutex, func() { member = p.member })
	member.Parts = map[string]json.RawMessage{}
	for name, getPart := range p.parts {
		if part := getPart(); part != nil {
			member.Parts[name] = part
		}
	}
	entry, err := json.Marshal(member)
	if err != nil {
		return err
	}
	// Proxies that join together would all choose the same entry again and again, so each collision doubles the choice.
	for candidateCount := 1; ; candidateCount = min(2*candidateCount, maxCandidateCount) { // until ctx ends, at the latest
		if !p.isIndexed {
			indexContext, cancel := context.WithTimeout(ctx, heartbeatGrace) // the index may be on another shard
			p.isIndexed = p.store.AddToIndex(indexContext, p.getEntryKey()) == nil
			cancel()
		}
		index, isNew, err := p.store.writeEntry(ctx, p.entryIndex, rand.IntN(candidateCount), p.id, entry)
		if index != p.entryIndex || isNew { // a flush or a RosterCleaner may have removed a missing entry from the index
			p.isIndexed = false
		}
		if index == p.entryIndex {
			return err
		}
		p.entryIndex = index
	}
}

func (p *recordPoller) getEntryKey() string {
	return formatEntryKey(p.store.getRosterKey(), p.entryIndex)
}

// sendHeartbeat reports whether it has stored the proxy's entry. A proxy that cannot still follows an ACL fence.
func (p *recordPoller) sendHeartbeat(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, heartbeatTimeout)
	defer cancel()
	err := p.writeMember(ctx)
	if redisclient.IsDenied(err) && !p.hasWarned {
		p.hasWarned = true
		p.log.Warn("cannot join the roster of the migration, so clients are held during a rollback or a cutover with a lease fence", zap.Error(err))
	}
	p.hasJoined = p.hasJoined || err == nil
	return err == nil
}

// pollRecord sends a heartbeat, and then reads and applies the record. In that order, either migrate finds the entry after
// it has stored a fencing record, or the proxy finds that record.
func (p *recordPoller) pollRecord(runContext context.Context) error {
	ctx, cancel := context.WithTimeout(runContext, pollTimeout)
	defer cancel()
	before, polledAt := p.copyState(), time.Now()
	isMember := p.sendHeartbeat(ctx)
	record, err := p.store.Read(ctx)
	if epoch := max(record.Epoch, before.source.getCommittedEpoch(before.identity)); err == nil && epoch > before.epoch {
		if record.Epoch == epoch { // rewriting it makes this proxy also wait for the replicas before it acts on the commit
			_, _ = p.store.compareAndSet(ctx, record, record, 0)
		}
		if getEpochPhase(epoch) == OnCluster {
			_ = p.scripts.pullAtCommit(ctx) // maintainRecord tries again
		}
	}
	p.updateState(runContext, func(state *proxyState, now time.Time) {
		if err == nil {
			if record.Attempt != state.record.Attempt && record.Attempt != "" {
				p.markerSeenAt = now
			}
			state.applyRecord(record, isMember, polledAt, now)
		}
		if before.source.getCommittedEpoch(before.identity) > 0 {
			state.applyMarker(now)
		}
		if state.recordPolledAt = polledAt; before.recordPolledAt.IsZero() || state.epoch != before.epoch {
			redisclient.SendSignal(p.wakeSource)
		}
	})
	p.completeLossRequests(record, err, polledAt)
	p.sendKeyReads(ctx, err == nil)
	if err != nil {
		return err
	}
	return p.maintainRecord(ctx, before.source, record)
}

// completeLossRequests applies a poll of the record that found no commit to the requests of RequestLossOutcome.
func (w *Watcher) completeLossRequests(record Record, err error, polledAt time.Time) {
	w.completeRequests(func(request *outcomeRequest) (Outcome, bool) {
		switch {
		case !request.isLoss || request.requestedAt.After(polledAt):
			return Undecided, false
		case record.State == StateFencing || err != nil && request.hasSeenFence:
			request.hasSeenFence = true
			return Undecided, time.Since(request.requestedAt) > OutcomeTimeout
		case request.hasSeenFence:
			return Aborted, true
		}
		return Unrelated, true
	})
}

// maintainRecord restores a lost record or resolves an expired attempt, and synchronizes the index and the shared scripts.
// source must have been read before record.
func (p *recordPoller) maintainRecord(ctx context.Context, source sourceStatus, record Record) (err error) {
	state := p.copyState()
	if state.mayRestoreRecord(time.Now()) {
		p.log.Warn("restoring the migration record")
		if _, err = p.store.compareAndSet(ctx, record, newCommittedRecord(state.epoch, state.fence), 0); err == nil || errors.Is(err, ErrChanged) {
			err = nil
			p.SendHeartbeat()
		}
	} else if record.Epoch == state.epoch {
		var resolved Record
		if resolved, err = resolveCutover(ctx, p.store, p.source, source, record, false); err == nil && record.State.isFencing() && !resolved.State.isFencing() {
			p.log.Warn("aborted a cutover or rollback whose lease had expired")
			p.SendHeartbeat()
		}
		if err == nil && source.marker != nil && record.GetPhase() == OnSource {
			redisclient.SendSignal(p.wakeSource)
		}
	}
	isOnCluster := getEpochPhase(state.epoch) == OnCluster
	p.scripts.hasSeenUncommitted = p.scripts.hasSeenUncommitted || !isOnCluster
	if isOnCluster && time.Since(p.maintainedAt) < maintenanceInterval {
		return err
	}
	if err = cmp.Or(p.scripts.pushScripts(ctx), p.scripts.pullScripts(ctx), err); isOnCluster {
		p.maintainedAt = time.Now()
		err = cmp.Or(err, p.store.restoreIndex(ctx, p.getEntryKey()))
	}
	return err
}

// persistAbandonedCommit calls persistCommit on behalf of a migrate that crashed right after it committed epoch.
func (w *Watcher) persistAbandonedCommit(ctx context.Context, epoch uint64) {
	if redisclient.Sleep(ctx, maintenanceInterval) != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	status, _ := pollSourceOnce(ctx, w.source, w.store.Identity) // the source may have been shut down
	store := NewStore(w.pollRouter.Config, w.store.Identity)
	defer store.Close()
	var err error
	if marker := status.marker; marker != nil && !marker.Committed && marker.Identity == w.store.Identity {
		err = persistCommit(ctx, store, w.source, newCommittedRecord(epoch, marker.Fence))
	} else if epoch > 1 { // migrate may have crashed before that last step of persistCommit
		err = store.clearWitnesses(ctx)
	}
	if err != nil {
		w.log.Warn("cannot persist the cutover", zap.Error(err))
	}
}
