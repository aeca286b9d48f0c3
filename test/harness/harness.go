// Package harness runs the slotwise binary in front of real servers, for black-box tests. A package that uses it needs:
//
//	func TestMain(m *testing.M) { harness.Main(m) }
//
// Helpers fail the test on error and register their own cleanup, so they must be called on the test's goroutine. The
// Try methods of Conn return errors instead.
//
// REDIS_SERVER selects the server binary, SLOTWISE_TEST_SOURCE_SERVER another one for the source of a migration,
// SLOTWISE_TEST_DRIVER the proxy's --driver, SLOTWISE_BIN a binary to test instead of a new build, and
// SLOTWISE_TEST_EARLIER_BIN one to use instead of a build of the earlier release.
package harness

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Timeout bounds every wait. It is long because only a failing test reaches it.
const Timeout = 30 * time.Second

// tempDirectory holds the built binary until Main returns. It is "" if Main has not been called.
var tempDirectory string

// Main runs the package's tests, then removes the binary and the shared and pooled clusters.
func Main(m *testing.M) {
	var err error
	if tempDirectory, err = os.MkdirTemp("", "slotwise-test-"); err == nil {
		m.Run()
		if sharedCluster.cluster != nil {
			err = sharedCluster.cluster.Close()
		}
		err = errors.Join(err, pooledClusters.closeIdle(), os.RemoveAll(tempDirectory))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "harness:", err)
		os.Exit(1)
	}
}

func requireMainRunning(t testing.TB) {
	t.Helper()
	require.NotEmpty(t, tempDirectory, "this package's TestMain must call harness.Main")
}

// BinaryPath returns the path of the slotwise binary. It is built on first use, with -race if the tests were.
func BinaryPath(t testing.TB) string {
	t.Helper()
	if path := os.Getenv("SLOTWISE_BIN"); path != "" {
		return path
	}
	requireMainRunning(t)
	path, err := buildBinaryOnce()
	require.NoError(t, err)
	return path
}

// UseReleaseBinary makes the test, which cannot be parallel, start a binary without cgo or the race detector.
func UseReleaseBinary(t testing.TB) {
	t.Helper()
	if os.Getenv("SLOTWISE_BIN") == "" {
		requireMainRunning(t)
		path, err := buildReleaseBinaryOnce()
		require.NoError(t, err)
		t.Setenv("SLOTWISE_BIN", path)
	}
}

var (
	buildBinaryOnce        = sync.OnceValues(func() (string, error) { return buildBinary("test", isRaceEnabled()) })
	buildReleaseBinaryOnce = sync.OnceValues(func() (string, error) { return buildBinary("release", false, "CGO_ENABLED=0") })
)

// buildBinary builds slotwise in the subdirectory name of tempDirectory, with environment added to that of the process.
func buildBinary(name string, hasRaceDetector bool, environment ...string) (path string, err error) {
	path = filepath.Join(tempDirectory, name, "slotwise")
	if err := errors.Join(registerSourceDependencies(), os.Mkdir(filepath.Dir(path), 0o700)); err != nil {
		return "", err
	}
	// Unlike go build, go run caches the executable, so all packages share one link.
	build := exec.Command("go", "run", fmt.Sprintf("-race=%t", hasRaceDetector), "-pgo=off", "-exec=cp", "github.com/slotwise/slotwise/cmd/slotwise", path)
	build.Env = append(os.Environ(), environment...)
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build slotwise: %w\n%s", err, output)
	}
	return path, nil
}

// registerSourceDependencies lists the module's directories. `go test` records the files that a test reads, so it will
// not reuse a cached result after the proxy's source has changed.
func registerSourceDependencies() error {
	root, err := findModuleRoot()
	if err != nil {
		return err
	}
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != root && strings.HasPrefix(entry.Name(), ".") {
			return filepath.SkipDir
		}
		return nil
	})
}

func findModuleRoot() (string, error) {
	goModPath, err := runTool("", nil, "go", "env", "GOMOD")
	return filepath.Dir(strings.TrimSpace(string(goModPath))), err
}

// isRaceEnabled reports whether the test binary was built with the race detector.
func isRaceEnabled() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// WaitUntil polls condition on the caller's goroutine until it returns true. After Timeout it fails the test with
// "timed out waiting for" and description.
func WaitUntil(t testing.TB, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", description)
		}
	}
}
