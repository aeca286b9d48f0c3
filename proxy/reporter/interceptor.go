package reporter

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/migrate/reports"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/proxy/passthrough"
)

// rejectionCodes are the errors with which a server rejects a command before it has changed anything.
var rejectionCodes = []string{
	"NOPERM", "NOAUTH", "BUSY", "LOADING", "OOM", "READONLY", "MISCONF", "NOREPLICAS", "MASTERDOWN", "ERR unknown command", "ERR Can't execute",
}

// interceptor records the writes of one client.
type interceptor struct {
	reporter *Reporter
	conn     *passthrough.Conn
	// queued has the commands that the source has queued in the open transaction.
	queued []*write
	// deferredLoads has the variants of the scripts that the open transaction loads, by the original's SHA.
	deferredLoads map[string]*variant
	// hasSentEval: the client's user is presumed to be allowed EVAL.
	hasSentEval bool
}

// write is a command that may change the source, or any command in a transaction.
type write struct {
	// command is nil if it is unknown.
	command *commands.Command
	args    [][]byte
	// mode is that of the Reporter when the command was sent.
	mode recordingMode
	// variant is that of a script whose body is known, if the Reporter was recording.
	variant *variant
	// isVariantPending: the original was sent, because its variant was still being loaded.
	isVariantPending bool
}

// pendingWrite is a write whose reply has not been read.
type pendingWrite struct {
	write
	interceptor *interceptor
	isInMulti   bool
	// pendingCount is the counter of Reporter.addPendingWrite.
	pendingCount *atomic.Int64
	// onReply is the method value handleReply, which is allocated only once.
	onReply func(reply []byte) []byte
}

// pendingWritePool keeps the writes of clients from allocating, since all are intercepted whether or not a migrate runs.
var pendingWritePool = sync.Pool{New: func() any { return new(pendingWrite) }}

// NewInterceptor is the passthrough.InterceptorFactory of r.
func (r *Reporter) NewInterceptor(conn *passthrough.Conn) passthrough.Interceptor {
	return &interceptor{reporter: r, conn: conn}
}

// InterceptUnknownCommand implements passthrough.UnknownCommandInterceptor.
func (i *interceptor) InterceptUnknownCommand(args [][]byte, isInMulti bool) passthrough.Action {
	return i.interceptWrite(&passthrough.Call{Args: args, IsInMulti: isInMulti})
}

// InterceptCommand implements passthrough.Interceptor.
func (i *interceptor) InterceptCommand(call *passthrough.Call) passthrough.Action {
	switch command, variants := call.Command, i.reporter.variants; {
	case command.Name == "multi" && !call.IsInMulti, command.Name == "discard", command.Name == "reset":
		i.deferredLoads = nil
		return passthrough.Action{OnReply: func(reply []byte) []byte {
			i.queued = nil
			return reply
		}}
	case command.Name == "exec" && i.deferredLoads != nil:
		action, loads := i.interceptWrite(call), i.deferredLoads
		i.deferredLoads, action.AfterSend = nil, func() {
			for _, v := range loads {
				i.loadVariant(v, false)
			}
		}
		return action
	case command.Name == "script|flush":
		variants.clearEntries()
	case command.Name == "script|load" && call.Script != nil:
		if mode := i.reporter.epoch.Load().mode; mode != notRecording {
			i.loadVariant(variants.getVariant(call.Script, mode), call.IsInMulti)
		}
	case command.Name == "function|list" && !call.IsInMulti:
		return passthrough.Action{OnReply: restoreLibraryList}
	}
	if !call.IsInMulti && !mayWrite(call.Command) {
		return passthrough.Action{}
	}
	return i.interceptWrite(call)
}

// loadVariant caches v on the source together with a client's SCRIPT LOAD of its original, or with the EXEC of that. The
// load may follow a flush, after which other proxies still call the variant by its SHA.
func (i *interceptor) loadVariant(v *variant, isInMulti bool) {
	switch {
	case !v.isRecorded():
	case isInMulti:
		if i.deferredLoads == nil {
			i.deferredLoads = map[string]*variant{}
		}
		i.deferredLoads[string(v.original.SHA)] = v
	default:
		i.conn.SendAuxiliary(resp.Command("SCRIPT", "LOAD", string(v.recording.Variant.Body)), func(reply []byte) {
			if !resp.IsError(reply) {
				v.isLoaded.Store(true)
			}
		})
	}
}

