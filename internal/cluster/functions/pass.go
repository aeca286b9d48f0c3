package functions

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// propagationDelay lets a change that is being applied node by node finish before its differences are acted on.
	propagationDelay = 200 * time.Millisecond
	// lockTimeout bounds a pass's wait for changeLock.
	lockTimeout = 500 * time.Millisecond
	// copyRetention is how long an entry stays in Reconciler.copiedAt.
	copyRetention = 10 * time.Minute
)

// runPass compares the libraries on the primaries of shards, makes the safe copies and records the remaining drift.
func (r *Reconciler) runPass(ctx context.Context, shards []*redisclient.Shard) {
	before, earlier := r.history.latest, r.lastSnapshot
	s := r.observeLibraries(ctx, shards)
	planned, drift := r.history.planCopies(s), s.findDrift()
	var copied []libraryCopy

	if len(planned) > 0 || len(drift) > 0 && !reflect.DeepEqual(drift, r.drift) {
		if len(planned) == 0 || slices.ContainsFunc(planned, func(c libraryCopy) bool { return !c.urgent }) {
			earlier = s
			_ = redisclient.Sleep(ctx, propagationDelay)
		}
		lockContext, cancel := context.WithTimeout(ctx, lockTimeout)
		defer cancel()
		if r.changeLock.Acquire(lockContext, 1) == nil {
			s, copied = r.copyLibraries(ctx, shards, planned)
			r.changeLock.Release(1)
			drift = s.findDrift()
		} else {
			// A worker's change in progress is not drift, and UnlockFunctions requests a new pass.
			drift, earlier = r.drift, r.lastSnapshot
		}
	}
	if ctx.Err() == nil {
		r.lastSnapshot, r.conflicts = s, s.findConflicts(drift, earlier)
		r.recordPass(s, drift, append(copied, detectCopies(before, s)...))
	}
}

// observeLibraries reads a snapshot of the primaries of shards and adds it to the history.
func (r *Reconciler) observeLibraries(ctx context.Context, shards []*redisclient.Shard) snapshot {
	s := r.nodes.readSnapshot(ctx, shards, r.history.latest, r.versions)
	r.history.addSnapshot(s)
	return s
}

// copyLibraries makes the planned copies that a second snapshot confirms, so that each holder is read after its target.
// It reverts any copy that a third snapshot shows to have raced with a removal. It returns the last snapshot, and the
// completed copies unless any was reverted.
func (r *Reconciler) copyLibraries(ctx context.Context, shards []*redisclient.Shard, planned []libraryCopy) (snapshot, []libraryCopy) {
	s := r.observeLibraries(ctx, shards)
	confirmed := slices.DeleteFunc(r.history.planCopies(s), func(c libraryCopy) bool {
		return !slices.ContainsFunc(planned, func(p libraryCopy) bool {
			return p.name == c.name && p.library.digest == c.library.digest &&
				p.target.ID == c.target.ID && p.target.runID == c.target.runID && p.target.flushes == c.target.flushes
		})
	})
	if len(confirmed) == 0 {
		return s, nil
	}
	// Once started, a copy is verified even if the proxy is shutting down.
	ctx = context.WithoutCancel(ctx)
	copied := r.transferLibraries(ctx, s, confirmed)
	s = r.observeLibraries(ctx, shards)
	if slices.ContainsFunc(copied, func(c libraryCopy) bool { return r.history.latest[c.target.ID].flushes != c.target.flushes }) {
		// A flush raced with the copy. The holders will show whether it applies to every primary.
		_ = redisclient.Sleep(ctx, propagationDelay)
		s = r.observeLibraries(ctx, shards)
	}
	raced := slices.DeleteFunc(slices.Clone(copied), func(c libraryCopy) bool { return !r.history.mustRevertCopy(c, s) })
	if len(raced) == 0 {
		return s, copied
	}
	const message = "reverted the copy of a function library that was being deleted"
	r.sendPerCopy(ctx, raced, message, func(p redis.Pipeliner, c libraryCopy) redis.Cmder {
		return p.FunctionDelete(ctx, c.name)
	})
	return r.observeLibraries(ctx, shards), nil
}

