package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/localcluster/child"
	"github.com/slotwise/slotwise/test/harness"
)

const loopbackHost = "127.0.0.1"

// runFunc runs tests against the server on a loopback port.
type runFunc func(ctx context.Context, port int) (runResult, error)

func runOnStandalone(ctx context.Context, run runFunc) (runResult, error) {
	server, err := localcluster.StartStandalone(ctx, localcluster.Options{})
	if err != nil {
		return runResult{}, err
	}
	defer server.Close()
	return run(ctx, server.Port())
}

// runThroughProxy calls run for a new cluster and proxy, because a failed test can leave a node busy or reconfigured.
func (s *settings) runThroughProxy(ctx context.Context, run runFunc, mode commands.CrossSlotMode) (runResult, error) {
	cluster, err := localcluster.Start(ctx, localcluster.Options{NodeTimeout: time.Minute})
	if err != nil {
		return runResult{}, err
	}
	defer cluster.Close()
	port, err := localcluster.ReservePort(loopbackHost)
	if err != nil {
		return runResult{}, err
	}
	defer port.Release()

	var log bytes.Buffer
	// Some tests write on several connections without waiting, and depend on one event loop reading them in order.
	command := exec.Command(s.Slotwise, "serve", "--cluster", cluster.Seeds(), "--listen", port.Address(), "--workers", "1",
		"--cross-slot", mode.String())
	command.Env, command.Stderr = harness.EnvironmentWithoutSettings(), &log
	proxy, err := child.Start(command)
	if err != nil {
		return runResult{}, err
	}
	defer proxy.Kill()
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		<-proxy.Done()
		cancel()
	}()

	// DBSIZE succeeds once the proxy is listening and has discovered the cluster.
	client := redis.NewClient(&redis.Options{Addr: port.Address(), DialerRetries: 500, DialerRetryTimeout: 10 * time.Millisecond})
	var result runResult
	if err = errors.Join(client.DBSize(ctx).Err(), client.Close()); err == nil {
		result, err = run(ctx, port.Number())
	}
	if proxy.Exited() {
		return runResult{}, fmt.Errorf("the proxy exited unexpectedly:\n%s", log.Bytes())
	}
	return result, err
}

// captureOutput runs command until it exits, ctx ends or the timeout passes, and returns what it printed.
func (s *settings) captureOutput(ctx context.Context, command *exec.Cmd) (string, error) {
	var output bytes.Buffer
	command.Stdout, command.Stderr, command.WaitDelay = &output, &output, time.Second
	runner, err := child.Start(command)
	if err != nil {
		return "", err
	}
	select {
	case <-runner.Done():
	case <-ctx.Done():
	case <-time.After(s.Timeout):
	}
	runner.Kill()
	return output.String(), ctx.Err()
}
