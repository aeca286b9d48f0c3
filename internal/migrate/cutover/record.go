// Package cutover switches an application between a standalone server, the source, and a cluster, so that the two are
// never both writable.
//
// A record in the cluster is the authority, and changes only by compare-and-set. Its epoch counts the commits: the source
// serves in even epochs, and the cluster in odd ones. The serving side is fenced only after the record says so, and that
// fence is lifted only after the record has been aborted, or after a later commit has returned to that side.
//
// An ACL fence revokes the permissions of the source's users. A lease fence relies on the proxies, each of which uses a
// side only while it holds a lease; proxystate.go has their rules.
package cutover

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

const (
	// aclFormat is the version of a record or marker of a first cutover with the ACL fence, which every release follows.
	// epochFormat is the version of all others.
	aclFormat   = 1
	epochFormat = 2
	// ProbeKey is the key of trial commands on either side. It is never written.
	ProbeKey = recordstore.MigrationPrefix + "probe"

	// ReplicaTimeout bounds each wait for the cluster's replicas to acknowledge writes.
	ReplicaTimeout = 500 * time.Millisecond
)

// Identity distinguishes the migration of one application from others into the same cluster.
type Identity struct {
	Source     string `json:"source"`
	KeyMapping string `json:"naming"`
}

// NewIdentity returns the identity of the migration from the address source under keyMapping, which may be nil.
func NewIdentity(source string, keyMapping *slots.Naming) Identity {
	identity := Identity{Source: strings.ToLower(source), KeyMapping: "none"}
	if keyMapping.Namespace() != "" {
		identity.KeyMapping = "namespace " + keyMapping.Namespace()
	} else if keyMapping != nil {
		identity.KeyMapping = fmt.Sprintf("rules %q", keyMapping.Rules())
	}
	return identity
}

// ID returns a short hash of the identity, for use in key and connection names.
func (i Identity) ID() string {
	sum := sha256.Sum256([]byte(i.Source + "\n" + i.KeyMapping))
	return fmt.Sprintf("%x", sum[:8])
}

// Key returns the key that holds the migration's record.
func (i Identity) Key() string { return recordstore.MigrationPrefix + "{" + i.ID() + "}" }

// State is the stage that a migration has reached. The zero value means that there is no record.
type State string

// The states of a record.
const (
	StateCopying   State = "copying"
	StateFencing   State = "fencing"
	StateCommitted State = "committed"
	StateAborted   State = "aborted"
	// A rollback starts from StateCommitted, and returns to it if it is aborted.
	StateRollbackCopying State = "rollback-copying"
	StateRollbackFencing State = "rollback-fencing"
	StateRolledBack      State = "rolled-back"
)

// isFencing reports whether an attempt in either direction is in progress.
func (s State) isFencing() bool { return s == StateFencing || s == StateRollbackFencing }

// isClaimed reports whether a run of migrate has claimed the record, and has not committed or aborted it.
func (s State) isClaimed() bool {
	return s == StateCopying || s == StateRollbackCopying || s.isFencing()
}

// Record is the state of a migration as it was last read or written. Its JSON form is a storage format.
type Record struct {
	Version int `json:"version"`
	Identity
	State State `json:"state"`
	// Epoch is the number of commits. In aclFormat it is not stored, because State implies it.
	Epoch uint64 `json:"epoch,omitempty"`
	// Fence is the kind of the source's fence, from StateFencing until that fence may be lifted.
	Fence FenceKind `json:"fence,omitempty"`
	// Owner identifies the only run of migrate that may write to the side that does not serve.
	Owner string `json:"owner,omitempty"`
	// Attempt identifies the cutover attempt in progress.
	Attempt string `json:"attempt,omitempty"`
	// LeaseUntil is the deadline for that attempt to commit, in Unix milliseconds on the clock of the record's node.
	LeaseUntil int64 `json:"lease_until,omitempty"`

	text     string // the stored JSON
	nodeTime int64  // the clock of the record's node when text was read or written
}

