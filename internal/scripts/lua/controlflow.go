package lua

import "slices"

// outcome says how a statement ends, in ascending order of how much it skips.
type outcome uint8

const (
	continues outcome = iota
	breaks
	returns
	// aborts: an error is propagating, or the step budget is exhausted.
	aborts
)

// executeStatement runs n. It leaves the stack as it was, apart from the values of a return statement.
func (in *Interpreter) executeStatement(n node) (result outcome) {
	if in.remainingSteps--; in.remainingSteps <= 0 {
		return aborts
	}
	base := len(in.stack)
	switch n.operation {
	case opBlock:
		for _, statement := range in.program.getChildren(n) {
			if result = in.executeStatement(statement); result != continues {
				break
			}
		}
	case opDeclare:
		children := in.program.getChildren(n)
		in.pushList(in.program.getChildren(children[1]))
		in.remainingSteps -= int(children[0].count)
		for i := range children[0].count {
			in.setVariable(n.operand+i, valueList(in.stack[base:]).getValue(int(i)))
		}
	case opAssign:
		in.executeAssignment(n)
	case opIf:
		result = in.executeIf(in.program.getChildren(n))
	case opWhile, opRepeat, opNumericFor, opIpairsFor, opPairsFor, opGenericFor:
		result = in.executeLoop(n)
	case opReturn:
		in.pushList(in.program.getChildren(n))
		in.resultBase, result = base, returns
	case opBreak:
		result = breaks
	default:
		in.pushResults(n)
	}
	if in.isRaised {
		result = aborts
	}
	if result != returns {
		in.stack = in.stack[:base]
	}
	return result
}

// executeAssignment runs n, an opAssign node. As in Lua, the targets are evaluated first and assigned from the last.
func (in *Interpreter) executeAssignment(n node) {
	children, base := in.program.getChildren(n), len(in.stack)
	targets := in.program.getChildren(children[0])
	for _, target := range targets {
		var table, key runValue
		if operands := in.program.getChildren(target); target.operation == opIndex {
			table, key = in.evaluateValue(operands[0]), in.evaluateValue(operands[1])
		}
		in.stack = append(in.stack, table, key)
	}
	in.remainingSteps -= len(targets)
	in.pushList(in.program.getChildren(children[1]))
	for i, target := range targets {
		for j, operand := range in.program.getChildren(target) {
			in.stack[base+2*i+j] = in.recheckOperand(operand, in.stack[base+2*i+j])
		}
	}
	for i, target := range slices.Backward(targets) {
		switch v := valueList(in.stack[base+2*len(targets):]).getValue(i); {
		case in.isRaised:
		case target.operation == opVariable:
			in.assignVariable(target.operand, v)
		case target.operation == opIndex:
			in.setElement(in.stack[base+2*i], in.stack[base+2*i+1], v)
		default:
			in.markDivergence() // servers reject an assignment to a global, unless setfenv has replaced the globals
		}
	}
}

// evaluateCondition returns whether n is true, and whether that is known.
func (in *Interpreter) evaluateCondition(n node) (isTrue, isKnown bool) {
	isTrue, isKnown = in.evaluateValue(n).getTruth()
	return isTrue, isKnown && in.speculationDepth == 0
}

// executeIf runs an opIf node with children.
func (in *Interpreter) executeIf(children []node) outcome {
	switch isTrue, isKnown := in.evaluateCondition(children[0]); {
	case in.isRaised:
		return aborts
	case isKnown && isTrue:
		return in.executeStatement(children[1])
	case isKnown:
		return in.executeStatement(children[2])
	}
	start := len(in.assignments)
	result := min(in.executeBranch(children[1]), in.executeBranch(children[2]))
	// Each variable that a branch has assigned gets one of its possible values. The entries again hold previous values.
	for i := start; i < len(in.assignments); i++ {
		assigned := &in.assignments[i]
		previous, merged := in.getVariable(assigned.variable), assigned.value
		if assigned.isDiscarded || merged.kind < numberValue && previous.kind >= numberValue {
			merged = previous
		}
		in.setVariable(assigned.variable, merged.withFlags(isGuess))
		*assigned = assignment{variable: assigned.variable, value: previous}
	}
	in.isRaised, in.resultBase = result == aborts && in.remainingSteps > 0, len(in.stack)
	return result
}

// executeBranch runs a branch that may not be taken, and then undoes its assignments, whose entries get the assigned values.
func (in *Interpreter) executeBranch(branch node) outcome {
	base, start := len(in.stack), in.enterUncertainRegion()
	result := in.executeStatement(branch)
	in.uncertainDepth--
	in.recordBranchExit(result)
	in.stack = in.stack[:base]
	in.remainingSteps -= len(in.assignments) - start
	for i := len(in.assignments) - 1; i >= start; i-- {
		assigned := &in.assignments[i]
		previous := assigned.value
		assigned.value, assigned.isDiscarded = in.getVariable(assigned.variable), result != continues
		in.setVariable(assigned.variable, previous)
	}
	return result
}

// recordBranchExit makes the code uncertain that a real run skips if it takes a branch that ends with result.
func (in *Interpreter) recordBranchExit(result outcome) {
	switch f := in.getFrame(); {
	case result == aborts, result == returns && len(in.frames) == 1:
		in.isRaised = false
		in.markDivergence()
	case result == returns:
		if first := valueList(in.stack[in.resultBase:]).getValue(0); first.kind >= numberValue {
			f.guessedResult = first
		}
		if !f.mayHaveReturned {
			f.mayHaveReturned = true
			in.uncertainDepth++
		}
	case result == breaks && !f.mayHaveBroken:
		f.mayHaveBroken = true
		in.uncertainDepth++
	}
}

