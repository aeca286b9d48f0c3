package traffic

import (
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/lint"
	"github.com/slotwise/slotwise/internal/check/monitor"
	"github.com/slotwise/slotwise/internal/check/placement"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts"
)

// scriptCall is a call of a script or function whose commands may still follow in the MONITOR output.
type scriptCall struct {
	subject  string
	database int
	declared []placement.Key
	// known holds the keys in declared, undeclared and patterns.
	known                map[placement.Key]bool
	undeclared, patterns []placement.Key
	// invocation is set for a call without declared keys whose source is known.
	invocation *invocation
	// call refers to the arguments of the line. Its source is nil unless it is known.
	call invocation
}

// startScript begins to track the script or function call in line, whose KEYS are declared.
func (o *Observer) startScript(command *commands.Command, line *monitor.Line, declared []placement.Key) {
	if len(line.Args) < 2 {
		return
	}
	s := &scriptCall{database: line.Database, declared: declared, known: map[placement.Key]bool{}}
	var call invocation
	switch operand := line.Args[1]; {
	case strings.HasPrefix(command.Name, "fcall"):
		s.subject = "function " + finding.QuoteIfNeeded(string(operand))
		call.source, call.function = o.sources.byFunction[strings.ToLower(string(operand))], string(operand)
	case strings.HasPrefix(command.Name, "evalsha"):
		sha := strings.ToLower(string(operand))
		s.subject, call.source = "script "+finding.QuoteIfNeeded(sha), o.sources.bySHA[sha]
	default:
		s.subject, call.source = o.observeBody(operand)
	}
	const firstKeyIndex = 3
	if call.source != nil && !line.Incomplete && len(line.Args) >= firstKeyIndex+len(declared) {
		call.keys, call.argv = line.Args[firstKeyIndex:][:len(declared)], line.Args[firstKeyIndex+len(declared):]
		call.isImmutable = line.IsImmutable
		s.call = call
		o.record.sampleCall(s.subject, call, line.Database != 0)
		if len(declared) == 0 {
			s.invocation = call.cloneArguments()
		}
	}
	for _, key := range declared {
		s.known[key] = true
	}
	o.script = s
	o.record.addGroup(finding.CrossSlotScript, s.subject, placement.Group{Keys: declared}, commands.CrossSlotNever)
}

// observeBody records the flags of the script body, and indexes it. source is nil if body is truncated or the index is full.
func (o *Observer) observeBody(body []byte) (subject string, source *sourceCode) {
	subject = "a script too long to name"
	if len(body) < monitor.MaxArgumentBytes {
		sha := scripts.SHA(body)
		subject, source = "script "+sha, o.sources.addMonitoredScript(sha, body)
	}
	for _, flag := range lint.FindFlags(body) {
		o.record.addFinding(finding.Flag, subject, flag.Level, flag.Message)
	}
	return subject, source
}

// observeScriptCommand attributes a command that a script ran, and its keys, to the current script call.
func (o *Observer) observeScriptCommand(command *commands.Command, line *monitor.Line, keys []placement.Key) {
	s := o.script
	if s == nil {
		o.record.addFinding(finding.Coverage, "commands of scripts", finding.Unknown, "MONITOR did not show which script ran them")
		return
	}
	list := &s.undeclared
	switch pattern, hasPattern := placement.GetKeyspacePattern(command, line.Args); {
	case hasPattern:
		list, keys = &s.patterns, []placement.Key{{Name: pattern, Database: int32(line.Database), Kind: placement.Glob}}
	case scripts.IsKeyspaceCommand(command.Name):
		o.record.addRefusal(command, finding.WholeKeyspace, s.subject,
			formatCommandName(command)+" covers one shard only; send it as a command of its own")
	case command.Name == "select" && line.Database != s.database, command.Name == "swapdb",
		slices.ContainsFunc(keys, func(key placement.Key) bool { return int(key.Database) != line.Database }):
		o.record.addFinding(finding.Database, s.subject, finding.Breaks, formatCommandName(command)+lint.OtherDatabaseMessage)
	case !scripts.IsMappable(command) && line.Database != 0:
		o.record.addFinding(finding.RefusedCommand, formatCommandName(command)+" inside a script", finding.Breaks,
			"the proxy refuses it in an emulated database or a namespace, because it cannot rename its keys")
	case !scripts.IsMappable(command):
		o.record.unmappableCounts[findingSource{finding.RefusedCommand, formatCommandName(command) + " inside a script"}]++
	}
	for _, key := range keys {
		if !s.known[key] {
			s.known[key] = true
			o.retainKeys(list, key)
		}
	}
}

// endScript completes the current script call, and groups its undeclared keys and patterns with its routing key.
func (o *Observer) endScript() {
	s := o.script
	if s == nil {
		return
	}
	o.script = nil
	undeclared, patterns := o.releaseKeys(&s.undeclared), o.releaseKeys(&s.patterns)
	routingKey := s.declared[:min(1, len(s.declared))]
	if used := slices.Concat(routingKey, undeclared); len(used) > 0 {
		o.record.addUse(used[0])
	}
	o.addScriptGroup(finding.WholeKeyspace, s, patterns)
	if o.transaction == nil || len(routingKey) > 0 {
		o.addScriptGroup(finding.UndeclaredKey, s, undeclared)
	} else if len(undeclared) > 0 {
		o.retainKeys(&s.undeclared, undeclared...)
		o.transaction.keylessCalls = append(o.transaction.keylessCalls, s)
	}
}

// addScriptGroup groups keys, which the call s used without declaring them, with its routing key.
func (o *Observer) addScriptGroup(kind finding.Kind, s *scriptCall, keys []placement.Key) {
	if len(keys) == 0 {
		return
	}
	if o.record.addGroup(kind, s.subject, s.buildGroup(keys), commands.CrossSlotNever) && s.invocation != nil {
		o.record.sizeBytes += s.invocation.estimateBytes()
	}
}

// buildGroup returns the group of addScriptGroup.
func (s *scriptCall) buildGroup(keys []placement.Key) placement.Group {
	group := placement.Group{Keys: slices.Concat(s.declared[:min(1, len(s.declared))], keys), Keyless: len(s.declared) == 0}
	if s.invocation != nil {
		group.IsRoutedTo = s.invocation.isRoutedTo
	}
	return group
}
