package proxy

import (
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/fanout"
	"github.com/slotwise/slotwise/proxy/task"
)

// This file queues SCRIPT LOAD and SCRIPT EXISTS in transactions.

// locateScriptCommand prepares either command for the open transaction. It returns the result that EXEC gives for the
// command, or nil if a node must run it, or else an error text that rejects it. ok is false if it has stalled the client.
func (c *client) locateScriptCommand(command parsedCommand, where *location) (result []byte, errorText string, ok bool) {
	tx, isLoad := c.transaction, command.spec.Name == "script|load"
	if isLoad {
		script, _ := c.getScriptByBody(command.Args[2])
		if where.script.SetScript(script); script == nil || !command.spec.Has(commands.Disabled) {
			return nil, "", script != nil
		}
	}
	result, tx.nextResult = tx.nextResult, nil
	switch {
	case result == nil && isLoad:
		return nil, "", c.computeNextResult(command, fanout.CompileWithEval)
	case result == nil:
		run := c.worker.commands.getHandler(command.spec).run
		return nil, "", c.requireIdle() && c.computeNextResult(command, func(t *task.Task) []byte { return tx.addCarriedScripts(run(c, t), t.Args[2:]) })
	case isLoad && !resp.IsError(result):
		return resp.AppendBulk(nil, where.script.Script.Original.SHA), "", true
	case isLoad && resp.HasCode(result, "ERR"): // a server reports a syntax error only in EXEC
		where.script.SetScript(nil)
	case resp.IsError(result):
		return nil, string(resp.Text(result)), true
	}
	return result, "", true
}

// computeNextResult stalls the client until handler has set transaction.nextResult for command, and returns false.
func (c *client) computeNextResult(command parsedCommand, handler task.Handler) (isConsumed bool) {
	var copied resp.Request
	copied.Index(slices.Clone(command.Frame))
	tx, session := c.transaction, c.session
	return c.suspendDuring(func(t *task.Task) {
		t.Session, t.Command, t.Frame, t.Args = session, command.spec, copied.Frame, copied.Args
		tx.nextResult = handler(t)
	})
}

// addCarriedScripts returns reply, which answers SCRIPT EXISTS of shas, with 1 for the scripts that queued commands carry.
func (tx *transaction) addCarriedScripts(reply []byte, shas [][]byte) []byte {
	if resp.IsError(reply) {
		return reply
	}
	elements := resp.Elements(reply)
	for index := range elements {
		if tx.carriedScripts[strings.ToLower(string(shas[index]))] != nil {
			elements[index] = resp.Integer(1)
		}
	}
	return resp.Array(elements...)
}
