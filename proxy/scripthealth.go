package proxy

import (
	"github.com/slotwise/slotwise/internal/cluster/scripthealth"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/scriptcall"
	"github.com/slotwise/slotwise/proxy/task"
)

// explainKeyError appends the cause and the remedy to the node's error reply about a key outside the script's slot. It
// returns any other reply unchanged.
func (conn *backendConn) explainKeyError(reply []byte) []byte {
	n := conn.node
	if n.Member == nil || n.Member.Scripts == redisclient.ScriptsUnaffected || !scripthealth.IsSymptom(reply) {
		return scriptcall.ExplainUndeclaredKey(reply)
	}
	if n.Member.Scripts == redisclient.ScriptsBroken {
		return resp.Errorf("%s (Node %s %s.)", resp.Text(reply), n.Address, scripthealth.Explanation)
	}
	conn.probeScriptHealth()
	return resp.Errorf("%s (If the script's keys are correct, node %s %s.)",
		resp.Text(scriptcall.ExplainUndeclaredKey(reply)), n.Address, scripthealth.Explanation)
}

// probeScriptHealth probes the node in the background as the connection's user, because the control user may not be allowed to run
// scripts. The control plane finds the result in the marker.
func (conn *backendConn) probeScriptHealth() {
	w, n, runID := conn.worker, conn.node, conn.node.Member.RunID
	if !n.ClaimScriptProbe(w.now) {
		return
	}
	session := w.getDefaultSession(conn.session.account.Identity)
	w.scheduler.Spawn(func(t *task.Task) {
		reply := t.QueryNode(session, n, resp.Command("EVAL", scripthealth.ProbeScript, "0"))
		if resp.HasCode(reply, "NOPERM") {
			reply = t.QueryNode(session, n, resp.Command("EVAL_RO", scripthealth.ProbeScript, "0"))
		}
		if string(reply) == string(resp.Integer(scripthealth.ProbeBroken)) {
			t.QueryNode(w.GetControlSession(), n, resp.Command("SCRIPT", "LOAD", scripthealth.FormatMarker(runID)))
			w.proxy.ControlPlane.Refresh(n.Address)
		}
	})
}
