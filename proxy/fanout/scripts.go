package fanout

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// bestEffortTimeout is how long SCRIPT LOAD and SCRIPT FLUSH wait for nodes whose reply is optional.
const bestEffortTimeout = time.Second

// sendBestEffort sends frame, as the task's user, to those of nodes that are not known to be down. It returns the
// successful results.
func sendBestEffort(t *task.Task, nodes []*routing.Node, frame []byte) []task.Result {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *routing.Node) bool { return !n.IsUsable() || n.HasDialError() })
	results := t.SendToEach(task.Request{Session: t.Session, Frame: frame, Deadline: t.Now() + bestEffortTimeout}, task.NodeTargets(nodes)...)
	return slices.DeleteFunc(results, func(result task.Result) bool { return !isSuccess(result) })
}

// CompileWithEval has a node compile the body of t's SCRIPT LOAD without running it, and returns an error reply if
// SCRIPT LOAD would.
func CompileWithEval(t *task.Task) []byte {
	const earlyReturn = "do return end;" // in the first line of code, so that errors keep their line numbers
	body := string(t.Args[2])
	if !strings.HasPrefix(body, "#!") {
		body = earlyReturn + body
	} else if shebang, code, hasCode := strings.Cut(body, "\n"); hasCode { // a node rejects any other
		body = shebang + " flags=no-writes\n" + earlyReturn + code
	}
	reply := t.QueryAny(resp.Command("EVAL", body, "0"))
	if resp.HasCode(reply, "NOPERM") {
		reply = t.QueryAny(resp.Command("EVAL_RO", body, "0"))
	}
	if resp.HasCode(reply, "ERR Can not run script on cluster,") { // a node checks the no-cluster flag after compiling
		return resp.OKReply
	}
	return reply
}

// loadOnNodes returns a node's reply to the body of t's SCRIPT LOAD, and the nodes that have loaded it. One must accept
// the script; the registry reloads it on the others when needed. They are sent it too, for proxies that cannot read the
// script store.
func loadOnNodes(t *task.Task) (reply []byte, nodes []*routing.Node) {
	if t.Command.Has(commands.Disabled) {
		return CompileWithEval(t), nil
	}
	for _, result := range sendBestEffort(t, t.Routing.GetMembers(), t.Frame) {
		reply, nodes = result.Reply, append(nodes, result.Node)
	}
	if nodes == nil {
		result := t.Send(task.Request{Session: t.Session, Frame: t.Frame}, task.Target{Slot: routing.AnySlot})
		return result.Reply, []*routing.Node{result.Node}
	}
	return reply, nodes
}

// loadScript serves SCRIPT LOAD.
func (s *server) loadScript(t *task.Task) []byte {
	reply, nodes := loadOnNodes(t)
	if resp.IsError(reply) {
		return reply
	}
	script := s.Worker.AnalyzeScript(t, t.Args[2])
	if entries := script.ListCacheEntries(); len(entries) > 1 && s.ScriptStore.IsEnabled() {
		sendBestEffort(t, nodes, resp.Command("SCRIPT", "LOAD", string(entries[0].Body)))
	}
	var err error
	t.RunBlocking(func() {
		err = s.Scripts.RegisterLoaded(script)
		if _, isRegistered := s.Scripts.GetStoredTier(script); isRegistered || err == nil {
			s.ScriptStore.Save(scripts.StoreItem{Variant: script.Original, Tier: scripts.TierLoaded})
		}
	})
	if err != nil {
		return resp.Error("ERR the nodes have the script, but the proxy cannot keep it for after a failover: " + err.Error())
	}
	return resp.AppendBulk(nil, script.Original.SHA)
}

