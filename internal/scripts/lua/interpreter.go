package lua

import "slices"

// Limits of one run. A step is roughly one node.
const (
	baseSteps     = 1 << 13
	stepsPerInput = 64
	maxSteps      = 1 << 18
	maxCallDepth  = 16
	// maxRetainedBytes is the size above which a buffer is not kept for the next run.
	maxRetainedBytes = 64 << 10
	// sampleIterationCount is how many elements of ARGV a loop or unpack takes in a run without arguments.
	sampleIterationCount = 2
)

// Interpreter finds the commands that a call runs, by partial evaluation: it runs a KeyProgram on the call's keys and
// arguments, with every reply unknown. Where a condition is unknown it visits both branches, whose commands are then not
// Certain. A run is bounded, and reuses the buffers of the previous one. The zero value is ready to use.
type Interpreter struct {
	runState
	// variables is indexed as in the program. An entry with an older runSerial is unknown.
	variables []binding
	runSerial uint64
	stack     []runValue
	// assignments has the variables that have been assigned, with their previous values.
	assignments []assignment
	frames      []callFrame
	// scopes has a serial number for each call and loop iteration in progress.
	scopes  []int
	tables  []runTable
	arena   []byte
	command Command
}

// runState is the part of an Interpreter that is zeroed after a run.
type runState struct {
	program *KeyProgram
	visitor CommandVisitor
	// inputs has KEYS and ARGV, and inputFlags the flags of their elements.
	inputs     [2][][]byte
	inputFlags valueFlags
	// Once remainingSteps is below reservedSteps, loops are no longer unrolled. At 0 the run stops.
	remainingSteps, reservedSteps int
	// skippedSteps is what stopRun has discarded of remainingSteps.
	skippedSteps int
	// uncertainDepth counts the enclosing regions that a real run may skip.
	uncertainDepth int
	// speculationDepth counts the enclosing loops whose number of iterations is unknown. One pass over such a body stands
	// for all iterations, so it must visit every branch.
	speculationDepth int
	scopeSerial      int
	tableWriteCount  int
	// resultBase is the index in stack of the values of the latest return statement.
	resultBase int
	// isRaised: an error is propagating.
	isRaised bool
	// mayHaveEnded: a real run may have ended, or have diverged from this one.
	mayHaveEnded bool
	// areTablesGuesses: any table may have been changed.
	areTablesGuesses bool
	// hasUnknownCalls: a real run may run commands that this one does not see.
	hasUnknownCalls bool
	options         RunOptions
}

type binding struct {
	value     runValue
	runSerial uint64
}

type assignment struct {
	variable int32
	value    runValue
	// isDiscarded: the branch that made the assignment does not reach the end of its if statement.
	isDiscarded bool
}

// callFrame is a call of a function.
type callFrame struct {
	function int32
	// varargs are stack[varargsStart:varargsEnd].
	varargsStart, varargsEnd int
	// mayHaveReturned and mayHaveBroken: a branch has left the function, or its innermost loop. Each counts in uncertainDepth.
	mayHaveReturned, mayHaveBroken bool
	// guessedResult is the first result of such a branch.
	guessedResult runValue
}

// RunOptions selects what a run looks for.
type RunOptions struct {
	// HasSampleInputs: keys are placeholders, and ARGV has any number of them, named "<ARGV1>" and so on.
	HasSampleInputs bool
	// NeedsCertainOnly ends the run once no further command can be Certain.
	NeedsCertainOnly bool
}

