package scripts

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"
)

// newNumberedScript returns a distinct script for each n. All have the same size.
func newNumberedScript(n int) *Script { return prepareScript(fmt.Sprintf("return %d", 1_000_000+n)) }

func computeCapacity(scriptCount int) int64 {
	return int64(scriptCount) * newNumberedScript(0).sizeBytes
}

func openRegistry(t *testing.T, options Options) *Registry {
	r, err := NewRegistry(options)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.Close()) })
	return r
}

// listRegistered returns the numbers below count whose scripts are in r, without marking them as used.
func listRegistered(r *Registry, count int) (found []int) {
	for n := range count {
		if r.index.findBySHA(newNumberedScript(n).Original.SHA) != nil {
			found = append(found, n)
		}
	}
	return found
}

func listSavedFiles(t *testing.T, directory string) []string {
	files, err := filepath.Glob(filepath.Join(directory, scriptDirectory, "*"))
	require.NoError(t, err)
	return files
}

func writeFile(t *testing.T, path, content string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
}

func TestFindBySHAAndBody(t *testing.T) {
	r := openRegistry(t, Options{})
	// These bodies differ only outside the ranges that getSampleBucket hashes.
	buildSimilarBody := func(n int) []byte {
		return fmt.Appendf(nil, "--%s%03d%s", bytes.Repeat([]byte("x"), 100), n, bytes.Repeat([]byte("x"), 4000))
	}
	for n := range 50 {
		r.RegisterEvaluated(r.Prepare(buildSimilarBody(n)))
	}
	for n := range 50 {
		body := buildSimilarBody(n)
		s, sha := r.FindByBody(body), bytes.ToUpper(computeSHA(body))
		require.Equal(t, body, s.Original.Body)
		assert.Same(t, s, r.FindBySHA(sha))
		assert.Zero(t, testing.AllocsPerRun(50, func() { r.FindByBody(body); r.FindBySHA(sha) }))
	}
	assert.Nil(t, r.FindByBody(buildSimilarBody(50)))
	assert.Nil(t, r.FindBySHA(computeSHA(buildSimilarBody(50))))
	assert.Nil(t, r.FindBySHA([]byte("short")))
}

func TestEvictionOrder(t *testing.T) {
	r := openRegistry(t, Options{MaxBytes: computeCapacity(3)})
	require.NoError(t, r.RegisterLoaded(newNumberedScript(0)))
	r.RegisterEvaluated(newNumberedScript(1))
	r.RegisterEvaluated(newNumberedScript(2))
	r.FindBySHA(newNumberedScript(1).Original.SHA)
	r.RegisterEvaluated(newNumberedScript(3))
	assert.Equal(t, []int{0, 1, 3}, listRegistered(r, 9), "the unused EVAL body is evicted first")

	require.NoError(t, r.RegisterLoaded(newNumberedScript(1)))
	require.NoError(t, r.RegisterLoaded(newNumberedScript(4)))
	r.RegisterEvaluated(newNumberedScript(5))
	assert.Equal(t, []int{0, 1, 4}, listRegistered(r, 9), "EVAL never evicts a loaded script")
	assert.Len(t, r.ListLoaded(), 3)

	require.NoError(t, r.RegisterLoaded(newNumberedScript(6)))
	require.ErrorContains(t, r.RegisterLoaded(prepareScript(strings.Repeat(" ", 9000))), "does not fit")
	assert.Equal(t, []int{1, 4, 6}, listRegistered(r, 9))
	assert.Equal(t, Stats{Count: 3, Bytes: computeCapacity(3), Evictions: 3}, r.Stats())
}

func TestRegistryStaysWithinMaxBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r, err := NewRegistry(Options{MaxBytes: computeCapacity(4)})
		require.NoError(t, err)
		draw := func(t *rapid.T) *Script { return newNumberedScript(rapid.IntRange(0, 7).Draw(t, "script")) }
		t.Repeat(map[string]func(*rapid.T){
			"evaluate": func(t *rapid.T) { r.RegisterEvaluated(draw(t)) },
			"use": func(t *rapid.T) {
				s := draw(t)
				require.True(t, r.FindBySHA(s.Original.SHA) == r.FindByBody(s.Original.Body))
			},
			"load": func(t *rapid.T) {
				s := draw(t)
				require.NoError(t, r.RegisterLoaded(s))
				require.Contains(t, r.ListLoaded(), r.FindBySHA(s.Original.SHA))
			},
			"": func(t *rapid.T) {
				count := len(listRegistered(r, 8))
				require.LessOrEqual(t, count, 4)
				require.Equal(t, computeCapacity(count), r.Stats().Bytes)
			},
		})
	})
}

