//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/slotwise/slotwise/internal/localcluster"
)

const (
	// featureTimeout bounds each pipeline, and each wait for a message.
	featureTimeout = 2 * time.Minute
	// featureRoundsPerDuration is the number of rounds of the features set that take --duration on one target.
	featureRoundsPerDuration = 60
)

// featureSizes are the numbers of keys, elements or bytes. With a delay, the features set uses only the first.
var featureSizes = []int{10, 10_000, 200_000}

// measureFunc runs a workload once, and returns the milliseconds of its timed part.
type measureFunc func(context.Context, *featureClient) (float64, error)

// featureClient has the connections of one workload, either through Slotwise or to a standalone server.
type featureClient struct {
	size      int
	isProxied bool
	// Through Slotwise, listener is connected to another proxy than sender and goRedis.
	sender, listener *pipelineClient
	goRedis          *redis.Client
}

// targetPair holds the targets of a featureClient's sender and listener.
type targetPair [2]target

func (s settings) selectFeatureWorkloads() []featureWorkload {
	return slices.DeleteFunc(slices.Clone(featureSet), func(w featureWorkload) bool { return !s.Run.MatchString(w.name) })
}

// runFeatureSet prints a table with a column for each size, and for each round-trip time at the smallest size.
func (b benchmark) runFeatureSet(ctx context.Context, out io.Writer) (failures error) {
	logging.Disable() // go-redis logs each Sentinel discovery
	var headings []string
	var columns [][]string
	addColumn := func(heading string, size int) {
		fmt.Fprintln(os.Stderr, "measuring", heading)
		cells, err := b.measureFeatureColumn(ctx, size)
		headings, columns, failures = append(headings, heading), append(columns, cells), errors.Join(failures, err)
	}
	for _, size := range featureSizes {
		addColumn(fmt.Sprintf("Size %d", size), size)
	}
	for _, b.roundTripTime = range b.RoundTripTimes {
		addColumn(fmt.Sprintf("%d, at %s", featureSizes[0], b.roundTripTime), featureSizes[0])
	}
	fmt.Fprintf(out, "Milliseconds through Slotwise / on a standalone server. Median of up to %d rounds.\n", b.Rounds)
	printHeader(out, []string{"Commands"}, headings...)
	for i, w := range b.selectFeatureWorkloads() {
		cells := []string{w.name}
		for _, column := range columns {
			cells = append(cells, column[i])
		}
		printRow(out, len(cells), cells)
	}
	return failures
}

// measureFeatureColumn returns a cell for each workload at size, which is empty if that has failed or has no such size.
func (b benchmark) measureFeatureColumn(ctx context.Context, size int) (cells []string, err error) {
	workloads := b.selectFeatureWorkloads()
	cells = make([]string, len(workloads))
	if b.cluster, err = b.startCluster(ctx, defaultShardCount); err != nil {
		return cells, err
	}
	defer b.cluster.Close()
	server, err := localcluster.StartStandalone(ctx, localcluster.Options{RoundTripTime: b.roundTripTime})
	if err != nil {
		return cells, err
	}
	defer server.Close()
	direct := target{name: "direct", address: server.AnnouncedAddress()}
	if err := direct.loadScripts(ctx); err != nil {
		return cells, err
	}
	for first, end := 0, 0; first < len(workloads); first = end {
		for end < len(workloads) && workloads[end].flag == workloads[first].flag {
			end++
		}
		err = errors.Join(err, b.measureFeatureGroup(ctx, workloads[first:end], size, direct, cells[first:end]))
	}
	return cells, err
}

// measureFeatureGroup starts two proxies for workloads, which have the same flag, and sets their cells.
func (b benchmark) measureFeatureGroup(ctx context.Context, workloads []featureWorkload, size int, direct target, cells []string) (failures error) {
	var flags []string
	if flag := workloads[0].flag; flag != "" {
		flags = append(flags, flag)
	}
	var proxies targetPair
	for i := range proxies {
		proxy, err := b.startServeCommand(ctx, target{name: "Slotwise"}, workload{}, flags...)
		if err != nil {
			return err
		}
		defer func() { failures = errors.Join(failures, proxy.stop()) }()
		proxies[i] = proxy
	}
	for i, w := range workloads {
		if w.isFixedSize && size != featureSizes[0] {
			continue
		}
		var err error
		if cells[i], err = b.compareFeature(ctx, w, size, proxies, targetPair{direct, direct}); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s at size %d: %w", w.name, size, err))
		}
	}
	return failures
}

