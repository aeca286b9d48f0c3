package proxy

import (
	"bytes"

	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxAnalysisBytesPerIteration is how many bytes of new scripts are analyzed on the event loop in
// one iteration. More would delay other clients, so goroutines analyze the rest.
const maxAnalysisBytesPerIteration = 4 << 10

// getScriptByBody returns the script with the given body, and whether the registry has it. It returns
// nil if it has stalled the client until the body has been analyzed.
func (c *client) getScriptByBody(body []byte) (script *scripts.Script, isRegistered bool) {
	w, input := c.worker, &c.input
	if script = w.proxy.Scripts.FindByBody(body); script != nil {
		return script, true
	}
	switch {
	case input.newScript != nil && bytes.Equal(input.newScript.Original.Body, body):
	case w.analyzedBytes+len(body) <= maxAnalysisBytesPerIteration:
		w.analyzedBytes += len(body)
		input.newScript = w.proxy.Scripts.Prepare(body)
	default:
		copied := bytes.Clone(body)
		input.isAnalyzing = true
		c.stallInput(c.getWindow())
		w.scheduler.Spawn(func(t *task.Task) {
			input.newScript, input.isAnalyzing = w.AnalyzeScript(t, copied), false
			c.scheduleRun()
		})
		return nil, false
	}
	return input.newScript, false
}

// getScriptForDatabase returns the copy of script for the client's database. It returns nil if it has stalled the client until
// there is one.
func (c *client) getScriptForDatabase(script *scripts.Script) *scripts.Script {
	w, size := c.worker, len(script.Original.Body)
	switch {
	case !c.isInEmulatedDatabase():
		return script.GetRegisteredVariant()
	case script.GetDatabaseVariant() != nil:
	case w.analyzedBytes+size <= maxAnalysisBytesPerIteration:
		w.analyzedBytes += size
		w.proxy.Scripts.AddDatabaseVariant(script)
	default:
		c.suspendDuring(func(t *task.Task) {
			t.RunBlocking(func() { w.proxy.Memory.RunAnalysis(size, func() { w.proxy.Scripts.AddDatabaseVariant(script) }) })
		})
		return nil
	}
	return script.GetDatabaseVariant()
}

// AnalyzeScript returns the script with the given body, from the registry or from an analysis on another goroutine.
func (w *worker) AnalyzeScript(t *task.Task, body []byte) (script *scripts.Script) {
	p := w.proxy
	if script = p.Scripts.FindByBody(body); script != nil {
		return script
	}
	t.RunBlocking(func() {
		p.Memory.RunAnalysis(len(body), func() {
			if script = p.Scripts.FindByBody(body); script == nil { // otherwise it was registered during the wait
				script = p.Scripts.Prepare(body)
			}
		})
	})
	return script
}
