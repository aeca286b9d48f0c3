package scripts

import "time"

// This file tracks which of a Registry's scripts the cluster's script store has, and applies that store's flushes.

// Tier is a part of the script store. Each has its own limits, so a script never displaces one of another tier. The
// values are a storage format.
type Tier uint8

// The tiers. A script moves only to a higher one.
const (
	NoTier        Tier = iota
	TierEvaluated      // sent with EVAL
	TierReused         // sent with EVAL, and used again
	TierLoaded         // sent with SCRIPT LOAD
)

// maxRevealWait bounds the wait of ListLoaded for RevealRestored.
const maxRevealWait = 5 * time.Second

// processStart is the origin of entry.registeredAt, which therefore follows the monotonic clock.
var processStart = time.Now()

func (e *entry) setRegisteredAt(at time.Time) { e.registeredAt.Store(int64(at.Sub(processStart))) }

func (e *entry) getRegisteredAt() time.Time {
	return processStart.Add(time.Duration(e.registeredAt.Load()))
}

// getDueTier returns the tier in which the store should have the script. The caller holds Registry.mutex.
func (e *entry) getDueTier() Tier {
	switch {
	case e.origin == loaded:
		return TierLoaded
	case e.origin == evaluated && e.used.Load():
		return max(e.requestedTier, TierReused)
	}
	return e.requestedTier
}

// StoreItem is a script body with the tier in which it belongs.
type StoreItem struct {
	Variant
	Tier         Tier
	RegisteredAt time.Time
}

// NewMarker returns the marker of the script with sha: an empty script whose presence in a node's cache says that a proxy
// must not run that script without knowing its body. Its text is a storage format.
func NewMarker(sha string) Variant { return newVariant([]byte("-- slotwise marker 1 " + sha)) }

// ListCacheEntries returns what a node's script cache needs for proxies that know only the SHA of s: its marker, if the
// original could be routed wrongly or give a partial result, and then the original.
func (s *Script) ListCacheEntries() []Variant {
	if s.keyMapping == nil && (s.needsHooks || s.NeedsValidation() || s.KeyProgram != nil) {
		return []Variant{NewMarker(string(s.Original.SHA)), s.Original}
	}
	return []Variant{s.Original}
}

// HasKeyMapping reports whether only the wrapped variants of scripts may run.
func (r *Registry) HasKeyMapping() bool { return r.keyMapping != nil }

// iterateEntries is an iter.Seq of the entries, highest origin first. The caller holds r.mutex, and may remove the
// current entry.
func (r *Registry) iterateEntries(yield func(*entry) bool) {
	for source := preloaded; source >= evaluated; source-- {
		for element := r.queues[source].entries.Front(); element != nil; {
			e := getEntry(element)
			if element = element.Next(); !yield(e) {
				return
			}
		}
	}
}

// GetStoredTier returns the tier in which the store is known to have s, and whether s is registered. It does not
// allocate, lock or count as a use of s.
func (r *Registry) GetStoredTier(s *Script) (tier Tier, isRegistered bool) {
	if e := r.index.findBySHA(s.Original.SHA); e != nil {
		return Tier(e.storedTier.Load()), true
	}
	return NoTier, false
}

// RequestTier makes ListUnstored return the script with sha, if it is registered, while the store lacks it in tier.
func (r *Registry) RequestTier(sha []byte, tier Tier) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if e := r.index.findBySHA(sha); e != nil {
		e.requestedTier = max(e.requestedTier, tier)
		r.mayHaveUnstored.Store(true)
	}
}

// GetRequestedTier returns the highest tier in which the script with sha has been requested or stored.
func (r *Registry) GetRequestedTier(sha []byte) Tier {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if e := r.index.findBySHA(sha); e != nil {
		return e.requestedTier
	}
	return NoTier
}

