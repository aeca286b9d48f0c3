package lua

import "slices"

// KeyIndexFinder returns the indexes of the keys among the arguments of a command, of which those that are not literal are
// nil. If isOpen is set, any number of arguments follow. ok is false if any argument may be a key.
type KeyIndexFinder func(arguments [][]byte, isOpen bool) (indexes []int, ok bool)

// certainKeyFinder finds, without KEYS and ARGV, templates for every key that an Interpreter can report as Certain. It skips
// the code that depends on a reply in every run. Each variable has one exactSet for the whole program, and passes over the
// code are repeated until no set grows.
type certainKeyFinder struct {
	program        *KeyProgram
	findKeyIndexes KeyIndexFinder
	// remainingSteps is shared by the functions of a library.
	remainingSteps *int
	variables      map[int32]exactSet
	functions      map[int32]*functionSummary
	// elements has the values in all tables that the code writes, and keys the result of the current pass.
	elements, keys exactSet
	current        *functionSummary
	passCount      int
	callDepth      int
	hasChanged     bool
	// isIncomplete: the code calls a function that the finder cannot identify.
	isIncomplete bool
}

// functionSummary has the values of all calls of a function. The last element of results stands for all further ones.
type functionSummary struct {
	varargs   exactSet
	results   [4]exactSet
	passCount int
}

// findCertainKeys returns the value of CertainKeys for program.
func findCertainKeys(program *KeyProgram, findKeyIndexes KeyIndexFinder, remainingSteps *int) []KeyTemplate {
	f := &certainKeyFinder{
		program: program, findKeyIndexes: findKeyIndexes, remainingSteps: remainingSteps,
		variables: map[int32]exactSet{}, functions: map[int32]*functionSummary{}, hasChanged: true,
	}
	for f.hasChanged {
		f.hasChanged, f.keys = false, exactSet{}
		f.passCount++
		f.visitFunction(program.entry, exactList{items: []exactSet{{kinds: hasKeysTable}, {kinds: hasArgvTable}}})
		if f.isIncomplete || *remainingSteps <= 0 {
			return anyText.templates
		}
	}
	return slices.DeleteFunc(slices.Clone(f.keys.templates), func(t KeyTemplate) bool { return t == KeyTemplate{Table: Key, Index: t.Index} })
}

// growSet returns the union of set and added, and requests another pass if that differs from set.
func (f *certainKeyFinder) growSet(set, added exactSet) exactSet {
	*f.remainingSteps -= len(added.templates)
	union := set.unionWith(added)
	f.hasChanged = f.hasChanged || union.kinds != set.kinds || !slices.Equal(union.templates, set.templates)
	return union
}

func (f *certainKeyFinder) growVariable(index int32, added exactSet) {
	*f.remainingSteps--
	f.variables[index] = f.growSet(f.variables[index], added)
}

// visitFunction returns the results of the function at index, whose body it visits once in each pass.
func (f *certainKeyFinder) visitFunction(index int32, arguments exactList) exactList {
	compiled, summary := f.program.functions[index], f.functions[index]
	if summary == nil {
		summary = &functionSummary{}
		f.functions[index] = summary
	}
	for i := range compiled.parameterCount {
		f.growVariable(compiled.firstParameter+i, arguments.getItem(int(i)))
	}
	summary.varargs = f.growSet(summary.varargs, arguments.mergeFrom(int(compiled.parameterCount)))
	if f.isIncomplete = f.isIncomplete || f.callDepth == maxCallDepth; summary.passCount < f.passCount && !f.isIncomplete {
		caller := f.current
		f.current, summary.passCount = summary, f.passCount
		if f.callDepth++; f.visitStatement(compiled.body) {
			f.recordResults(exactList{})
		}
		f.callDepth--
		f.current = caller
	}
	last := len(summary.results) - 1
	return exactList{items: slices.Clone(summary.results[:last]), rest: summary.results[last], isOpen: true}
}

func (f *certainKeyFinder) recordResults(values exactList) {
	results, last := &f.current.results, len(f.current.results)-1
	for i := range last {
		results[i] = f.growSet(results[i], values.getItem(i))
	}
	results[last] = f.growSet(results[last], values.mergeFrom(last))
}

