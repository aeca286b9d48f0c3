package largekeys

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/values"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	// syncDuration is the time after which Sync starts no further step, so that other keys are copied too.
	syncDuration = 200 * time.Millisecond
	// maxFailures is the number of consecutive copies of one key that may fail, or differ from the origin.
	maxFailures = 3
	// clockMargin exceeds the difference between the clocks of this process and the origin.
	clockMargin = time.Second
)

// errMismatch means that verification has found a difference.
var errMismatch = errors.New("it differs in the destination after being copied; is something else writing to it?")

// errUnsupported means that a stream has idempotency records, or pending entries that XNACK has released or that lie
// above its last ID.
var errUnsupported = fmt.Errorf("%w: only DUMP can copy its state", errDiverged)

// progress is the state of a copy after a step.
type progress uint8

const (
	progressBehind  progress = iota // whole pages remain
	progressLagging                 // less than a page remains, which the origin has gained meanwhile
	progressSynced                  // the copy has every change that was recorded before the step
)

// valueCopier is one copy of a key of one type, into an empty destination key.
type valueCopier interface {
	// runStep applies the recorded changes and copies the next page, if one remains.
	runStep(ctx context.Context, s *session) (progress, error)
	// verifyPage compares the next page between the sides, and returns errMismatch if it differs. It may also apply
	// changes. isLast means that the next call starts at the first page again.
	verifyPage(ctx context.Context, s *session) (isLast bool, err error)
}

// valueType describes one reply to TYPE.
type valueType struct {
	lengthCommand string
	rules         map[string]rule
	newCopier     func() valueCopier
}

var valueTypes = map[string]valueType{
	"string": {"STRLEN", stringRules, func() valueCopier { return &stringCopier{} }},
	"list":   {"LLEN", listRules, func() valueCopier { return &listCopier{} }},
	"hash":   {"HLEN", hashRules, func() valueCopier { return &memberCopier{collection: &hashCollection{}} }},
	"set":    {"SCARD", setRules, func() valueCopier { return &memberCopier{collection: setCollection{}} }},
	"zset":   {"ZCARD", sortedSetRules, func() valueCopier { return &memberCopier{collection: sortedSetCollection{}} }},
	"stream": {"XLEN", streamRules, func() valueCopier { return &streamCopier{} }},
}

// copyState is the part of a trackedKey that only Sync changes.
type copyState struct {
	copier valueCopier
	page   pageSizer
	// lengthCommand is empty if the lengths of equal keys may differ.
	lengthCommand        string
	destinationHasExpiry bool
	// copiesFromTail is the direction in which a list is copied.
	copiesFromTail bool
	failureCount   int
	hasWarned      bool
}

// Route gives Sync access to one key.
type Route struct {
	Origin, Destination Side
	// ReadExpiry returns what PEXPIRETIME would for the origin's key.
	ReadExpiry func(context.Context) (int64, error)
	// WaitForChanges returns once every change made before the call has been passed to the Tracker.
	WaitForChanges func(context.Context) error
	// WarnOfRepeatedCopies, which may be nil, is called once if slow copies of the key are invalidated again and again.
	WarnOfRepeatedCopies func(reason string)
}

// session is one call of Sync.
type session struct {
	Route
	*copyState
	tracker                  *Tracker
	key                      *trackedKey
	hasPositions, isDraining bool
}

// Sync works on the copy of id, which must be tracked, for a limited time. It reports whether work remains, apart from
// changes that are recorded during the call. It replaces the destination's key.
func (t *Tracker) Sync(ctx context.Context, id KeyID, route Route) (hasMoreWork bool, err error) {
	t.mutex.Lock()
	key := t.keys[id]
	s := &session{route, &key.copyState, t, key, t.hasPositions, t.isDraining}
	// An invalid copy in progress is finished, so that the destination holds an approximation of the whole value.
	needsRestart := !key.isValid() && (!key.isCopying || t.isDraining)
	isDelayed := needsRestart && !t.isDraining && key.shortLivedCount >= maxShortLivedCopies && time.Now().Before(key.getBackoffEnd())
	copyDuration := key.finishedAt.Sub(key.startedAt)
	if key.isCopying {
		copyDuration = time.Since(key.startedAt)
	}
	reason, needsWarning := key.reason, !key.isValid() && key.shortLivedCount >= maxShortLivedCopies && copyDuration > syncDuration
	t.mutex.Unlock()
	if needsWarning && !key.hasWarned && route.WarnOfRepeatedCopies != nil {
		key.hasWarned = true
		route.WarnOfRepeatedCopies(reason)
	}
	if isDelayed {
		return true, nil
	}
	if needsRestart {
		err = s.startCopy(ctx)
	}
	isStarted := err == nil
	if isStarted {
		err = s.runSteps(ctx)
	}
	isUnsupported := errors.Is(err, errUnsupported)
	if err != nil {
		if err = s.abandonCopy(ctx, err, isStarted); err != nil {
			err = fmt.Errorf("copying the large key %.100q: %w", id.Name, err)
		}
	}
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if key.isValid() && key.progress != progressBehind && !key.needsVerification { // this copy has succeeded
		key.failureCount = 0
	}
	if isUnsupported {
		if t.unsupportedKeys == nil {
			t.unsupportedKeys = map[KeyID]bool{}
		}
		t.unsupportedKeys[id] = true
	}
	return t.isUnfinishedLocked(key), err
}