// MarkStored records that the store has the script with sha in tier or a higher one.
func (r *Registry) MarkStored(sha []byte, tier Tier) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if e := r.index.findBySHA(sha); e != nil {
		e.requestedTier = max(e.requestedTier, tier)
		e.storedTier.Store(max(e.storedTier.Load(), uint32(tier)))
	}
}

// ForgetStored undoes every MarkStored, because the store may have lost scripts.
func (r *Registry) ForgetStored() {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for e := range r.iterateEntries {
		e.storedTier.Store(uint32(NoTier))
	}
	r.mayHaveUnstored.Store(true)
}

// ListUnstored returns at most maxCount scripts that the store is not known to have in their tier, loaded ones first.
func (r *Registry) ListUnstored(maxCount int) (items []StoreItem) {
	if !r.mayHaveUnstored.Swap(false) {
		return nil
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for e := range r.iterateEntries {
		if tier := e.getDueTier(); tier > Tier(e.storedTier.Load()) {
			r.mayHaveUnstored.Store(true)
			if items = append(items, StoreItem{e.script.Original, tier, e.getRegisteredAt()}); len(items) == maxCount {
				break
			}
		}
	}
	return items
}

// RegisterFetched registers s, which the store had in tier at foundAt, unless a flush after flushStamp has been applied
// since. It never blocks on disk I/O.
func (r *Registry) RegisterFetched(s *Script, tier Tier, foundAt time.Time, flushStamp int64) {
	source := evaluated
	if tier == TierLoaded {
		source = loaded
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if flushStamp != r.flushStamp || r.index.findBySHA(s.Original.SHA) != nil {
		return
	}
	if e, added := r.admitScript(s, source); added {
		e.setRegisteredAt(foundAt)
		e.requestedTier = tier
		e.storedTier.Store(uint32(tier))
		r.state.scheduleChange(formatFileName(s, source), s)
	}
}

// GetFlushStamp returns the last flushStamp that FlushBefore was given, possibly in an earlier process, or 0.
func (r *Registry) GetFlushStamp() int64 {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.flushStamp
}

// FlushBefore removes from memory and the state directory the scripts that were last registered until cutoff, except
// preloaded ones, and returns their SHAs. The others become due for the store again. flushStamp identifies the flush of
// the store, or is 0 if that was not flushed. It blocks on disk I/O.
func (r *Registry) FlushBefore(cutoff time.Time, flushStamp int64) (removedSHAs []string, err error) {
	r.diskMutex.Lock()
	defer r.diskMutex.Unlock()
	keptNames := map[string]bool{}
	r.mutex.Lock()
	for e := range r.iterateEntries {
		e.storedTier.Store(uint32(NoTier))
		switch isFlushed := !e.getRegisteredAt().After(cutoff); {
		case e.origin == preloaded && isFlushed:
			e.requestedTier = NoTier
		case e.origin == preloaded:
		case isFlushed:
			removedSHAs = append(removedSHAs, string(e.script.Original.SHA))
			r.removeEntry(e)
		default:
			e.requestedTier = max(e.requestedTier, TierEvaluated)
			keptNames[formatFileName(e.script, e.origin)] = true
		}
	}
	if flushStamp != 0 {
		r.flushStamp = flushStamp
	}
	r.mayHaveUnstored.Store(true)
	r.state.dropPending(keptNames)
	r.mutex.Unlock()
	return removedSHAs, r.state.applyFlush(keptNames, flushStamp)
}

// HideRestored makes FindBySHA find nothing until RevealRestored, if the state directory had scripts: those may have
// been flushed while no proxy used the directory. It must precede concurrent use of r.
func (r *Registry) HideRestored() {
	r.revealed = make(chan struct{})
	r.isHidden.Store(r.queues[loaded].sizeBytes+r.queues[evaluated].sizeBytes > 0)
}

// RevealRestored ends HideRestored. It is idempotent.
func (r *Registry) RevealRestored() {
	if r.isHidden.Load() && r.isHidden.Swap(false) {
		close(r.revealed)
	}
}