// transferLibraries makes copies, which are sorted by name, from the holders in s, and returns those that succeeded. It
// holds a bounded batch of code at a time.
func (r *Reconciler) transferLibraries(ctx context.Context, s snapshot, copies []libraryCopy) (succeeded []libraryCopy) {
	readers := map[string]*libraryReader{}
	for len(copies) > 0 {
		var batch []libraryCopy
		codeByName, batchSize := map[string]string{}, 0
		for ; len(copies) > 0 && batchSize < r.nodes.Memory.GetMaxPayloadSize()/2; copies = copies[1:] {
			c := copies[0]
			if _, isRead := codeByName[c.name]; !isRead {
				holder := s.getDistribution(c.name).holders[0].Node
				if readers[holder.ID] == nil {
					readers[holder.ID] = &libraryReader{nodes: r.nodes, node: holder}
					defer readers[holder.ID].closeConn()
				}
				entry, err := readers[holder.ID].readLibrary(ctx, c.name)
				if err != nil && r.drift == nil {
					r.log.Warn("cannot reconcile function libraries", zap.String("library", c.name), zap.Error(err))
				}
				if err != nil && !errors.Is(err, redisclient.ErrFrameTooLarge) {
					copies = nil // the next pass chooses another holder if this one has failed
					break
				}
				if codeByName[c.name] = ""; entry != nil && computeDigest(entry.getCode()) == c.library.digest {
					codeByName[c.name] = string(entry.getCode())
				}
				batchSize += len(codeByName[c.name])
			}
			if codeByName[c.name] != "" {
				batch = append(batch, c)
			}
		}
		succeeded = append(succeeded, r.sendPerCopy(ctx, batch, "copied a function library", func(p redis.Pipeliner, c libraryCopy) redis.Cmder {
			return p.FunctionLoad(ctx, codeByName[c.name])
		})...)
	}
	return succeeded
}

// sendPerCopy sends the command that enqueue builds for each of copies to its target. Each target gets one pipeline, so
// that other proxies rarely see it partly updated. The copies that succeeded are logged with message and returned.
func (r *Reconciler) sendPerCopy(ctx context.Context, copies []libraryCopy, message string,
	enqueue func(redis.Pipeliner, libraryCopy) redis.Cmder) (succeeded []libraryCopy) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	indexesByTarget := map[*redisclient.Node][]int{}
	for i, c := range copies {
		indexesByTarget[c.target.Node] = append(indexesByTarget[c.target.Node], i)
	}
	results := make([]redis.Cmder, len(copies))
	var group sync.WaitGroup
	for target, indexes := range indexesByTarget {
		group.Go(func() {
			err := r.nodes.Pool.WithClient(ctx, target.Address, target.ServerName, func(client *redis.Client) error {
				pipeline := client.Pipeline()
				for _, i := range indexes {
					results[i] = enqueue(pipeline, copies[i])
				}
				_, err := pipeline.Exec(ctx)
				return err
			})
			// "Library already exists" and "Library not found" mean that another proxy made the change first.
			if err != nil && !redisclient.HasCode(err, "ERR Library") && r.drift == nil {
				r.log.Warn("cannot reconcile function libraries", zap.Error(err))
			}
		})
	}
	group.Wait()
	for i, c := range copies {
		if results[i].Err() == nil {
			r.log.Info(message, zap.String("library", c.name), zap.String("node", c.target.Address))
			succeeded = append(succeeded, c)
		}
	}
	return succeeded
}

// recordPass logs the changes since the previous pass, and stores drift and copies for Drift and CopiedSince. s is the
// pass's last snapshot.
func (r *Reconciler) recordPass(s snapshot, drift []Drift, copies []libraryCopy) {
	for _, d := range drift {
		if !slices.ContainsFunc(r.drift, func(old Drift) bool { return reflect.DeepEqual(old, d) }) {
			r.log.Warn("function drift", zap.Stringer("detail", d))
		}
	}
	if len(drift) == 0 && len(r.drift) > 0 {
		r.log.Info("function drift is resolved")
	}
	unlistedIndex := slices.IndexFunc(s, func(p primaryState) bool {
		return redisclient.IsDenied(p.err) || errors.Is(p.err, redisclient.ErrFrameTooLarge)
	})
	switch {
	case unlistedIndex < 0 || r.isUnlisted:
	case redisclient.IsDenied(s[unlistedIndex].err):
		r.log.Warn("function libraries are not reconciled; the cluster user needs +function and +info", zap.Error(s[unlistedIndex].err))
	default:
		r.log.Warn("function libraries are not reconciled; they have too many functions", zap.Error(s[unlistedIndex].err))
	}
	r.isUnlisted = unlistedIndex >= 0

	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.drift = drift
	r.anyLoading = slices.ContainsFunc(s, func(p primaryState) bool { return redisclient.HasCode(p.err, "LOADING") })
	maps.DeleteFunc(r.copiedAt, func(_ nodeFunction, copiedAt time.Time) bool { return time.Since(copiedAt) > copyRetention })
	for _, c := range copies {
		for _, function := range c.library.functions {
			r.copiedAt[nodeFunction{c.target.Address, function}] = time.Now()
		}
	}
}
