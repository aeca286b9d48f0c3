// Package secrets reads passwords, certificates and keys from files, and reloads them when they change.
//
// Its getters only load a pointer, so an event loop may call them.
package secrets

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// A change takes two polls, so it takes effect within about a second.
	pollInterval = 500 * time.Millisecond
	maxFileBytes = 4 << 20
)

// Watcher reloads secrets. It compares contents, since timestamps and file events miss the symlink swaps by which
// Kubernetes updates a Secret. Register every secret before calling Run.
type Watcher struct {
	log    *zap.Logger
	groups []*fileGroup
}

// NewWatcher returns a Watcher with no secrets.
func NewWatcher(log *zap.Logger) *Watcher { return &Watcher{log: log} }

// Run polls the files until ctx ends. With no files, it returns immediately.
func (w *Watcher) Run(ctx context.Context) {
	for len(w.groups) > 0 && redisclient.Sleep(ctx, pollInterval) == nil {
		w.pollFiles()
	}
}

// fileGroup is the set of files that form one value, such as a certificate and its key.
type fileGroup struct {
	paths []string
	// publish parses contents and stores the value. On an error, the previous value stays in effect.
	publish func(contents [][]byte) error
	// These hold the contents of each file, or nil if reading failed.
	lastPolled  [][]byte
	lastApplied [][]byte // last published or reported
	// retryAt, unless it is zero, is when the rejected contents in lastApplied become valid.
	retryAt time.Time
}

// pollFiles reads every group, and applies a change once two consecutive polls have read the same contents. One poll is
// not enough, because a partly written password is still well-formed.
func (w *Watcher) pollFiles() {
	for _, g := range w.groups {
		contents, err := g.readContents()
		stable := slices.EqualFunc(contents, g.lastPolled, bytes.Equal)
		g.lastPolled = contents
		isRetryDue := !g.retryAt.IsZero() && time.Now().After(g.retryAt)
		if !stable || !isRetryDue && slices.EqualFunc(contents, g.lastApplied, bytes.Equal) {
			continue
		}
		g.lastApplied, g.retryAt = contents, time.Time{}
		if err == nil {
			err = g.publish(contents)
		}
		if early, ok := errors.AsType[*notYetValidError](err); ok {
			g.retryAt = early.validFrom
		}
		if err != nil {
			w.log.Warn("keeping the last valid secret", zap.Error(err))
		} else {
			w.log.Info("secret reloaded", zap.Strings("files", g.paths))
		}
	}
}

func (g *fileGroup) readContents() (contents [][]byte, err error) {
	contents = make([][]byte, len(g.paths))
	for i, path := range g.paths {
		if contents[i], err = readFile(path); err != nil {
			return nil, err
		}
	}
	return contents, nil
}

// watchFiles loads a value from paths with parse, registers the files with w, and returns a getter of the last valid
// value.
func watchFiles[T string | keyPair | certPool](w *Watcher, parse func(contents [][]byte) (T, error), paths ...string) (func() T, error) {
	var current atomic.Pointer[T]
	g := &fileGroup{paths: paths, publish: func(contents [][]byte) error {
		value, err := parse(contents)
		if err != nil {
			return fmt.Errorf("%s: %w", strings.Join(paths, " and "), err)
		}
		current.Store(&value)
		return nil
	}}
	contents, err := g.readContents()
	if err != nil {
		return nil, err
	}
	if err := g.publish(contents); err != nil {
		return nil, err
	}
	g.lastPolled, g.lastApplied = contents, contents
	w.groups = append(w.groups, g)
	return func() T { return *current.Load() }, nil
}

// readFile returns a file's text as UTF-8 if it starts with a BOM, and else its bytes.
func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxFileBytes+1))
	if len(content) > maxFileBytes {
		return nil, fmt.Errorf("%s: larger than %d MiB", path, maxFileBytes>>20)
	}
	return content, err
}
