package msetnx

import (
	"crypto/sha1" //nolint:gosec // the digest that scripts can compute
	"encoding/hex"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxSeparateWatches is the number of slots up to which each has its own connection. Above it, a node's slots share one.
const maxSeparateWatches = 16

// notStagedReply is that of applyScript if the staging key is missing.
var notStagedReply = resp.Integer(2)

// watchGroup has the parts that are applied over one dedicated connection, which then watches their keys. Only WATCH can
// tell that another client has set a key to the same value.
type watchGroup struct {
	node        *routing.Node
	partIndexes []int
	// conn is nil unless all replies have arrived on it.
	conn task.DedicatedConn
	// watchedIndexes are the parts whose keys have been set and are watched.
	watchedIndexes []int
}

// applyValues sets the keys of a committed transaction, which recovery leaves alone until exclusiveUntil, and returns the
// reply for the client.
func (tx *transaction) applyValues(exclusiveUntil time.Duration) []byte {
	replies, groups := make([][]byte, len(tx.parts)), tx.groupParts()
	tx.runInGroups(groups, func(t *task.Task, g *watchGroup) { tx.applyGroup(t, g, replies) })
	defer func() {
		for _, g := range groups {
			g.releaseConn()
		}
	}()
	if !containsReply(replies, notSetReply) {
		tx.applyUnwatched(replies)
	}
	if containsReply(replies, notSetReply) {
		return tx.undoValues(groups, replies)
	}
	if index := slices.IndexFunc(replies, resp.IsError); index >= 0 {
		return resp.Errorf("ERR outcome unknown: '%s' was interrupted, and sets its remaining keys once their nodes are available (%s)",
			tx.Command.Name, resp.DescribeError(replies[index]))
	}
	tx.removeRecord()
	// Before exclusiveUntil, only an earlier attempt of applyScript or a flush can have removed a staging key.
	if containsReply(replies, notStagedReply) && tx.Now() >= exclusiveUntil {
		return resp.Errorf("ERR outcome unknown: '%s' was delayed, and recovery has set those of its keys that did not exist", tx.Command.Name)
	}
	return setReply
}

func containsReply(replies [][]byte, expected []byte) bool {
	return slices.ContainsFunc(replies, func(reply []byte) bool { return slices.Equal(reply, expected) })
}

func (tx *transaction) groupParts() (groups []*watchGroup) {
	for i, target := range tx.targets {
		n := tx.Routing.GetOwner(target.Slot)
		index := slices.IndexFunc(groups, func(g *watchGroup) bool { return g.node == n })
		if index < 0 || len(tx.parts) <= maxSeparateWatches {
			index, groups = len(groups), append(groups, &watchGroup{node: n})
		}
		groups[index].partIndexes = append(groups[index].partIndexes, i)
	}
	return groups
}

// runInGroups runs body concurrently for each of groups.
func (tx *transaction) runInGroups(groups []*watchGroup, body func(*task.Task, *watchGroup)) {
	task.ForkEach(tx.Task, groups, func(t *task.Task, _ int, g *watchGroup) {
		t.RestartTimeout(t.Now())
		body(t, g)
	})
}

func (tx *transaction) formatApplyCall(partIndex int) []byte {
	return resp.Command(append(formatSlotCall(applyScript, tx.stagingKeys[partIndex], 0, tx.database), "strict")...)
}

// applyGroup makes one attempt to apply and watch the parts of g. It sets the replies of those that have been answered.
func (tx *transaction) applyGroup(t *task.Task, g *watchGroup, replies [][]byte) {
	var frames [][]byte
	for _, i := range g.partIndexes {
		// The script's own write would abort an earlier WATCH. A node runs the commands of one read without interleaving.
		frames = append(frames, tx.formatApplyCall(i), resp.AppendArgs(nil, appendKeys([][]byte{[]byte("WATCH")}, tx.parts[i])))
	}
	session := crossslot.NewDedicatedSession(t, tx.ControlSession)
	result := t.SendPipeline(session, g.node, true, frames...)
	if result.Replies == nil {
		session.End(true)
		return
	}
	g.conn = result.Conn.(task.DedicatedConn)
	tx.RecordWrite(g.conn)
	for position, i := range g.partIndexes {
		if replies[i] = result.Replies[2*position]; slices.Equal(replies[i], setReply) && !resp.IsError(result.Replies[2*position+1]) {
			g.watchedIndexes = append(g.watchedIndexes, i)
		}
	}
}

// applyUnwatched applies the parts whose replies are errors or nil, following redirects and failovers.
func (tx *transaction) applyUnwatched(replies [][]byte) {
	var (
		partIndexes []int
		frames      [][]byte
		targets     []task.Target
	)
	for i, reply := range replies {
		if reply == nil || resp.IsError(reply) {
			partIndexes, frames, targets = append(partIndexes, i), append(frames, tx.formatApplyCall(i)), append(targets, tx.targets[i])
		}
	}
	for position, result := range sendSteps(tx.Task, task.Request{Session: tx.Session.GetControlSession()}, frames, targets) {
		replies[partIndexes[position]] = result.Reply
		tx.RecordWrite(result.Conn)
	}
}

// undoValues deletes the keys that have been set and that no other client has written since, and returns the reply for the
// client. replies are those of applyScript.
func (tx *transaction) undoValues(groups []*watchGroup, replies [][]byte) []byte {
	isComplete := true
	tx.runInGroups(groups, func(t *task.Task, g *watchGroup) {
		if !tx.undoGroup(t, g) {
			isComplete = false
		}
		for _, i := range g.partIndexes {
			hasNotRun := slices.Equal(replies[i], notSetReply) || g.conn != nil && resp.HasAnyCode(replies[i], "MOVED", "ASK", "TRYAGAIN")
			isComplete = isComplete && (hasNotRun || slices.Contains(g.watchedIndexes, i))
		}
	})
	if tx.discardValues() == nil {
		tx.removeRecord()
	} else if slices.ContainsFunc(replies, func(reply []byte) bool { return reply == nil || resp.IsError(reply) }) {
		isComplete = false // recovery applies the values that are still staged
	}
	if !isComplete {
		return resp.Errorf("ERR '%s' was partly applied: another client has created one of its keys meanwhile, "+
			"and deleting the others could have lost a concurrent write", tx.Command.Name)
	}
	return notSetReply
}

// undoGroup reports whether no watched key of g is left with the transaction's write.
func (tx *transaction) undoGroup(t *task.Task, g *watchGroup) bool {
	if len(g.watchedIndexes) == 0 {
		return true
	} else if g.conn.IsClosed() {
		return false
	}
	var digests [][]byte
	for _, i := range g.watchedIndexes {
		for pair := range slices.Chunk(tx.parts[i], 2) {
			digest := sha1.Sum(pair[1]) //nolint:gosec // as above
			digests = append(digests, pair[0], hex.AppendEncode(nil, digest[:]))
		}
	}
	formatCall := func(action string) []byte {
		return resp.AppendArgs(nil, append([][]byte{[]byte("EVAL"), []byte(matchScript), []byte("0"), []byte(action)}, digests...))
	}
	// Without MULTI, the script would run unconditionally, so a denial must be known before it is sent.
	session := connSession{tx.ControlSession, g.conn}
	result := t.SendPipeline(session, g.node, true, resp.MultiFrame)
	if result.Replies != nil && !resp.IsError(result.Replies[0]) && !g.conn.IsClosed() {
		result = t.SendPipeline(session, g.node, true, formatCall("delete"), resp.ExecFrame, formatCall("count"))
	}
	if len(result.Replies) < 3 || resp.IsError(result.Replies[1]) || resp.IsError(result.Replies[2]) {
		g.conn.Close()
		return false
	}
	tx.RecordWrite(g.conn)
	// EXEC does not say which key has been written, unless the connection watches only one.
	hasOneKey := len(g.partIndexes) == 1 && len(digests) == 2
	return resp.Int(result.Replies[2]) == 0 || hasOneKey && resp.IsNull(result.Replies[1]) ||
		!resp.IsNull(result.Replies[1]) && !resp.IsError(resp.Elements(result.Replies[1])[0])
}

func (g *watchGroup) releaseConn() {
	if g.conn != nil {
		g.conn.UnwatchAndRelease()
	}
}

// connSession is a session with one claimed connection.
type connSession struct {
	task.Session
	conn task.Conn
}

// GetConn implements task.Session.
func (s connSession) GetConn(*routing.Node) (task.Conn, []byte) { return s.conn, nil }