// Run passes each command that program may run with keys and argv to visitor. It reports whether those were all, and the
// number of its steps.
func (in *Interpreter) Run(program *KeyProgram, keys, argv [][]byte, options RunOptions, visitor CommandVisitor) (isComplete bool, stepCount int) {
	steps := min(baseSteps+stepsPerInput*(len(keys)+len(argv)), maxSteps)
	in.runState = runState{
		program: program, visitor: visitor, options: options, inputs: [2][][]byte{keys, argv}, remainingSteps: steps, reservedSteps: baseSteps / 2,
	}
	if options.HasSampleInputs {
		in.inputFlags = isSample
	}
	if in.runSerial++; len(in.variables) < int(program.variableCount) {
		in.variables = make([]binding, program.variableCount)
	}
	for range in.inputs {
		table := in.createTable()
		in.tables[table.index].isInput = true
		in.stack = append(in.stack, table)
	}
	if program.entry == 0 {
		in.stack = in.stack[:0] // a script has no arguments
	}
	in.callFunction(runValue{kind: functionValue, index: program.entry}, 0)
	isComplete, stepCount = in.remainingSteps > 0 && !in.hasUnknownCalls, steps-in.remainingSteps-in.skippedSteps
	in.resetBuffers()
	return isComplete, stepCount
}

// resetBuffers drops the references to the run's inputs, and the buffers that a long run has grown.
func (in *Interpreter) resetBuffers() {
	const valueSize, tableSize = 32, 64
	size := cap(in.arena) + cap(in.tables)*tableSize + (cap(in.stack)+cap(in.assignments)+cap(in.command.Arguments))*valueSize
	for _, t := range in.tables[:cap(in.tables)] {
		size += (cap(t.items) + cap(t.fields)) * valueSize
	}
	if size > maxRetainedBytes || len(in.variables)*valueSize > 4*maxRetainedBytes {
		*in = Interpreter{}
		return
	}
	in.runState, in.stack, in.assignments, in.tables, in.arena = runState{}, in.stack[:0], in.assignments[:0], in.tables[:0], in.arena[:0]
}

// markDivergence records that a real run may not continue as this one does.
func (in *Interpreter) markDivergence() {
	if in.mayHaveEnded = true; in.options.NeedsCertainOnly {
		in.stopRun()
	}
}

func (in *Interpreter) stopRun() {
	in.skippedSteps, in.remainingSteps = in.skippedSteps+in.remainingSteps, 0
}

func (in *Interpreter) getFrame() *callFrame { return &in.frames[len(in.frames)-1] }

func (in *Interpreter) getVariable(index int32) runValue {
	if b := &in.variables[index]; b.runSerial == in.runSerial {
		return b.value
	}
	return runValue{}
}

func (in *Interpreter) setVariable(index int32, v runValue) {
	in.variables[index] = binding{v, in.runSerial}
}

// assignVariable is setVariable for a variable that may outlive the current branch.
func (in *Interpreter) assignVariable(index int32, v runValue) {
	if in.speculationDepth > 0 && v.kind >= tableValue {
		in.markDivergence() // the next iteration would change or call another object
	}
	in.assignments = append(in.assignments, assignment{variable: index, value: in.getVariable(index)})
	in.setVariable(index, v)
}

// guessAssignedVariables marks the variables of assignments[start:] as guesses.
func (in *Interpreter) guessAssignedVariables(start int) {
	in.remainingSteps -= (len(in.assignments) - start) / itemsPerStep
	for _, assigned := range in.assignments[start:] {
		in.variables[assigned.variable].value.flags |= isGuess
	}
}

// valueList is a list of values, of which the last may be an unknownList. It borrows the stack.
type valueList []runValue

func (list valueList) isOpen() bool { return len(list) > 0 && list[len(list)-1].kind == unknownList }

// getValue returns the value at the zero-based index, as Lua adjusts a list.
func (list valueList) getValue(index int) runValue {
	switch {
	case index < len(list) && list[index].kind != unknownList:
		return list[index]
	case list.isOpen():
		return runValue{}
	}
	return runValue{kind: nilValue}
}

// pushList pushes the values of expressions, of which the last may be multi-valued.
func (in *Interpreter) pushList(expressions []node) {
	for i, n := range expressions {
		if i == len(expressions)-1 && n.operation >= opVarargs {
			in.pushResults(n)
		} else {
			v := in.evaluateValue(n)
			in.stack = append(in.stack, v)
		}
	}
}

