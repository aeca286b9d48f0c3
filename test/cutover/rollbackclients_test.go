package cutover

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// dialAndRunOn returns a new client of proxy on which lines have succeeded.
func dialAndRunOn(t *testing.T, proxy *harness.Proxy, lines ...string) *harness.Conn {
	conn := proxy.Dial()
	for _, reply := range runPipeline(conn, lines...) {
		require.NotContains(t, reply, "(error)")
	}
	return conn
}

// waitForInfoField waits until INFO through conn has the given line.
func waitForInfoField(t *testing.T, conn *harness.Conn, field string) {
	t.Helper()
	harness.WaitUntil(t, field, func() bool { return strings.Contains(conn.MustDo("INFO", "clients").Text, field+"\r") })
}

// Each function that the test prepares sets up clients on the cluster, and returns their checks for after the rollback.
func TestClientsMoveBackToTheSource(t *testing.T) {
	t.Parallel()
	m := newPooledMigration(t, 2, "--key-rule=rule:{*}")
	user := []string{"ACL", "SETUSER", "clerk", "on", ">secret", "~*", "&*", "+@all", "-lpush"}
	queryServer(t, m.source.Address(), strings.Join(user, " "), "CONFIG SET slowlog-log-slower-than 0", "CONFIG SET slowlog-max-len 100000")
	m.cluster.MustDoOnAllNodes(user...)
	proxy := m.startProxy("--workers=2", "--cross-slot=split", "--cache-keys=cached")
	early := dialAndRunOn(t, proxy, "CLIENT SETNAME early")
	earlyID := early.MustDo("CLIENT", "ID").Text
	m.runCutover()

	checks := map[string]func(*testing.T){
		"sessions":      prepareSessions(t, proxy),
		"transactions":  prepareTransactions(t, proxy),
		"subscriptions": prepareSubscriptions(t, proxy),
		"blocked":       prepareBlockedClients(t, proxy),
		"tracking":      prepareTracking(t, proxy),
		"scripts":       prepareScripts(proxy),
		"scans":         prepareScans(t, proxy),
		"monitor":       prepareMonitor(t, proxy),
	}
	require.Equal(t, []string{"OK", "old"}, runPipeline(early, "SET cached old", "GET cached"))
	m.completeRollback()
	for name, check := range checks {
		t.Run(name, check)
	}
	require.Equal(t, []string{"OK", earlyID, "early"}, runPipeline(early, "SET cached new", "CLIENT ID", "CLIENT GETNAME"))
	require.Equal(t, []string{"new"}, queryServer(t, m.source.Address(), "GET cached"))

	m.runCutover()
	require.Equal(t, []string{"new", earlyID, "early"}, runPipeline(early, "GET cached", "CLIENT ID", "CLIENT GETNAME"))
}

func prepareSessions(t *testing.T, proxy *harness.Proxy) func(*testing.T) {
	authenticated := dialAndRunOn(t, proxy, "AUTH clerk secret", "CLIENT SETNAME till", "CLIENT NO-EVICT ON")
	hasNoTouch := !authenticated.Do("CLIENT", "NO-TOUCH", "ON").IsError()
	id := authenticated.MustDo("CLIENT", "ID").Text
	resp3Client := dialAndRunOn(t, proxy, "HELLO 3 AUTH clerk secret", "SELECT 3", "HSET hash a 1")
	repliesOff, partialFrame, victim := proxy.Dial(), dialAndRunOn(t, proxy, "PING"), proxy.Dial()
	victimID := victim.MustDo("CLIENT", "ID").Text
	sendPipeline(repliesOff, "CLIENT REPLY OFF", "INCR silent")
	partialFrame.Write("*2\r\n$4\r\nINCR\r\n$4\r\nha")
	return func(t *testing.T) {
		require.Equal(t, []string{"clerk", "till", id}, runPipeline(authenticated, "ACL WHOAMI", "CLIENT GETNAME", "CLIENT ID"))
		require.Contains(t, authenticated.Do("LPUSH", "list", "x").Text, "NOPERM")
		require.Contains(t, authenticated.MustDo("HELLO", "2").String(), " id "+id+" ")
		info := authenticated.MustDo("CLIENT", "INFO").Text
		if require.Regexp(t, `^id=`+id+` .* flags=\w*e`, info); hasNoTouch {
			require.Regexp(t, ` flags=\w*T`, info)
		}
		hash := resp3Client.MustDo("HGETALL", "hash")
		require.Equal(t, harness.Map, hash.Kind)
		require.Contains(t, hash.Raw, "$1\r\na\r\n")
		sendPipeline(repliesOff, "INCR silent", "CLIENT REPLY ON", "GET silent")
		require.Equal(t, []string{"OK", "2"}, harness.FormatReplies(repliesOff.ReadN(2)))
		partialFrame.Write("lf\r\n")
		require.Equal(t, "1", partialFrame.Read().String())
		victim.MustDo("PING")
		require.EqualValues(t, 1, authenticated.MustDo("CLIENT", "KILL", "ID", victimID).Int)
		victim.RequireClosed()
	}
}

