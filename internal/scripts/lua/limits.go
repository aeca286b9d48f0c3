package lua

import (
	"math"
	"slices"
)

// Limits of the servers' Lua 5.1 compiler, for one function.
const (
	MaxLocals   = 200
	MaxUpvalues = 60

	maxRegisters    = 249
	maxDeclarations = math.MaxInt16 // of locals, in all scopes together
	maxConstants    = 1<<18 - 1     // also the limit of directly nested functions
	// maxOperandConstant is the highest index of a constant that an instruction can use without a register.
	maxOperandConstant = 255
)

// operandKind says where the servers' compiler has the value of an expression.
type operandKind uint8

const (
	computedOperand   operandKind = iota // the result of an instruction whose target register is not chosen yet
	negatedOperand                       // the same for "not", which a condition tests without a register
	comparisonOperand                    // a conditional jump
	registerOperand
	nilOperand
	falseOperand
	trueOperand
	numberOperand
	pooledOperand // an entry of the constant pool
)

// operand is the register allocator's state for one expression.
type operand struct {
	kind operandKind
	// jumpsIfTrue and jumpsIfFalse are set while a short circuit of "or" or "and" has no target.
	jumpsIfTrue, jumpsIfFalse bool
	// temporaryCount is the number of registers above the locals that the operand holds.
	temporaryCount uint8
	// local is the one-based index of the local that the operand is. tableLocal and keyLocal are those of t and k in t[k].
	local, tableLocal, keyLocal uint8
	constantIndex               int
	number                      float64
}

func (o *operand) hasJumps() bool  { return o.jumpsIfTrue || o.jumpsIfFalse }
func (o *operand) isNumeral() bool { return o.kind == numberOperand && !o.hasJumps() }
func (o *operand) isTruthy() bool  { return o.kind >= trueOperand }
func (o *operand) isFalsy() bool   { return o.kind == nilOperand || o.kind == falseOperand }

// poolKey identifies an entry of the constant pool. A string has the kind pooledOperand.
type poolKey struct {
	kind   operandKind
	number float64
	text   string
}

type localVariable struct {
	name    string
	owner   *frame
	index   uint8 // one-based
	shadows *localVariable
}

// frame counts the locals, upvalues, registers and constants that the servers' compiler allocates for one function, and
// reports a limit as a syntax error. It generates no instructions, so it does not check the limit of a jump's distance.
type frame struct {
	reporter *parser
	parent   *frame
	// visible is shared by all frames.
	visible map[string]*localVariable

	locals, upvalues []*localVariable
	pool             map[poolKey]int

	registerCount, declarationCount, functionCount, loopDepth int
	isVariadic                                                bool
}

func (f *frame) checkLimit(count, limit int, noun string) {
	f.reporter.recordUsage(count, limit)
	if count > limit {
		f.reporter.reportError("a function has more than %d %s", limit, noun)
	}
}

// declareLocals brings names into scope. The caller reserves their registers.
func (f *frame) declareLocals(names ...string) {
	f.declarationCount += len(names)
	f.checkLimit(len(f.locals)+len(names), MaxLocals, "local variables")
	f.checkLimit(f.declarationCount, maxDeclarations, "declarations of local variables")
	for _, name := range names {
		declared := &localVariable{name: name, owner: f, index: uint8(len(f.locals) + 1), shadows: f.visible[name]}
		f.locals, f.visible[name] = append(f.locals, declared), declared
	}
}

// closeScope removes all locals but the first localCount.
func (f *frame) closeScope(localCount int) {
	for _, declared := range slices.Backward(f.locals[localCount:]) {
		f.visible[declared.name] = declared.shadows
	}
	f.locals, f.registerCount = f.locals[:localCount], localCount
}

// resolveName returns the operand for the variable name, and counts it as an upvalue of the functions that capture it.
func (f *frame) resolveName(name string) operand {
	declared := f.visible[name]
	switch {
	case declared == nil:
		f.poolString(name)
		return operand{}
	case declared.owner == f:
		return operand{kind: registerOperand, local: declared.index}
	}
	for inner := f; inner != declared.owner && !slices.Contains(inner.upvalues, declared); inner = inner.parent {
		inner.upvalues = append(inner.upvalues, declared)
		f.checkLimit(len(inner.upvalues), MaxUpvalues, "upvalues")
	}
	return operand{}
}

func (f *frame) poolConstant(key poolKey) operand {
	index, isPooled := f.pool[key]
	if !isPooled {
		if f.pool == nil {
			f.pool = map[poolKey]int{}
		}
		index = len(f.pool)
		f.pool[key] = index
		f.checkLimit(len(f.pool), maxConstants, "constants")
	}
	return operand{kind: pooledOperand, constantIndex: index}
}

