package cutover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// This file finds the proxies that the roster does not list, and waits for all proxies after a commit.

const (
	// watcherNamePrefix starts the client name of a proxy's connection to the source. Identity.ID, the database or
	// allDatabases, and Member.ID follow, separated by hyphens.
	watcherNamePrefix = "slotwise-proxy-"
	allDatabases      = "all"
	// RecordErrorNameSuffix ends that name while the proxy's polls of the record fail.
	RecordErrorNameSuffix = "-recorderror"
	// earlierWatcherNamePrefix and Identity.ID form that name in the release that has no roster.
	earlierWatcherNamePrefix = "slotwise-watcher-"

	// SwitchTimeout bounds WaitForProxies. It exceeds MemberTimeout, so a dead proxy does not exhaust it.
	SwitchTimeout = 10 * time.Second
	// stableCountDuration is how long the number of connections from the hosts of unlisted proxies must not decrease.
	stableCountDuration = 300 * time.Millisecond
	// probeDuration is more than twice the interval at which the earlier release adds keys to the index.
	probeDuration = 2500 * time.Millisecond
)

// IsWatcherName reports whether clientName is that of the connection over which a proxy polls the source.
func IsWatcherName(clientName string) bool {
	return strings.HasPrefix(clientName, watcherNamePrefix) || strings.HasPrefix(clientName, earlierWatcherNamePrefix)
}

func formatDatabase(source redisclient.Endpoint) string {
	if index, isSingle := source.Databases.GetIndex(); isSingle {
		return strconv.Itoa(index)
	}
	return allDatabases
}

// SourceProxy is a proxy that polls the source.
type SourceProxy struct {
	// Address is the client address of that connection.
	Address string
	// ID is the proxy's Member.ID, or empty for the earlier release.
	ID string
}

// ListSourceProxies returns the proxies that poll source over conn's server and follow the migration with identity, or
// none if CLIENT LIST is denied. It fails if a proxy follows another migration of the same data, because that proxy would
// never switch.
func ListSourceProxies(ctx context.Context, conn *redisclient.Conn, source redisclient.Endpoint, identity Identity) ([]SourceProxy, error) {
	clients, err := conn.ListClients(ctx)
	if err != nil && !redisclient.IsDenied(err) {
		return nil, err
	}
	return findSourceProxies(clients, formatDatabase(source), identity)
}

func findSourceProxies(clients []map[string]string, database string, identity Identity) (proxies []SourceProxy, err error) {
	for _, client := range clients {
		var fields []string // the migration's ID, the database and the member's ID
		if suffix, isProxy := strings.CutPrefix(client["name"], watcherNamePrefix); isProxy {
			fields = strings.Split(suffix, "-")
		} else if id, isProxy := strings.CutPrefix(client["name"], earlierWatcherNamePrefix); isProxy {
			fields = []string{id, allDatabases, ""}
		}
		switch {
		case len(fields) < 3:
		case fields[0] == identity.ID():
			proxies = append(proxies, SourceProxy{client["addr"], fields[2]})
		case fields[1] == database || fields[1] == allDatabases || database == allDatabases:
			err = fmt.Errorf("the proxy at %s has other settings: --source must be spelt the same everywhere, "+
				"and --key-rule and --namespace must agree", client["addr"])
		}
	}
	return proxies, err
}

// CheckSourceProxies fails if a proxy that polls source could not follow the migration with identity.
func CheckSourceProxies(ctx context.Context, source redisclient.Endpoint, identity Identity, allowsEarlierRelease bool) error {
	return withSource(ctx, source, func(conn *redisclient.Conn) error {
		proxies, err := ListSourceProxies(ctx, conn, source, identity)
		for _, proxy := range proxies {
			if proxy.ID == "" && !allowsEarlierRelease {
				return fmt.Errorf("the proxy at %s runs an earlier release, which follows only a first cutover with the ACL fence; upgrade it", proxy.Address)
			}
		}
		return err
	})
}

// checkRollbackProxies fails if a running proxy could not follow a rollback from record.
func (s *Store) checkRollbackProxies(ctx context.Context, record Record) error {
	if err := s.checkOtherRosters(ctx); err != nil || record.Version != aclFormat {
		return err
	}
	return s.detectEarlierRelease(ctx)
}

// checkOtherRosters fails if a live proxy serves this migration's keys from the cluster under another identity, as one does
// that has learnt of the commit from the marker with another spelling of the source. It would not follow a rollback.
func (s *Store) checkOtherRosters(ctx context.Context) error {
	keys, err := ListIndexKeys(ctx, s.router)
	if err != nil {
		return err
	}
	for _, key := range keys {
		recordKey, isRoster := strings.CutSuffix(key, rosterSuffix)
		if !isRoster || recordKey == s.records.Key {
			continue
		}
		members, err := ReadRoster(ctx, s.router, recordKey)
		if err != nil {
			return err
		}
		for _, member := range members {
			if member.IsLive() && member.Phase == OnCluster && member.sharesKeysWith(s.Identity) {
				return fmt.Errorf("the proxy %s serves the same keys with --source %s, and would not follow this rollback; "+
					"spell --source the same everywhere", member, member.Source)
			}
		}
	}
	return nil
}

// sharesKeysWith reports whether two migrations have the same key mapping and a database in common.
func (i Identity) sharesKeysWith(other Identity) bool {
	_, database, _ := strings.Cut(i.Source, "/")
	_, otherDatabase, _ := strings.Cut(other.Source, "/")
	return i.KeyMapping == other.KeyMapping && (database == otherDatabase || database == "" || otherDatabase == "")
}

