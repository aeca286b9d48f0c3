package chaos

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/slotwise/slotwise/test/harness"
)

const (
	// scanCallDelay paces the scans, so that a fault falls between the calls of each.
	scanCallDelay = 10 * time.Millisecond
	// maxScanCalls is far more than a scan of the fixed data takes.
	maxScanCalls = 2000
)

// scanLoad scans and counts keys and members that nothing changes during a round.
type scanLoad struct {
	suite         *suite
	keys, members []string
	// collectionScans has the command and key of each collection, which are in the slot of the faults.
	collectionScans [][]string
}

// newScanLoad stores the fixed data next to the lists in keys.
func (s *suite) newScanLoad(keys keyspace) *scanLoad {
	load := &scanLoad{suite: s, keys: harness.FormatNames(keys.hot[0]+":fixed:", 100), members: harness.FormatNames("member:", 600)}
	for _, key := range keys.spread {
		load.keys = append(load.keys, harness.FormatNames(key+":fixed:", 2)...)
	}
	conn := s.proxies[0].Dial()
	defer conn.Close()
	conn.CreateKeys(load.keys)
	load.collectionScans = conn.CreateCollections(keys.hot[0]+":scanned:", load.members)
	require.NoError(s.t, s.cluster.AwaitReplication(s.t.Context()))
	return load
}

func (l *scanLoad) getKeyCount() int { return len(l.keys) + len(l.collectionScans) }

// startScans runs the load in group until ctx is canceled. It returns a function that checks the results afterwards.
func (l *scanLoad) startScans(ctx context.Context, group *errgroup.Group) (checkResults func()) {
	var conns []*harness.Conn
	dialProxies := func(count int) []*harness.Conn {
		for _, proxy := range l.suite.proxies[:count] {
			conns = append(conns, proxy.Dial())
			conns[len(conns)-1].Timeout = 2 * harness.Timeout
		}
		return conns[len(conns)-count:]
	}
	commands := append(slices.Clone(l.collectionScans), []string{"SCAN"}, []string{"SCAN"})
	scans := make([][]*harness.Scan, len(commands))
	for index, command := range commands {
		scanConns := dialProxies(1 + index%2)
		group.Go(func() (err error) {
			scans[index], err = l.scanUntilCanceled(ctx, command, scanConns)
			return err
		})
	}
	var listings [][]string
	countConn := dialProxies(1)[0]
	group.Go(func() (err error) {
		listings, err = l.countUntilCanceled(ctx, countConn)
		return err
	})
	return func() {
		l.requireNothingMissed(countConn, slices.Concat(scans...), listings)
		for _, conn := range conns {
			conn.Close()
		}
	}
}

// scanUntilCanceled returns one or more complete scans, whose calls have used conns in turn.
func (l *scanLoad) scanUntilCanceled(ctx context.Context, command []string, conns []*harness.Conn) (scans []*harness.Scan, err error) {
	for len(scans) == 0 || ctx.Err() == nil {
		scan := &harness.Scan{Command: command, Options: []string{"COUNT", "30"}}
		for callCount := 0; !scan.IsDone(); callCount++ {
			reply, err := conns[callCount%len(conns)].TryDo(scan.FormatCall()...)
			if err == nil && (!reply.IsError() || !l.suite.injectsCrashes) {
				err = scan.RecordPage(reply)
			}
			if err != nil {
				return nil, err
			}
			if callCount == maxScanCalls {
				return nil, fmt.Errorf("%v has not ended after %d calls; its last reply was %s", command, callCount, reply)
			}
			sleepContext(ctx, scanCallDelay)
		}
		scans = append(scans, scan)
	}
	return scans, nil
}

// countUntilCanceled alternates KEYS and DBSIZE, and returns the successful replies to KEYS without the staging keys. Only
// a crash removes any other key, so without one each DBSIZE is bounded by the KEYS before it and the KEYS after it.
func (l *scanLoad) countUntilCanceled(ctx context.Context, conn *harness.Conn) (listings [][]string, err error) {
	lowerBound := l.getKeyCount()
	for ; ctx.Err() == nil; sleepContext(ctx, 2*scanCallDelay) {
		_, endCount := l.countStagingWrites()
		count, countErr := conn.TryDo("DBSIZE")
		startCount, _ := l.countStagingWrites()
		keys, keysErr := conn.TryDo("KEYS", "*")
		if err := errors.Join(countErr, keysErr); err != nil {
			return nil, err
		}
		if keys.IsError() {
			continue
		}
		listing := slices.DeleteFunc(slices.Sorted(slices.Values(keys.Strings())), func(key string) bool { return strings.Contains(key, stagingInfix) })
		if len(slices.Compact(slices.Clone(listing))) != len(listing) {
			return nil, errors.New("KEYS has returned a key twice")
		}
		upperBound := len(listing) + startCount - endCount
		if !l.suite.injectsCrashes && !count.IsError() && (int(count.Int) < lowerBound || int(count.Int) > upperBound) {
			return nil, fmt.Errorf("DBSIZE is %d, expected %d to %d", count.Int, lowerBound, upperBound)
		}
		lowerBound, listings = len(listing), append(listings, listing)
	}
	return listings, nil
}

// countStagingWrites returns the sums of the clients' stagingStartCount and stagingEndCount.
func (l *scanLoad) countStagingWrites() (startCount, endCount int) {
	for _, c := range l.suite.clients {
		startCount, endCount = startCount+int(c.stagingStartCount.Load()), endCount+int(c.stagingEndCount.Load())
	}
	return startCount, endCount
}

// requireNothingMissed requires that scans and listings have all of the fixed data that no crash has lost.
func (l *scanLoad) requireNothingMissed(conn *harness.Conn, scans []*harness.Scan, listings [][]string) {
	t := l.suite.t
	isLost := func(key string) bool { return l.suite.injectsCrashes && conn.MustDo("EXISTS", key).Int == 0 }
	keys := slices.DeleteFunc(slices.Clone(l.keys), isLost)
	for _, scan := range scans {
		if scan.Command[0] == "SCAN" {
			require.Zero(t, scan.CountMissing(keys), "keys that SCAN missed")
		} else if !isLost(scan.Command[1]) {
			require.Zero(t, scan.CountMissing(l.members), "members that %v missed", scan.Command)
		}
	}
	require.NotEmpty(t, listings)
	for _, listing := range listings {
		for _, key := range keys {
			_, isListed := slices.BinarySearch(listing, key)
			require.True(t, isListed, "KEYS missed %s", key)
		}
	}
}
