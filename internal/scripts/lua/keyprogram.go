package lua

import (
	"unsafe"
)

// KeyProgram is a script or one library function in the form that an Interpreter runs. It is immutable, and does not
// retain the syntax tree.
type KeyProgram struct {
	*compiledChunk
	// CertainKeys has a template for each key of a Certain command in any run, except for whole elements of KEYS.
	CertainKeys []KeyTemplate
	// NamesDatabase: the code has a command that takes the index of a database. The caller of CompileKeyPrograms sets it.
	NamesDatabase bool
	// entry is the index in functions of the script's top level, or of the library function's callback.
	entry int32
	// hasConstantInputs: the code provably changes neither KEYS nor ARGV.
	hasConstantInputs bool
}

// compiledChunk is shared by the functions of a library.
type compiledChunk struct {
	nodes     []node
	functions []compiledFunction
	constants []runValue
	// literals has the text of the strings in constants.
	literals      []byte
	variableCount int32
	// templateBytes is the memory of the CertainKeys of all programs.
	templateBytes int
}

// compiledFunction has parameterCount consecutive variables, from firstParameter on, as its parameters.
type compiledFunction struct {
	body                           node
	firstParameter, parameterCount int32
}

// node is a statement or an expression. Its children are nodes[first:first+count].
type node struct {
	operation    operation
	operand      int32
	first, count int32
}

// operation is the type of a node. The comments name its operand, and then its children.
type operation uint8

const (
	opUnknown  operation = iota
	opConstant           // index in constants
	opVariable           // index of the variable
	opClosure            // index in functions
	opIndex              // table, key
	opTable              // the number of keyed fields; the key and value of each, then the positional values
	opConcatenate
	opArithmetic // the operator's character; left, right
	opEqual
	opLess // 1 if the operands are swapped; left, right
	opLessOrEqual
	opNot
	opLength
	opAnd
	opOr
	opFirstValue // a multi-valued expression in parentheses

	// These may yield any number of values.
	opVarargs
	opCall    // callee, the fallback for an unknown callee, arguments
	opMethod  // the intrinsic for a string receiver; receiver, name, the fallback for an unknown callee, arguments
	opBuiltin // an intrinsic; arguments

	opBlock      // statements, or any list of nodes
	opDeclare    // the first variable; a node whose count is the number of variables, a block of values
	opAssign     // a block of targets, a block of values
	opIf         // condition, then, else
	opWhile      // condition, body
	opRepeat     // condition, body
	opNumericFor // the variable; start, limit, step, body
	opIpairsFor  // the first of two variables; table, body
	opPairsFor   // the same
	opGenericFor // a block of values, body
	opReturn     // values
	opBreak
)

// EstimateBytes returns the memory that p holds, which is 0 for nil. The functions of a library share it.
func (p *KeyProgram) EstimateBytes() int {
	if p == nil {
		return 0
	}
	return int(unsafe.Sizeof(compiledChunk{})) + cap(p.nodes)*int(unsafe.Sizeof(node{})) + cap(p.literals) + p.templateBytes +
		cap(p.functions)*int(unsafe.Sizeof(compiledFunction{})) + cap(p.constants)*int(unsafe.Sizeof(runValue{}))
}

// HasCertainKeys reports whether p, which may be nil, has CertainKeys.
func (p *KeyProgram) HasCertainKeys() bool { return p != nil && len(p.CertainKeys) > 0 }

func (c *compiledChunk) getChildren(n node) []node { return c.nodes[n.first : n.first+n.count] }