// visitStatement reports whether the code after n can be Certain.
func (f *certainKeyFinder) visitStatement(n node) (mayContinue bool) {
	if *f.remainingSteps--; *f.remainingSteps <= 0 {
		return false
	}
	switch children := f.program.getChildren(n); n.operation {
	case opBlock:
		return !slices.ContainsFunc(children, func(statement node) bool { return !f.visitStatement(statement) })
	case opDeclare:
		values := f.visitList(f.program.getChildren(children[1]))
		for i := range children[0].count {
			f.growVariable(n.operand+i, values.getItem(int(i)))
		}
	case opAssign:
		values := f.visitList(f.program.getChildren(children[1]))
		for i, target := range f.program.getChildren(children[0]) {
			if f.visitValue(target); target.operation == opVariable {
				f.growVariable(target.operand, values.getItem(i))
			} else {
				f.elements = f.growSet(f.elements, values.getItem(i))
			}
		}
	case opIf:
		if f.visitValue(children[0]).isEmpty() {
			return !f.endsWithReturn(children[1]) && !f.endsWithReturn(children[2])
		}
		mayContinue = f.visitStatement(children[1])
		return f.visitStatement(children[2]) || mayContinue
	case opWhile, opRepeat, opNumericFor, opIpairsFor, opPairsFor, opGenericFor:
		f.visitLoop(n.operation, n.operand, children)
	case opReturn:
		f.recordResults(f.visitList(children))
		return false
	case opBreak:
	default:
		f.visitResults(n)
	}
	return true
}

func (f *certainKeyFinder) endsWithReturn(block node) bool {
	return block.count > 0 && f.program.getChildren(block)[block.count-1].operation == opReturn
}

// visitLoop visits a loop node, which has operation, the operand variable and children.
func (f *certainKeyFinder) visitLoop(operation operation, variable int32, children []node) {
	head, body := children[:len(children)-1], children[len(children)-1]
	if operation == opGenericFor {
		f.visitList(f.program.getChildren(head[0]))
		return
	}
	values := f.visitList(head)
	if operation != opRepeat && values.getItem(0).isEmpty() || operation == opNumericFor && values.getItem(1).isEmpty() {
		return
	}
	if operation >= opNumericFor {
		f.growVariable(variable, anyText)
	}
	if operation >= opIpairsFor {
		f.growVariable(variable+1, f.getElements(values.getItem(0), 0))
	}
	f.visitStatement(body)
}

// getElements returns the values of table[position], where a position of 0 stands for any key.
func (f *certainKeyFinder) getElements(table exactSet, position int) exactSet {
	if table.kinds&(hasKeysTable|hasArgvTable|hasOtherTable) == 0 {
		return exactSet{}
	}
	elements := otherValue
	if !f.program.hasConstantInputs {
		position = 0
	}
	if !f.program.hasConstantInputs || table.kinds&hasOtherTable != 0 {
		elements = f.elements.unionWith(elements)
	}
	if table.kinds&hasKeysTable != 0 {
		elements = elements.unionWith(newTemplateSet(KeyTemplate{Table: Key, Index: position}))
	}
	if table.kinds&hasArgvTable != 0 {
		elements = elements.unionWith(newTemplateSet(KeyTemplate{Table: Argument, Index: position}))
	}
	return elements
}

func (f *certainKeyFinder) visitList(expressions []node) (list exactList) {
	for i, n := range expressions {
		if i == len(expressions)-1 && n.operation >= opVarargs {
			results := f.visitResults(n)
			return exactList{append(list.items, results.items...), results.rest, results.isOpen}
		}
		list.items = append(list.items, f.visitValue(n))
	}
	return list
}

