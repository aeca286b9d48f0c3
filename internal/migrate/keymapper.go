package migrate

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/keyrules"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
)

// keyMapper translates the source's key names to the names under which the cluster stores them.
type keyMapper struct {
	keyMapping *slots.Naming
	// rules is the latest state of the cluster's key rules, or nil under a namespace.
	rules atomic.Pointer[keyrules.State]
	// registered is false until this run registers its own rules. Until then, rules is the state of a proxy without
	// rules, which can validate only the keys that keep their names.
	registered bool
	// nativeDatabases has the source's databases above 0 that the cluster has natively.
	nativeDatabases map[int]bool
	// stopWatching ends the goroutines of the last watchRules, and waits for them.
	stopWatching func()
}

// mapKey returns the stored name of the key name in database, or why the cluster cannot store that key.
func (k *keyMapper) mapKey(database int, name []byte) ([]byte, error) {
	base, err := k.mapBaseName(database, name)
	switch {
	case err != nil || k.keyMapping.Namespace() != "":
		return base, err
	case slots.HasDatabasePrefix(name):
		return nil, fmt.Errorf("the source has a key %.100q, and that name is reserved for emulated databases", name)
	case database == 0:
		return base, nil
	}
	if err := checkDatabaseIndex(database); err != nil {
		return nil, err
	}
	return slots.AppendDatabaseKey(nil, base, database), nil
}

// unmapKey is the inverse of mapKey. ok is false for a name that mapKey cannot produce.
func (k *keyMapper) unmapKey(storedName []byte) (name []byte, database int, ok bool) {
	if k.keyMapping.Namespace() != "" {
		return k.keyMapping.ClientName(storedName)
	}
	base, database := slots.CutDatabasePrefix(storedName)
	name, _, ok = k.keyMapping.ClientName(base)
	return name, database, ok
}

// mapBaseName is mapKey without the database prefix.
func (k *keyMapper) mapBaseName(database int, name []byte) ([]byte, error) {
	prefix, err := k.keyMapping.AppendPrefix(nil, name, database)
	if err != nil {
		return nil, err
	}
	if rules := k.rules.Load(); rules != nil && (k.registered || len(prefix) == 0) {
		if string(name) == recordstore.KeyRulesKey {
			return nil, fmt.Errorf("the source has a key %s, and that name is reserved", name)
		}
		if errorText, wait := rules.CheckKey(name); errorText != "" {
			return nil, fmt.Errorf("with the same settings as a proxy: %s", strings.TrimPrefix(errorText, "ERR "))
		} else if wait {
			return nil, fmt.Errorf("the key rule for %.100q is no longer in force; see slotwise rules list", name)
		}
	}
	if len(prefix) == 0 {
		return name, nil
	}
	return append(prefix, name...), nil
}

// watchRules follows the cluster's key rules as a proxy with keyMapping (which may be nil) would, and returns once the
// rules of keyMapping are active.
func (k *keyMapper) watchRules(ctx context.Context, config redisclient.Config, keyMapping *slots.Naming) error {
	k.stopWatching()
	k.rules.Store(nil)
	k.registered = keyMapping != nil
	controlPlane := cluster.New(cluster.Options{Config: config})
	poller := controlPlane.NewRecordPoller(config)
	ruleWatcher := keyrules.NewWatcher(keyrules.Options{Poller: poller, KeyMapping: keyMapping})
	ruleWatcher.Subscribe(k.rules.Store)
	watchContext, cancel := context.WithCancel(ctx)
	var tasks sync.WaitGroup
	tasks.Go(func() { controlPlane.Run(watchContext) })
	tasks.Go(func() { poller.Run(watchContext) })
	k.stopWatching = func() { cancel(); tasks.Wait() }

	const recordTimeout = 30 * time.Second
	for startedAt := time.Now(); ; {
		hasState := k.rules.Load() != nil
		err := ruleWatcher.Ready()
		if err == nil {
			return nil
		}
		// Ready may lag one State behind, so an error counts only if it persists after Sync.
		if hasState && !errors.Is(err, keyrules.ErrRegistering) {
			synced := make(chan struct{})
			ruleWatcher.Sync(func() { close(synced) })
			<-synced
			if err = ruleWatcher.Ready(); err == nil || !errors.Is(err, keyrules.ErrRegistering) {
				return err
			}
		}
		if sleepErr := redisclient.Sleep(ctx, 5*time.Millisecond); sleepErr != nil || !hasState && time.Since(startedAt) > recordTimeout {
			return errors.Join(fmt.Errorf("the record of key rules: %w", err), sleepErr)
		}
	}
}

// registerRules activates this run's key rules, and checks that the cluster's other rules do not map any key
// differently.
func (m *migration) registerRules(ctx context.Context) error {
	if len(m.KeyMapping.Rules()) == 0 {
		return nil
	}
	if err := m.keyMapper.watchRules(ctx, m.Cluster, m.KeyMapping); err != nil {
		return err
	}
	if m.keyMapper.rules.Load().MatchesRecord() {
		return nil
	}
	return m.checkNames(ctx)
}
