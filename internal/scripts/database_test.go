package scripts

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDatabaseVariantsCountAgainstTheRegistryLimit(t *testing.T) {
	bodies := [][]byte{[]byte("return redis.call('GET', KEYS[1] .. 1)"), []byte("return redis.call('GET', KEYS[1] .. 2)")}
	measured := Prepare(bodies[0], nil)
	baseSize := measured.sizeBytes
	unlimited, err := NewRegistry(Options{})
	require.NoError(t, err)
	unlimited.AddDatabaseVariant(measured)
	require.Greater(t, measured.getTotalBytes(), baseSize)

	registry, err := NewRegistry(Options{MaxBytes: measured.getTotalBytes() + baseSize/2})
	require.NoError(t, err)
	loadedScript, evaluatedScript := registry.Prepare(bodies[0]), registry.Prepare(bodies[1])
	require.NoError(t, registry.RegisterLoaded(loadedScript))
	registry.RegisterEvaluated(evaluatedScript)
	registry.AddDatabaseVariant(loadedScript)
	require.Equal(t, Stats{Count: 1, Bytes: measured.getTotalBytes(), Evictions: 1}, registry.Stats())

	require.NoError(t, registry.Flush())
	registry.RegisterEvaluated(loadedScript.GetDatabaseVariant())
	require.Same(t, loadedScript, registry.FindByBody(bodies[0]))
}
