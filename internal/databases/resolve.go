package databases

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/markers"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// MaxEmulated bounds the emulated databases of a cluster, since every proxy polls all their markers.
	MaxEmulated = 1024
	// firstValkeyWithDatabases is the first major version that can have several databases in a cluster. No Redis can.
	firstValkeyWithDatabases = 9
	// primaryTimeout is how long a primary may take to answer. It is long, since the node may be running a FLUSHDB that
	// the other primaries have yet to receive.
	primaryTimeout = 5 * time.Second
	replicaTimeout = time.Second
	// stragglerTimeout is how long the other primaries may take to answer after one that lacks the database.
	stragglerTimeout = 250 * time.Millisecond
	// MaxResolveDuration is the longest that the steps of one call of Resolve take together.
	MaxResolveDuration = 2*primaryTimeout + replicaTimeout + confirmationDelay
)

var (
	// ErrTooManyDatabases means that the cluster has MaxEmulated emulated databases, and so cannot have another.
	ErrTooManyDatabases = fmt.Errorf("the cluster has %d emulated databases, which is the limit", MaxEmulated)

	// ErrRevoked means that the database is in stateRevoked.
	ErrRevoked = errors.New("it got native keys while this proxy emulated it; restart the proxy")

	errNoPrimary = errors.New("no primary is available")
)

// nodeReport is what one node says about a database. If err is nil, conn is the control user's connection to the process
// that said it.
type nodeReport struct {
	conn *redisclient.Conn
	// isSupported: the node has the database natively. hasKeys: it has keys there.
	isSupported, hasKeys bool
	// canHaveDatabases: its version has the setting cluster-databases.
	canHaveDatabases bool
	err              error
}

// Access is what a client is about to do with a database.
type Access bool

// The values of Access.
const (
	ForReading Access = false
	ForWriting Access = true
)

// Resolve returns once IsResolved, or for ForWriting IsWritable, is true for database. user returns the credentials of a
// user who may select it. It may be nil if the control user may.
//
// The database is emulated if it has a marker, or if a node lacks it and no primary has native keys in it.
func (r *Registry) Resolve(ctx context.Context, database int, access Access, user func() redisclient.Credentials) error {
	if state := r.getState(database); state == stateUnresolved || state == stateProvisional && access == ForWriting {
		if err := r.decideState(ctx, database, access, user); err != nil {
			return err
		}
	}
	if state := r.getState(database); state == stateRevoked {
		return ErrRevoked
	} else if state == stateMarked && access == ForWriting {
		if err := redisclient.Sleep(ctx, time.Until(*r.confirmedAt.Load())); err != nil {
			return err
		}
		r.isConfirmed.Store(true)
	}
	return nil
}

// ReviewProvisional repeats the decision for each provisional database if a node has joined or restarted since then, as it
// may now have native databases. startTask runs that in the background.
func (r *Registry) ReviewProvisional(ctx context.Context, startTask func(func())) {
	if !r.HasEmulated() {
		return
	}
	runIDs := r.formatRunIDs(ctx)
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for database, decision := range r.provisional {
		if decision.runIDs != runIDs {
			r.provisional[database] = provisionalDecision{runIDs, decision.user}
			startTask(func() {
				if r.decideState(ctx, database, ForReading, decision.user) != nil {
					r.advanceState(database, stateProvisional, decision) // the next call tries again
				}
			})
		}
	}
}

func (r *Registry) formatRunIDs(ctx context.Context) string {
	shards, _ := r.getShards(ctx)
	var runIDs []string
	for _, node := range redisclient.ListNodes(shards...) {
		runIDs = append(runIDs, node.RunID)
	}
	slices.Sort(runIDs)
	return strings.Join(runIDs, " ")
}

// decideState advances the state of database, if it is unresolved or provisional.
func (r *Registry) decideState(ctx context.Context, database int, access Access, user func() redisclient.Credentials) error {
	initial := r.getState(database)
	select {
	case r.resolving <- struct{}{}:
		defer func() { <-r.resolving }()
	case <-ctx.Done():
		return ctx.Err()
	}
	state := r.getState(database)
	if state != stateUnresolved && state != stateProvisional || state != initial && access == ForReading {
		return nil
	}
	decision := provisionalDecision{r.formatRunIDs(ctx), user}
	primaries, isNative, err := r.inspectCluster(ctx, database, access, user)
	defer closeConns(primaries)
	switch {
	case err != nil || r.IsMarked(database):
		return err
	case isNative && state == stateUnresolved:
		r.advanceState(database, stateNative, decision)
		return nil
	case slices.ContainsFunc(primaries, hasNativeKeys):
		r.advanceState(database, stateRevoked, decision)
		return nil
	}
	// Where a restart suffices to switch native databases on, even a reader needs the marker to agree with later writers.
	if access == ForWriting || slices.ContainsFunc(primaries, func(report nodeReport) bool { return report.canHaveDatabases }) {
		if err = r.createMarker(ctx, primaries, database); err == nil || access == ForWriting {
			return err
		}
	}
	r.advanceState(database, stateProvisional, decision)
	return nil
}

// WouldEmulate reports whether Resolve would emulate database. It changes nothing in the cluster.
func (r *Registry) WouldEmulate(ctx context.Context, database int) (bool, error) {
	if r.getState(database) == stateNative {
		return false, nil
	}
	primaries, isNative, err := r.inspectCluster(ctx, database, ForWriting, nil)
	closeConns(primaries)
	return r.IsEmulated(database) || !isNative, err
}