// startCopy deletes the destination's key, and starts recording changes for the origin's current type.
func (s *session) startCopy(ctx context.Context) error {
	// Otherwise an earlier command, such as the RENAME that created the key, could invalidate the new copy.
	if err := s.WaitForChanges(ctx); err != nil {
		return err
	}
	reply, err := s.Origin.readOne(ctx, "TYPE")
	if err != nil {
		return err
	}
	valueType, isSupported := valueTypes[string(resp.Text(reply))]
	if !isSupported {
		return fmt.Errorf("%w: its type has become %s", errDiverged, resp.Text(reply))
	}
	s.tracker.mutex.Lock()
	s.key.rules, s.key.isCopying, s.key.progress, s.key.startedAt = valueType.rules, true, progressBehind, time.Now()
	s.key.earliestExpiry = math.MaxInt64
	s.tracker.mutex.Unlock()
	maxPageSize := cmp.Or(s.tracker.MaxPageSize, defaultMaxPageSize)
	s.copier, s.lengthCommand, s.page = valueType.newCopier(), valueType.lengthCommand, pageSizer{min(firstPageSize, maxPageSize), maxPageSize}
	s.destinationHasExpiry = false
	if _, err = s.readExpiry(ctx); err != nil {
		return err
	}
	return s.Destination.unlinkKey(ctx)
}

// abandonCopy invalidates the copy after cause. It returns cause unless another copy may succeed.
func (s *session) abandonCopy(ctx context.Context, cause error, isStarted bool) error {
	// If a client replaces the key, the sides differ, and a server may reject an index or ID of the previous value.
	if errors.Is(cause, errMismatch) || isStarted && !errors.Is(cause, errDiverged) && redisclient.HasCode(cause, "ERR") {
		if err := s.WaitForChanges(ctx); err != nil {
			cause = err
		} else if !s.isValid() {
			cause = errDiverged
		} else if _, err := s.readExpiry(ctx); err != nil {
			cause = err
		}
	}
	reason := cause.Error()
	if ctx.Err() != nil {
		reason = "" // keep the reason for the copy that has timed out
	}
	s.tracker.mutex.Lock()
	defer s.tracker.mutex.Unlock()
	s.tracker.invalidateLocked(s.key, reason)
	s.finishCopyLocked()
	if errors.Is(cause, errDiverged) {
		s.failureCount = 0
		return nil
	}
	if s.failureCount++; s.failureCount < maxFailures && ctx.Err() == nil {
		return nil
	}
	s.failureCount = 0
	return cause
}

func (s *session) finishCopyLocked() {
	if s.key.isCopying {
		s.key.isCopying, s.key.finishedAt = false, time.Now()
	}
}

// runSteps copies and verifies pages for about syncDuration. The destination's key has no expiry meanwhile, since a
// write after its expiry would create a key with only part of the value.
func (s *session) runSteps(ctx context.Context) error {
	if s.destinationHasExpiry {
		if replies, err := s.Destination.writeAll(ctx, s.Destination.buildCommand("PERSIST")); err != nil {
			return err
		} else if resp.Int(replies[0]) != 1 {
			return fmt.Errorf("%w: the copy expired before the key", errDiverged)
		}
		s.destinationHasExpiry = false
	}
	for deadline := time.Now().Add(syncDuration); time.Now().Before(deadline); {
		changeCount := s.getChangeCount()
		state, err := s.copier.runStep(ctx, s)
		if err != nil {
			return err
		}
		needsVerification := s.recordProgress(state)
		switch {
		case state == progressBehind:
		case needsVerification:
			if err := s.verifyNextPage(ctx); err != nil {
				return err
			}
		case state == progressLagging:
			return s.copyExpiry(ctx)
		default:
			if err := s.compareLengths(ctx, changeCount); err != nil {
				return err
			}
			return s.copyExpiry(ctx)
		}
	}
	s.tracker.mutex.Lock()
	s.key.progress = min(s.key.progress, progressLagging) // the lengths have not been compared
	s.tracker.mutex.Unlock()
	return s.copyExpiry(ctx)
}