// loopState is the progress of a loop.
type loopState struct {
	node
	children []node
	// The counter of a numeric loop goes from its start by step to limit. Any other loop counts its iterations from 1.
	counter, limit, step runValue
	table                runValue
}

// executeLoop runs n for as long as its condition is known, and then speculatively.
func (in *Interpreter) executeLoop(n node) (result outcome) {
	loop := in.startLoop(n)
	f, start := in.getFrame(), len(in.assignments)
	outerMayHaveBroken := f.mayHaveBroken
	f.mayHaveBroken = false
	for result == continues {
		isTrue, isKnown := in.startIteration(&loop)
		if in.isRaised || isKnown && !isTrue {
			break
		}
		f = in.getFrame()
		// Without a counter, a loop that only a branch can leave would never end.
		mayBeEndless := (n.operation == opWhile || n.operation == opRepeat) && (f.mayHaveBroken || f.mayHaveReturned || in.mayHaveEnded) &&
			loop.counter.number > float64(len(in.inputs[argvTable])+2)
		if !isKnown || mayBeEndless || in.remainingSteps < in.reservedSteps {
			in.speculateLoop(&loop)
			break
		}
		result = in.executeInScope(loop.children[len(loop.children)-1])
	}
	f = in.getFrame()
	if f.mayHaveBroken {
		if result >= returns { // a run that has left the loop continues after it
			in.recordBranchExit(result)
			result = continues
		}
		in.leaveUncertainRegion(start)
	}
	f.mayHaveBroken = outerMayHaveBroken
	if result == breaks {
		return continues
	}
	return result
}

// startLoop evaluates the expressions that n evaluates before its first iteration.
func (in *Interpreter) startLoop(n node) loopState {
	loop := loopState{node: n, children: in.program.getChildren(n), counter: newNumber(1), step: newNumber(1)}
	switch n.operation {
	case opNumericFor:
		for i, target := range [...]*runValue{&loop.counter, &loop.limit, &loop.step} {
			*target = in.convertToNumber(in.evaluateValue(loop.children[i]))
			in.raiseUnlessScalar(*target)
		}
	case opIpairsFor, opPairsFor:
		loop.table = in.evaluateValue(loop.children[0])
	case opGenericFor:
		// Only an iterator that a builtin has returned, such as that of string.gmatch, is known to have no effects.
		base, expressions := len(in.stack), in.program.getChildren(loop.children[0])
		if in.pushList(expressions); expressions[0].operation != opBuiltin && expressions[0].operation != opMethod ||
			valueList(in.stack[base:]).getValue(0).kind == functionValue {
			in.callUnknown(base)
		}
		in.stack = in.stack[:base]
	default:
	}
	return loop
}

// startIteration sets the variables of loop for its next iteration. It returns whether there is one, and whether that is known.
func (in *Interpreter) startIteration(loop *loopState) (isTrue, isKnown bool) {
	counter := loop.counter
	loop.counter = in.computeArithmetic('+', counter, loop.step)
	switch loop.operation {
	case opWhile, opRepeat:
		if loop.operation == opRepeat && counter.number == 1 {
			return true, in.speculationDepth == 0
		}
		isTrue, isKnown = in.evaluateCondition(loop.children[0])
		return isTrue == (loop.operation == opWhile), isKnown
	case opNumericFor:
		isKnown = counter.isExact() && loop.limit.isExact() && loop.step.isExact()
		isTrue = loop.step.number > 0 && counter.number <= loop.limit.number || loop.step.number <= 0 && counter.number >= loop.limit.number
		in.setVariable(loop.operand, counter)
	case opIpairsFor, opPairsFor:
		item := in.getElement(loop.table, counter)
		isTrue, isKnown = item.kind != nilValue, item.kind > unknownList && item.flags&isGuess == 0 && !in.hasSampleItems(loop.table)
		if isKnown && loop.operation == opPairsFor {
			// Only the order of KEYS and ARGV, or of a sequence without fields, is known.
			t := &in.tables[loop.table.index]
			isKnown = len(t.fields) == 0 && !t.hasHoles
		}
		if !isTrue {
			counter, item = runValue{}, runValue{}
		}
		in.setVariable(loop.operand, counter)
		in.setVariable(loop.operand+1, item)
	default:
	}
	return isTrue, isKnown && in.speculationDepth == 0
}

// speculateLoop visits the body of loop, whose next iteration has been started, in place of all remaining iterations.
// If that changes a variable or a table, it visits the body again, since later iterations read other values.
func (in *Interpreter) speculateLoop(loop *loopState) {
	base, start := len(in.stack), in.enterUncertainRegion()
	in.speculationDepth++
	for range sampleIterationCount {
		tableWriteCount := in.tableWriteCount
		if loop.operation >= opNumericFor && loop.operation <= opPairsFor {
			in.variables[loop.operand].value.flags |= isGuess
		}
		if loop.operation == opIpairsFor || loop.operation == opPairsFor {
			in.variables[loop.operand+1].value.flags |= isGuess
		}
		in.recordBranchExit(in.executeInScope(loop.children[len(loop.children)-1]))
		in.stack = in.stack[:base]
		if in.startIteration(loop); in.isRaised {
			in.recordBranchExit(aborts)
		}
		if len(in.assignments) == start && in.tableWriteCount == tableWriteCount && !in.options.HasSampleInputs {
			break
		}
		in.guessAssignedVariables(start)
	}
	in.speculationDepth--
	in.leaveUncertainRegion(start)
}
