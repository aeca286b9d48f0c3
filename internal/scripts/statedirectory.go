package scripts

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/google/renameio/v2"
	"go.uber.org/zap"
)

// scriptDirectory is the subdirectory of Options.StateDir, and carries the format version. Each file in it holds one
// script body and is named by SHA and origin, so a proxy that evicts an EVAL body never removes a file that another
// proxy saved for SCRIPT LOAD.
const scriptDirectory = "scripts-v1"

var fileSuffixes = [...]string{evaluated: ".evaluated.lua", loaded: ".loaded.lua"}

// flushStampFile, in scriptDirectory, holds Registry.flushStamp in decimal.
const flushStampFile = "flush-stamp"

// staleTemporaryFileAge is the age at which a temporary file cannot be another proxy's write in progress.
const staleTemporaryFileAge = 10 * time.Minute

// stateDirectory persists a registry on disk. The methods that a Registry calls are no-ops on a nil receiver.
type stateDirectory struct {
	path      string
	log       *zap.Logger
	diskMutex *sync.Mutex

	mutex sync.Mutex
	// pending is keyed by file name. A save and its eviction cancel out, which bounds the size of the map.
	pending map[string]fileChange

	wake chan struct{}
	// close applies the pending changes and stops the writer goroutine. It is idempotent.
	close func() error
}

// fileChange is a pending write or removal of one file.
type fileChange struct {
	// script is nil to remove the file.
	script *Script
	// onDisk is true if the file may already exist.
	onDisk bool
}

func formatFileName(s *Script, source origin) string {
	return string(s.Original.SHA) + fileSuffixes[source]
}

// restoreState opens stateDir, registers the saved scripts, loaded ones first, and starts the writer goroutine.
func (r *Registry) restoreState(stateDir string, log *zap.Logger) error {
	d := &stateDirectory{
		path: filepath.Join(stateDir, scriptDirectory), log: log, diskMutex: &r.diskMutex,
		pending: map[string]fileChange{}, wake: make(chan struct{}, 1),
	}
	if err := os.MkdirAll(d.path, 0o700); err != nil {
		return err
	}
	probe, err := renameio.TempFile(d.path, filepath.Join(d.path, "writable"))
	if err != nil {
		return err
	}
	files, err := os.ReadDir(d.path)
	if err = errors.Join(err, probe.Cleanup(), syncDirectory(stateDir)); err != nil {
		return err
	}
	r.state = d
	if text, err := os.ReadFile(filepath.Join(d.path, flushStampFile)); err == nil {
		r.flushStamp, _ = strconv.ParseInt(string(text), 10, 64) // without it, the files' times decide
	}
	for _, source := range []origin{loaded, evaluated} {
		for _, file := range files {
			if strings.HasSuffix(file.Name(), fileSuffixes[source]) {
				r.restoreFile(file.Name(), source)
			}
		}
	}
	for _, file := range files {
		info, err := file.Info()
		if err == nil && strings.HasPrefix(file.Name(), ".") && time.Since(info.ModTime()) > staleTemporaryFileAge {
			d.scheduleChange(file.Name(), nil)
		}
	}
	stop, result := make(chan struct{}), make(chan error)
	go func() { result <- d.runWriter(stop) }()
	d.close = sync.OnceValue(func() error {
		close(stop)
		return <-result
	})
	return nil
}

// restoreFile registers the script in the file name. It removes a file that is corrupt, duplicate or does not fit.
func (r *Registry) restoreFile(name string, source origin) {
	path := filepath.Join(r.state.path, name)
	body, err := os.ReadFile(path)
	if err != nil {
		r.state.log.Warn("skipping a saved script that cannot be read", zap.Error(err))
		return
	}
	s := r.Prepare(body)
	if formatFileName(s, source) != name {
		r.state.log.Warn("skipping a saved script that does not match its SHA", zap.String("file", path))
		r.state.scheduleChange(name, nil)
		return
	}
	if e, added := r.admitScript(s, source); !added {
		r.state.scheduleChange(name, nil)
	} else if info, err := os.Stat(path); err == nil && info.ModTime().Before(time.Now()) {
		e.setRegisteredAt(info.ModTime())
	}
}

