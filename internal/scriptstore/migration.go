package scriptstore

import (
	"context"
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

// A migration collects its source's scripts in a Hash of its own. That only grows, so it needs no permissions beyond a
// migration's, and proxies of every release can use it. The store imports it once.

const (
	// MigrationSuffix follows the key of a migration's record in the name of its Hash.
	MigrationSuffix = ":scripts"
	// MaxMigrationScripts limits the bodies that a migration's Hash takes without a request.
	MaxMigrationScripts = 4096
	// MaxMigrationBytes limits their total size.
	MaxMigrationBytes = 32 << 20
)

// AppendBody adds body to a migration's hash. The limits apply unless a proxy has requested the body.
func (h Hash) AppendBody(ctx context.Context, body []byte, isRequested bool) error {
	maxCount, maxBytes := MaxMigrationScripts, MaxMigrationBytes
	if isRequested {
		maxCount, maxBytes = math.MaxInt, math.MaxInt
	}
	_, err := h.Router.DoIdempotent(ctx, h.Key, "EVAL", updateScript, "1", h.Key, "append", scripts.SHA(body), string(body),
		strconv.Itoa(maxCount), strconv.Itoa(maxBytes))
	return err
}

// ReadRevision returns the revision of a migration's hash, which is empty if that does not exist, and whether the store
// has imported or flushed that revision.
func (h Hash) ReadRevision(ctx context.Context) (revision string, isImported bool, err error) {
	var values [2]string
	batch := redisclient.Batch{Idempotent: true}
	batch.AddCommand(h.Key, "HGET", h.Key, "bytes")
	batch.AddCommand(h.Key, "HGET", h.Key, "imported")
	err = h.Router.Run(ctx, &batch, func(index int, reply []byte) error {
		values[index] = parseValue(reply)
		return redisclient.ParseError(reply)
	})
	return values[0], values[0] != "" && values[0] == values[1], err
}

// VisitBodies calls visit for each body in h that isSelected accepts and that matches its SHA.
func (h Hash) VisitBodies(ctx context.Context, isSelected func(sha string) bool, visit func(sha string, body []byte) error) error {
	shas, err := h.ListSHAs(ctx)
	if err != nil {
		return err
	}
	for _, sha := range shas {
		if !isSelected(sha) {
			continue
		}
		body, err := h.readBody(ctx, sha)
		if err == nil {
			err = visit(sha, body)
		}
		if err != nil && !errors.Is(err, errCorrupt) {
			return err
		}
	}
	return nil
}

// readIndex returns the members of the index of reserved keys.
func (s *Store) readIndex(ctx context.Context) ([]string, error) {
	reply, err := Hash{Router: s.hash.Router, Key: recordstore.MigrationIndexKey}.runCommand(ctx, "SMEMBERS")
	return redisclient.ParseStrings(reply), err
}

// retireMigrationHashes marks the current revision of each migration's hash as imported, after calling importHash for it.
func (s *Store) retireMigrationHashes(ctx context.Context, importHash func(Hash) error) error {
	keys, err := s.readIndex(ctx)
	if err != nil {
		return err
	}
	for _, key := range keys {
		if !strings.HasSuffix(key, "}"+MigrationSuffix) {
			continue
		}
		h := Hash{Router: s.hash.Router, Key: key}
		revision, isImported, err := h.ReadRevision(ctx)
		if err == nil && revision != "" && !isImported {
			if err = importHash(h); err == nil {
				_, err = h.runCommand(ctx, "HSET", "imported", revision)
			}
		}
		if err != nil && !redisclient.HasCode(err, "OOM") {
			return err
		}
	}
	return nil
}

// importMigrations copies the scripts of the cluster's migrations into the store. After a timeout, the next call resumes.
func (s *Store) importMigrations(ctx context.Context) error {
	return s.retireMigrationHashes(ctx, func(h Hash) error {
		storedSHAs, err := s.hash.ListSHAs(ctx)
		if err != nil {
			return err
		}
		isAbsent := func(sha string) bool {
			_, isStored := slices.BinarySearch(storedSHAs, sha)
			return !isStored
		}
		return h.VisitBodies(ctx, isAbsent, func(sha string, body []byte) error {
			item := scripts.StoreItem{SHA: []byte(sha), Body: body, Tier: scripts.TierLoaded, RegisteredAt: time.Now()}
			_, err := s.putItems(ctx, []scripts.StoreItem{item}, obeyMaxMemory)
			return err
		})
	})
}
