package scripts

import (
	"slices"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// keyspaceChecks holds the calls of a script or function that may run a whole-keyspace command. Most have none.
type keyspaceChecks struct {
	calls []lua.Call
	// hasRuntimeCheck is true if a wrapped variant checks the calls that validateCall cannot decide.
	hasRuntimeCheck bool
}

// mayRunKeyspaceCommand reports whether any possible command name of call may be a whole-keyspace command.
func mayRunKeyspaceCommand(call lua.Call) bool {
	return slices.ContainsFunc(call.CommandNames(), mayBeKeyspaceCommand)
}

func mayBeKeyspaceCommand(name lua.Text) bool { return mayNameAny(name, checkedCommands) }

// mayNameAny reports whether name may be that of one of candidates.
func mayNameAny(name lua.Text, candidates []keyspaceCommand) bool {
	return slices.ContainsFunc(candidates, func(command keyspaceCommand) bool { return mayNameCommand(name, command.name) })
}

// isIndeterminate reports whether KEYS and ARGV are insufficient to determine v.
func isIndeterminate(v lua.Value) bool {
	return len(v) > 1 || slices.ContainsFunc(v, isComputed)
}

// needsRuntimeCheck reports whether validateCall may be unable to decide call, which may run a whole-keyspace command.
func needsRuntimeCheck(call lua.Call) bool {
	names := call.CommandNames()
	if isIndeterminate(names) {
		return true
	}
	const afterName, afterCursor = 1, 2
	firstRelevant := afterName
	if command := (invocation{}).findKeyspaceCommand(names[0]); command != nil && command.name == scanCommand {
		firstRelevant = afterCursor
	} else if command != nil && command.name != keysCommand && command.name != jsonMGETCommand {
		return false
	}
	return call.Rest != nil && call.Rest.Kind == lua.Unknown ||
		slices.ContainsFunc(call.Arguments[min(firstRelevant, len(call.Arguments)):], isIndeterminate)
}

// newKeyspaceChecks returns the checks for the elements of calls that validateCall can reject.
func newKeyspaceChecks(calls []lua.Call, hasRuntimeCheck bool) keyspaceChecks {
	checks := keyspaceChecks{hasRuntimeCheck: hasRuntimeCheck}
	for _, call := range calls {
		names := call.CommandNames()
		if slices.ContainsFunc(names, func(name lua.Text) bool {
			return mayBeKeyspaceCommand(name) && checks.isCheckedBeforeCall(name, names)
		}) {
			checks.calls = append(checks.calls, call.Detach())
		}
	}
	return checks
}

// isCheckedBeforeCall reports whether validateCall checks name, one of a call's possible command names. A variable
// initialized from ARGV may be reassigned before use, so it is left to the run-time check if there is one.
func (k keyspaceChecks) isCheckedBeforeCall(name lua.Text, names lua.Value) bool {
	isLiteral := !slices.ContainsFunc(name, func(part lua.Part) bool { return part.Kind != lua.Literal })
	return !isComputed(name) && (isLiteral || len(names) == 1 || !k.hasRuntimeCheck)
}

// validateCall returns the error text of the first call that would span slots in the invocation, or "".
func (k keyspaceChecks) validateCall(in invocation) string {
	for i := range k.calls {
		call := &k.calls[i]
		names, _ := in.getArgument(call, 0, lua.Value{{{}}})
		for _, name := range names {
			command := in.findKeyspaceCommand(name)
			if command == nil || !k.isCheckedBeforeCall(name, names) {
				continue
			}
			if in.keyMapping.Namespace() != "" {
				if command.name == flushAllCommand {
					return flushAllError
				}
			} else if scope := in.classifyCall(command, call); scope == multiSlot || scope == unknownScope && !k.hasRuntimeCheck {
				return command.errorText
			}
		}
	}
	return ""
}

func (k keyspaceChecks) estimateBytes() int { return estimateCallBytes(k.calls) }