// scheduleChange queues a write of s to the file name, or the removal of that file if s is nil.
func (d *stateDirectory) scheduleChange(name string, s *Script) {
	if d == nil {
		return
	}
	d.mutex.Lock()
	previous, isPending := d.pending[name]
	change := fileChange{script: s, onDisk: previous.onDisk || !isPending && s == nil}
	if s == nil && !change.onDisk {
		delete(d.pending, name)
	} else {
		d.pending[name] = change
	}
	d.mutex.Unlock()
	select {
	case d.wake <- struct{}{}:
	default:
	}
}

// dropPending cancels the pending changes of all files but those in keptNames.
func (d *stateDirectory) dropPending(keptNames map[string]bool) {
	if d == nil {
		return
	}
	d.mutex.Lock()
	defer d.mutex.Unlock()
	maps.DeleteFunc(d.pending, func(name string, _ fileChange) bool { return !keptNames[name] })
}

// saveLoaded writes s durably. The caller holds diskMutex. It checks the file on every call, because another proxy may
// have removed it.
func (d *stateDirectory) saveLoaded(s *Script) error {
	if d == nil {
		return nil
	}
	name := formatFileName(s, loaded)
	d.mutex.Lock()
	delete(d.pending, name)
	d.mutex.Unlock()
	if saved, err := os.ReadFile(filepath.Join(d.path, name)); err != nil || !bytes.Equal(saved, s.Original.Body) {
		if err := d.applyChange(name, s); err != nil {
			return fmt.Errorf("save the script in the state directory: %w", err)
		}
	}
	return syncDirectory(d.path)
}

// applyFlush removes the files of all scripts but those in keptNames, and then saves flushStamp unless that is 0. The
// caller holds diskMutex.
func (d *stateDirectory) applyFlush(keptNames map[string]bool, flushStamp int64) error {
	if d == nil {
		return nil
	}
	files, err := os.ReadDir(d.path)
	for _, file := range files {
		if strings.HasSuffix(file.Name(), ".lua") && !keptNames[file.Name()] {
			err = errors.Join(err, d.applyChange(file.Name(), nil))
		}
	}
	if err == nil && flushStamp != 0 {
		err = renameio.WriteFile(filepath.Join(d.path, flushStampFile), strconv.AppendInt(nil, flushStamp, 10), 0o600, renameio.WithTempDir(d.path))
	}
	if err = errors.Join(err, syncDirectory(d.path)); err != nil {
		return fmt.Errorf("empty the state directory: %w", err)
	}
	return nil
}

// applyChange atomically writes s to the file name, or removes that file if s is nil.
func (d *stateDirectory) applyChange(name string, s *Script) error {
	path := filepath.Join(d.path, name)
	if s != nil {
		return renameio.WriteFile(path, s.Original.Body, 0o600, renameio.WithTempDir(d.path))
	}
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// runWriter applies pending changes until stop is closed, and returns the error of the final drain.
func (d *stateDirectory) runWriter(stop <-chan struct{}) error {
	for {
		select {
		case <-d.wake:
			if err := d.drainPending(); err != nil {
				d.log.Warn("cannot update the state directory", zap.Error(err))
			}
		case <-stop:
			return d.drainPending()
		}
	}
}

// drainPending applies the currently pending changes, removals first so that the directory does not outgrow the
// registry, and returns the last error.
func (d *stateDirectory) drainPending() (lastErr error) {
	d.mutex.Lock()
	pending := maps.Clone(d.pending)
	d.mutex.Unlock()
	for _, isRemoval := range []bool{true, false} {
		for name, change := range pending {
			if (change.script == nil) == isRemoval {
				lastErr = cmp.Or(d.applyPending(name), lastErr)
			}
		}
	}
	return lastErr
}

func (d *stateDirectory) applyPending(name string) error {
	d.diskMutex.Lock()
	defer d.diskMutex.Unlock()
	d.mutex.Lock()
	change, isPending := d.pending[name]
	delete(d.pending, name)
	d.mutex.Unlock()
	if !isPending {
		return nil
	}
	return d.applyChange(name, change.script)
}

// syncDirectory makes the renames and removals in the directory at path durable.
func syncDirectory(path string) error {
	directory, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}
