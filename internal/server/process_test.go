package server

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// go-redis logs each failed dial, and no server listens at the seed address.
func TestServeLogsGoRedisMessagesAtDebugLevel(t *testing.T) {
	logFile, err := os.Create(filepath.Join(t.TempDir(), "stderr"))
	require.NoError(t, err)
	stderr := os.Stderr
	os.Stderr = logFile
	defer func() { os.Stderr = stderr }()

	settings := parseSettings(t, "--log-level debug")
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- Serve(ctx, settings, "", nil) }()
	assert.Eventually(t, func() bool {
		output, _ := os.ReadFile(logFile.Name())
		return strings.Contains(string(output), `"msg":"go-redis"`)
	}, 10*time.Second, 10*time.Millisecond, "a go-redis message in the log")
	cancel()
	require.NoError(t, <-done)
	require.NoError(t, logFile.Close())
}