func TestStateDirectoryPersistsScripts(t *testing.T) {
	options := Options{StateDir: t.TempDir(), MaxBytes: computeCapacity(4)}
	first := openRegistry(t, options)
	require.NoError(t, first.RegisterLoaded(newNumberedScript(0)))
	assert.Len(t, openRegistry(t, options).ListLoaded(), 1, "a loaded script is saved without Close")

	for n := 1; n < 30; n++ {
		first.RegisterEvaluated(newNumberedScript(n))
	}
	require.NoError(t, first.RegisterLoaded(newNumberedScript(29)))
	require.NoError(t, first.Close())
	assert.Len(t, listSavedFiles(t, options.StateDir), 4)

	writeFile(t, filepath.Join(options.StateDir, scriptDirectory, formatFileName(newNumberedScript(27), evaluated)), "return 'damaged'")
	core, logs := observer.New(zap.WarnLevel)
	options.Log = zap.New(core)
	second := openRegistry(t, options)
	assert.Equal(t, []int{0, 28, 29}, listRegistered(second, 30))
	assert.Equal(t, 1, logs.FilterMessageSnippet("does not match its SHA").Len())
	require.NoError(t, second.Close())

	options.MaxBytes = computeCapacity(2)
	smaller := openRegistry(t, options)
	require.NoError(t, smaller.Close())
	assert.Equal(t, []int{0, 29}, listRegistered(smaller, 30))
	assert.Len(t, listSavedFiles(t, options.StateDir), 2)
}

func TestRegistriesShareStateDirectory(t *testing.T) {
	options := Options{StateDir: t.TempDir(), MaxBytes: computeCapacity(2)}
	one, other := openRegistry(t, options), openRegistry(t, options)
	require.NoError(t, one.RegisterLoaded(newNumberedScript(0)))
	other.RegisterEvaluated(newNumberedScript(1))
	require.NoError(t, other.Flush())
	assert.Empty(t, listSavedFiles(t, options.StateDir))
	assert.Zero(t, other.Stats().Count)

	require.NoError(t, one.RegisterLoaded(newNumberedScript(0)))
	var workers sync.WaitGroup
	for range 3 {
		workers.Go(func() {
			for n := range 200 {
				other.RegisterEvaluated(newNumberedScript(n))
				if s := other.FindBySHA(newNumberedScript(n).Original.SHA); s != nil {
					assert.Equal(t, newNumberedScript(n).Original, s.Original)
				}
			}
		})
	}
	workers.Wait()
	require.NoError(t, other.Close())
	assert.Len(t, listSavedFiles(t, options.StateDir), 3)
	assert.Equal(t, []int{0}, listRegistered(openRegistry(t, options), 1), "another proxy's eviction keeps the file of a loaded script")
}

func TestPreloadNormalizesEncodings(t *testing.T) {
	const clean, windows = "local x = 1\nreturn x\n", "local x = 1\r\nreturn x\r\n"
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
	require.NoError(t, err)
	for _, saved := range []string{clean, windows, "\ufeff" + windows, wide} {
		directory, r := t.TempDir(), openRegistry(t, Options{})
		writeFile(t, filepath.Join(directory, "sub", "a.lua"), saved)
		writeFile(t, filepath.Join(directory, "lib.lua"), "\ufeff#!lua name=shop\r\nredis.register_function('f', function() end)")
		libraries, err := r.Preload(directory)
		require.NoError(t, err)
		require.Len(t, libraries, 1)
		assert.Equal(t, "#!lua name=shop\nredis.register_function('f', function() end)", libraries[0].Code)
		require.NoError(t, r.Flush())
		require.Len(t, r.ListLoaded(), 1)
		for _, read := range []string{clean, saved, strings.TrimRight(saved, "\n")} {
			require.Same(t, r.FindByBody([]byte(clean)), r.FindBySHA(computeSHA([]byte(read))), "%q", read)
		}
	}
}

func TestPreloadVisitsSymlinkTargetsOnce(t *testing.T) {
	directory, r := t.TempDir(), openRegistry(t, Options{})
	writeFile(t, filepath.Join(directory, "..2030_01_01", "a.lua"), "return 1")
	writeFile(t, filepath.Join(directory, "..2030_01_01", "sub", "lib.lua"), "#!lua name=shop\n")
	writeFile(t, filepath.Join(directory, "..2029_01_01", "a.lua"), "return 'stale'")
	for link, target := range map[string]string{"..data": "..2030_01_01", "a.lua": "..data/a.lua", "sub": "..data/sub", "loop": "."} {
		require.NoError(t, os.Symlink(target, filepath.Join(directory, link)))
	}
	libraries, err := r.Preload(directory)
	require.NoError(t, err)
	assert.Len(t, libraries, 1)
	assert.Len(t, r.ListLoaded(), 1)
}

func TestPreloadErrors(t *testing.T) {
	for content, expected := range map[string]string{
		"local x\nx = = 1":            "b.lua:2: syntax error",
		"#!lua name=x\n\nif x then\n": "b.lua:3: syntax error",
		"#!lua flags=x\nreturn 1":     `b.lua:1: unknown flag "x"`,
		"#!/usr/bin/lua\nreturn 1":    "b.lua:1: ",
		"#!lua name=shop\n-- other":   `different libraries with one name, "shop"`,
		strings.Repeat(" ", 3000):     "does not fit",
	} {
		directory := t.TempDir()
		writeFile(t, filepath.Join(directory, "a.lua"), "#!lua name=shop\n")
		writeFile(t, filepath.Join(directory, "b.lua"), content)
		_, err := openRegistry(t, Options{MaxBytes: 4000}).Preload(directory)
		assert.ErrorContains(t, err, expected)
	}
}
