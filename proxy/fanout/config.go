package fanout

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// perNodeSettings are the prefixes of the settings that must differ between nodes.
var perNodeSettings = []string{"port", "tls-port", "bind", "unixsocket", "cluster-announce-", "cluster-port", "replica-announce", "slave-announce"}

// setConfig serves CONFIG SET.
func setConfig(t *task.Task) []byte {
	for i := 2; i < len(t.Args); i += 2 {
		name := strings.ToLower(string(t.Args[i]))
		if slices.ContainsFunc(perNodeSettings, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
			return resp.Errorf("ERR CONFIG SET %s is not supported through Slotwise: each node needs its own value; set it on the nodes", resp.Quote(t.Args[i]))
		}
	}
	reply := newSettingState(t).applyUntilEqual(t)
	if !resp.IsError(reply) && slices.ContainsFunc(t.Args, isOutputLimitSetting) {
		awaitOutputLimit(t)
	}
	return reply
}

func isOutputLimitSetting(name []byte) bool {
	return resp.IsKeyword(name, "maxmemory-clients") || resp.IsKeyword(name, "client-output-buffer-limit")
}

// awaitOutputLimit gives the control plane up to half a second to see that the primaries have an output limit.
func awaitOutputLimit(t *task.Task) {
	t.Routing.Discovery.Refresh("")
	lacksLimit := func(n *routing.Node) bool { return n.IsUsable() && !n.Member.HasOutputLimit }
	for deadline := t.Now() + time.Second/2; t.Now() < deadline && slices.ContainsFunc(t.Routing.Primaries, lacksLimit); {
		t.Sleep(task.PollInterval / 5)
	}
}

// getConfig serves CONFIG GET with one node's settings, except for those that would reveal a cluster.
func (s *server) getConfig(t *task.Task) []byte {
	reply := t.QueryAny(t.Frame)
	if resp.IsError(reply) {
		return reply
	}
	if count, _ := resp.Contents(reply); count%2 != 0 {
		return resp.UnexpectedReply
	}
	reply = resp.ReplaceField(reply, "cluster-enabled", func([]byte) []byte { return resp.Bulk("no") })
	reply = resp.ReplaceField(reply, "databases", func(value []byte) []byte {
		count, _ := resp.ParseInt(resp.Text(value)) // Redis lowers it to 1 in cluster mode
		return resp.AppendBulkInt(nil, max(int(count), cmp.Or(s.DatabaseCount, 16)))
	})
	return resp.ReplaceField(reply, "port", func([]byte) []byte { return resp.Bulk(strconv.Itoa(s.Port)) })
}

// changeUsers serves ACL SETUSER, DELUSER and LOAD.
func (s *server) changeUsers(t *task.Task) []byte {
	reply := newUserState(t).applyUntilEqual(t)
	var deletedUsers [][]byte
	if t.Command.Name == "acl|deluser" && t.IsCommitted() { // even if some nodes failed
		deletedUsers = t.Args[2:]
	}
	s.Worker.ApplyUserChange(t, deletedUsers)
	return reply
}