// recordProgress records the result of a step, and reports whether the copy is to be verified now.
func (s *session) recordProgress(state progress) (needsVerification bool) {
	s.tracker.mutex.Lock()
	defer s.tracker.mutex.Unlock()
	if s.key.progress = state; state != progressBehind {
		s.finishCopyLocked()
	}
	return s.key.needsVerification && s.key.isValid() && !s.isDraining
}

func (s *session) verifyNextPage(ctx context.Context) error {
	isLast, err := s.copier.verifyPage(ctx, s)
	s.tracker.mutex.Lock()
	defer s.tracker.mutex.Unlock()
	s.key.needsVerification = !isLast || err != nil
	return err
}

// readExpiry returns the origin's expiry time, or a negative number for none. It fails if the key has been deleted, or
// if it may have expired and been created again, which only a replication stream reports.
func (s *session) readExpiry(ctx context.Context) (int64, error) {
	s.tracker.mutex.Lock()
	earliest := s.key.earliestExpiry
	s.key.earliestExpiry = math.MaxInt64
	s.tracker.mutex.Unlock()
	expiry, err := s.ReadExpiry(ctx)
	switch {
	case err != nil:
		return 0, err
	case expiry == values.NoSuchKey:
		return 0, fmt.Errorf("%w: the key was deleted", errDiverged)
	case !s.hasPositions && expiry != earliest && earliest < time.Now().Add(clockMargin).UnixMilli():
		return 0, fmt.Errorf("%w: the key may have expired", errDiverged)
	case expiry > 0:
		s.tracker.mutex.Lock()
		defer s.tracker.mutex.Unlock()
		s.key.earliestExpiry = min(s.key.earliestExpiry, expiry)
	}
	return expiry, nil
}

// copyExpiry gives the destination's key, which has no expiry, that of the origin.
func (s *session) copyExpiry(ctx context.Context) error {
	expiry, err := s.readExpiry(ctx)
	if err != nil || expiry < 0 {
		return err
	}
	replies, err := s.Destination.writeAll(ctx, s.Destination.buildCommand("PEXPIREAT", formatInteger(expiry)))
	s.destinationHasExpiry = err == nil && resp.Int(replies[0]) == 1
	return err
}

// compareLengths returns errMismatch if the lengths differ, although the key has had only the changeCount changes that
// preceded the last step. The last Sync of each key, for which writes are paused, thereby proves that no member is left over.
func (s *session) compareLengths(ctx context.Context, changeCount int) error {
	if s.lengthCommand != "" {
		originLength, err := s.Origin.readOne(ctx, s.lengthCommand)
		if err != nil {
			return err
		}
		destinationLength, err := s.Destination.readOne(ctx, s.lengthCommand)
		if err != nil {
			return err
		}
		if resp.Int(originLength) != resp.Int(destinationLength) {
			if err := s.WaitForChanges(ctx); err != nil || s.getChangeCount() != changeCount {
				return err
			}
			return errMismatch
		}
	}
	s.failureCount = 0
	return nil
}

func (s *session) getChangeCount() int {
	s.tracker.mutex.Lock()
	defer s.tracker.mutex.Unlock()
	return s.key.changeCount
}

func (s *session) isValid() bool {
	s.tracker.mutex.Lock()
	defer s.tracker.mutex.Unlock()
	return s.key.isValid()
}

// takeChanges returns and clears the recorded changes.
func (s *session) takeChanges() changes {
	s.tracker.mutex.Lock()
	defer s.tracker.mutex.Unlock()
	taken := s.key.changes
	s.key.changes = changes{}
	s.tracker.recordedBytes -= taken.byteCount
	return taken
}

// takeCommands returns and clears the recorded commands up to position. It is for types that record only commands.
func (s *session) takeCommands(position Position) ([]recordedCommand, error) {
	s.tracker.mutex.Lock()
	defer s.tracker.mutex.Unlock()
	recorded := &s.key.changes
	count := 0
	for _, next := range recorded.commands {
		if next.position.ReplicationID != position.ReplicationID {
			return nil, fmt.Errorf("%w: the key has moved to another node", errDiverged)
		} else if next.position.Offset > position.Offset {
			break
		}
		count++
		recorded.byteCount -= next.getByteCount()
		s.tracker.recordedBytes -= next.getByteCount()
	}
	taken := recorded.commands[:count]
	recorded.commands = append([]recordedCommand(nil), recorded.commands[count:]...)
	return taken, nil
}

// isMemberChanged reports whether a change that has not been taken names member.
func (s *session) isMemberChanged(member string) bool {
	s.tracker.mutex.Lock()
	defer s.tracker.mutex.Unlock()
	return s.key.changes.hasMember(member)
}