// checkScriptsExist serves SCRIPT EXISTS. A script exists if EVALSHA would find it whatever its keys:
// it is in the registry, in the script store or, without a marker, on every primary that responds.
func (s *server) checkScriptsExist(t *task.Task) []byte {
	shas := t.Args[2:]
	isCached := make([]bool, len(shas))
	if !t.Command.Has(commands.Disabled) {
		reply := t.QueryAny(t.Frame)
		if resp.IsError(reply) {
			return reply
		}
		for index, element := range resp.Elements(reply) {
			if index < len(shas) && !s.KeyMapper.RenamesKeysOf(t.Database) { // under key mapping, only registered scripts run
				isCached[index] = resp.Int(element) == 1
			}
		}
	}
	found, failure := s.findScripts(t, shas)
	if failure != nil {
		return failure
	}
	var cachedSHAs []string
	for index, sha := range shas {
		if isCached[index] && found[index] == nil && s.ScriptStore.IsEnabled() {
			cachedSHAs = append(cachedSHAs, strings.ToLower(string(sha)))
		}
	}
	isMarked := FindMarkedSHAs(t, s.Worker.GetControlSession(), cachedSHAs)
	listPrimaryResults := sync.OnceValue(func() (lists [][][]byte) {
		for _, result := range sendBestEffort(t, t.Routing.Primaries, t.Frame) {
			lists = append(lists, resp.Elements(result.Reply))
		}
		return lists
	})
	elements := make([][]byte, len(shas))
	for index := range elements {
		lacksScript := func(list [][]byte) bool { return index >= len(list) || resp.Int(list[index]) == 0 }
		canRunFromCache := isCached[index] && !isMarked[strings.ToLower(string(shas[index]))]
		if elements[index] = resp.Integer(0); found[index] != nil || canRunFromCache && !slices.ContainsFunc(listPrimaryResults(), lacksScript) {
			elements[index] = resp.Integer(1)
		}
	}
	return resp.Array(elements...)
}

// flushScripts serves SCRIPT FLUSH. One node validates the command. The others follow the script store and the
// registry, since calls can reload scripts until those are empty.
func (s *server) flushScripts(t *task.Task) []byte {
	if failure := t.AwaitSlotCoverage(); failure != nil {
		return failure
	}
	flush := change{targets: t.GetShardTargets()}
	if failure := flush.checkReachable(t); failure != nil {
		return failure
	}
	first := t.Send(flush.newRequest(t), flush.targets[0])
	if flush.hasFailed(first) {
		return first.Reply
	}
	t.Commit()
	var storeErr, registryErr error
	timeout := t.Routing.WaitTimeout
	if t.RunBlocking(func() { storeErr = s.ScriptStore.Flush(timeout) }); storeErr != nil {
		return resp.Errorf("ERR 'script|flush' is only partly done: it failed on the script store; send it again. The cause: %v", storeErr)
	}
	t.RunBlocking(func() { registryErr = s.Scripts.Flush() })
	reply := flush.applyAfterFirst(t, first, flush.targets)
	sendBestEffort(t, slices.DeleteFunc(t.Routing.GetMembers(), func(n *routing.Node) bool { return n.IsPrimary }), t.Frame)
	if registryErr != nil {
		return resp.Error("ERR the nodes have forgotten their scripts, but the proxy could not: " + registryErr.Error())
	}
	return reply
}

// showScript serves SCRIPT SHOW, from the registry or the script store if the node lacks the script.
func (s *server) showScript(t *task.Task) []byte {
	reply := t.QueryAny(t.Frame)
	if !resp.HasCode(reply, "NOSCRIPT") {
		return reply
	}
	if found, failure := s.findScripts(t, t.Args[2:]); failure != nil {
		return failure
	} else if found[0] != nil {
		return resp.AppendBulk(nil, found[0].Original.Body)
	}
	return reply
}

// sendToScriptNodes sends the client's command to every node that may be running a client's script.
func (s *server) sendToScriptNodes(t *task.Task) (results []task.Result, failure []byte) {
	if failure := t.AwaitSlotCoverage(); failure != nil {
		return nil, failure
	}
	nodes := slices.DeleteFunc(t.Routing.GetMembers(), func(n *routing.Node) bool { return !n.IsUsable() || !n.IsPrimary && !s.ReplicaReads })
	if len(nodes) == 0 {
		return nil, t.Routing.FormatTimeout(t.Routing.Primaries[0], nil)
	}
	return t.SendToEach(task.Request{Session: t.Session.GetUrgentSession(), Frame: t.Frame, AtMostOnce: true}, task.NodeTargets(nodes)...), nil
}

// killScript serves SCRIPT KILL and FUNCTION KILL with the most informative of the nodes' replies.
func (s *server) killScript(t *task.Task) []byte {
	results, failure := s.sendToScriptNodes(t)
	if failure != nil {
		return failure
	}
	getRank := func(result task.Result) int {
		switch {
		case isSuccess(result):
			return 0
		case resp.HasCode(result.Reply, "NOTBUSY"):
			return 3
		case !result.WasAnswered():
			return 2
		}
		return 1
	}
	return slices.MinFunc(results, func(a, b task.Result) int { return getRank(a) - getRank(b) }).Reply
}
