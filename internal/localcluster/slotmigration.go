package localcluster

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/slots"
)

const (
	migrateBatchSize = 500
	migrateTimeoutMS = "20000"
)

// SlotMigration is a key-by-key slot migration that is in progress.
type SlotMigration struct {
	Slot     slots.Slot
	From, To *Node
	cluster  *Cluster
}

// BeginSlotMigration marks slot as migrating from its owner to another primary. No key has moved when it returns.
func (c *Cluster) BeginSlotMigration(ctx context.Context, slot slots.Slot, to *Node) (*SlotMigration, error) {
	from, err := c.Owner(ctx, slot)
	if err != nil {
		return nil, err
	}
	number := strconv.Itoa(int(slot))
	if err := to.runCommand(ctx, "CLUSTER", "SETSLOT", number, "IMPORTING", from.ID()); err != nil {
		return nil, err
	}
	if err := from.runCommand(ctx, "CLUSTER", "SETSLOT", number, "MIGRATING", to.ID()); err != nil {
		return nil, err
	}
	return &SlotMigration{Slot: slot, From: from, To: to, cluster: c}, nil
}

// MigrateKeys migrates the named keys, skipping those that the source lacks.
func (m *SlotMigration) MigrateKeys(ctx context.Context, keys ...string) error {
	command := []string{"MIGRATE", m.To.options.Host, strconv.Itoa(m.To.Port()), "", "0", migrateTimeoutMS}
	if password := m.cluster.options.Password; password != "" {
		command = append(command, "AUTH", password)
	}
	return m.From.runCommand(ctx, slices.Concat(command, []string{"KEYS"}, keys)...)
}

// MigrateBatch migrates up to limit keys and returns how many it found.
func (m *SlotMigration) MigrateBatch(ctx context.Context, limit int) (int, error) {
	keys, err := m.From.Client().ClusterGetKeysInSlot(ctx, int(m.Slot), limit).Result()
	if err != nil || len(keys) == 0 {
		return 0, err
	}
	return len(keys), m.MigrateKeys(ctx, keys...)
}

// Finish migrates the remaining keys, assigns the slot to m.To and waits for the cluster to converge.
func (m *SlotMigration) Finish(ctx context.Context) error {
	for {
		moved, err := m.MigrateBatch(ctx, migrateBatchSize)
		if err != nil {
			return err
		}
		if moved == 0 {
			break
		}
	}
	// The target goes first, or the two would redirect to each other.
	err := runOnNodes(ctx, []*Node{m.To, m.From}, "CLUSTER", "SETSLOT", strconv.Itoa(int(m.Slot)), "NODE", m.To.ID())
	if err != nil {
		return err
	}
	return m.cluster.waitForOwner(ctx, m.Slot, m.To)
}

// MigrateSlot runs a complete key-by-key migration of slot to another primary.
func (c *Cluster) MigrateSlot(ctx context.Context, slot slots.Slot, to *Node) error {
	move, err := c.BeginSlotMigration(ctx, slot, to)
	if err != nil {
		return err
	}
	return move.Finish(ctx)
}

// SupportsAtomicMigration reports whether the servers have atomic slot migration.
func (c *Cluster) SupportsAtomicMigration() bool {
	return c.Version().AtLeast(Redis, 8, 4) || c.Version().AtLeast(Valkey, 9, 0)
}

// MigrateSlotAtomically moves slot to another primary by atomic slot migration and waits for the cluster to converge.
func (c *Cluster) MigrateSlotAtomically(ctx context.Context, slot slots.Slot, to *Node) error {
	if !c.SupportsAtomicMigration() {
		return fmt.Errorf("%s has no atomic slot migration", c.Version())
	}
	from, err := c.Owner(ctx, slot)
	if err != nil {
		return err
	}
	number := strconv.Itoa(int(slot))
	if c.Version().Kind == Valkey {
		err = from.runCommand(ctx, "CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", number, number, "NODE", to.ID())
	} else {
		err = to.runCommand(ctx, "CLUSTER", "MIGRATION", "IMPORT", number, number)
	}
	if err != nil {
		return err
	}
	return c.waitForOwner(ctx, slot, to)
}

func (c *Cluster) waitForOwner(ctx context.Context, slot slots.Slot, owner *Node) error {
	err := waitUntil(ctx, "a slot migration", func() error {
		view, err := owner.fetchView(ctx)
		if err == nil && !owner.ownsSlot(view, slot) {
			return fmt.Errorf("%s does not own slot %d", owner, slot)
		}
		return err
	})
	if err != nil {
		return err
	}
	return c.WaitForConvergence(ctx)
}