// GetPhase returns the side that holds the data.
func (r Record) GetPhase() Phase { return getEpochPhase(r.Epoch) }

func getEpochPhase(epoch uint64) Phase {
	if epoch%2 == 1 {
		return OnCluster
	}
	return OnSource
}

// getLeaseAttempt returns the attempt whose fence the proxies must enforce, or "".
func (r Record) getLeaseAttempt() string {
	if r.State == StateRollbackFencing || r.State == StateFencing && r.Fence == FenceLease {
		return r.Attempt
	}
	return ""
}

// newCommittedRecord returns the record that the commit of epoch writes. fence is the kind of the source's fence.
func newCommittedRecord(epoch uint64, fence FenceKind) Record {
	if getEpochPhase(epoch) == OnSource {
		return Record{State: StateRolledBack, Epoch: epoch}
	}
	return Record{State: StateCommitted, Epoch: epoch, Fence: fence}
}

// buildAborted returns the record that ends the copy or attempt of r without a commit. owner may be empty.
func (r Record) buildAborted(owner string) Record {
	if r.GetPhase() == OnCluster {
		return Record{State: StateCommitted, Epoch: r.Epoch, Fence: r.Fence, Owner: owner}
	}
	return Record{State: StateAborted, Epoch: r.Epoch, Owner: owner}
}

// encodeRecord returns the JSON of record, in the oldest format that can express it.
//
// That includes the claim of a first rollback. A proxy of the earlier release that serves from the cluster replaces any record that
// it can read with a committed one, and so ends a rollback that it would not follow. Fence.Arm waits for longer than that takes,
// after it has stored a marker that keeps further such proxies from serving.
func encodeRecord(record Record, identity Identity) string {
	record.Version, record.Identity = epochFormat, identity
	if record.Fence == FenceACL && (record.Epoch == 0 || record.Epoch == 1 && !record.State.isFencing()) {
		record.Version, record.Epoch = aclFormat, 0
	}
	text, _ := json.Marshal(record)
	return string(text)
}

// Errors of a migration.
var (
	ErrChanged   = errors.New("the migration record has changed, or its lease has expired")
	ErrCommitted = errors.New("the migration has been committed: the cluster holds the data now, and there is no way back other than `migrate --rollback`")
	// ErrNotCommitted refuses a rollback.
	ErrNotCommitted = errors.New("there is nothing to roll back: the source holds the data")
)

// Store reads and writes the record and the shared scripts of one migration in the cluster. Reads may run concurrently,
// but not during a write of the record, whose connection must be idle when it waits for replicas.
type Store struct {
	Identity Identity

	router  *redisclient.Router
	records recordstore.Store
}

// NewStore returns the store of the migration with identity in the cluster that config describes.
func NewStore(config redisclient.Config, identity Identity) *Store {
	router := &redisclient.Router{Config: config}
	return &Store{Identity: identity, router: router, records: recordstore.Store{Router: router, Key: identity.Key()}}
}

// Close closes the connections.
func (s *Store) Close() { s.router.CloseIdle() }

// runCommand runs an idempotent command on the owner of the record's slot.
func (s *Store) runCommand(ctx context.Context, command ...string) ([]byte, error) {
	return s.router.DoIdempotent(ctx, s.records.Key, command...)
}

// decodeRecord parses the result of a recordstore call. A conflict is not an error, because value is then current.
func (s *Store) decodeRecord(value recordstore.Value, err error) (Record, error) {
	if err != nil && !errors.Is(err, recordstore.ErrConflict) {
		return Record{}, fmt.Errorf("the migration record: %w", err)
	}
	record := Record{text: value.Text, nodeTime: value.NodeTime}
	if value.Text != "" && (json.Unmarshal([]byte(value.Text), &record) != nil || !isKnownFormat(record.Version)) {
		return Record{}, fmt.Errorf("the key %s does not hold a record of format %d or %d; a newer Slotwise may have written it", s.records.Key, aclFormat, epochFormat)
	}
	if record.Version == aclFormat && (record.State == StateCommitted || record.State == StateRollbackCopying) {
		record.Epoch = 1
	}
	return record, nil
}