func prepareTransactions(t *testing.T, proxy *harness.Proxy) func(*testing.T) {
	open := dialAndRunOn(t, proxy, "MULTI", "INCR rule:a", "INCR rule:a")
	selecting := dialAndRunOn(t, proxy, "MULTI", "SELECT 4", "SET database four")
	failed := dialAndRunOn(t, proxy, "MULTI", "INCR doomed")
	require.True(t, failed.Do("INCR").IsError())
	watching := dialAndRunOn(t, proxy, "WATCH watched")
	return func(t *testing.T) {
		require.Equal(t, []string{"QUEUED", "[1 2 3]"}, runPipeline(open, "INCR rule:a", "EXEC"))
		require.Equal(t, []string{"OK", "OK", "OK", "(nil)"}, runPipeline(selecting, "DISCARD", "SET database zero", "SELECT 4", "GET database"))
		require.Contains(t, failed.Do("EXEC").Text, "EXECABORT")
		require.Equal(t, []string{"OK", "QUEUED", "(nil)", "OK", "QUEUED", "[1]", "zero", "(nil)"},
			runPipeline(watching, "MULTI", "INCR watched", "EXEC", "MULTI", "INCR watched", "EXEC", "GET database", "GET doomed"))
	}
}

func prepareSubscriptions(t *testing.T, proxy *harness.Proxy) func(*testing.T) {
	subscriber := dialAndRunOn(t, proxy, "SUBSCRIBE news", "PSUBSCRIBE n*", "SSUBSCRIBE shard", "SUBSCRIBE old", "UNSUBSCRIBE old")
	resp3Client, publisher := dialAndRunOn(t, proxy, "HELLO 3", "SUBSCRIBE news"), dialAndRunOn(t, proxy, "PING")
	return func(t *testing.T) {
		require.Equal(t, []string{"[pong ]", "PONG"}, slices.Concat(runPipeline(subscriber, "PING"), runPipeline(resp3Client, "PING")))
		require.Equal(t, []string{"3", "1", "0"}, runPipeline(publisher, "PUBLISH news hello", "SPUBLISH shard hello", "PUBLISH old hello"))
		require.ElementsMatch(t, []string{"[message news hello]", "[pmessage n* news hello]", "[smessage shard hello]"},
			harness.FormatReplies(subscriber.ReadN(3)))
		require.Equal(t, harness.Push, resp3Client.Read().Kind)
		require.Equal(t, "[unsubscribe news 1]", subscriber.MustDo("UNSUBSCRIBE").String())
	}
}

func prepareBlockedClients(t *testing.T, proxy *harness.Proxy) func(*testing.T) {
	producer := dialAndRunOn(t, proxy, "XGROUP CREATE stream group $ MKSTREAM", "XADD stream 1-0 old entry", "XGROUP SETID stream group $")
	pop, crossSlotPop, groupRead, read, crossSlotRead := proxy.Dial(), proxy.Dial(), proxy.Dial(), proxy.Dial(), proxy.Dial()
	sendPipeline(crossSlotRead, "XREAD BLOCK 0 STREAMS {a}absent stream $ $")
	sendPipeline(pop, "BLPOP rule:jobs 0", "INCR popped")
	sendPipeline(crossSlotPop, "BLPOP {a}tasks {b}tasks 0")
	sendPipeline(groupRead, "XREADGROUP GROUP group reader BLOCK 0 STREAMS stream >")
	sendPipeline(read, "XREAD BLOCK 0 STREAMS stream $")
	waitForInfoField(t, producer, "blocked_clients:5")
	return func(t *testing.T) {
		waitForInfoField(t, producer, "blocked_clients:5")
		require.Equal(t, []string{"(nil)", "1", "1", "1-1"}, runPipeline(producer, "GET popped", "RPUSH rule:jobs job", "RPUSH {b}tasks task", "XADD stream 1-1 a b"))
		require.Equal(t, []string{"[rule:jobs job]", "1"}, harness.FormatReplies(pop.ReadN(2)))
		require.Equal(t, "[{b}tasks task]", crossSlotPop.Read().String())
		require.Equal(t, "[[stream [[1-1 [a b]]]]]", groupRead.Read().String())
		require.Equal(t, "[[stream [[1-1 [a b]]]]]", read.Read().String())
		require.Equal(t, "[[stream [[1-1 [a b]]]]]", crossSlotRead.Read().String())
		slowLog := producer.MustDo("SLOWLOG", "GET", "1000").String()
		require.Contains(t, slowLog, "XREAD BLOCK 0 STREAMS stream 1-0")
		require.Contains(t, slowLog, "XREAD BLOCK 0 STREAMS {a}absent stream 0-0 1-0")
	}
}

