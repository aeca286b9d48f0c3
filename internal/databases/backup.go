package databases

import (
	"context"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/markers"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// BackupKey is the set of the names of the databases' markers. It outlasts a FUNCTION FLUSH, and a copy of the cluster's
// keys includes it. Markers in turn outlast a FLUSHALL and eviction, and proxies restore each from the other. It is in the
// slot of the record of namespaces, with which it is read.
const BackupKey = recordstore.MigrationPrefix + "databases-v1:{" + recordstore.NamespacesKey + "}"

// ParseBackup returns the databases in a reply to SMEMBERS BackupKey. An error reply has none.
func ParseBackup(reply []byte) (databases []int) {
	for _, member := range resp.Elements(reply) {
		if database, isMarker := markers.Database.ParseName(string(resp.Text(member))); isMarker {
			databases = append(databases, database)
		}
	}
	return databases
}

// readNodeMarkers returns the databases that have a marker on the node of conn, or in BackupKey if the node has that.
func readNodeMarkers(ctx context.Context, conn *redisclient.Conn) ([]int, error) {
	backup, err := conn.Do(ctx, "SMEMBERS", BackupKey)
	if err != nil && !redisclient.IsServerError(err) {
		return nil, err
	}
	list, err := conn.Do(ctx, markers.ListCommand...)
	return append(ParseBackup(backup), markers.Database.ParseList(list)...), err
}

// ReadMarked returns the databases that have a marker on any primary that owns slots, or in BackupKey, in ascending order.
func ReadMarked(ctx context.Context, router *redisclient.Router) (databases []int, err error) {
	err = router.ForEachPrimary(ctx, func(conn *redisclient.Conn) error {
		found, err := readNodeMarkers(ctx, conn)
		databases = append(databases, found...)
		return err
	})
	slices.Sort(databases)
	return slices.Compact(databases), err
}

// SyncMarkers records the markers in list, a node's reply to FUNCTION LIST, and in BackupKey. It then adds each known marker
// to whichever of them lacks it. Only one goroutine may call it.
func (r *Registry) SyncMarkers(ctx context.Context, router *redisclient.Router, list []byte) error {
	listed := markers.Database.ParseList(list)
	if r.RecordMarkers(listed...); r == nil || r.hasReadBackup && len(r.ListMarked()) == 0 {
		return nil
	}
	backupErr := r.syncBackup(ctx, router)
	for _, database := range r.ListMarked() {
		if !slices.Contains(listed, database) {
			if err := markers.Database.LoadOnPrimaries(ctx, router, database); err != nil {
				return err
			}
		}
	}
	return backupErr
}

func (r *Registry) syncBackup(ctx context.Context, router *redisclient.Router) error {
	if time.Now().Before(r.nextBackupSyncAt) {
		return nil
	}
	reply, err := router.DoIdempotent(ctx, BackupKey, "SMEMBERS", BackupKey)
	stored := ParseBackup(reply)
	r.RecordMarkers(stored...)
	r.hasReadBackup = r.hasReadBackup || err == nil || redisclient.IsDenied(err)
	if marked := r.ListMarked(); err == nil && len(marked) > len(stored) {
		command := []string{"SADD", BackupKey}
		for _, database := range marked {
			command = append(command, markers.Database.FormatName(database))
		}
		_, err = router.DoIdempotent(ctx, BackupKey, command...)
	}
	if redisclient.IsDenied(err) {
		r.nextBackupSyncAt = time.Now().Add(recordstore.DeniedInterval)
	}
	return err
}
