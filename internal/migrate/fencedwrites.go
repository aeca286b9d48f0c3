package migrate

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/migrate/values"
)

// maxFencedWrites bounds each list of a fencedWrites.
const maxFencedWrites = 1000

var causeClusterWriters = gate.RegisterCause("cluster-writers",
	"Something that does not follow the rollback writes to the application's keys in the cluster. Its later writes would not reach the source.",
	"Stop it, or connect it through a proxy with the same --source. Without a namespace, the keys of other applications in the cluster count too.")

// clientKey identifies a key as clients do.
type clientKey struct {
	database int
	name     string
}

func (k clientKey) String() string { return fmt.Sprintf("%.100q in database %d", k.name, k.database) }

// fencedWrites collects the writes to the application's keys in the cluster while all proxies that follow a rollback hold
// their clients. It is safe for concurrent use.
type fencedWrites struct {
	mutex       sync.Mutex
	isRecording bool
	findings    []gate.Finding
	// deletedKeys may also have expired or moved to another node.
	deletedKeys []clientKey
}

// recordWrite records that the replicated command commandName has changed the key name in database.
func (f *fencedWrites) recordWrite(commandName string, database int, name []byte) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	switch {
	case !f.isRecording, commandName == "restore-asking", commandName == "hdel": // a slot migration, or the expiry of fields
	case commandName == "del", commandName == "unlink":
		if len(f.deletedKeys) < maxFencedWrites {
			f.deletedKeys = append(f.deletedKeys, clientKey{database, string(name)})
		}
	case len(f.findings) < maxFencedWrites:
		f.findings = append(f.findings, causeClusterWriters.NewFinding("%s changed %s", commandName, clientKey{database, string(name)}))
	}
}

// takeWrites returns and clears what has been recorded, and starts or stops recording.
func (f *fencedWrites) takeWrites(keepRecording bool) (findings []gate.Finding, deletedKeys []clientKey) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	findings, deletedKeys = f.findings, f.deletedKeys
	f.isRecording, f.findings, f.deletedKeys = keepRecording, nil, nil
	return findings, deletedKeys
}

// checkFencedWrites refuses the rollback if a client has written to the cluster since recording began. It must precede the
// copy of those changes, because the source's expiry times tell deletions from expiries.
func (m *migration) checkFencedWrites(ctx context.Context) error {
	findings, deletedKeys := m.fencedWrites.takeWrites(true)
	for _, key := range deletedKeys {
		if err := m.runRound(ctx, key.database, [][]byte{[]byte(key.name)}, func(w *worker, ctx context.Context, database int, names [][]byte) error {
			deleted, err := w.findDeletedKeys(ctx, database, names)
			if len(deleted) > 0 {
				findings = append(findings, causeClusterWriters.NewFinding("%s was deleted", key))
			}
			return err
		}); err != nil {
			return err
		}
	}
	return m.getGate().Enforce(findings...)
}

// findDeletedKeys returns those of names that the origin lacks, and that the destination has and does not expire soon.
func (w *worker) findDeletedKeys(ctx context.Context, database int, names [][]byte) (deleted [][]byte, err error) {
	r := w.getRoute(database)
	keys, err := w.findMissingKeys(ctx, r, names)
	if err != nil {
		return nil, err
	}
	minExpiry := time.Now().Add(values.MinComparedTTL).UnixMilli()
	expiries, err := w.readExpiries(ctx, r.destination, listDestinationNames(keys))
	if err != nil {
		return nil, err
	}
	for i, key := range keys {
		if expiries[i] == values.NoExpiry || expiries[i] > minExpiry {
			deleted = append(deleted, key.name)
		}
	}
	return deleted, nil
}
