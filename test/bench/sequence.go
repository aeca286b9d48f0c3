//go:build linux

package main

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

// step is a group of commands that are sent in one write, before their replies are read.
type step [][]string

// commandSequence is a load that redis-benchmark cannot generate. Each client repeats the steps, with its index in
// place of numberPlaceholder, so that clients do not contend. An iteration counts as one request, or one per listener.
type commandSequence struct {
	// login is sent once, before the measurement.
	login []string
	steps []step
	// listenerCount is the number of additional connections per client. Each reads one reply in every iteration.
	listenerCount int
	// A listener sends subscribe once, and blockingCommand before every iteration.
	subscribe, blockingCommand []string
}

// sequenceClient is one client of a commandSequence, with its commands encoded.
type sequenceClient struct {
	conn            *connection
	listeners       []*connection
	steps           []encodedPipeline
	blockingCommand encodedPipeline
}

// runSequence runs w.sequence at the maximum rate.
func runSequence(ctx context.Context, t target, w workload, requestCount int, sampleClocks func()) (loadStats, error) {
	// The connections close with ctx, after the second call of sampleClocks.
	ctx, closeConnections := context.WithCancel(ctx)
	defer closeConnections()
	clients := make([]sequenceClient, w.clientCount)
	for i := range clients {
		var err error
		if clients[i], err = w.sequence.openClient(ctx, t, i); err != nil {
			return loadStats{}, err
		}
	}

	iterationCount := requestCount / w.batchSize()
	latencies := make([]float64, iterationCount*w.clientCount)
	var group errgroup.Group
	sampleClocks()
	startTime := time.Now()
	for i, client := range clients {
		group.Go(func() error {
			for iteration := range iterationCount {
				sendTime := time.Now()
				if err := client.runIteration(); err != nil {
					return err
				}
				latencies[i*iterationCount+iteration] = time.Since(sendTime).Seconds() * 1000
			}
			return nil
		})
	}
	err := group.Wait()
	throughput := float64(requestCount) / time.Since(startTime).Seconds()
	sampleClocks()
	return loadStats{throughput: throughput, p50: computeQuantile(latencies, 0.5), p99: computeQuantile(latencies, 0.99)}, err
}

// openClient connects one client and its listeners to t until ctx ends.
func (q *commandSequence) openClient(ctx context.Context, t target, clientIndex int) (sequenceClient, error) {
	encodeForClient := func(commands ...[]string) encodedPipeline {
		commands = slices.DeleteFunc(slices.Clone(commands), func(command []string) bool { return command == nil })
		for i, command := range commands {
			commands[i] = substituteNumbers(prefixKeys(command, t.keyPrefix), clientIndex)
		}
		return encodeCommands(commands...)
	}
	var connections []*connection
	for _, firstCommand := range append([][]string{q.login}, slices.Repeat([][]string{q.subscribe}, q.listenerCount)...) {
		c, err := t.dialConnection(ctx)
		if err != nil {
			return sequenceClient{}, err
		}
		if err := c.roundTrip(encodeForClient(firstCommand)); err != nil {
			return sequenceClient{}, err
		}
		connections = append(connections, c)
	}
	s := sequenceClient{conn: connections[0], listeners: connections[1:], blockingCommand: encodeForClient(q.blockingCommand)}
	for _, commands := range q.steps {
		s.steps = append(s.steps, encodeForClient(commands...))
	}
	return s, nil
}

// runIteration sends the listeners' blocking command, runs each step, and reads one reply on each listener.
func (s sequenceClient) runIteration() error {
	if s.blockingCommand.count > 0 {
		for _, listener := range s.listeners {
			if _, err := listener.Write(s.blockingCommand.data); err != nil {
				return err
			}
		}
	}
	for _, commands := range s.steps {
		if err := s.conn.roundTrip(commands); err != nil {
			return err
		}
	}
	for _, listener := range s.listeners {
		if err := listener.discardReplies(1); err != nil {
			return err
		}
	}
	return nil
}
