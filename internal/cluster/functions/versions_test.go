package functions

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/slotwise/slotwise/internal/scripts"
)

type fixedMemory struct {
	DefaultMemory
	maxLibrarySize, maxPayloadSize int
}

func (m fixedMemory) GetMaxLibrarySize() int { return m.maxLibrarySize }
func (m fixedMemory) GetMaxPayloadSize() int { return m.maxPayloadSize }

func TestDroppedKeyProgramsAreLogged(t *testing.T) {
	t.Parallel()
	const source = "#!lua name=shop\nredis.register_function('read', function(_, args) return redis.call('GET', args[1]) end)"
	for memory, expectedCount := range map[fixedMemory]int{
		{maxLibrarySize: scripts.MaxLibraryBytes, maxPayloadSize: 1 << 20}: 0,
		{maxLibrarySize: scripts.MaxLibraryBytes, maxPayloadSize: 100}:     1,
		{maxLibrarySize: 10, maxPayloadSize: 1 << 20}:                      1,
	} {
		core, logs := observer.New(zap.WarnLevel)
		version := &cachedVersion{library: library{functions: []string{"read"}}}
		newVersionCache(memory, zap.New(core)).analyzeVersion(version, "shop", source, source)
		require.Equal(t, expectedCount, logs.FilterField(zap.String("library", "shop")).Len(), memory)
		require.Equal(t, expectedCount == 0, version.restrictions != nil, memory)
	}
}