// compareFeature measures w on proxies and on direct, in interleaved rounds. It starts no round after half of --duration.
func (b benchmark) compareFeature(ctx context.Context, w featureWorkload, size int, proxies, direct targetPair) (cell string, err error) {
	ctx, closeConnections := context.WithCancel(ctx)
	defer closeConnections()
	var clients [2]*featureClient
	for i, targets := range []targetPair{proxies, direct} {
		if clients[i], err = w.openClient(ctx, targets, size); err != nil {
			return "", fmt.Errorf("%s: %w", targets[0].name, err)
		}
	}
	var milliseconds [2][]float64
	deadline := time.Now().Add(b.Duration / 2)
	for round := 0; round < b.Rounds && (round == 0 || time.Now().Before(deadline)); round++ {
		for i, client := range clients {
			elapsed, err := w.measureMedian(ctx, client, b.Duration/featureRoundsPerDuration)
			if err != nil {
				return "", err
			}
			milliseconds[i] = append(milliseconds[i], elapsed)
		}
	}
	return formatMilliseconds(computeQuantile(milliseconds[0], 0.5)) + " / " + formatMilliseconds(computeQuantile(milliseconds[1], 0.5)), nil
}

// openClient replaces the data on targets with that of w, and returns a client that is closed when ctx ends.
func (w featureWorkload) openClient(ctx context.Context, targets targetPair, size int) (*featureClient, error) {
	var connections [2]*pipelineClient
	for i, t := range targets {
		c, err := t.dialConnection(ctx)
		if err != nil {
			return nil, err
		}
		connections[i] = &pipelineClient{connection: c, timeout: featureTimeout}
	}
	client := &featureClient{size: size, isProxied: len(targets[0].pids) > 0, sender: connections[0], listener: connections[1]}
	client.goRedis = redis.NewClient(&redis.Options{Addr: targets[0].address, DB: w.database, ReadTimeout: featureTimeout})
	context.AfterFunc(ctx, func() { _ = client.goRedis.Close() })

	setup := [][]string{{"CONFIG", "SET", "notify-keyspace-events", ""}, {"FLUSHALL"}, {"SELECT", strconv.Itoa(w.database)}}
	if w.makeData != nil {
		setup = append(setup, w.makeData(size)...)
	}
	if _, err := client.sender.measureCommands(ctx, setup...); err != nil {
		return nil, err
	}
	err := client.listener.roundTrip(encodeCommands(w.listenerSetup...))
	if err == nil && size == featureSizes[0] { // the first call also opens connections and loads markers
		_, err = w.measure(ctx, client)
	}
	return client, err
}

// measureMedian repeats w for at least duration, and returns the median of its milliseconds.
func (w featureWorkload) measureMedian(ctx context.Context, client *featureClient, duration time.Duration) (float64, error) {
	var milliseconds []float64
	for deadline := time.Now().Add(duration); len(milliseconds) == 0 || time.Now().Before(deadline); {
		elapsed, err := w.measure(ctx, client)
		if err != nil {
			return 0, err
		}
		milliseconds = append(milliseconds, elapsed)
	}
	return computeQuantile(milliseconds, 0.5), nil
}

// measureCommands sends commands as one pipeline, and returns the milliseconds until the last reply.
func (p *pipelineClient) measureCommands(ctx context.Context, commands ...[]string) (float64, error) {
	p.pipeline = encodeCommands(commands...)
	return p.measurePipeline(ctx)
}

// measureDelivery returns the milliseconds from sending command until the listener has received one message.
func (c *featureClient) measureDelivery(command ...string) (float64, error) {
	frame, deadline := encodeCommands(command), time.Now().Add(featureTimeout)
	if err := errors.Join(c.sender.SetDeadline(deadline), c.listener.SetDeadline(deadline)); err != nil {
		return 0, err
	}
	milliseconds, err := measureCall(func() error {
		if _, err := c.sender.Write(frame.data); err != nil {
			return err
		}
		return c.listener.discardReplies(1)
	})
	return milliseconds, errors.Join(err, c.sender.discardReplies(1))
}

func measureCall(call func() error) (milliseconds float64, err error) {
	startTime := time.Now()
	err = call()
	return time.Since(startTime).Seconds() * 1000, err
}

func formatMilliseconds(milliseconds float64) string {
	if milliseconds < 9.95 {
		return fmt.Sprintf("%.2g", milliseconds)
	}
	return fmt.Sprintf("%.0f", milliseconds)
}
