//go:build linux

package main

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
)

// maxRoundTripsPerCommand sets a pipeline's timeout, high enough for a proxy that sends one command at a time.
const maxRoundTripsPerCommand = 4

// pipelineClient sends the same pipeline repeatedly on one connection.
type pipelineClient struct {
	*connection
	pipeline encodedPipeline
	timeout  time.Duration
}

// openPipelineClient stores the keys that w reads, and connects to t until Close or the end of ctx.
func openPipelineClient(ctx context.Context, t target, w workload, roundTripTime time.Duration) (*pipelineClient, error) {
	if w.prefill {
		if err := t.runCommands(ctx, allSpreadKeysMSET); err != nil {
			return nil, fmt.Errorf("prefill: %w", err)
		}
	}
	c, err := t.dialConnection(ctx)
	if err != nil {
		return nil, err
	}
	pipeline := w.encodePipeline()
	timeout := operationTimeout + time.Duration(maxRoundTripsPerCommand*pipeline.count)*roundTripTime
	return &pipelineClient{connection: c, pipeline: pipeline, timeout: timeout}, nil
}

// measurePipeline returns the milliseconds from the first write to the last reply. It
// reads while it writes, and fails on an error reply or a wrong number of replies.
func (p *pipelineClient) measurePipeline(ctx context.Context) (float64, error) {
	if err := cmp.Or(ctx.Err(), p.SetDeadline(time.Now().Add(p.timeout))); err != nil {
		return 0, err
	}
	var writer errgroup.Group
	startTime := time.Now()
	writer.Go(func() error {
		_, err := p.Write(p.pipeline.data)
		return err
	})
	if err := p.discardReplies(p.pipeline.count); err != nil {
		_ = p.Close() // interrupts the writer
		_ = writer.Wait()
		return 0, err
	}
	milliseconds := time.Since(startTime).Seconds() * 1000
	if err := writer.Wait(); err != nil {
		return 0, err
	}
	return milliseconds, p.expectPong()
}

// expectPong sends PING, and fails unless the next reply is PONG.
func (c *connection) expectPong() error {
	if _, err := c.Write(encodeCommands([]string{"PING"}).data); err != nil {
		return err
	}
	line, err := c.reader.ReadString('\n')
	if err == nil && line != "+PONG\r\n" {
		return fmt.Errorf("more replies than commands: expected PONG, received %q", line)
	}
	return err
}

// measurePing returns the median time of a PING to t, in milliseconds. roundTripTime is the configured delay.
func measurePing(ctx context.Context, t target, roundTripTime time.Duration) (float64, error) {
	client, err := openPipelineClient(ctx, t, workload{repeatCount: 1, pipelineCommands: [][]string{{"PING"}}}, roundTripTime)
	if err != nil {
		return 0, err
	}
	defer client.Close()
	milliseconds := make([]float64, 51)
	for i := range milliseconds {
		if milliseconds[i], err = client.measurePipeline(ctx); err != nil {
			return 0, err
		}
	}
	return computeQuantile(milliseconds, 0.5), nil
}