// evaluateValue returns the first value of the expression n.
func (in *Interpreter) evaluateValue(n node) runValue {
	if in.remainingSteps--; in.remainingSteps <= 0 {
		return runValue{}
	}
	children, base := in.program.getChildren(n), len(in.stack)
	var result runValue
	switch n.operation {
	case opUnknown:
	case opConstant:
		return in.program.constants[n.operand]
	case opVariable:
		return in.getVariable(n.operand)
	case opClosure:
		return in.createClosure(n.operand)
	case opIndex:
		return in.getElement(in.evaluateOperands(children))
	case opTable:
		return in.constructTable(n)
	case opConcatenate:
		for _, child := range children {
			operand := in.evaluateValue(child)
			in.stack = append(in.stack, operand)
		}
		result = in.concatenateValues(in.stack[base:]...)
	case opArithmetic:
		left, right := in.evaluateOperands(children)
		return in.computeArithmetic(n.operand, left, right)
	case opEqual, opLess, opLessOrEqual:
		left, right := in.evaluateOperands(children)
		if n.operand == 1 {
			left, right = right, left
		}
		return in.compareValues(n.operation, left, right)
	case opNot:
		if isTrue, isKnown := in.evaluateValue(children[0]).getTruth(); isKnown {
			return newBoolean(!isTrue)
		}
	case opLength:
		return in.getLength(in.evaluateValue(children[0]))
	case opAnd, opOr:
		return in.evaluateLogical(n.operation, children[0], children[1])
	case opFirstValue:
		return in.evaluateValue(children[0])
	default:
		in.pushResults(n)
		result = valueList(in.stack[base:]).getValue(0)
	}
	in.stack = in.stack[:base]
	return result
}

// evaluateOperands returns the values of the two operands of an operator other than "..".
func (in *Interpreter) evaluateOperands(operands []node) (left, right runValue) {
	left, right = in.evaluateValue(operands[0]), in.evaluateValue(operands[1])
	return in.recheckOperand(operands[0], left), right
}

// recheckOperand returns v, the earlier value of operand, or unknown if operand is a variable that has changed since. Lua reads
// an upvalue before the later operands, but a local after them.
func (in *Interpreter) recheckOperand(operand node, v runValue) runValue {
	if operand.operation == opVariable && in.getVariable(operand.operand) != v {
		return runValue{}
	}
	return v
}

// evaluateLogical returns the value of "left and right" or "left or right".
func (in *Interpreter) evaluateLogical(operation operation, left, right node) runValue {
	first := in.evaluateValue(left)
	isTrue, isKnown := first.getTruth()
	switch isFinal := isTrue == (operation == opOr); {
	case in.isRaised, isKnown && in.speculationDepth == 0 && isFinal:
		return first
	case isKnown && in.speculationDepth == 0:
		return in.evaluateValue(right)
	}
	start := in.enterUncertainRegion()
	second := in.evaluateValue(right)
	if in.isRaised {
		in.isRaised, second = false, runValue{}
		in.markDivergence()
	}
	in.leaveUncertainRegion(start)
	if operation == opOr && isTrue {
		return first.withFlags(isGuess)
	}
	return second.withFlags(isGuess)
}

// enterUncertainRegion starts code that a real run may skip, and returns the argument for leaveUncertainRegion.
func (in *Interpreter) enterUncertainRegion() (assignmentCount int) {
	in.uncertainDepth++
	return len(in.assignments)
}

func (in *Interpreter) leaveUncertainRegion(assignmentCount int) {
	in.uncertainDepth--
	in.guessAssignedVariables(assignmentCount)
}

// createClosure returns the function at index. Each local has one variable, so the closure sees the right upvalues only
// during the current call or loop iteration.
func (in *Interpreter) createClosure(index int32) runValue {
	return runValue{kind: functionValue, index: index, length: int32(len(in.scopes)), number: float64(in.scopes[len(in.scopes)-1])}
}

// executeInScope runs the body of a function or loop.
func (in *Interpreter) executeInScope(body node) outcome {
	in.scopeSerial++
	in.scopes = append(in.scopes, in.scopeSerial)
	result := in.executeStatement(body)
	in.scopes = in.scopes[:len(in.scopes)-1]
	return result
}

