package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/migrate/largekeys"
	"github.com/slotwise/slotwise/internal/migrate/reports"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// gapDelay is how long a gap must not have recurred before a full pass repairs it, unless a fence is due.
	gapDelay = time.Second
	// maxGapRepairs bounds the full passes that repair gaps before one fence.
	maxGapRepairs = 2
	// After maxLargeKeyInvalidations, commands are reported instead, since each invalidation repeats the copy of a large key.
	maxLargeKeyInvalidations = 6
	maxWatchedKeys           = 1024
)

// reportSource is the changeSource for a source that withholds its replication stream.
type reportSource struct {
	m       *migration
	changes *changeSet
	// mayTrack allows the use of client tracking.
	mayTrack bool
	// isFenceDue: a cutover attempt has found the reports complete.
	isFenceDue bool
	// session is nil until the first waitForChanges. It writes to the cluster, and ends the session of any other run.
	session *reports.Session
	store   *cutover.Store
	router  *redisclient.Router
	// infoConn is nil unless the source withholds INFO.
	infoConn *redisclient.Conn
	// evictionCount is the source's latest evicted_keys, unless the session is tracked. prunedEvictionCount is its value before the
	// first full pass or the last pruneEvictedKeys, which ended at prunedAt and took pruneDuration.
	evictionCount, prunedEvictionCount string
	prunedAt                           time.Time
	pruneDuration                      time.Duration

	mutex sync.Mutex
	// databases has each database that may have had keys since the session began.
	databases                 map[int]bool
	changedLargeKeys          reports.KeySet
	largeKeyInvalidationCount int
}

// newReportSource returns a source that records in changes once waitForChanges is called.
func (m *migration) newReportSource(changes *changeSet) *reportSource {
	database, _ := m.Source.Databases.GetIndex()
	s := &reportSource{
		m: m, changes: changes, mayTrack: true, databases: map[int]bool{database: true}, changedLargeKeys: reports.KeySet{},
		store: cutover.NewStore(m.Cluster, m.store.Identity), router: &redisclient.Router{Config: m.Cluster},
	}
	if previous, isReplacement := m.changeSource.(*reportSource); isReplacement {
		s.mayTrack, s.changedLargeKeys = previous.mayTrack, previous.listLargeKeys()
	}
	return s
}

func (s *reportSource) startSession(ctx context.Context) (err error) {
	m, channel := s.m, reports.Channel{Router: s.router, Key: s.store.Identity.Key() + reports.KeySuffix}
	if err := errors.Join(m.checkOwner(ctx), m.store.AddToIndex(ctx, channel.Key)); err != nil {
		return err
	}
	s.session, err = reports.StartSession(ctx, m.source, reports.Options{
		Channel: channel, ListProxyIDs: s.listProxyIDs, DialSource: m.dialSource, CommandTable: m.commandTable, MayTrack: s.mayTrack,
		ListWatchedKeys: s.listLargeKeys, ApplyChanges: s.applyChanges,
		MigrationID: s.store.Identity.ID(), GetOwnCounts: m.getFenceWriteCounts,
	})
	if err == nil && !s.session.IsTracked() {
		m.getGate().PrintNote("client tracking is not in use, so the source runs copies of scripts and libraries that record the keys that they write.")
	}
	return err
}

// getFenceWriteCounts returns the number of each write command that this run's fence, if any, has run on the source.
func (m *migration) getFenceWriteCounts() map[string]int64 {
	if m.fence == nil {
		return nil
	}
	return m.fence.GetSourceWriteCounts()
}

func (s *reportSource) listProxyIDs(ctx context.Context) (ids []string, err error) {
	members, err := s.store.ReadLiveMembers(ctx)
	for _, member := range members {
		ids = append(ids, member.ID)
	}
	return ids, err
}

func (s *reportSource) listLargeKeys() reports.KeySet {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return maps.Clone(s.changedLargeKeys)
}

