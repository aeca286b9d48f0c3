package cursors_test

import (
	"bufio"
	"bytes"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/test/harness"
)

// widenCursor maps a server's cursor to one that uses all 64 bits, and back.
func widenCursor(value uint64) uint64 {
	if value == 0 {
		return 0
	}
	return value ^ 9286422431637966426
}

// relayCommands forwards one client's commands to address one at a time, and passes the cursors of scans through widenCursor.
func relayCommands(client net.Conn, address string) error {
	defer client.Close()
	server, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer server.Close()
	var received bytes.Buffer
	requests, replies := bufio.NewReader(client), bufio.NewReader(io.TeeReader(server, &received))
	for {
		request, err := harness.ReadReply(requests)
		if request.Raw == "\r\n" || request.Raw == "*0\r\n" { // keepalives, which a server ignores
			continue
		} else if err != nil {
			return err
		}
		args := request.Strings()
		cursorIndex := min(slices.Index([]string{"SCAN", "SSCAN", "HSCAN", "ZSCAN"}, strings.ToUpper(args[0]))+1, 2)
		if value, err := strconv.ParseUint(args[min(cursorIndex, len(args)-1)], 10, 64); err == nil && cursorIndex > 0 {
			args[cursorIndex] = strconv.FormatUint(widenCursor(value), 10)
		}
		received.Reset()
		if _, err := io.WriteString(server, harness.EncodeCommand(args...)); err != nil {
			return err
		}
		if _, err := harness.ReadReply(replies); err != nil {
			return err
		}
		reply := received.Bytes()
		if value, elements, ok := cursor.ParsePage(reply); ok && cursorIndex > 0 {
			reply = cursor.FormatPage(widenCursor(value), elements)
		}
		if _, err := client.Write(reply); err != nil {
			return err
		}
	}
}

func TestNodeCursorsMayUseAll64Bits(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, localcluster.Options{Primaries: 1, NodeTimeout: time.Minute})
	node := cluster.Nodes()[0]
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go func() { _ = relayCommands(client, node.Address()) }() // it ends when either side closes
		}
	}()
	cluster.MustDoOnAllNodes("CONFIG", "SET", "cluster-announce-port", strconv.Itoa(listener.Addr().(*net.TCPAddr).Port))
	dialProxy := func(flags ...string) *harness.Conn {
		return harness.StartProxy(t, harness.ProxyOptions{Cluster: listener.Addr().String(), Flags: flags}).Dial()
	}
	conn, otherConn, names := dialProxy(), dialProxy(), harness.FormatNames("name:", 2000)
	conn.CreateKeys(names)
	relayedCursor := harness.Dial(t, listener.Addr().String()).MustDo("SCAN", "0").Elements[0].Text
	require.Len(t, relayedCursor, len("9286422431637966426"))

	for _, command := range append(conn.CreateCollections("all:", names), []string{"SCAN"}) {
		options := []string{"COUNT", "100", "MATCH", "name:*"}
		scan := &harness.Scan{Command: command, Options: options}
		finishScan(t, scan, newRoundRobinCaller(conn), names)
		requireSmallCursors(t, scan)
		require.Less(t, scan.ElementCount, len(names)*5/4, "the scan has restarted")
		finishScan(t, &harness.Scan{Command: command, Options: options}, newRoundRobinCaller(conn, otherConn), names)
	}
}
