// Package summary describes running migrations for slotwise status, INFO and the metrics.
package summary

import (
	"context"
	"encoding/json"
	"strconv"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	progressVersion = 1
	publishInterval = 500 * time.Millisecond
	// progressTTL is how long the progress of a migrate that has died remains.
	progressTTL      = 5 * time.Second
	maxProgressBytes = 1024
	// UnknownLag is the lag while no migrate runs, and before its first pass has ended.
	UnknownLag = -1
)

// Progress is the state of a running migrate. Its JSON form is a storage format.
type Progress struct {
	Version int `json:"version"`
	// Stage is "copying", "verifying" or "following". It is empty if no migrate runs.
	Stage     string `json:"stage"`
	DoneKeys  int64  `json:"done_keys"`
	TotalKeys int64  `json:"total_keys"`
	// LagMilliseconds is the time since the latest moment up to which all changes have been copied, or UnknownLag.
	LagMilliseconds int64 `json:"lag_ms"`
}

// getProgressKey returns the key of the Progress of the migration whose record has recordKey.
func getProgressKey(recordKey string) string { return recordKey + ":progress" }

// FormatProgressCommand returns the command that reads the Progress of the migration whose record has recordKey.
func FormatProgressCommand(recordKey string) []string {
	return []string{"GETRANGE", getProgressKey(recordKey), "0", strconv.Itoa(maxProgressBytes)}
}

// ParseProgress parses the reply to that command. If reply is nil, an error or of another version, the result has only UnknownLag.
func ParseProgress(reply []byte) (progress Progress) {
	if reply == nil || json.Unmarshal(resp.Text(reply), &progress) != nil || progress.Version != progressVersion {
		return Progress{LagMilliseconds: UnknownLag}
	}
	return progress
}

// Publisher stores a Progress periodically, from its own goroutine, so that the lag grows while the copy is stalled.
type Publisher struct {
	cancel  context.CancelFunc
	running sync.WaitGroup

	mutex    sync.Mutex
	progress Progress
	syncedAt time.Time
}

// SetProgress replaces what is published. syncedAt is zero if the lag is unknown.
func (p *Publisher) SetProgress(progress Progress, syncedAt time.Time) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.progress, p.syncedAt = progress, syncedAt
}

// Start begins to publish for the migration whose record has recordKey, unless p has been started. Failures are ignored, since
// nothing depends on the progress.
func (p *Publisher) Start(ctx context.Context, cluster redisclient.Config, recordKey string) {
	if p.cancel != nil {
		return
	}
	ctx, p.cancel = context.WithCancel(context.WithoutCancel(ctx))
	p.running.Go(func() {
		router, key := &redisclient.Router{Config: cluster, RetryTimeout: publishInterval}, getProgressKey(recordKey)
		defer router.CloseIdle()
		runCommand := func(command ...string) {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second) // a cancelled SET could overtake the DEL
			defer cancel()
			_, _ = router.DoIdempotent(ctx, command[1], command...)
		}
		for ; ctx.Err() == nil; _ = redisclient.Sleep(ctx, publishInterval) {
			runCommand("SADD", recordstore.MigrationIndexKey, key) // the run that this one has replaced removes it
			runCommand("SET", key, p.encodeProgress(), "PX", strconv.FormatInt(progressTTL.Milliseconds(), 10))
		}
		runCommand("DEL", key)
		runCommand("SREM", recordstore.MigrationIndexKey, key)
	})
}

// Stop deletes the progress, if p has been started.
func (p *Publisher) Stop() {
	if p.cancel != nil {
		p.cancel()
		p.running.Wait()
	}
}

func (p *Publisher) encodeProgress() string {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	progress := p.progress
	if progress.Version, progress.LagMilliseconds = progressVersion, UnknownLag; !p.syncedAt.IsZero() {
		progress.LagMilliseconds = time.Since(p.syncedAt).Milliseconds()
	}
	text, _ := json.Marshal(progress) // it has only numbers and strings
	return string(text)
}