// inspectCluster records the primaries' markers, and reports whether database is native unless it has one. It returns the
// reports of the primaries that have answered, whose connections the caller closes.
func (r *Registry) inspectCluster(ctx context.Context, database int, access Access, user func() redisclient.Credentials) (primaries []nodeReport, isNative bool, err error) {
	shards, err := r.getShards(ctx)
	if err != nil {
		return nil, false, err
	}
	var primaryNodes, replicaNodes []*redisclient.Node
	for _, shard := range shards {
		primaryNodes, replicaNodes = append(primaryNodes, shard.Primary), append(replicaNodes, shard.Replicas...)
	}
	primaries, err = r.inspectNodes(ctx, primaryNodes, primaryTimeout, database, access, user)
	if len(primaries) == 0 {
		return nil, false, cmp.Or(err, errNoPrimary)
	}
	if slices.ContainsFunc(primaries, hasNativeKeys) {
		return primaries, true, nil
	}
	if isNative = !slices.ContainsFunc(primaries, lacksDatabase); isNative {
		replicas, _ := r.inspectNodes(ctx, replicaNodes, replicaTimeout, database, access, user) // one that is down is ignored
		isNative = !slices.ContainsFunc(replicas, lacksDatabase)
		closeConns(replicas)
	}
	return primaries, isNative, nil
}

func lacksDatabase(report nodeReport) bool { return !report.isSupported }

func hasNativeKeys(report nodeReport) bool { return report.hasKeys }

func closeConns(reports []nodeReport) {
	for _, report := range reports {
		report.conn.Close()
	}
}

// inspectNodes returns the reports of those of nodes that answer within timeout, and the error of one that does not.
func (r *Registry) inspectNodes(ctx context.Context, nodes []*redisclient.Node, timeout time.Duration, database int, access Access,
	user func() redisclient.Credentials,
) (reports []nodeReport, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	nodes = slices.DeleteFunc(nodes, func(node *redisclient.Node) bool { return node.Failed })
	all := make([]nodeReport, len(nodes))
	var group sync.WaitGroup
	for i, node := range nodes {
		group.Go(func() {
			all[i] = r.inspectNode(ctx, r.config.Endpoint(node.Address, node.ServerName), database, user)
			if access == ForReading && all[i].err == nil && !all[i].isSupported && !all[i].canHaveDatabases {
				time.AfterFunc(stragglerTimeout, cancel) // no marker is loaded, so the slow nodes are not needed
			}
		})
	}
	group.Wait()
	for _, report := range all {
		if report.err == nil {
			reports = append(reports, report)
		} else {
			report.conn.Close()
			err = report.err
		}
	}
	return reports, err
}

// inspectNode reads the markers last. A node that has been restarted with the database therefore shows every marker that
// was loaded because it lacked the database.
func (r *Registry) inspectNode(ctx context.Context, endpoint redisclient.Endpoint, database int, user func() redisclient.Credentials) (report nodeReport) {
	if report.conn, report.err = endpoint.Dial(ctx); report.err != nil {
		return report
	}
	info, err := report.conn.ReadInfo(ctx, "keyspace", "server")
	report.canHaveDatabases = info.Int("valkey_version") >= firstValkeyWithDatabases
	if report.hasKeys = info.KeyCounts()[database] > 0; err == nil {
		report.isSupported, err = probeSupport(ctx, endpoint, database, user)
		if redisclient.IsDenied(err) && !report.canHaveDatabases {
			err = nil
		}
	}
	var marked []int
	if err == nil {
		marked, err = readNodeMarkers(ctx, report.conn)
	}
	switch {
	case err == nil:
		r.RecordMarkers(marked...)
	case report.isSupported && redisclient.IsDenied(err): // a native database needs no function commands
	default:
		report.err = err
	}
	return report
}

// probeSupport reports whether the node at endpoint accepts a SELECT of database. It sends that as user and, if the result is
// neither, as the control user.
func probeSupport(ctx context.Context, endpoint redisclient.Endpoint, database int, user func() redisclient.Credentials) (isSupported bool, err error) {
	endpoints := []redisclient.Endpoint{endpoint}
	if user != nil {
		endpoint.Credentials = user
		endpoints = slices.Insert(endpoints, 0, endpoint)
	}
	for _, endpoint := range endpoints {
		var conn *redisclient.Conn
		if conn, err = endpoint.Dial(ctx); err == nil {
			_, err = conn.Do(ctx, "SELECT", strconv.Itoa(database))
			conn.Close()
		}
		if err == nil || redisclient.HasCode(err, "ERR SELECT is not allowed", "ERR DB index is out of range", "ERR unknown command") {
			return err == nil, nil
		}
	}
	return false, err
}

// createMarker loads the marker of database on primaries. It succeeds if one accepts it, since proxies copy it to the others.
// If any of them lacks the database, such a node must be the first.
func (r *Registry) createMarker(ctx context.Context, primaries []nodeReport, database int) (err error) {
	if len(r.ListMarked()) >= MaxEmulated {
		return ErrTooManyDatabases
	}
	ctx, cancel := context.WithTimeout(ctx, primaryTimeout)
	defer cancel()
	hasUnsupported := slices.ContainsFunc(primaries, lacksDatabase)
	for _, first := range primaries {
		if hasUnsupported && first.isSupported {
			continue
		}
		if err = markers.Database.LoadOnNode(ctx, first.conn, database); err == nil {
			var group sync.WaitGroup
			for _, primary := range primaries {
				group.Go(func() { // SyncMarkers makes up for a failure, and only one primary accepts the key
					_ = markers.Database.LoadOnNode(ctx, primary.conn, database)
					_, _ = primary.conn.Do(ctx, "SADD", BackupKey, markers.Database.FormatName(database))
				})
			}
			group.Wait()
			r.RecordMarkers(database)
			return nil
		}
	}
	return fmt.Errorf("load the function library %s, which records that the database is emulated: %w", markers.Database.FormatName(database), err)
}