func prepareTracking(t *testing.T, proxy *harness.Proxy) func(*testing.T) {
	writer, target := dialAndRunOn(t, proxy, "PING"), proxy.Dial()
	targetID := target.MustDo("CLIENT", "ID").Text
	target.MustDo("SUBSCRIBE", "__redis__:invalidate")
	redirecting := dialAndRunOn(t, proxy, "CLIENT TRACKING ON REDIRECT "+targetID)
	optIn := dialAndRunOn(t, proxy, "HELLO 3", "CLIENT TRACKING ON OPTIN", "CLIENT CACHING YES")
	return func(t *testing.T) {
		require.Equal(t, "[message __redis__:invalidate (nil)]", target.Read().String())
		require.Equal(t, "[invalidate (nil)]", optIn.Read().String())
		require.Equal(t, []string{"(nil)", targetID}, runPipeline(redirecting, "GET tracked", "CLIENT GETREDIR"))
		optIn.MustDo("GET", "tracked")
		late := dialAndRunOn(t, proxy, "CLIENT TRACKING ON REDIRECT "+targetID, "GET late")
		runPipeline(writer, "INCR tracked", "INCR late")
		require.Equal(t, []string{"[message __redis__:invalidate [tracked]]", "[message __redis__:invalidate [late]]"}, harness.FormatReplies(target.ReadN(2)))
		require.Equal(t, "[invalidate [tracked]]", optIn.Read().String())
		require.Contains(t, late.MustDo("CLIENT", "TRACKINGINFO").String(), "redirect "+targetID+" ")
	}
}

func prepareScripts(proxy *harness.Proxy) func(*testing.T) {
	const evaluatedScript = "return 7"
	conn := proxy.Dial()
	loadedSHA := conn.MustDo("SCRIPT", "LOAD", appendScript).Text
	conn.MustDo("EVAL", evaluatedScript, "0")
	evaluatedSHA := conn.MustDo("EVAL", "return redis.sha1hex(ARGV[1])", "0", evaluatedScript).Text
	return func(t *testing.T) {
		require.Equal(t, []string{"2", "7"}, runPipeline(conn, "EVALSHA "+loadedSHA+" 1 appended ab", "EVALSHA "+evaluatedSHA+" 0"))
	}
}

func prepareScans(t *testing.T, proxy *harness.Proxy) func(*testing.T) {
	conn, names := proxy.Dial(), harness.FormatNames("name:", 1000)
	conn.CreateKeys(names)
	var scans []*harness.Scan
	for _, command := range append(conn.CreateCollections("all:", names), []string{"SCAN"}) {
		scan := &harness.Scan{Command: command, Options: []string{"COUNT", "100", "MATCH", "name:*"}}
		for scan.ElementCount < len(names)/2 {
			require.NoError(t, scan.RecordPage(conn.Do(scan.FormatCall()...)))
		}
		scans = append(scans, scan)
	}
	return func(t *testing.T) {
		for _, scan := range scans {
			for !scan.IsDone() {
				require.NoError(t, scan.RecordPage(conn.Do(scan.FormatCall()...)))
				require.Less(t, scan.CallCount, 1000, "%v does not end", scan.Command)
			}
			require.Zero(t, scan.CountMissing(names), "elements that %v missed", scan.Command)
		}
	}
}

func prepareMonitor(t *testing.T, proxy *harness.Proxy) func(*testing.T) {
	watcher, conn := dialAndRunOn(t, proxy, "MONITOR"), dialAndRunOn(t, proxy, "PING")
	return func(*testing.T) {
		defer watcher.Close()
		for conn.MustDo("INCR", "monitored"); !strings.Contains(watcher.Read().Text, `"INCR" "monitored"`); {
			continue
		}
	}
}