func (f *frame) poolString(text string) operand {
	return f.poolConstant(poolKey{kind: pooledOperand, text: text})
}

// poolNumber adds o to the constant pool if it is a number, as loading it into a register does.
func (f *frame) poolNumber(o *operand) {
	if o.kind == numberOperand {
		f.poolConstant(poolKey{kind: numberOperand, number: o.number})
	}
}

func (f *frame) reserveRegisters(count int) {
	f.registerCount += count
	f.checkLimit(f.registerCount, maxRegisters, "registers: an expression has too many arguments or intermediate values")
}

// releaseOperand frees the temporary registers of o.
func (f *frame) releaseOperand(o *operand) {
	f.registerCount -= int(o.temporaryCount)
	o.temporaryCount = 0
}

// readField frees the registers of the table and the key if o is a field access.
func (f *frame) readField(o *operand) {
	if o.kind == computedOperand {
		f.releaseOperand(o)
	}
}

// pushOperand moves o to the next free register.
func (f *frame) pushOperand(o *operand) {
	f.releaseOperand(o)
	f.reserveRegisters(1)
	f.poolNumber(o)
	*o = operand{kind: registerOperand, temporaryCount: 1}
}

// loadRegister moves o to a register, unless it is a local.
func (f *frame) loadRegister(o *operand) {
	if o.kind != registerOperand || o.hasJumps() {
		f.pushOperand(o)
	}
}

// loadRegisterOrConstant makes o usable by an instruction that accepts either.
func (f *frame) loadRegisterOrConstant(o *operand) {
	if !o.hasJumps() && o.kind >= nilOperand && o.kind != pooledOperand && len(f.pool) <= maxOperandConstant {
		*o = f.poolConstant(poolKey{kind: o.kind, number: o.number})
	}
	if o.hasJumps() || o.kind != pooledOperand || o.constantIndex > maxOperandConstant {
		f.loadRegister(o)
	}
}

// indexOperand turns table, which is in a register, into the access of its field key.
func (f *frame) indexOperand(table *operand, key operand) {
	f.loadRegisterOrConstant(&key)
	*table = operand{temporaryCount: table.temporaryCount + key.temporaryCount, tableLocal: table.local, keyLocal: key.local}
}

// consumeValue accounts for an instruction that reads o from a register, ignoring its jumps.
func (f *frame) consumeValue(o *operand) {
	if f.releaseOperand(o); o.kind != registerOperand {
		value := *o
		f.pushOperand(&value)
		f.releaseOperand(&value)
	}
}

// testCondition accounts for a test of o that falls through if o has the truth value expected. It reports whether there
// is a jump for the other value.
func (f *frame) testCondition(o *operand, expected bool) bool {
	jumps := expected && !o.isTruthy() || !expected && !o.isFalsy()
	if jumps && o.kind != comparisonOperand && o.kind != negatedOperand {
		f.consumeValue(o)
	}
	return jumps || expected && o.jumpsIfFalse || !expected && o.jumpsIfTrue
}

// applyNot turns o into "not o".
func (f *frame) applyNot(o *operand) {
	kind := negatedOperand
	switch {
	case o.isFalsy():
		kind = trueOperand
	case o.isTruthy():
		kind = falseOperand
	case o.kind == comparisonOperand:
		kind = comparisonOperand
	default:
		f.consumeValue(o)
	}
	*o = operand{kind: kind, jumpsIfTrue: o.jumpsIfFalse, jumpsIfFalse: o.jumpsIfTrue}
}

// applyInstruction turns left into the result, of the given kind, of a binary instruction on left and right.
func (f *frame) applyInstruction(left, right *operand, kind operandKind) {
	f.loadRegisterOrConstant(right)
	f.loadRegisterOrConstant(left)
	f.releaseOperand(right)
	f.releaseOperand(left)
	*left = operand{kind: kind}
}

// applyArithmetic turns left into the result of operator, a token kind. It folds numerals as the servers do.
func (f *frame) applyArithmetic(operator int, left, right *operand) {
	result := math.NaN()
	if a, b := left.number, right.number; left.isNumeral() && right.isNumeral() {
		switch {
		case operator == '+':
			result = a + b
		case operator == '-':
			result = a - b
		case operator == '*':
			result = a * b
		case operator == '^':
			result = math.Pow(a, b)
		case operator == '/' && b != 0:
			result = a / b
		case operator == '%' && b != 0:
			result = a - float64(math.Floor(a/b)*b)
		}
	}
	if math.IsNaN(result) {
		f.applyInstruction(left, right, computedOperand)
	} else {
		left.number = result
	}
}
