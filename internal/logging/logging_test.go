package logging

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/slotwise/slotwise/config"
)

func captureLog(t *testing.T, format string, write func(*zap.Logger)) string {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	log, err := New(config.Log{Level: "info", Format: format}, file)
	require.NoError(t, err)
	write(log)
	require.NoError(t, file.Close())
	content, err := os.ReadFile(file.Name())
	require.NoError(t, err)
	return string(content)
}

func TestControlCharactersAreEscaped(t *testing.T) {
	const text = "é\r\n\x1b[2J\u009b\u202e\U000e0001"
	write := func(log *zap.Logger) { log.Info(text, zap.String("name", text)) }

	console := captureLog(t, "console", write)
	require.Contains(t, console, `INFO  é\u000d\n\u001b[2J\u009b\u202e`)
	require.Equal(t, 1, strings.Count(console, "\n"))

	structured := captureLog(t, "auto", write)
	require.NotContains(t, structured, "\u009b")
	var entry map[string]string
	require.NoError(t, json.Unmarshal([]byte(structured), &entry))
	require.Equal(t, text, entry["name"])
}

func TestRateLimitAppliesPerMessage(t *testing.T) {
	output := captureLog(t, "json", func(log *zap.Logger) {
		for range 10000 {
			log.Warn("flood")
		}
		log.Warn("rare")
		log.Debug("quiet")
	})
	require.GreaterOrEqual(t, strings.Count(output, "flood"), maxRepeatsPerSecond)
	require.Less(t, strings.Count(output, "flood"), 1000)
	require.Contains(t, output, "rare")
	require.NotContains(t, output, "quiet")
}