// mayWrite reports whether command, which is nil if it is unknown, may change keys or libraries.
func mayWrite(command *commands.Command) bool {
	return command == nil || command.Has(commands.Write) || command.Class == commands.Script && !strings.HasSuffix(command.Name, "_ro")
}

// interceptWrite keeps call pending until its reply has been recorded, and replaces a script with its recording variant.
func (i *interceptor) interceptWrite(call *passthrough.Call) (action passthrough.Action) {
	p := pendingWritePool.Get().(*pendingWrite)
	if p.onReply == nil {
		p.onReply = p.handleReply
	}
	p.interceptor, p.command, p.args, p.isInMulti = i, call.Command, call.Args, call.IsInMulti
	p.mode, p.pendingCount = i.reporter.addPendingWrite(i.conn.WouldBlock(call.Command, call.Args))
	if p.mode != notRecording && p.isScript() {
		action.Frame = i.replaceScript(&p.write, call.Script)
	}
	action.OnReply = p.onReply
	return action
}

// handleReply is the Action.OnReply of p. It records the write, and returns p to the pool.
func (p *pendingWrite) handleReply(reply []byte) []byte {
	defer func() {
		p.pendingCount.Add(-1)
		*p = pendingWrite{onReply: p.onReply}
		pendingWritePool.Put(p)
	}()
	switch i, w := p.interceptor, &p.write; {
	case !p.isInMulti:
		return i.completeWrite(w, i.conn.GetState().Database, reply)
	case w.command != nil && w.command.Name == "exec":
		return i.completeTransaction(reply)
	case reply == nil || bytes.Equal(reply, resp.QueuedReply):
		i.queued = append(i.queued, new(*w))
	default:
		i.recordRejection(w)
	}
	return p.restoreRejection(reply)
}

func (w *write) isScript() bool {
	return w.command != nil && (w.command.Name == "eval" || w.command.Name == "evalsha")
}

// replaceScript sets w.variant, and returns the call of the recording variant, or nil. script is nil for EVALSHA.
func (i *interceptor) replaceScript(w *write, script *scripts.Script) []byte {
	variants, hasBody := i.reporter.variants, script != nil
	if i.hasSentEval = i.hasSentEval || hasBody; !hasBody {
		if w.variant = variants.findVariant(w.args[1], w.mode); w.variant == nil {
			script = i.reporter.options.Scripts.FindBySHA(w.args[1])
		}
	}
	if script != nil {
		w.variant = variants.getVariant(script, w.mode)
	}
	if !w.variant.isRecorded() {
		return nil
	}
	args, recorded := slices.Clone(w.args), w.variant.recording.Variant
	switch {
	case !hasBody && w.variant.isLoaded.Load() && i.deferredLoads[string(w.variant.original.SHA)] == nil:
		args[1] = recorded.SHA
	case variants.requestLoad(w.variant, hasBody) && !i.hasSentEval: // a user with EVALSHA need not be allowed EVAL
		w.variant, w.isVariantPending = nil, true
		return nil
	default:
		args[0], args[1] = []byte("EVAL"), recorded.Body
	}
	return resp.AppendArgs(nil, args)
}

// restoreRejection returns reply, which may be nil, with the client's command in place of the one that the source has denied.
func (w *write) restoreRejection(reply []byte) []byte {
	if reply == nil || !w.variant.isRecorded() || !resp.HasCode(reply, "NOPERM") {
		return reply
	}
	return bytes.Replace(reply, []byte(" 'eval' command"), []byte(" '"+w.command.Name+"' command"), 1)
}

// completeWrite records w, which has had reply in database, and returns the client's reply. reply is nil if it was lost.
func (i *interceptor) completeWrite(w *write, database int, reply []byte) []byte {
	var records []byte
	var hasRecords bool
	if reply != nil && w.variant.isRecorded() {
		if reply, records, hasRecords = w.variant.recording.SplitReply(reply, i.conn.GetState().GetProtocol()); !hasRecords {
			if resp.HasCode(reply, "NOSCRIPT") {
				w.variant.markUnloaded()
			}
			return w.restoreRejection(reply)
		}
	}
	if !mayWrite(w.command) {
		return reply
	} else if reply != nil && resp.IsError(reply) && w.isRejectedBy(reply) {
		i.recordRejection(w)
		return reply
	}
	i.reporter.recordChanges(reply == nil, func(changes *reports.Changes, mode recordingMode) {
		if hasRecords {
			changes.AddRecords(i.conn.GetCommandTable(), database, records)
		} else {
			changes.AddCommand(w.command, database, w.args, 1)
		}
		if w.isScript() {
			w.checkCoverage(changes, mode, reply)
		}
	})
	return reply
}

