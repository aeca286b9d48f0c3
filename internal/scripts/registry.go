package scripts

import (
	"cmp"
	"container/list"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/slots"
)

// Options configure a Registry.
type Options struct {
	// MaxBytes limits the memory for scripts, including wrapped bodies and analysis. Zero means 64 MiB.
	MaxBytes int64
	// StateDir is the directory in which scripts persist across restarts. Empty disables persistence.
	StateDir string
	// KeyMapping is the proxy's key mapping, or nil. The content of StateDir does not depend on it.
	KeyMapping *slots.Naming
	// Log receives warnings about StateDir. It may be nil.
	Log *zap.Logger
}

// Stats is a snapshot of a Registry's counters.
type Stats struct {
	Count     int
	Bytes     int64
	Evictions uint64
}

// origin is how a script was registered: by EVAL, SCRIPT LOAD or Preload. Lower origins are evicted first, and a script
// is never evicted for one of a lower origin.
type origin int

const (
	evaluated origin = iota
	loaded
	preloaded
	originCount
)

// entry is a registered script. Registry.mutex guards origin, element and sizeBytes.
type entry struct {
	script *Script
	// used is set by a lookup, and cleared when evictOne skips the entry.
	used atomic.Bool
	// registeredAt is when a client last sent the body, or the script store last had it, as a duration since processStart.
	registeredAt atomic.Int64
	// storedTier is the Tier in which the script store is known to have the script.
	storedTier atomic.Uint32
	// requestedTier is the lowest Tier in which it belongs there. Registry.mutex guards it.
	requestedTier Tier
	origin        origin
	element       *list.Element
	// sizeBytes is what the entry adds to the size of its queue.
	sizeBytes int64
}

// markUsed sets e.used and returns e.script, or nil if e is nil. Storing the flag only when it changes keeps the cache
// line shared between workers.
func (r *Registry) markUsed(e *entry) *Script {
	if e == nil {
		return nil
	}
	if !e.used.Load() {
		e.used.Store(true)
		r.mayHaveUnstored.Store(true)
	}
	return e.script
}

// evictionQueue holds the entries of one origin, with the next candidate for eviction first.
type evictionQueue struct {
	entries   list.List
	sizeBytes int64
}

// Registry is a size-limited cache of the scripts that the proxy has seen. It is safe for concurrent use.
type Registry struct {
	index      entryIndex
	maxBytes   int64
	keyMapping *slots.Naming
	state      *stateDirectory // nil without Options.StateDir

	// diskMutex is held from deciding on a file change until it is applied, so that no save completes after the flush
	// that should have removed the file. Lock it before mutex.
	diskMutex sync.Mutex
	mutex     sync.Mutex // never held during I/O
	queues    [originCount]evictionQueue
	evictions uint64
	// flushStamp identifies the latest flush of the script store that has been applied, or is 0.
	flushStamp int64

	// mayHaveUnstored is false if ListUnstored has nothing to return.
	mayHaveUnstored atomic.Bool
	// isHidden is set from HideRestored until RevealRestored, which closes revealed.
	isHidden atomic.Bool
	revealed chan struct{}
}

// NewRegistry returns a registry with the scripts that are saved in options.StateDir.
func NewRegistry(options Options) (*Registry, error) {
	maxBytes := cmp.Or(options.MaxBytes, 64<<20)
	r := &Registry{index: newEntryIndex(maxBytes / scriptOverhead), maxBytes: maxBytes, keyMapping: options.KeyMapping}
	if options.StateDir == "" {
		return r, nil
	}
	if err := r.restoreState(options.StateDir, cmp.Or(options.Log, zap.NewNop())); err != nil {
		return nil, fmt.Errorf("open the state directory: %w", err)
	}
	return r, nil
}

// Close completes pending writes to the state directory. It is idempotent.
func (r *Registry) Close() error {
	if r.state == nil {
		return nil
	}
	return r.state.close()
}

// FindBySHA returns the script with sha, in any letter case, or nil. It neither allocates nor locks. A preloaded script has
// several SHAs, so send servers the SHA of a Variant, not the requested one.
func (r *Registry) FindBySHA(sha []byte) *Script {
	if r.isHidden.Load() {
		return nil
	}
	return r.markUsed(r.index.findBySHA(sha))
}

// FindByBody returns the script with body, or nil. It does not allocate, lock or compute a SHA.
func (r *Registry) FindByBody(body []byte) *Script {
	return r.markUsed(r.index.findByBody(body))
}

// Prepare copies, hashes and analyses body in linear time, without registering the script. Under a key mapping, even a
// body larger than MaxAnalyzedBytes is tokenized in full.
func (r *Registry) Prepare(body []byte) *Script { return Prepare(body, r.keyMapping) }

// RegisterEvaluated registers s, which a server ran from EVAL, unless that would require evicting a loaded script. It
// never blocks on disk I/O. If s is registered already, it only records the time, without locking or allocating.
func (r *Registry) RegisterEvaluated(s *Script) {
	if e := r.index.findBySHA(s.Original.SHA); e != nil {
		e.registeredAt.Store(int64(time.Since(processStart)))
		return
	}
	s = s.GetRegisteredVariant() // another variant may need no validation, although later calls do
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if _, added := r.admitScript(s, evaluated); added {
		r.state.scheduleChange(formatFileName(s, evaluated), s)
	}
}