// addKey records the key name in database. If it is large, its commands are requested from then on. The caller holds the mutex.
func (s *reportSource) addKey(database int, name string) {
	if s.changes.addKey(database, []byte(name)); s.changes.largeKeys.IsTracked(database, []byte(name)) {
		if s.largeKeyInvalidationCount++; len(s.changedLargeKeys) < maxWatchedKeys {
			s.changedLargeKeys[name] = struct{}{}
		}
	}
}

// addDatabase notes that database has keys. A new one needs a full pass, because keys of unknown databases have missed it.
// The caller holds the mutex.
func (s *reportSource) addDatabase(database int) {
	if !s.databases[database] && database != reports.AnyDatabase && s.m.Source.Databases.Includes(database) {
		s.databases[database] = true
		s.changes.requestFullPass(fmt.Sprintf("database %d has come into use", database))
	}
}

func (s *reportSource) listDatabases() []int {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.Sorted(maps.Keys(s.databases))
}

// applyChanges records changes in the changeSet. A key of an unknown database is recorded in each database.
func (s *reportSource) applyChanges(changes *reports.Changes) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if changes.FullPassReason != "" {
		s.changes.requestFullPass(changes.FullPassReason)
	}
	if changes.HasLibraryChange {
		s.changes.markLibrariesChanged()
	}
	for database := range changes.Keys {
		s.addDatabase(database)
	}
	for _, command := range changes.Commands {
		if s.addDatabase(command.Database); s.databases[command.Database] && command.KeyIndex > 0 && command.KeyIndex < len(command.Arguments) {
			s.changes.addCommand(command.Database, command.Arguments[command.KeyIndex], largekeys.Change{Arguments: command.Arguments, KeyIndex: command.KeyIndex})
		}
	}
	for database := range s.databases {
		for name := range changes.Keys[database] {
			s.addKey(database, name)
		}
		for name := range changes.Keys[reports.AnyDatabase] {
			s.addKey(database, name)
		}
	}
}