// visitValue returns the values of the first result of the expression n.
func (f *certainKeyFinder) visitValue(n node) (values exactSet) {
	if *f.remainingSteps <= 0 {
		return values
	}
	defer func() { *f.remainingSteps -= 1 + len(values.templates) }() // for the union that the caller forms
	switch children := f.program.getChildren(n); n.operation {
	case opUnknown:
	case opConstant:
		return f.program.describeConstant(n.operand)
	case opVariable:
		return f.variables[n.operand]
	case opClosure:
		return exactSet{kinds: hasFunction}
	case opIndex:
		if table, key := f.visitValue(children[0]), f.visitValue(children[1]); !key.isEmpty() {
			return f.getElements(table, f.program.getConstantPosition(children[1]))
		}
	case opTable:
		f.elements = f.growSet(f.elements, f.visitList(children).mergeFrom(0))
		return exactSet{kinds: hasOtherTable}
	case opConcatenate:
		values = f.visitValue(children[0])
		for _, child := range children[1:] {
			right := f.visitValue(child)
			*f.remainingSteps -= len(values.templates) * len(right.templates)
			values = values.concatenateWith(right)
		}
	case opArithmetic, opLength, opEqual, opLess, opLessOrEqual, opNot:
		if values = otherValue; n.operation == opArithmetic || n.operation == opLength {
			values = anyText
		}
		for _, child := range children {
			if f.visitValue(child).isEmpty() {
				values = exactSet{}
			}
		}
	case opAnd, opOr:
		if left := f.visitValue(children[0]); !left.isEmpty() {
			return left.unionWith(f.visitValue(children[1]))
		}
	case opFirstValue:
		return f.visitValue(children[0])
	default:
		return f.visitResults(n).getItem(0)
	}
	return values
}

// visitResults returns the values of n, which is "..." or a call.
func (f *certainKeyFinder) visitResults(n node) exactList {
	children := f.program.getChildren(n)
	switch n.operation {
	case opVarargs:
		return exactList{rest: f.current.varargs, isOpen: true}
	case opBuiltin:
		return f.visitIntrinsic(intrinsic(n.operand), f.visitList(children))
	case opMethod:
		receiver, arguments := f.visitValue(children[0]), f.visitList(children[3:])
		f.isIncomplete = f.isIncomplete || f.getElements(receiver, 0).kinds&hasFunction != 0
		arguments.items = slices.Insert(arguments.items, 0, receiver)
		return f.visitIntrinsic(intrinsic(n.operand), arguments)
	default:
	}
	callee, arguments := f.visitValue(children[0]), f.visitList(children[2:])
	if callee.kinds&hasFunction != 0 {
		// The fallback of a local that is assigned once is its function. That of a field is a guess.
		if children[0].operation != opIndex && children[1].operation == opConstant {
			return f.visitFunction(f.program.constants[children[1].operand].index, arguments)
		}
		f.isIncomplete = true
	}
	return exactList{isOpen: true}
}

// visitIntrinsic returns the results of callee.
func (f *certainKeyFinder) visitIntrinsic(callee intrinsic, arguments exactList) exactList {
	var result exactSet
	switch first := arguments.getItem(0); callee {
	case unknownIntrinsic, pureIntrinsic, pcallIntrinsic, errorIntrinsic, sortIntrinsic:
		return exactList{isOpen: true}
	case scalarIntrinsic:
	case commandIntrinsic, protectedCommandIntrinsic:
		f.recordKeys(arguments)
	case assertIntrinsic:
		return arguments
	case unpackIntrinsic, removeIntrinsic:
		return exactList{rest: f.getElements(first, 0), isOpen: true}
	case selectIntrinsic:
		return exactList{rest: arguments.mergeFrom(1).unionWith(anyText), isOpen: true}
	case insertIntrinsic:
		f.elements = f.growSet(f.elements, arguments.mergeFrom(1))
	case toStringIntrinsic:
		if result = first; first.kinds&hasOtherValue != 0 { // nil or a boolean
			result = anyText
		}
	case joinIntrinsic, lowerIntrinsic, upperIntrinsic, formatIntrinsic:
		if result = otherValue; !first.isEmpty() {
			result = anyText
		}
	default:
		if !first.isEmpty() {
			result = anyText
		}
	}
	return exactList{items: []exactSet{result}}
}

// recordKeys adds the keys of the command with arguments to f.keys.
func (f *certainKeyFinder) recordKeys(arguments exactList) {
	literals := make([][]byte, max(len(arguments.items), 1))
	for i, argument := range arguments.items {
		if len(argument.templates) == 1 {
			literals[i] = argument.templates[0].getLiteral()
		}
	}
	for _, name := range arguments.getItem(0).templates {
		literals[0] = name.getLiteral()
		*f.remainingSteps -= len(literals)
		indexes, ok := f.findKeyIndexes(literals, arguments.isOpen)
		if !ok {
			f.keys = f.keys.unionWith(arguments.mergeFrom(1))
		}
		for _, index := range indexes {
			f.keys = f.keys.unionWith(arguments.getItem(index))
		}
	}
}
