package lua

import (
	"slices"
	"strconv"
)

// The indexes of KEYS and ARGV among the tables of a run, or of a library function's two parameters.
const keysTable, argvTable = 0, 1

// runTable is what an Interpreter knows of a Lua table.
type runTable struct {
	// items are the values at the keys from 1 on, and fields has all other keys and values in turns.
	items, fields []runValue
	// isInput: the items are still the call's keys or arguments, and have not been copied.
	isInput bool
	// isGuess: the table may have other contents.
	isGuess bool
	// hasHoles: an item may be nil, so the table's length is undefined.
	hasHoles bool
	// uncertainDepth is that of the Interpreter when the table was created.
	uncertainDepth int
}

// createTable returns an empty table, which reuses the buffers of an earlier run.
func (in *Interpreter) createTable() runValue {
	index := len(in.tables)
	in.tables = slices.Grow(in.tables, 1)[:index+1]
	t := &in.tables[index]
	*t = runTable{items: t.items[:0], fields: t.fields[:0], uncertainDepth: in.uncertainDepth}
	return runValue{kind: tableValue, index: int32(index)}
}

// getContentFlags returns isGuess unless table refers to one table whose contents are all known.
func (in *Interpreter) getContentFlags(table runValue) valueFlags {
	if in.tables[table.index].isGuess || in.areTablesGuesses && (table.index > argvTable || !in.program.hasConstantInputs) {
		return isGuess
	}
	return table.flags
}

// countItems returns the number of the known items of table.
func (in *Interpreter) countItems(table runValue) int {
	if t := &in.tables[table.index]; !t.isInput {
		return len(t.items)
	}
	return len(in.inputs[table.index])
}

// hasSampleItems reports whether table is ARGV in a run without arguments.
func (in *Interpreter) hasSampleItems(table runValue) bool {
	return in.inputFlags != 0 && table.index == argvTable && in.tables[argvTable].isInput
}

// getLength returns #v.
func (in *Interpreter) getLength(v runValue) runValue {
	switch {
	case v.kind == stringValue && v.flags&^isGuess == 0:
		return newNumber(float64(v.length)).withFlags(v.flags)
	case v.kind != tableValue || in.hasSampleItems(v):
		return runValue{}
	case in.tables[v.index].hasHoles:
		v.flags = isGuess
	}
	return newNumber(float64(in.countItems(v))).withFlags(in.getContentFlags(v))
}

// getItem returns table[position].
func (in *Interpreter) getItem(table runValue, position int) runValue {
	return in.getElement(table, newNumber(float64(position)))
}

// getElement returns table[key].
func (in *Interpreter) getElement(table, key runValue) runValue {
	if table.kind != tableValue || key.kind <= unknownList || key.flags&^isGuess != 0 {
		in.isRaised = in.isRaised || table.isExact() && table.kind < stringValue
		return runValue{}
	}
	t, element := &in.tables[table.index], runValue{kind: nilValue}
	switch position, isInteger := key.getInteger(); {
	case isInteger && position >= 1 && in.hasSampleItems(table):
		start := len(in.arena)
		in.arena = append(strconv.AppendInt(append(in.arena, "<ARGV"...), int64(position), 10), '>')
		element = in.finishString(start, isSample)
	case !isInteger || position < 1 || position > in.countItems(table):
		if index := in.findField(t, key); index >= 0 {
			element = t.fields[index+1]
		}
	case t.isInput:
		element = in.getInput(table.index, position-1)
	default:
		element = t.items[position-1]
	}
	if in.speculationDepth > 0 && element.kind >= tableValue {
		element.flags |= isGuess // another iteration may use another key
	}
	return element.withFlags(in.getContentFlags(table) | key.flags)
}

// getInput returns the element of KEYS or ARGV, according to tableIndex, at the zero-based index.
func (in *Interpreter) getInput(tableIndex int32, index int) runValue {
	return runValue{
		kind: stringValue, flags: in.inputFlags, storage: inKeys + textStorage(tableIndex),
		index: int32(index), length: int32(len(in.inputs[tableIndex][index])),
	}
}

// findField returns the index of key in t.fields, or -1.
func (in *Interpreter) findField(t *runTable, key runValue) int {
	key.flags = 0
	for index := 0; index < len(t.fields); index += 2 {
		if in.remainingSteps--; in.compareValues(opEqual, t.fields[index], key).number != 0 {
			return index
		}
	}
	return -1
}

// prepareWrite returns the table that a write to table changes, or nil if that is unknown.
func (in *Interpreter) prepareWrite(table runValue) *runTable {
	if in.tableWriteCount++; !table.isExact() || table.kind != tableValue {
		in.areTablesGuesses = true // it may be any of them
		return nil
	}
	t := &in.tables[table.index]
	t.isGuess = t.isGuess || in.uncertainDepth > t.uncertainDepth || in.hasSampleItems(table)
	if t.isInput {
		const sampleItemCount = 8
		count := in.countItems(table)
		if in.hasSampleItems(table) {
			count = sampleItemCount
		}
		if in.remainingSteps -= count; in.remainingSteps < 0 {
			return nil
		}
		for position := 1; position <= count; position++ {
			t.items = append(t.items, in.getItem(table, position))
		}
		t.isInput = false
	}
	return t
}

