package functions

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/slots"
)

// preloader loads the configured libraries once on each primary, until the owners of all slots have them. After that
// they can be replaced or deleted like any other library.
type preloader struct {
	nodes     Nodes
	libraries []scripts.Library
	// loaded is true for the ID of each primary that has the libraries. Only preloadLibraries uses it.
	loaded map[string]bool

	mutex     sync.Mutex
	finished  bool
	rejection error
}

// PreloadStatus reports whether preloading has finished, and any server's rejection of a preloaded library.
func (p *preloader) PreloadStatus() (finished bool, rejection error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.finished || len(p.libraries) == 0, p.rejection
}

// preloadLibraries loads the libraries on each healthy primary of shards that still needs them, and updates the status.
func (p *preloader) preloadLibraries(ctx context.Context, shards []*redisclient.Shard) {
	if finished, _ := p.PreloadStatus(); finished {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	errs := make([]error, len(shards))
	var group sync.WaitGroup
	for i, shard := range shards {
		switch node := shard.Primary; {
		case p.loaded[node.ID]:
		case p.nodes.Health.IsHealthy(node.ID):
			group.Go(func() { errs[i] = p.loadOnNode(ctx, node) })
		default:
			errs[i] = fmt.Errorf("%s is unreachable", node.Address)
		}
	}
	group.Wait()

	var rejection error
	loadedSlotCount := 0
	for i, shard := range shards {
		if p.loaded[shard.Primary.ID] = errs[i] == nil; errs[i] == nil {
			loadedSlotCount += redisclient.CountSlots(shard)
		} else if redisclient.IsRejected(errs[i]) {
			rejection = cmp.Or(rejection, errs[i])
		}
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.finished, p.rejection = loadedSlotCount == slots.Count && rejection == nil, rejection
}

// loadOnNode loads every library on node, and returns the first rejection. It skips code that node already has, since a
// load is a replicated write and makes every other proxy list the libraries again.
func (p *preloader) loadOnNode(ctx context.Context, node *redisclient.Node) error {
	return p.nodes.Pool.WithClient(ctx, node.Address, node.ServerName, func(client *redis.Client) (rejection error) {
		reader := &libraryReader{nodes: p.nodes, node: node}
		defer reader.closeConn()
		for _, l := range p.libraries {
			existing, err := reader.readLibrary(ctx, l.Name)
			if err != nil && !redisclient.IsDenied(err) && !errors.Is(err, redisclient.ErrFrameTooLarge) {
				return err
			}
			code := l.Code
			if existing != nil {
				stored := string(existing.getCode())
				if code = p.keepDatabaseFunctions(stored, code); stored == code {
					continue
				}
			}
			if err := client.FunctionLoadReplace(ctx, code).Err(); redisclient.IsRejected(err) {
				rejection = cmp.Or(rejection, fmt.Errorf("cannot preload library %q: %w", l.Name, err))
			} else if err != nil {
				return err
			}
		}
		return rejection
	})
}

// keepDatabaseFunctions returns the text with which the library code replaces stored. If calls in emulated databases use stored,
// that text serves them too.
func (p *preloader) keepDatabaseFunctions(stored, code string) string {
	if scripts.HasDatabaseFunctions(stored) {
		p.nodes.Memory.RunAnalysis(len(code), func() {
			if upgraded, err := scripts.AddDatabaseFunctions(code); err == nil {
				code = upgraded
			}
		})
	}
	return code
}
