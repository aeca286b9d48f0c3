package keyrules

import (
	"context"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// openStore reads the topology once, and returns a store for one run of a command. The store outlives ctx, so that an
// interrupted change can be undone. The caller must close its keyspace's idle connections.
func openStore(ctx context.Context, config redisclient.Config) (*store, error) {
	inspection, err := cluster.Inspect(ctx, config)
	if err != nil {
		return nil, err
	}
	return newStore(recordstore.NewRouter(config, func() []*redisclient.Shard { return inspection.Shards }), nil, nil), nil
}

// List prints the live rules of the record to out, in the order in which they apply.
func List(ctx context.Context, config redisclient.Config, out io.Writer) error {
	s, err := openStore(ctx, config)
	if err != nil {
		return err
	}
	defer s.keyspace.CloseIdle()
	text, r, err := s.readRecord(ctx)
	if err != nil {
		return err
	}
	if text != "" && r.Generation == 0 {
		return fmt.Errorf("%w; a proxy with rules, or slotwise rules add, replaces it", errCorrupt)
	}
	if len(r.listLiveEntries()) == 0 {
		_, err = fmt.Fprintln(out, "No key rules are in force.")
		return err
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "STATE\tRULE")
	for _, e := range r.listLiveEntries() {
		fmt.Fprintf(table, "%s\t%s\n", e.Phase, e.Rule)
	}
	return table.Flush()
}

// Change is an operator's request to add or remove one valid rule.
type Change struct {
	Rule   string
	Remove bool
	// MoveKeys renames the keys that the change would hide. Without MoveKeys, any such key fails the change.
	MoveKeys bool
}

// Apply makes the change and prints the result to out. Proxies reject the rule's keys meanwhile. After a failure that
// may have renamed a key, they continue to do so until this change or its opposite succeeds.
func (c Change) Apply(ctx context.Context, config redisclient.Config, out io.Writer) error {
	s, err := openStore(ctx, config)
	if err != nil {
		return err
	}
	defer s.keyspace.CloseIdle()
	r, err := s.refreshRecord(ctx)
	if err != nil {
		return err
	}
	interimPhase, finalPhase, result := adding, active, "in force"
	if c.Remove {
		interimPhase, finalPhase, result = removing, removed, "removed"
	}
	initialEntry := r.findEntry(c.Rule)
	if c.Remove && initialEntry.Phase == "" {
		return fmt.Errorf("key rule '%s' is not on record; see slotwise rules list", c.Rule)
	}
	o := &operation{Change: c, store: s, entry: initialEntry}
	if initialEntry.Phase != finalPhase {
		if err := o.applyChange(ctx, r, interimPhase, finalPhase); err != nil && ctx.Err() != nil {
			return fmt.Errorf("interrupted (slotwise rules list shows the rule's state): %w", err)
		} else if err != nil {
			return err
		}
	}
	report := fmt.Sprintf("Key rule '%s' is %s.\n", c.Rule, result)
	if c.MoveKeys {
		report += fmt.Sprintf("Keys renamed: %d.\n", o.renamedCount.Load())
	}
	_, err = io.WriteString(out, report)
	return err
}