// RegisterLoaded registers s, which a server accepted from SCRIPT LOAD, and returns once s is durable in the state
// directory. If only saving fails, s is still registered.
func (r *Registry) RegisterLoaded(s *Script) error {
	r.diskMutex.Lock()
	defer r.diskMutex.Unlock()
	r.mutex.Lock()
	e, _ := r.admitScript(s, loaded)
	r.mutex.Unlock()
	if e == nil {
		return r.newTooLargeError(s)
	}
	return r.state.saveLoaded(s)
}

func (r *Registry) newTooLargeError(s *Script) error {
	return fmt.Errorf("the script needs %d bytes and does not fit the script registry, whose limit is %d bytes",
		s.sizeBytes, r.maxBytes)
}

// Flush removes all scripts but the preloaded ones from memory and the state directory. It blocks on disk I/O.
func (r *Registry) Flush() error {
	_, err := r.FlushBefore(time.Now(), 0)
	return err
}

// ListLoaded returns the scripts from SCRIPT LOAD and the preloaded ones. It blocks while they are hidden.
func (r *Registry) ListLoaded() []*Script { return r.listScripts(preloaded, loaded) }

// ListAll is like ListLoaded, and includes the scripts from EVAL, which come first.
func (r *Registry) ListAll() []*Script { return r.listScripts(evaluated, loaded, preloaded) }

func (r *Registry) listScripts(sources ...origin) []*Script {
	if r.isHidden.Load() {
		select {
		case <-r.revealed:
		case <-time.After(maxRevealWait):
		}
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	var scripts []*Script
	for _, source := range sources {
		for element := r.queues[source].entries.Front(); element != nil; element = element.Next() {
			scripts = append(scripts, getEntry(element).script)
		}
	}
	return scripts
}

// Stats returns the registry's current size and its eviction count.
func (r *Registry) Stats() Stats {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	stats := Stats{Bytes: r.sumBytesFrom(evaluated), Evictions: r.evictions}
	for source := range originCount {
		stats.Count += r.queues[source].entries.Len()
	}
	return stats
}

// admitScript registers s, evicting other scripts if necessary, or promotes s if its current origin is lower than
// source. e is nil if s does not fit.
func (r *Registry) admitScript(s *Script, source origin) (e *entry, added bool) {
	if source == loaded {
		r.mayHaveUnstored.Store(true)
	}
	e = r.index.findByBody(s.Original.Body)
	if e != nil {
		e.setRegisteredAt(time.Now())
		if e.origin < source {
			r.dequeueEntry(e)
			if e.origin == evaluated {
				r.state.scheduleChange(formatFileName(e.script, evaluated), nil)
			}
			r.enqueueEntry(e, source)
		}
		return e, false
	}
	sizeBytes := s.getTotalBytes()
	if r.sumBytesFrom(min(source+1, preloaded))+sizeBytes > r.maxBytes {
		return nil, false
	}
	for r.sumBytesFrom(evaluated)+sizeBytes > r.maxBytes {
		r.evictOne()
	}
	e = &entry{script: s}
	e.setRegisteredAt(time.Now())
	r.enqueueEntry(e, source)
	r.index.addEntry(e)
	return e, true
}

// evictOne removes one entry of the lowest origin that has any, by the second-chance algorithm: the oldest entry that
// has not been used since it was last skipped.
func (r *Registry) evictOne() {
	entries := &r.queues[evaluated].entries
	if entries.Len() == 0 {
		entries = &r.queues[loaded].entries
	}
	// At most one pass, because workers may set the used flags again concurrently.
	for range entries.Len() {
		if !getEntry(entries.Front()).used.Swap(false) {
			break
		}
		entries.MoveToBack(entries.Front())
	}
	e := getEntry(entries.Front())
	r.removeEntry(e)
	r.state.scheduleChange(formatFileName(e.script, e.origin), nil)
	r.evictions++
}

// sumBytesFrom returns the total size of the scripts whose origin is lowest or higher.
func (r *Registry) sumBytesFrom(lowest origin) (total int64) {
	for source := lowest; source < originCount; source++ {
		total += r.queues[source].sizeBytes
	}
	return total
}

func (r *Registry) removeEntry(e *entry) {
	r.dequeueEntry(e)
	r.index.removeEntry(e)
}

func (r *Registry) enqueueEntry(e *entry, source origin) {
	e.origin, e.sizeBytes = source, e.script.getTotalBytes()
	e.element = r.queues[source].entries.PushBack(e)
	r.queues[source].sizeBytes += e.sizeBytes
}

func (r *Registry) dequeueEntry(e *entry) {
	r.queues[e.origin].entries.Remove(e.element)
	r.queues[e.origin].sizeBytes -= e.sizeBytes
}

func getEntry(element *list.Element) *entry {
	e, _ := element.Value.(*entry)
	return e
}
