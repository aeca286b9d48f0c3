package main

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/commands"
)

func TestProxyInheritsNoSettingsAndItsExitEndsTheRun(t *testing.T) {
	t.Setenv("SLOTWISE_NAMESPACE", "inherited")
	s := settings{Slotwise: filepath.Join(t.TempDir(), "slotwise")}
	require.NoError(t, os.WriteFile(s.Slotwise, []byte("#!/bin/sh\necho \"namespace=[$SLOTWISE_NAMESPACE]\" >&2\n"), 0o700))
	// The timeout is below the 20 seconds for which the client would retry its dials.
	ctx, cancel := context.WithTimeout(t.Context(), 18*time.Second)
	defer cancel()

	_, err := s.runThroughProxy(ctx, nil, commands.CrossSlotSafe)
	require.EqualError(t, err, "the proxy exited unexpectedly:\nnamespace=[]\n")
	require.NoError(t, ctx.Err())
}
