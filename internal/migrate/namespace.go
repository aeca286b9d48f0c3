package migrate

import (
	"context"
	"maps"
	"slices"

	"github.com/slotwise/slotwise/internal/namespaces"
)

// registerNamespace records the migration's namespace, if it has one, with the databases of the source.
func (m *migration) registerNamespace(ctx context.Context) error {
	if m.KeyMapping.Namespace() == "" {
		return nil
	}
	keyCounts, _, err := m.countSourceKeys(ctx)
	if err != nil {
		return err
	}
	return namespaces.Register(ctx, m.Cluster, m.KeyMapping.Namespace(), slices.Collect(maps.Keys(keyCounts)))
}
