package migrate

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	// offsetTimeout bounds waitForOffsets on one primary. Without WAIT, a replica reports its offset once per second.
	offsetTimeout      = time.Second + cutover.ReplicaTimeout
	offsetPollInterval = 10 * time.Millisecond
)

// waitForReplicas waits until the cluster's replicas have acknowledged the writes of m and all its workers.
func (m *migration) waitForReplicas(ctx context.Context) error {
	var group errgroup.Group
	for _, pair := range m.allPairs {
		group.Go(func() error { return pair.target.WaitForReplicas(ctx, cutover.ReplicaTimeout) })
	}
	err := group.Wait()
	// WAIT covers only its own connection's writes, and so none of those of a connection that has been lost.
	if err == nil && m.hasLostConnection.Swap(false) {
		err = m.target.ForEachPrimary(ctx, func(conn *redisclient.Conn) error { return waitForOffsets(ctx, conn) })
	}
	if err != nil {
		m.hasLostConnection.Store(true)
	}
	return err
}

// waitForOffsets waits until the online replicas of conn's node have acknowledged all that it has replicated so far.
func waitForOffsets(ctx context.Context, conn *redisclient.Conn) error {
	info, err := conn.ReadInfo(ctx, "replication")
	requiredOffset, deadline := info.Int("master_repl_offset"), time.Now().Add(offsetTimeout)
	for ; err == nil && hasReplicaBelow(info, requiredOffset); info, err = conn.ReadInfo(ctx, "replication") {
		if time.Now().After(deadline) {
			return fmt.Errorf("a replica did not reach the offset %d within %s", requiredOffset, offsetTimeout)
		}
		if err := redisclient.Sleep(ctx, offsetPollInterval); err != nil {
			return err
		}
	}
	return err
}

// hasReplicaBelow reports whether info lists an online replica that has acknowledged less than requiredOffset.
func hasReplicaBelow(info redisclient.Info, requiredOffset int64) bool {
	return slices.ContainsFunc(cutover.ListReplicaOffsets(info), func(offset int64) bool { return offset < requiredOffset })
}

// waitForSourceReplicas waits until the source's online replicas have acknowledged all its writes, if the source permits WAIT.
func (m *migration) waitForSourceReplicas(ctx context.Context) error {
	info, err := m.readSourceInfo(ctx, "replication")
	onlineCount := len(cutover.ListReplicaOffsets(info))
	if onlineCount == 0 {
		return err
	}
	const key = cutover.ProbeKey + ":replicas"
	// WAIT covers the stream up to its connection's last write, so a new write extends it to the writes of closed connections.
	for _, command := range [][]string{{"SET", key, "", "PX", "1"}, {"DEL", key}} {
		if _, err := m.source.Do(ctx, command...); err != nil {
			return err
		}
	}
	reply, err := m.source.Do(ctx, "WAIT", strconv.Itoa(onlineCount), strconv.FormatInt(cutover.ReplicaTimeout.Milliseconds(), 10))
	if redisclient.IsDenied(err) {
		return nil
	} else if err == nil && resp.Int(reply) < int64(onlineCount) {
		return fmt.Errorf("only %d of the source's %d replicas kept up within %s", resp.Int(reply), onlineCount, cutover.ReplicaTimeout)
	}
	return err
}
