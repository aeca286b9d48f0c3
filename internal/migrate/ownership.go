package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
)

// Only one run writes at a time, without relying on clocks. Before a connection to the cluster writes, it sets a client
// name that identifies its run, and then checks that the run owns the record. A run that claims the record kills the
// connections of all other runs. A suspended run therefore finds its old connections closed and its new ones rejected.

var (
	errReplaced = errors.New("another migrate has taken over this migration")
	errStopped  = errors.New("the migration was aborted, or its record was lost; run migrate again to continue")
)

func (m *migration) getClientNamePrefix() string {
	return "slotwise-migrate-" + m.store.Identity.ID() + "-"
}

// claimRecord makes this run the only one that writes, and kills the connections of other runs on every node.
func (m *migration) claimRecord(ctx context.Context) (err error) {
	if err := m.store.AddToIndex(ctx, m.copiedKeys.listSetKeys()...); err != nil {
		return err
	}
	for {
		if m.record, err = m.store.Claim(ctx, m.record, m.owner); !errors.Is(err, cutover.ErrChanged) {
			break
		}
		if m.record, err = cutover.WaitUntilResolved(ctx, m.store, m.Source, false); err != nil {
			break
		}
	}
	if err != nil {
		return err
	}
	for i, pair := range m.allPairs {
		m.requireOwnership(pair.target, i)
	}
	// This connects to each primary, where OnConnect kills the connections of other runs.
	if m.targetRunIDs, err = m.readPrimaryRunIDs(ctx); err != nil {
		return err
	}
	// A replica may be a former and future primary, but it may also be down, so errors are ignored.
	for _, member := range m.target.ListMembers() {
		memberContext, cancel := context.WithTimeout(ctx, time.Second)
		if conn, err := m.Cluster.Endpoint(member.Address, member.ServerName).Dial(memberContext); err == nil {
			_ = m.killStaleConnections(memberContext, conn, func(string) bool { return false })
			conn.Close()
		}
		cancel()
	}
	return nil
}

// requireOwnership makes target's connections fail unless this run owns the record. routerIndex distinguishes the run's
// routers in client names.
func (m *migration) requireOwnership(target *redisclient.Router, routerIndex int) {
	namePrefix := fmt.Sprintf("%s%s-%d-", m.getClientNamePrefix(), m.owner, routerIndex)
	generation := time.Now().UnixNano()
	wasConnected := map[string]bool{} // by node ID
	target.CloseIdle()
	target.OnConnect = func(ctx context.Context, conn *redisclient.Conn) error {
		generation++
		name := fmt.Sprint(namePrefix, generation)
		if _, err := conn.Do(ctx, "CLIENT", "SETNAME", name); err != nil {
			return err
		}
		if err := m.checkOwner(ctx); err != nil {
			return err
		}
		nodeID, err := conn.Do(ctx, "CLUSTER", "MYID")
		if redisclient.IsDenied(err) {
			nodeID = []byte(conn.GetAddress())
		} else if err != nil {
			return err
		}
		if wasConnected[string(nodeID)] {
			m.hasLostConnection.Store(true)
		}
		wasConnected[string(nodeID)] = true
		// An earlier connection of this router may still hold writes that the node has not read.
		return m.killStaleConnections(ctx, conn, func(other string) bool { return other != name && strings.HasPrefix(other, namePrefix) })
	}
}

// killStaleConnections kills, on conn's node, the connections of other runs and those of this run whose client name
// satisfies isStale.
func (m *migration) killStaleConnections(ctx context.Context, conn *redisclient.Conn, isStale func(name string) bool) error {
	clients, err := conn.ListClients(ctx)
	for _, client := range clients {
		suffix, sameMigration := strings.CutPrefix(client["name"], m.getClientNamePrefix())
		if sameMigration && (!strings.HasPrefix(suffix, m.owner) || isStale(client["name"])) {
			if _, err := conn.Do(ctx, "CLIENT", "KILL", "ID", client["id"]); err != nil {
				return err
			}
		}
	}
	return err
}

// checkOwner returns errReplaced or errStopped if this run no longer owns the record.
func (m *migration) checkOwner(ctx context.Context) error {
	switch record, err := m.store.Read(ctx); {
	case err != nil || record.Owner == m.owner:
		return err
	case record.Owner != "" || record.State == cutover.StateCommitted && !m.isRollback():
		return errReplaced
	case record.State == cutover.StateCommitted:
		return fmt.Errorf("%w; a proxy of an earlier release aborts a rollback too", errStopped)
	}
	return errStopped
}

// explainRecordChange returns err, with the result of checkOwner if another process has changed the record.
func (m *migration) explainRecordChange(ctx context.Context, err error) error {
	if errors.Is(err, cutover.ErrChanged) && !errors.Is(err, cutover.ErrAborted) {
		return errors.Join(err, m.checkOwner(ctx))
	}
	return err
}

// readPrimaryRunIDs returns the sorted run IDs of the primaries. While the result stays the same, no write that they
// acknowledged has been lost.
func (m *migration) readPrimaryRunIDs(ctx context.Context) (string, error) {
	_, _ = m.target.RefreshShards(ctx) // after a failure, ForEachPrimary tries again
	var runIDs []string
	err := m.target.ForEachPrimary(ctx, func(conn *redisclient.Conn) error {
		info, err := conn.ReadInfo(ctx, "server")
		if err == nil {
			runIDs = append(runIDs, info.Get("run_id"))
		}
		return err
	})
	slices.Sort(runIDs)
	return strings.Join(slices.Compact(runIDs), " "), err
}

// checkCluster fails if this run may no longer write, and requests a full pass after a failover or restart.
func (m *migration) checkCluster(ctx context.Context) error {
	if err := m.checkForFailover(ctx); err != nil {
		return err
	}
	defer func() { m.clusterCheckedAt = time.Now() }()
	if m.isRollback() {
		return m.checkRollback(ctx)
	}
	if err := m.checkOwner(ctx); err != nil {
		return err
	}
	runIDs, err := m.readPrimaryRunIDs(ctx)
	if err == nil && runIDs != m.targetRunIDs {
		m.targetRunIDs = runIDs
		m.changes.requestFullPass("the cluster's primaries have changed")
	}
	return err
}