// setElement performs table[key] = v.
func (in *Interpreter) setElement(table, key, v runValue) {
	t := in.prepareWrite(table)
	if t == nil {
		return
	}
	_, isKnown := v.getTruth()
	position, isInteger := key.getInteger()
	if !key.isExact() || key.kind == functionValue {
		if t.isGuess = true; !isInteger {
			return
		}
	}
	switch {
	case isInteger && position >= 1 && position == len(t.items) && v == runValue{kind: nilValue}:
		t.items = t.items[:position-1]
	case isInteger && position >= 1 && position <= len(t.items)+1:
		t.hasHoles = t.hasHoles || !isKnown || v.kind == nilValue
		if position > len(t.items) {
			t.items = append(t.items, v)
		}
		t.items[position-1] = v
	case key.kind == numberValue:
		t.isGuess = true // a sparse array
	default:
		if index := in.findField(t, key); index >= 0 {
			t.fields[index+1] = v
		} else {
			t.fields = append(t.fields, key, v)
		}
	}
}

// constructTable evaluates n, an opTable node.
func (in *Interpreter) constructTable(n node) runValue {
	table, children, base := in.createTable(), in.program.getChildren(n), len(in.stack)
	for ; n.operand > 0; n.operand, children = n.operand-1, children[2:] {
		in.setElement(table, in.evaluateValue(children[0]), in.evaluateValue(children[1]))
	}
	in.pushList(children)
	t := &in.tables[table.index]
	t.isGuess = t.isGuess || len(t.items) > 0 && len(in.stack) > base
	for _, v := range in.stack[base:] {
		_, isKnown := v.getTruth()
		if t.hasHoles = t.hasHoles || !isKnown || v.kind == nilValue; v.kind == unknownList {
			t.isGuess = true
		} else {
			t.items = append(t.items, v)
		}
	}
	in.stack = in.stack[:base]
	return table
}

// insertItem performs table.insert with arguments.
func (in *Interpreter) insertItem(arguments valueList) {
	table := arguments.getValue(0)
	t := in.prepareWrite(table)
	switch position, isInteger := arguments.getValue(1).getInteger(); {
	case t == nil:
	case len(arguments) == 2 && !arguments.isOpen():
		t.isGuess = t.isGuess || t.hasHoles
		in.setElement(table, newNumber(float64(len(t.items)+1)), arguments[1])
	case len(arguments) == 3 && isInteger && position >= 1 && position <= len(t.items)+1:
		t.isGuess = t.isGuess || t.hasHoles || !arguments[1].isExact() || arguments.isOpen()
		in.remainingSteps -= len(t.items) / itemsPerStep
		t.items = slices.Insert(t.items, position-1, arguments.getValue(2))
		t.hasHoles = t.hasHoles || !arguments[2].isExact() || arguments[2].kind == nilValue
	default:
		t.isGuess = true
	}
}

// itemsPerStep is the number of items that are moved for one step of the budget.
const itemsPerStep = 16

// removeItem performs table.remove with arguments, and returns the item.
func (in *Interpreter) removeItem(arguments valueList) runValue {
	table, key := arguments.getValue(0), arguments.getValue(1)
	t := in.prepareWrite(table)
	if t == nil {
		return runValue{}
	}
	if len(arguments) == 1 {
		key = newNumber(float64(len(t.items)))
	}
	position, isInteger := key.getInteger()
	if t.isGuess = t.isGuess || t.hasHoles || !isInteger || !key.isExact(); !isInteger || position < 1 || position > len(t.items) {
		return runValue{kind: unknownList}
	}
	item := in.getItem(table, position)
	in.remainingSteps -= len(t.items) / itemsPerStep
	t.items = slices.Delete(t.items, position-1, position)
	return item
}

// pushItems pushes the results of unpack(table, first, last).
func (in *Interpreter) pushItems(table, first, last runValue) {
	const maxUnpackCount = 8000 // LUAI_MAXCSTACK
	if first == (runValue{kind: nilValue}) {
		first = newNumber(1)
	}
	if last == (runValue{kind: nilValue}) {
		last = in.getLength(table)
	}
	first, last = in.convertToNumber(first), in.convertToNumber(last)
	start, hasStart := first.getInteger()
	end, hasEnd := last.getInteger()
	if table.kind == tableValue && !hasEnd {
		if end, last.flags = in.countItems(table), isGuess; in.hasSampleItems(table) {
			end = start + sampleIterationCount - 1
		}
	}
	if table.kind != tableValue || !hasStart || end-start >= maxUnpackCount {
		in.stack = append(in.stack, runValue{kind: unknownList})
		return
	}
	for position := start; position <= end; position++ {
		in.remainingSteps--
		in.stack = append(in.stack, in.getItem(table, position).withFlags(first.flags|last.flags))
	}
	if first.flags|last.flags != 0 {
		in.stack = append(in.stack, runValue{kind: unknownList})
	}
}
