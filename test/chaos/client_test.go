package chaos

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/test/harness"
)

const (
	// meanDelayPerWrite keeps the load within what two cores can serve.
	meanDelayPerWrite = 2 * time.Millisecond
	// maxPipelineDuration is longer than any fault and shorter than the proxy's --wait-timeout. A pipeline that takes
	// longer was not retried when the cluster recovered.
	maxPipelineDuration = 25 * time.Second
)

// keyspace holds the list keys of one round. Every client writes to all of them.
type keyspace struct{ hot, spread []string }

func newKeyspace(random *rand.Rand, format string, round int) keyspace {
	keys := make([]string, 64)
	for i := range keys {
		keys[i] = fmt.Sprintf(format, round, random.Uint64())
	}
	return keyspace{hot: keys[:3], spread: keys[3:]}
}

// makeSecondKey returns the list that two-key writes append to together with key.
func makeSecondKey(key string) string { return key + ":twin" }

// client pipelines writes on one connection, which must stay open until nextConn replaces it.
type client struct {
	id, depth int
	conn      *harness.Conn
	methods   []writeMethod
	sequence  int
	// nextConn, if set, replaces conn before the next pipeline.
	nextConn atomic.Pointer[harness.Conn]
	// pipelineCount is the number of completed pipelines.
	pipelineCount atomic.Int64
	// stagingStartCount and stagingEndCount count the writes with a staging key that have been sent and answered.
	stagingStartCount, stagingEndCount atomic.Int64
}

// writeUntilCanceled sends pipelines until ctx is canceled, and returns their writes with no request in flight.
func (c *client) writeUntilCanceled(ctx context.Context, random *rand.Rand, keys keyspace) (writes []Write, err error) {
	for ctx.Err() == nil {
		if conn := c.nextConn.Swap(nil); conn != nil {
			c.conn = conn
		}
		// A pipeline uses one hot key, all hot keys, or the spread keys.
		hotIndex := random.IntN(len(keys.hot))
		choices := [][]string{keys.hot[hotIndex : hotIndex+1], keys.hot, keys.spread}
		startTime := time.Now()
		completed, err := c.runRandomPipeline(random, choices[random.IntN(len(choices))])
		if err != nil {
			return nil, fmt.Errorf("client %d: %w", c.id, err)
		}
		if elapsed := time.Since(startTime); elapsed > maxPipelineDuration {
			return nil, fmt.Errorf("client %d waited %v for %+v", c.id, elapsed, completed)
		}
		writes = append(writes, completed...)
		c.pipelineCount.Add(1)
		sleepContext(ctx, time.Duration(random.Int64N(int64(2*meanDelayPerWrite)*int64(c.depth))))
	}
	return writes, nil
}

// runRandomPipeline sends c.depth random writes to keys in one pipeline, and returns them with their errors.
func (c *client) runRandomPipeline(random *rand.Rand, keys []string) ([]Write, error) {
	methods := c.methods
	if random.IntN(3) == 0 { // a pipeline of one method takes other code paths in the proxy
		methods = methods[random.IntN(len(methods)):][:1]
	}
	var input strings.Builder
	writes, replies := make([]Write, c.depth), make([][]harness.Reply, c.depth)
	for i := range writes {
		method := methods[random.IntN(len(methods))]
		c.sequence++
		writes[i] = Write{Client: c.id, Sequence: c.sequence, Method: method.name, Key: keys[random.IntN(len(keys))]}
		if method.writesSecondKey {
			writes[i].SecondKey = makeSecondKey(writes[i].Key)
		}
		if method.usesStagingKey {
			c.stagingStartCount.Add(1)
		}
		commands := method.makeCommands(writes[i])
		for _, command := range commands {
			input.WriteString(harness.EncodeCommand(command...))
		}
		replies[i] = make([]harness.Reply, len(commands))
	}
	err := c.conn.TryWrite(input.String())
	for i := range writes {
		for j := 0; j < len(replies[i]) && err == nil; j++ {
			replies[i][j], err = c.conn.TryRead()
		}
		writes[i].Error = extractError(replies[i])
	}
	c.stagingEndCount.Store(c.stagingStartCount.Load())
	return writes, err
}

// sleepContext sleeps for duration or until ctx is canceled. It paces load and faults; no assertion depends on it.
func sleepContext(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}