// detectEarlierRelease fails if a proxy of the earlier release follows the migration, whose record must be in
// aclFormat. Such a proxy has no connection to the source, but each second it adds requestedKey to the index.
func (s *Store) detectEarlierRelease(ctx context.Context) error {
	if _, err := s.runCommand(ctx, "DEL", s.requestedKey()); err != nil { // only a cutover needs the key
		return err
	}
	// A restoreIndex that found the key before its deletion can add it once more.
	for range 2 {
		if isAdded, err := s.waitForIndexEntry(ctx, s.requestedKey()); err != nil || !isAdded {
			return err
		}
	}
	return errors.New("a proxy of an earlier release runs with --source, and could not follow a rollback; upgrade every proxy")
}

// waitForIndexEntry removes key from the index, and reports whether it is added again within probeDuration.
func (s *Store) waitForIndexEntry(ctx context.Context, key string) (isAdded bool, err error) {
	err = s.RemoveFromIndex(ctx, key)
	// Counting the polls extends the wait if the machine stalls.
	for pollCount := 0; err == nil && !isAdded && pollCount < int(probeDuration/activeInterval); pollCount++ {
		var keys []string
		if err = redisclient.Sleep(ctx, activeInterval); err == nil {
			keys, err = ListIndexKeys(ctx, s.router)
			isAdded = slices.Contains(keys, key)
		}
	}
	return isAdded, err
}

// WaitForProxies waits until every proxy has applied the commit of record, and its clients have left the other side. It
// returns the names of those that have not within SwitchTimeout, or send no heartbeats.
// known is the result of ListSourceProxies before the fence.
func WaitForProxies(ctx context.Context, store *Store, source redisclient.Endpoint, record Record, known ...SourceProxy) (lateNames []string, err error) {
	parent := ctx
	ctx, cancel := context.WithTimeout(ctx, SwitchTimeout)
	defer cancel()
	hasSwitched := func(m Member) bool { return m.Epoch > record.Epoch || m.Epoch == record.Epoch && m.HasSwitched }
	pending, err := store.waitForMembers(ctx, fencedInterval, hasSwitched)
	var members []Member
	if err == nil {
		members, err = store.ReadRoster(ctx)
		// A member that has timed out may only be suspended or partitioned.
		pending = slices.DeleteFunc(slices.Clone(members), func(m Member) bool { return m.IsLive() || m.HasStopped || m.Age > memberRetention || hasSwitched(m) })
	}
	if err == nil && record.GetPhase() == OnCluster {
		lateNames, err = waitForUnlistedProxies(ctx, store.Identity, source, members, known)
	}
	for _, member := range pending {
		if !slices.Contains(lateNames, member.Name) {
			lateNames = append(lateNames, member.Name)
		}
	}
	if len(lateNames) > 0 && parent.Err() == nil {
		return lateNames, nil
	}
	return lateNames, err
}

// waitForUnlistedProxies waits until the source has no connection of a watcher, which includes that of a suspended member.
// A proxy outside the roster closes that connection just before it moves its clients, so this also waits while the number
// of connections from its host decreases.
func waitForUnlistedProxies(ctx context.Context, identity Identity, source redisclient.Endpoint, members []Member, known []SourceProxy) (lateNames []string, err error) {
	memberNames, unlistedHosts := map[string]string{}, map[string]bool{}
	for _, member := range members {
		memberNames[member.ID] = member.Name
	}
	getHost := func(address string) string { return address[:max(0, strings.LastIndexByte(address, ':'))] }
	err = withSource(ctx, source, func(conn *redisclient.Conn) error {
		for lastCount, changedAt := -1, time.Now(); ; {
			clients, err := conn.ListClients(ctx)
			if redisclient.IsDenied(err) {
				return nil
			} else if err != nil {
				return err
			}
			proxies, _ := findSourceProxies(clients, formatDatabase(source), identity)
			lateNames = nil
			for _, proxy := range proxies {
				lateNames = append(lateNames, cmp.Or(memberNames[proxy.ID], proxy.Address))
			}
			for _, proxy := range slices.Concat(proxies, known) {
				if memberNames[proxy.ID] == "" {
					unlistedHosts[getHost(proxy.Address)] = true
				}
			}
			count := len(slices.DeleteFunc(clients, func(client map[string]string) bool {
				return !unlistedHosts[getHost(client["addr"])] || strings.HasPrefix(client["name"], "slotwise-")
			}))
			if count < lastCount || len(proxies) > 0 {
				changedAt = time.Now()
			}
			if lastCount = count; len(proxies) == 0 && (count == 0 || time.Since(changedAt) > stableCountDuration) {
				return nil
			}
			if err := redisclient.Sleep(ctx, activeInterval); err != nil {
				return err
			}
		}
	})
	return lateNames, err
}

// CountProxies returns the number of proxies that are live members, or are among sourceProxies.
func (s *Store) CountProxies(ctx context.Context, sourceProxies []SourceProxy) (int, error) {
	members, err := s.ReadLiveMembers(ctx)
	ids := map[string]bool{}
	for _, member := range members {
		ids[member.ID] = true
	}
	for _, proxy := range sourceProxies {
		ids[cmp.Or(proxy.ID, proxy.Address)] = true
	}
	return len(ids), err
}