// pushResults pushes all values of n, which is "..." or a call.
func (in *Interpreter) pushResults(n node) {
	children, base := in.program.getChildren(n), len(in.stack)
	var callee runValue
	switch n.operation {
	case opVarargs:
		f := in.getFrame()
		if in.remainingSteps -= f.varargsEnd - f.varargsStart; in.remainingSteps > 0 {
			in.stack = append(in.stack, in.stack[f.varargsStart:f.varargsEnd]...)
		}
		return
	case opBuiltin:
		in.pushList(children)
		in.callIntrinsic(intrinsic(n.operand), base)
		return
	case opMethod:
		receiver := in.evaluateValue(children[0])
		in.stack = append(in.stack, receiver)
		if receiver.kind != tableValue && children[2].operation == opUnknown || receiver.kind == stringValue {
			in.pushList(children[3:])
			in.callIntrinsic(intrinsic(n.operand), base)
			return
		}
		callee, children = in.getElement(receiver, in.evaluateValue(children[1])), children[2:]
	default:
		callee, children = in.evaluateValue(children[0]), children[1:]
	}
	if callee.kind != functionValue {
		callee = in.evaluateValue(children[0])
	}
	in.pushList(children[1:])
	in.callFunction(callee, base)
}

// callFunction replaces the arguments in stack[base:] with the results of callee.
func (in *Interpreter) callFunction(callee runValue, base int) {
	isRecursive := slices.ContainsFunc(in.frames, func(f callFrame) bool { return f.function == callee.index })
	if callee.kind != functionValue || isRecursive || len(in.frames) == maxCallDepth || in.isRaised {
		in.callUnknown(base)
		return
	}
	if depth := int(callee.length); callee.flags != 0 || depth > len(in.scopes) || depth > 0 && float64(in.scopes[depth-1]) != callee.number {
		in.markDivergence()
	}
	compiled, arguments := &in.program.functions[callee.index], valueList(in.stack[base:])
	in.remainingSteps -= int(compiled.parameterCount)
	for i := range compiled.parameterCount {
		in.setVariable(compiled.firstParameter+i, arguments.getValue(int(i)))
	}
	varargsStart := min(base+int(compiled.parameterCount), len(in.stack))
	if arguments.isOpen() {
		varargsStart = min(varargsStart, len(in.stack)-1)
	}
	in.frames = append(in.frames, callFrame{function: callee.index, varargsStart: varargsStart, varargsEnd: len(in.stack)})
	assignmentCount := len(in.assignments)
	outcome := in.executeInScope(compiled.body)
	switch {
	case in.getFrame().mayHaveReturned:
		in.recordBranchExit(outcome)
		in.leaveUncertainRegion(assignmentCount)
		in.stack = append(in.stack[:base], in.getFrame().guessedResult.withFlags(isGuess), runValue{kind: unknownList})
	case outcome == returns:
		in.stack = append(in.stack[:base], in.stack[in.resultBase:]...)
	default:
		in.stack = in.stack[:base]
	}
	in.frames = in.frames[:len(in.frames)-1]
}

// callUnknown is callFunction for a callee that may do anything, including calls of the functions among its arguments.
func (in *Interpreter) callUnknown(base int) {
	if !in.isRaised {
		in.hasUnknownCalls, in.areTablesGuesses = true, true
		in.markDivergence()
		for index, end := base, len(in.stack); index < end; index++ {
			if argument := in.stack[index]; argument.kind == functionValue {
				in.stack = append(in.stack[:end], runValue{kind: unknownList})
				in.callProtected(argument, end)
			}
		}
	}
	in.stack = append(in.stack[:base], runValue{kind: unknownList})
}

// callProtected is callFunction under pcall, where any command's error may end the callee. Its results are unknown.
func (in *Interpreter) callProtected(callee runValue, base int) {
	start := in.enterUncertainRegion()
	in.callFunction(callee, base)
	in.leaveUncertainRegion(start)
	in.isRaised, in.stack = false, append(in.stack[:base], runValue{kind: unknownList})
}