// checkSource fails if the source is another process or a replica, and notes its databases and evictions.
func (s *reportSource) checkSource(ctx context.Context) (err error) {
	var info redisclient.Info
	if s.infoConn == nil {
		if info, err = s.m.source.ReadInfo(ctx); redisclient.IsDenied(err) {
			s.infoConn, err = s.m.dialSource(ctx)
		}
	}
	if s.infoConn != nil {
		if info, err = readInfoSubstitute(ctx, s.infoConn); err != nil { // a timeout closes the connection
			s.infoConn.Close()
			s.infoConn = nil
		}
	}
	if err != nil {
		return err
	} else if !s.m.isSamePrimary(info) {
		return errSourceReplaced
	}
	if !s.session.IsTracked() {
		s.evictionCount = info.Get("evicted_keys")
		s.prunedEvictionCount = cmp.Or(s.prunedEvictionCount, s.evictionCount)
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for database := range info.KeyCounts() {
		s.addDatabase(database)
	}
	return nil
}

// hasUsableCounts reports whether the source shows its command statistics, and they cover no database that is not migrated.
func (s *reportSource) hasUsableCounts() bool {
	_, isSingle := s.m.Source.Databases.GetIndex()
	return !isSingle && s.session.HasCounts()
}

// translateReportError returns errChangesLost for an error after which a new session may succeed, and otherwise err.
func translateReportError(err error) error {
	if errors.Is(err, reports.ErrInterrupted) {
		return errChangesLost
	}
	return err
}

func (s *reportSource) waitForChanges(ctx context.Context) (err error) {
	if s.session == nil {
		err = s.startSession(ctx)
	} else {
		s.session.SetUrgent(s.isFenceDue || len(s.changes.largeKeys.ListUnfinished()) > 0)
		err = s.session.WaitForChanges(ctx, s.m.source)
	}
	if err != nil {
		return translateReportError(err)
	}
	if reason, seenAt := s.session.GetGap(); reason != "" && time.Since(seenAt) > gapDelay {
		if err := s.repairGap(ctx, reason); err != nil {
			return err
		}
	}
	s.mutex.Lock()
	hasBusyLargeKey := s.largeKeyInvalidationCount >= maxLargeKeyInvalidations
	s.mutex.Unlock()
	switch causeGate := s.m.getGate(); {
	case !hasBusyLargeKey || !s.session.IsTracked():
	case s.hasUsableCounts() || causeGate.IsAllowed(gate.Unchecked):
		s.mayTrack = false
		causeGate.PrintNote("a large key keeps changing, so the proxies will report its commands in place of client tracking.")
		return errChangesLost
	default:
		causeGate.PrintNote("a large key is copied in full after each change. With --allow unchecked, the proxies report its commands instead, " +
			"but a write that bypasses them is neither copied nor noticed.")
	}
	return s.checkSource(ctx)
}

// repairGap requests a full pass for reason.
func (s *reportSource) repairGap(ctx context.Context, reason string) error {
	s.changes.requestFullPass(reason)
	return translateReportError(s.session.ResetBaseline(ctx, s.m.source))
}

func (s *reportSource) hasEnded() bool { return s.session != nil && s.session.HasEnded() }

func (s *reportSource) stopRecording() {
	if s.session != nil {
		if err := s.session.Stop(); err != nil {
			fmt.Fprintf(s.m.Out, "Warning: the source still has recording copies of its function libraries, which work as the originals do: %v.\n", err)
		}
	}
	s.infoConn.Close()
	s.store.Close()
	s.router.CloseIdle()
}

// checkReports is the gate.Check of a run whose changes are reported by the proxies.
func (m *migration) checkReports(ctx context.Context) ([]gate.Finding, error) {
	proxies, err := cutover.ListSourceProxies(ctx, m.source, m.Source, m.store.Identity)
	if err != nil && !redisclient.IsDenied(err) {
		return nil, err
	}
	for _, proxy := range proxies {
		if proxy.ID == "" {
			return nil, fmt.Errorf("the source withholds its replication stream, and the proxy at %s cannot report changes; upgrade it", proxy.Address)
		}
	}
	s := m.changeSource.(*reportSource)
	switch {
	case s.session == nil:
		_, isSingle := m.Source.Databases.GetIndex()
		if hasCounts, canTrack, err := reports.ProbeSource(ctx, m.dialSource, m.commandTable); err != nil || canTrack || hasCounts && !isSingle {
			return nil, err
		}
	case s.hasUsableCounts():
		findings, err := s.session.FindBypassingWrites(ctx, m.source)
		if errors.Is(err, reports.ErrInterrupted) { // the next catchUp starts a new session
			err = nil
		}
		return findings, err
	case s.session.IsTracked():
		return nil, nil
	}
	return []gate.Finding{{
		Cause: gate.Unchecked, Detail: "a write that bypasses the proxies would be neither copied nor noticed",
		Remedy: "Allow the source's user HELLO and CLIENT TRACKING, or make sure that every writer uses a proxy.",
	}}, nil
}

// repairReportGaps precedes a fence. It repeats the full pass until the proxies' reports, if they are in use, are complete.
func (m *migration) repairReportGaps(ctx context.Context) error {
	if s, isReported := m.changeSource.(*reportSource); isReported {
		s.prunedAt = time.Time{}
	}
	for repairCount := 0; ; repairCount++ {
		if err := m.catchUp(ctx); err != nil {
			return err
		}
		s, isReported := m.changeSource.(*reportSource)
		if !isReported || s.session == nil {
			return nil
		}
		reason, _ := s.session.GetGap()
		if reason == "" {
			s.isFenceDue = true
			return nil
		} else if repairCount == maxGapRepairs {
			return fmt.Errorf("the proxies' reports are still incomplete after %d more full passes, because %s", repairCount, reason)
		} else if err := s.repairGap(ctx, reason); err != nil && !errors.Is(err, errChangesLost) {
			return err
		}
	}
}

// waitForFinalChanges is changeSource.waitForChanges while the source is fenced.
func (m *migration) waitForFinalChanges(ctx context.Context) error {
	s, isReported := m.changeSource.(*reportSource)
	if !isReported {
		return m.changeSource.waitForChanges(ctx)
	}
	if err := s.session.WaitForFinalChanges(ctx, m.source); err != nil {
		return err
	}
	if s.hasUsableCounts() {
		findings, err := s.session.AuditFence()
		if err != nil {
			s.changes.requestFullPass(err.Error())
			return err
		} else if err := m.getGate().Enforce(findings...); err != nil {
			return err
		}
	}
	if reason, _ := s.session.GetGap(); reason != "" {
		return fmt.Errorf("everything must be copied again, because %s", reason)
	}
	if err := s.checkSource(ctx); err != nil || s.evictionCount == s.prunedEvictionCount {
		return err
	} else if s.pruneDuration > m.MaxPause/4 {
		m.getGate().PrintNote("the keys that the source has just evicted stay in the cluster, because finding them would not fit into --max-pause.")
		return nil
	}
	s.prunedAt = time.Time{}
	return m.pruneEvictedKeys(ctx)
}

// checkReportedWrites fails if the proxies' reports are in use, and the source has been written since waitForFinalChanges.
func (m *migration) checkReportedWrites(ctx context.Context) error {
	s, isReported := m.changeSource.(*reportSource)
	if !isReported {
		return nil
	}
	if s.session.IsTracked() {
		if err := s.checkFencedKeys(ctx); err != nil {
			return err
		}
	}
	if !s.hasUsableCounts() {
		return nil
	}
	findings, err := s.session.FindFencedCommands(ctx, m.source)
	if err != nil {
		return err
	}
	return m.getGate().Enforce(findings...)
}

// checkFencedKeys copies the keys that have been invalidated under the fence. Unless the source's statistics can reveal a write,
// it first refuses the cutover if one of them differs from its copy.
func (s *reportSource) checkFencedKeys(ctx context.Context) error {
	names, err := s.session.TakeFencedKeys(ctx)
	if err != nil || len(names) == 0 {
		return err
	}
	if !s.hasUsableCounts() {
		for _, database := range s.listDatabases() {
			different, err := s.m.findDifferentKeys(ctx, database, names)
			var findings []gate.Finding
			for _, name := range different {
				findings = append(findings, reports.BypassingWrites.NewFinding("key %.100q changed while the proxies held all writes", name))
			}
			if err := cmp.Or(err, s.m.getGate().Enforce(findings...)); err != nil {
				return err
			}
		}
	}
	if err := s.m.copyLastChanges(ctx); err != nil {
		return err
	}
	return s.m.waitForReplicas(ctx)
}

// pruneEvictedKeys deletes the copies of the keys that the source has evicted, which nothing but client tracking would report.
// It limits that to about a tenth of the time.
func (m *migration) pruneEvictedKeys(ctx context.Context) error {
	s, isReported := m.changeSource.(*reportSource)
	if !isReported || s.evictionCount == s.prunedEvictionCount || time.Since(s.prunedAt) < 10*s.pruneDuration {
		return nil
	}
	startedAt, evictionCount := time.Now(), s.evictionCount
	if err := m.pruneDeletedKeys(ctx); err != nil {
		return err
	}
	s.prunedEvictionCount, s.prunedAt, s.pruneDuration = evictionCount, time.Now(), time.Since(startedAt)
	return nil
}

// restoreSourceLibraries removes the recording variants that a run has left on the source.
func (m *migration) restoreSourceLibraries(ctx context.Context) error {
	conn, err := m.dialSource(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := reports.ReleaseLibraries(ctx, conn, m.store.Identity.ID()); !redisclient.IsDenied(err) {
		return err
	}
	return nil
}
