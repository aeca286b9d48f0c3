package namespaces

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/markers"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// store reads and writes the record, and writes back the entries that the cluster loses. resolveRecord is safe for
// concurrent use.
type store struct {
	router *redisclient.Router
	// cache is the latest record that was read or written, or nil.
	cache atomic.Pointer[Record]
	// stored is what the latest successful read found, without the entries of cache.
	stored Record
	// writeDenial is the error of the latest denied write. No other is sent before nextWriteAt.
	writeDenial error
	nextWriteAt time.Time
}

// needsMarker reports whether err, the error of an update, means that only a marker can register the namespace name.
func (s *store) needsMarker(name string, err error) bool {
	_, isStored := s.stored.FindEntry(name)
	return name != "" && !isStored && redisclient.IsDenied(err)
}

// resolveRecord decodes text, the content of the record's key, and adds the entries that have been lost from it. If
// text cannot be decoded, the result has only those entries, and is returned with the error.
func (s *store) resolveRecord(text string) (Record, error) {
	stored, err := decodeRecord(text)
	if cached := s.cache.Load(); cached != nil {
		stored = stored.restoreFrom(*cached)
	}
	return stored, err
}

// updateRecord replaces the record with the result of edit by compare-and-set, so edit may be called again. It writes
// only if the entries change. A corrupt record has no entries.
func (s *store) updateRecord(ctx context.Context, edit func(Record) (Record, error)) (result Record, wasWritten bool, err error) {
	records := newRecordStore(s.router)
	for range recordstore.MaxAttempts {
		value, err := records.Read(ctx)
		if err != nil {
			return Record{}, false, fmt.Errorf("read the record of namespaces: %w", err)
		}
		stored, err := decodeRecord(value.Text)
		if errors.Is(err, errNewerFormat) {
			return Record{}, false, err
		}
		current, _ := s.resolveRecord(value.Text)
		s.cache.Store(&current)
		s.stored = stored
		next, err := edit(current)
		if err != nil || next.hasSameEntries(stored) {
			return current, false, err
		} else if time.Now().Before(s.nextWriteAt) {
			return current, false, s.writeDenial
		}
		if next.Generation++; next.Created == 0 {
			next.Created = time.Now().UnixMilli()
		}
		if _, err = records.CompareAndSet(ctx, value.Text, next.encodeJSON(), 0); err == nil {
			s.cache.Store(&next)
			return next, true, nil
		} else if !errors.Is(err, recordstore.ErrConflict) {
			if err = fmt.Errorf("write the record of namespaces: %w", err); redisclient.IsDenied(err) {
				s.writeDenial, s.nextWriteAt = err, time.Now().Add(recordstore.DeniedInterval)
			}
			return current, false, err
		}
	}
	return Record{}, false, fmt.Errorf("the record of namespaces changed during each of %d attempts to write it", recordstore.MaxAttempts)
}

// Read returns the stored record, with an entry for each marker.
func Read(ctx context.Context, router *redisclient.Router) (Record, error) {
	ctx, cancel := context.WithTimeout(ctx, recordstore.Timeout)
	defer cancel()
	value, err := newRecordStore(router).Read(ctx)
	if err != nil {
		return Record{}, fmt.Errorf("cannot read the record of namespaces: %w", err)
	}
	record, err := decodeRecord(value.Text)
	if err != nil {
		return Record{}, err
	}
	list, err := listMarkers(ctx, router)
	if err != nil {
		return record, err
	}
	return record.withMarkers(markers.Namespace.ParseList(list)), nil
}

func newRecordStore(router *redisclient.Router) recordstore.Store {
	return recordstore.Store{Router: router, Key: recordstore.NamespacesKey, MaxBytes: MaxRecordBytes}
}