// isRejectedBy reports whether the error reply proves that w has not run.
func (w *write) isRejectedBy(reply []byte) bool {
	if w.command == nil { // which includes an invalid arity; a known command has run if it gets the same error
		return resp.HasAnyCode(reply, rejectionCodes...) || resp.HasCode(reply, "ERR wrong number of arguments") && commands.Builtin().Lookup(w.args) != nil
	}
	return w.command.Class != commands.Script && resp.HasAnyCode(reply, rejectionCodes...) // Lua code can write and then return any error
}

func (i *interceptor) recordRejection(w *write) {
	if mayWrite(w.command) {
		i.reporter.recordChanges(false, func(changes *reports.Changes, _ recordingMode) { changes.AddRejection(w.args[0]) })
	}
}

// checkCoverage notes in changes what is missing of the writes of the script w, for a Reporter in mode.
func (w *write) checkCoverage(changes *reports.Changes, mode recordingMode, reply []byte) {
	_, hasSyntaxError := errors.AsType[*lua.SyntaxError](w.getRecordingError())
	switch v := w.variant; {
	case v == nil && reply != nil && isCallRejection(reply, w.command), hasSyntaxError:
	case w.mode < mode:
		changes.MarkGap("a script was sent before the proxies began to record")
	case w.isVariantPending:
		changes.MarkGap(fmt.Sprintf("a client ran script %.40s before its proxy had loaded a copy that records its writes", w.args[1]))
	case v == nil:
		changes.MarkGap(fmt.Sprintf("a client ran script %.40s, whose body its proxy has not seen; send it with SCRIPT LOAD through a proxy", w.args[1]))
	case v.err != nil:
		changes.MarkGap(fmt.Sprintf("the writes of script %s cannot be recorded: %v", v.original.SHA, v.err))
	case reply == nil && v.isRecorded():
		changes.MarkGap("a connection to the source was lost during a script")
	default:
		changes.MarkUncounted(v.recording.WriteCommands...)
	}
}

func (w *write) getRecordingError() error {
	if w.variant == nil {
		return nil
	}
	return w.variant.err
}

// isCallRejection reports whether reply is the server's own wording for a call of command that has not started.
func isCallRejection(reply []byte, command *commands.Command) bool {
	return bytes.HasPrefix(reply, []byte("-NOSCRIPT No matching script.")) || resp.HasCode(reply, "NOAUTH") ||
		resp.HasCode(reply, "NOPERM") && bytes.Contains(reply, []byte(" '"+command.Name+"' command"))
}

// completeTransaction is completeWrite for the queued commands, whose EXEC has had reply.
func (i *interceptor) completeTransaction(reply []byte) []byte {
	queued, database := i.queued, i.conn.GetState().Database
	i.queued = nil
	if reply == nil {
		for _, w := range queued {
			i.completeWrite(w, reports.AnyDatabase, nil)
		}
		return nil
	}
	results, isChanged := resp.Elements(reply), false
	for index, w := range queued[:min(len(queued), len(results))] {
		switch {
		case w.command != nil && w.command.Name == "select" && !resp.IsError(results[index]):
			selected, _ := resp.ParseInt(w.args[1])
			database = int(selected)
		case w.command != nil && w.command.Name == "function|list":
			results[index], isChanged = restoreLibraryList(results[index]), true
		default:
			results[index], isChanged = i.completeWrite(w, database, results[index]), isChanged || w.variant.isRecorded()
		}
	}
	if !isChanged {
		return reply
	}
	return resp.Array(results...)
}

// restoreLibraryList returns reply, from FUNCTION LIST, with the originals in place of recording variants. reply may be nil.
func restoreLibraryList(reply []byte) []byte {
	if !bytes.Contains(reply, []byte(scripts.RecordsFunctionPrefix)) || resp.IsError(reply) {
		return reply
	}
	libraries := resp.Elements(reply)
	for index, library := range libraries {
		library = resp.ReplaceField(library, "library_code", func(code []byte) []byte {
			return resp.Bulk(scripts.RestoreRecordedLibrary(string(resp.Text(code))))
		})
		libraries[index] = resp.ReplaceField(library, "functions", func(functions []byte) []byte {
			return resp.Array(slices.DeleteFunc(resp.Elements(functions), func(function []byte) bool {
				return strings.HasPrefix(resp.FieldText(function, "name"), scripts.RecordsFunctionPrefix)
			})...)
		})
	}
	return resp.Array(libraries...)
}
