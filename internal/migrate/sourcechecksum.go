package migrate

import (
	"context"
	"encoding/json"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/values"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	sourceChecksumFormat = 1
	sourceChecksumSuffix = ":checksum"
	// oldServerExpiryError exceeds the milliseconds by which two reads of an expiry time differ before Redis 7.0.
	oldServerExpiryError = 20
)

// sourceChecksum summarizes the data of a source whose lease fence does not stop direct clients, so that a rollback detects their
// writes. Its JSON form is a storage format.
type sourceChecksum struct {
	Version int `json:"version"`
	// Epoch is the epoch of the cluster in which it was computed.
	Epoch uint64 `json:"epoch"`
	// Groups have disjoint ranges, in ascending order.
	Groups []expiryGroup `json:"groups"`
}

// expiryGroup covers the keys whose expiry times, in Unix milliseconds or values.NoExpiry, are from Earliest to Latest.
type expiryGroup struct {
	Earliest int64 `json:"earliest"`
	Latest   int64 `json:"latest"`
	// Count is the number of those keys, and Sum the sum of their hashes.
	Count int64  `json:"count"`
	Sum   uint64 `json:"sum,string"`
}

func (g *expiryGroup) addGroup(other expiryGroup) {
	if g.Count == 0 {
		*g = other
	} else {
		*g = expiryGroup{min(g.Earliest, other.Earliest), max(g.Latest, other.Latest), g.Count + other.Count, g.Sum + other.Sum}
	}
}

// getExpiryError returns the milliseconds by which two reads of an expiry time on the source can differ.
func (m *migration) getExpiryError() int64 {
	if m.chain.sourceFeatures.PredatesRedis7 {
		return oldServerExpiryError
	}
	return 0
}

// hashSource calls visit with a group of one for each key of the source and, unless other applications share them, each library.
// The calls do not overlap.
func (m *migration) hashSource(ctx context.Context, visit func(expiryGroup)) error {
	if _, isShared := m.Source.Databases.GetIndex(); !isShared {
		libraries, err := listLibraries(ctx, m.source)
		if err != nil {
			return err
		}
		for _, l := range libraries {
			visit(expiryGroup{values.NoExpiry, values.NoExpiry, 1, xxhash.Sum64String(l.code)})
		}
	}
	var mutex sync.Mutex
	hashKeys := func(w *worker, ctx context.Context, database int, names [][]byte) error {
		source := values.Server{Runner: w.source, Features: w.chain.sourceFeatures}
		digests, err := values.ComputeDigests(ctx, source, names)
		if err != nil {
			return err
		}
		expiries, err := source.ReadExpiryTimes(ctx, names) // second, so that a key that expires meanwhile counts as absent
		if err != nil {
			return err
		}
		mutex.Lock()
		defer mutex.Unlock()
		for i, expiry := range expiries {
			if expiry != values.NoSuchKey {
				visit(expiryGroup{expiry, expiry, 1, xxhash.Sum64(fmt.Appendf(nil, "%d %d %s", database, digests[i], names[i]))})
			}
		}
		return nil
	}
	_, err := m.scanSource(ctx, "Hashing the source", func(database int, names [][]byte) error { return m.runRound(ctx, database, names, hashKeys) })
	return err
}

// runOnSourceChecksum runs command on the source, with the key of the checksum as its first argument.
func (m *migration) runOnSourceChecksum(ctx context.Context, command string, arguments ...string) ([]byte, error) {
	database, _ := m.Source.Databases.GetIndex()
	if err := m.source.SelectDatabase(ctx, database); err != nil {
		return nil, err
	}
	return m.source.Do(ctx, append([]string{command, m.store.Identity.Key() + sourceChecksumSuffix}, arguments...)...)
}

// storeSourceChecksum stores the checksum of a source that m.record has under a lease fence. A failure is a warning.
func (m *migration) storeSourceChecksum(ctx context.Context) {
	if m.record.Fence != cutover.FenceLease {
		return
	}
	// A group is compared exactly until its first key expires. Each spans TTLs that differ by a factor of at most two.
	var groupsByTTL [65]expiryGroup
	startedAt := time.Now().UnixMilli()
	err := m.hashSource(ctx, func(key expiryGroup) {
		index := 0
		if key.Earliest != values.NoExpiry {
			index = bits.Len64(uint64(max(key.Earliest-startedAt, 1)))
		}
		groupsByTTL[index].addGroup(key)
	})
	checksum := sourceChecksum{Version: sourceChecksumFormat, Epoch: m.record.Epoch}
	for _, group := range groupsByTTL {
		switch last := len(checksum.Groups) - 1; {
		case group.Count == 0:
		case last >= 0 && group.Earliest-checksum.Groups[last].Latest <= 2*m.getExpiryError():
			checksum.Groups[last].addGroup(group)
		default:
			checksum.Groups = append(checksum.Groups, group)
		}
	}
	if err == nil {
		text, _ := json.Marshal(checksum) // it has only numbers
		_, err = m.runOnSourceChecksum(ctx, "SET", string(text))
	}
	if err != nil {
		fmt.Fprintf(m.Out, "Warning: the source's checksum is not stored, so a rollback cannot detect the writes of clients that bypass the proxies: %v.\n", err)
	}
}

// checkSourceChecksum refuses a rollback if the source has changed since storeSourceChecksum, other than by expiry.
func (m *migration) checkSourceChecksum(ctx context.Context) error {
	record, err := m.store.Read(ctx)
	if err != nil || record.Fence != cutover.FenceLease {
		return err
	}
	reply, err := m.runOnSourceChecksum(ctx, "GET")
	if err != nil {
		return fmt.Errorf("cannot use the source: %w", err)
	}
	var stored sourceChecksum
	if json.Unmarshal(resp.Text(reply), &stored) != nil || stored.Version != sourceChecksumFormat || stored.Epoch != record.Epoch {
		m.getGate().PrintNote("the source has no checksum, so any writes of clients that bypass the proxies are discarded.")
		return nil
	}
	current, hasChanged := make([]expiryGroup, len(stored.Groups)), false
	if err := m.hashSource(ctx, func(key expiryGroup) {
		if index := slices.IndexFunc(stored.Groups, func(g expiryGroup) bool {
			return max(g.Earliest-key.Earliest, key.Earliest-g.Latest) <= m.getExpiryError()
		}); index >= 0 {
			current[index].addGroup(key)
		} else {
			hasChanged = true
		}
	}); err != nil {
		return err
	}
	for i, group := range stored.Groups {
		mayHaveExpired := group.Earliest != values.NoExpiry && time.Until(time.UnixMilli(group.Earliest)) < values.MinComparedTTL
		hasChanged = hasChanged || current[i].Sum != group.Sum && (!mayHaveExpired || current[i].Count >= group.Count)
	}
	if !hasChanged {
		return nil
	}
	return m.refuseSourceKeys(ctx, "has changed since the cutover, which its lease fence does not prevent")
}

// deleteSourceChecksum must precede the first write of a rollback to the source's data.
func (m *migration) deleteSourceChecksum(ctx context.Context) error {
	_, err := m.runOnSourceChecksum(ctx, "DEL")
	return err
}
