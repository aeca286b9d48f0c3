package namespaces

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/markers"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// Register records the valid namespace name with databases, and returns once its keys are protected.
func Register(ctx context.Context, config redisclient.Config, name string, databases []int) error {
	s := store{router: &redisclient.Router{Config: config}}
	defer s.router.CloseIdle()
	added := Entry{Name: name, Added: time.Now().UnixMilli(), Databases: databases}
	for range recordstore.MaxAttempts {
		_, wasWritten, err := s.updateRecord(ctx, func(r Record) (Record, error) { return r.withEntry(added) })
		if s.needsMarker(name, err) {
			wasWritten = false // a flush cannot delete a marker
			if err = markers.Namespace.LoadOnPrimaries(ctx, s.router, name); err == nil {
				err = redisclient.Sleep(ctx, confirmationDelay)
			}
		} else if err == nil && wasWritten {
			err = redisclient.Sleep(ctx, confirmationDelay)
		}
		if err != nil {
			return fmt.Errorf("register the namespace %s: %w", name, err)
		} else if !wasWritten {
			return nil
		}
	}
	return fmt.Errorf("register the namespace %s: its entry was deleted after each of %d attempts", name, recordstore.MaxAttempts)
}

// Add serves slotwise namespaces add.
func Add(ctx context.Context, config redisclient.Config, name string, out io.Writer) error {
	err := Register(ctx, config, name, nil)
	if err == nil {
		_, err = fmt.Fprintf(out, "The namespace %s is registered.\n", name)
	}
	return err
}

// Remove serves slotwise namespaces remove. It deletes no keys, and fails if a proxy registers the namespace again.
func Remove(ctx context.Context, config redisclient.Config, name string, out io.Writer) error {
	s := store{router: &redisclient.Router{Config: config}}
	defer s.router.CloseIdle()
	hasEntry, hasMarker, err := s.findRegistration(ctx, name)
	if err == nil && !hasEntry && !hasMarker {
		return fmt.Errorf("the namespace %s is not registered; slotwise status lists those that are", name)
	}
	if err == nil && hasEntry {
		_, _, err = s.updateRecord(ctx, func(r Record) (Record, error) { return r.withoutEntry(name), nil })
	}
	delay := recordstore.PropagationDelay
	if err == nil && hasMarker {
		delay, err = delay+markerRetention, deleteMarker(ctx, s.router, name)
	}
	if err == nil {
		err = redisclient.Sleep(ctx, delay)
	}
	if err == nil {
		hasEntry, hasMarker, err = s.findRegistration(ctx, name)
	}
	if err == nil && (hasEntry || hasMarker) {
		return fmt.Errorf("a running proxy has registered the namespace %s again; stop its proxies first", name)
	}
	if err == nil {
		_, err = fmt.Fprintf(out, "The namespace %s is no longer registered. Its keys remain, and FLUSHDB through a proxy without a namespace deletes them.\n", name)
	}
	return err
}

// findRegistration reports how the namespace name is registered.
func (s *store) findRegistration(ctx context.Context, name string) (hasEntry, hasMarker bool, err error) {
	record, _, err := s.updateRecord(ctx, func(r Record) (Record, error) { return r, nil })
	if err != nil {
		return false, false, err
	}
	list, err := listMarkers(ctx, s.router)
	_, hasEntry = record.FindEntry(name)
	return hasEntry, slices.Contains(markers.Namespace.ParseList(list), name), err
}