func isKnownFormat(version int) bool {
	return version == aclFormat || version == epochFormat
}

// Read returns the current record.
func (s *Store) Read(ctx context.Context) (Record, error) { return s.decodeRecord(s.records.Read(ctx)) }

// compareAndSet replaces expected with next, unless deadline (on the node's clock, or 0 for none) has passed. On a
// conflict it returns the current record and ErrChanged. It waits for replicas, but ignores their failure because the
// write cannot be undone.
func (s *Store) compareAndSet(ctx context.Context, expected, next Record, deadline int64) (Record, error) {
	text := encodeRecord(next, s.Identity)
	record, err := s.decodeRecord(s.records.CompareAndSet(ctx, expected.text, text, deadline))
	if err != nil {
		return expected, err
	}
	if record.text != text {
		return record, ErrChanged
	}
	_ = s.router.WaitForReplicas(ctx, ReplicaTimeout)
	return record, nil
}

// Claim makes owner the run that copies to the cluster, replacing any other. current is the record that the caller last
// read.
func (s *Store) Claim(ctx context.Context, current Record, owner string) (Record, error) {
	switch {
	case current.GetPhase() == OnCluster:
		return current, ErrCommitted
	case current.State.isFencing():
		return current, ErrChanged
	}
	return s.compareAndSet(ctx, current, Record{State: StateCopying, Epoch: current.Epoch, Owner: owner}, 0)
}

// ClaimRollback is Claim for a run that copies to the source.
func (s *Store) ClaimRollback(ctx context.Context, current Record, owner string) (Record, error) {
	switch {
	case current.GetPhase() == OnSource:
		return current, ErrNotCommitted
	case current.State.isFencing():
		return current, ErrChanged
	}
	return s.compareAndSet(ctx, current, Record{State: StateRollbackCopying, Epoch: current.Epoch, Fence: current.Fence, Owner: owner}, 0)
}

// DeleteMigration deletes the record, which must still equal claimed, and the roster. It then removes the migration's
// missing keys from the index, and deletes an index that lists nothing else. No proxy may follow the migration.
func (s *Store) DeleteMigration(ctx context.Context, claimed Record) error {
	reply, err := s.runCommand(ctx, buildReplaceCommand(s.records.Key, claimed.text, "", 0)...)
	if err != nil {
		return err
	} else if resp.Int(reply) != 1 {
		return ErrChanged
	}
	entryKeys, err := listEntryKeys(ctx, s.router, s.getRosterKey())
	if err != nil {
		return err
	}
	if _, err := s.runCommand(ctx, append([]string{"DEL", s.getRosterKey()}, entryKeys...)...); err != nil {
		return err
	}
	const indexKey = recordstore.MigrationIndexKey
	keys, err := ListIndexKeys(ctx, s.router)
	if err != nil {
		return err
	}
	const removeScript = `for _, key in ipairs(ARGV) do redis.call('SREM', KEYS[1], key) end
if redis.call('SCARD', KEYS[1]) == 1 then redis.call('SREM', KEYS[1], KEYS[1]) end`
	command := []string{"EVAL", removeScript, "1", indexKey}
	for _, key := range keys {
		if !strings.HasPrefix(key, s.records.Key) {
			continue
		}
		if keyCount, err := s.runCommand(ctx, "EXISTS", key); err != nil {
			return err
		} else if resp.Int(keyCount) == 0 {
			command = append(command, key)
		}
	}
	_, err = s.router.DoIdempotent(ctx, indexKey, command...)
	return err
}
