// Package lint statically finds the code in a Lua script or library that would break on a cluster.
package lint

import (
	"cmp"
	"errors"
	"slices"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/prepared"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// linter collects the findings of one source.
type linter struct {
	name       string
	table      *commands.Table
	keyMapping *slots.Naming
	findings   []finding.Finding
	seen       map[findingKey]bool
	// route and unmappedRoute belong to the current entry point, under keyMapping and without a key mapping.
	route, unmappedRoute *route
	// hasKeyspaceCommand is true once the current entry point has a finding for a whole-keyspace command.
	hasKeyspaceCommand bool
}

type findingKey struct {
	line    int
	message string
}

// Result is the outcome of Source.Check.
type Result struct {
	// Findings are in line order.
	Findings []finding.Finding
	// UsesSeveralKeys is true if a script or function may use declared keys other than the first. The source does not show
	// whether those share a slot.
	UsesSeveralKeys bool
}

// Check checks s under keyMapping. If s is unreadable or not valid Lua, the only finding says so, and so does the error.
func (s Source) Check(table *commands.Table, keyMapping *slots.Naming) (Result, error) {
	l := &linter{name: s.Name, table: table, keyMapping: keyMapping, seen: map[findingKey]bool{}}
	chunk, err := s.analyzeCode()
	if syntax, ok := errors.AsType[*lua.SyntaxError](err); ok {
		l.addFinding(syntax.Line, finding.Unknown, finding.InvalidFile,
			"it is not valid Lua: "+syntax.Message+"; if it is a template, check the code that is generated from it")
		return Result{Findings: l.findings}, scripts.LocateError(s.Name, err)
	}
	switch {
	case s.readError != nil:
		l.addFinding(1, finding.Unknown, finding.InvalidFile, "it cannot be read: "+err.Error())
		return Result{Findings: l.findings}, scripts.LocateError(s.Name, err)
	case err != nil:
		l.addFinding(1, finding.Unknown, finding.Unanalysed, err.Error())
		return Result{Findings: l.findings}, nil
	}
	for _, flag := range FindFlags(s.Code) {
		l.addFinding(flag.Line, AdjustFlagLevel(finding.Flag, flag.Level, keyMapping), finding.Flag, flag.Message)
	}
	if chunk.HasIndirectCalls {
		l.addFinding(1, finding.Unknown, finding.Unanalysed,
			"redis.call is passed as a value, or reached by _G or loadstring, so some calls cannot be seen")
	}
	code := prepared.NewCode(s.Code, chunk, keyMapping)
	if code.Err != nil {
		l.addFinding(1, finding.Breaks, finding.RefusedScript, code.Err.Error())
	}
	usesSeveralKeys := false
	for _, entry := range listEntryPoints(s.Code, chunk) {
		program := code.GetKeyProgram(entry.function)
		if entry.function == "" && entry.isKeyless && keyMapping.Namespace() != "" {
			program = scripts.CompileKeyProgram(chunk) // a namespace needs none, but unmappedRoute does
		}
		l.checkEntryPoint(entry, code, program)
		usesSeveralKeys = usesSeveralKeys || slices.ContainsFunc(entry.calls, mayUseLaterKey)
	}
	slices.SortStableFunc(l.findings, func(a, b finding.Finding) int { return cmp.Compare(a.Line, b.Line) })
	return Result{l.findings, usesSeveralKeys}, nil
}

// addFinding appends a finding, unless line already has one with the same message.
func (l *linter) addFinding(line int, level finding.Level, kind finding.Kind, message string) {
	if key := (findingKey{line, message}); !l.seen[key] {
		l.seen[key] = true
		l.findings = append(l.findings, finding.Finding{Level: level, Kind: kind, File: l.name, Line: line, Message: message})
	}
}

const namespaceRemedy = "the namespace keeps all keys in one slot"

// addSlotFinding is addFinding for a problem that a namespace fixes, because all its keys share a slot.
func (l *linter) addSlotFinding(line int, level finding.Level, kind finding.Kind, problem, remedy string) {
	if l.keyMapping.Namespace() != "" {
		level, remedy = finding.Fixed, namespaceRemedy
	}
	l.addFinding(line, level, kind, problem+"; "+remedy)
}
