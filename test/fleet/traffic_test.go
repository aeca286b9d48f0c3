//go:build linux

package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// Each proxy has a client that writes to the failing shard every probeInterval, and one that reads from a random shard
	// every readInterval.
	probeInterval, readInterval = 100 * time.Millisecond, 500 * time.Millisecond
)

// traffic is the light load on all proxies.
type traffic struct {
	cancel  context.CancelFunc
	clients sync.WaitGroup

	// promotedAt is when the replica was first seen as a primary, or nil.
	promotedAt atomic.Pointer[time.Time]
	// recoveredCount counts the proxies that have completed a write since promotedAt.
	recoveredCount atomic.Int64

	// mutex guards errorCounts, which counts the failed commands by the text of their errors.
	mutex       sync.Mutex
	errorCounts map[string]int
}

// startTraffic starts the clients of the proxies at addresses. They write probeKey, and read shardKeys.
func startTraffic(ctx context.Context, addresses []string, probeKey string, shardKeys []string) *traffic {
	load := &traffic{errorCounts: map[string]int{}}
	ctx, load.cancel = context.WithCancel(ctx)
	for _, address := range addresses {
		countRecovery := sync.OnceFunc(func() { load.recoveredCount.Add(1) })
		load.startClient(ctx, address, probeInterval, func(conn *redisclient.Conn) error {
			_, err := conn.Do(ctx, "SET", probeKey, "1")
			if err == nil && load.promotedAt.Load() != nil {
				countRecovery()
			}
			return err
		})
		load.startClient(ctx, address, readInterval, func(conn *redisclient.Conn) error {
			_, err := conn.Do(ctx, "STRLEN", shardKeys[rand.N(len(shardKeys))])
			return err
		})
	}
	return load
}

// startClient calls send every interval, at a random phase, on one connection to address.
func (load *traffic) startClient(ctx context.Context, address string, interval time.Duration, send func(*redisclient.Conn) error) {
	load.clients.Go(func() {
		conn, err := redisclient.Endpoint{Address: address}.Dial(ctx)
		if err != nil {
			load.recordError(err)
			return
		}
		defer conn.Close()
		for delay := rand.N(interval); redisclient.Sleep(ctx, delay) == nil; delay = interval {
			if err := send(conn); err != nil && ctx.Err() == nil {
				load.recordError(err)
			}
		}
	})
}

func (load *traffic) recordError(err error) {
	if reply, isReply := errors.AsType[redisclient.ServerError](err); isReply {
		err = reply // without the proxy's address
	}
	load.mutex.Lock()
	defer load.mutex.Unlock()
	load.errorCounts[err.Error()]++
}

// formatErrors returns a line for each distinct error so far.
func (load *traffic) formatErrors() (text string) {
	load.mutex.Lock()
	defer load.mutex.Unlock()
	for _, message := range slices.Sorted(maps.Keys(load.errorCounts)) {
		text += fmt.Sprintf("\n%d commands have failed with: %s", load.errorCounts[message], message)
	}
	return cmp.Or(text, "No command has failed.")
}

func (load *traffic) stopClients() {
	load.cancel()
	load.clients.Wait()
}
