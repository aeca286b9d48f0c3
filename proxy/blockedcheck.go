package proxy

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// A connection that carries a blocking command can take no keepalive. TCP keepalives detect a dead network path, but
// not an intermediary that still acknowledges and no longer forwards. So the node is asked, over another connection,
// whether it still has the command blocked.
const (
	// blockedCheckInterval is the time between checks, and the silence from which a connection is checked.
	blockedCheckInterval = 5 * time.Second
	// deniedCheckInterval replaces it after the control user was denied CLIENT LIST, which adds to the node's ACL LOG.
	deniedCheckInterval = 10 * time.Minute
	// lateReplyTimeout is how long the reply to a command that its node has unblocked may take to arrive.
	lateReplyTimeout = 2 * time.Second
	// maxCheckedIDs bounds one CLIENT LIST.
	maxCheckedIDs = 256
)

var errReplyLost = errors.New("the node is no longer blocking the command, and its reply has not arrived")

// silentConn is a connection that has had a blocking command in flight, and no input, since activeAt.
type silentConn struct {
	*backendConn
	activeAt time.Duration
}

func (s silentConn) isStillSilent() bool { return !s.isClosed && s.lastActiveAt == s.activeAt }

// startBlockedCheck checks those of conns, the connections to n, whose blocking commands have been silent, if a check is due.
func (w *worker) startBlockedCheck(n *routing.Node, conns map[*backendConn]struct{}) {
	if !n.IsBlockedCheckDue(w.now) {
		return
	}
	var silentConns []silentConn
	for conn := range conns {
		if conn.isBlockedAt(w.now) && conn.isSilentFor(blockedCheckInterval) && conn.serverID != 0 {
			silentConns = append(silentConns, silentConn{conn, conn.lastActiveAt})
		}
	}
	if len(silentConns) == 0 {
		return
	}
	n.DelayBlockedCheck(w.now + blockedCheckInterval)
	w.scheduler.Spawn(func(t *task.Task) {
		var unblocked []silentConn
		for chunk := range slices.Chunk(silentConns, maxCheckedIDs) {
			found, isAnswered := w.findUnblockedConns(t, n, chunk)
			if unblocked = append(unblocked, found...); !isAnswered {
				break
			}
		}
		if len(unblocked) > 0 {
			t.Sleep(lateReplyTimeout + n.GetRoundTripTime())
		}
		for _, conn := range unblocked {
			if conn.isStillSilent() {
				conn.handleFailure(errReplyLost)
			}
		}
	})
}

// findUnblockedConns returns those of conns that n does not list as blocked clients. It reorders conns.
func (w *worker) findUnblockedConns(t *task.Task, n *routing.Node, conns []silentConn) (unblocked []silentConn, isAnswered bool) {
	command := []string{"CLIENT", "LIST", "ID"}
	for _, conn := range conns {
		command = append(command, strconv.FormatInt(conn.serverID, 10))
	}
	reply := t.Send(task.Request{Session: w.GetControlSession(), Frame: resp.Command(command...), Deadline: t.ArrivedAt + blockedCheckInterval},
		task.Target{Node: n}).Reply
	if err := redisclient.ParseError(reply); err != nil {
		if redisclient.IsRejected(err) {
			n.DelayBlockedCheck(w.now + deniedCheckInterval)
		}
		return nil, false
	}
	isBlocked := map[string]bool{}
	for _, client := range redisclient.ParseClientList(reply) {
		isBlocked[client["id"]] = strings.Contains(client["flags"], "b")
	}
	return slices.DeleteFunc(conns, func(conn silentConn) bool { return isBlocked[strconv.FormatInt(conn.serverID, 10)] }), true
}
