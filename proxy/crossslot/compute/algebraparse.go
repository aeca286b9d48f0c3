package compute

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
)

var (
	keyCountTooLowReply  = resp.Error("ERR numkeys should be greater than 0")
	keyCountTooHighReply = resp.Error("ERR Number of keys can't be greater than number of args")
	invalidLimitReply    = resp.Error("ERR LIMIT can't be negative")
	invalidWeightReply   = resp.Error("ERR weight value is not a float")
)

// startAlgebra makes a the algorithm of op, and returns the arguments that follow the name and any destination.
func (op *Operation) startAlgebra(a *algebra, args [][]byte) (rest [][]byte) {
	op.algorithm = a
	if a.output == storeMembers {
		op.setDestination(args[1])
		return args[2:]
	}
	return args[1:]
}

// newSetParser returns the parser of SUNION key... and its relatives.
func newSetParser(operator setOperator, output outputForm) parser {
	return func(op *Operation, args [][]byte) []byte {
		op.setInputs(op.startAlgebra(&algebra{operator: operator, output: output}, args), setType)
		return nil
	}
}

// newSetCountParser returns the parser of SINTERCARD numkeys key... [LIMIT limit] and its relatives.
func newSetCountParser(operator setOperator) parser {
	return func(op *Operation, args [][]byte) []byte {
		a := &algebra{operator: operator, output: replyCount}
		args = op.startAlgebra(a, args)
		keyCount, isInteger := resp.ParseInt(args[0])
		if !isInteger || keyCount < 1 {
			return keyCountTooLowReply
		} else if keyCount >= int64(len(args)) {
			return keyCountTooHighReply
		}
		op.setInputs(args[1:1+keyCount], setType)
		return a.parseOptions(op, args[1+keyCount:])
	}
}

// newSortedSetParser returns the parser of ZUNION numkeys key... [option...] and its relatives.
func newSortedSetParser(operator setOperator, output outputForm) parser {
	return func(op *Operation, args [][]byte) []byte {
		a := &algebra{operator: operator, output: output, isSorted: true}
		name, args := args[0], op.startAlgebra(a, args)
		keyCount, isInteger := resp.ParseInt(args[0])
		switch {
		case !isInteger:
			return notIntegerReply
		case keyCount < 1:
			return resp.Errorf("ERR at least 1 input key is needed for '%s' command", bytes.ToLower(name))
		case keyCount >= int64(len(args)):
			return syntaxErrorReply
		}
		op.setInputs(args[1:1+keyCount], sortedSetType)
		a.weights = slices.Repeat([]float64{1}, len(op.inputs))
		op.optionError = a.parseOptions(op, args[1+keyCount:])
		return nil
	}
}

// parseOptions reads the arguments after the keys. An option may be repeated, and its last value applies.
func (a *algebra) parseOptions(op *Operation, options [][]byte) (failure []byte) {
	isCount := a.output == replyCount
	isWeighted := a.isSorted && !isCount && a.operator != difference
	for len(options) > 0 && failure == nil {
		name, values, valueCount := options[0], options[1:], 0
		switch {
		case isWeighted && IsOption(name, "weights") && len(values) >= len(a.weights):
			failure, valueCount = a.parseWeights(values, op.dialect), len(a.weights)
		case isWeighted && IsOption(name, "aggregate") && len(values) > 0:
			failure, valueCount = a.parseAggregate(values[0], op.dialect), 1
		case a.output == replyMembers && IsOption(name, "withscores"):
			a.withScores = true
		case isCount && IsOption(name, "limit") && len(values) > 0:
			failure, valueCount = a.parseLimit(values[0]), 1
		case isCount && a.operator == union && IsOption(name, "approx"):
			a.isApproximate = true
		default:
			return syntaxErrorReply
		}
		options = values[valueCount:]
	}
	return failure
}

func (a *algebra) parseWeights(values [][]byte, dialect Dialect) (failure []byte) {
	for i := range a.weights {
		var isValid bool
		if a.weights[i], isValid = dialect.parseDouble(string(values[i])); !isValid {
			return invalidWeightReply
		}
	}
	return nil
}

func (a *algebra) parseAggregate(value []byte, dialect Dialect) (failure []byte) {
	switch {
	case IsOption(value, "sum"):
		a.aggregate = aggregateSum
	case IsOption(value, "min"):
		a.aggregate = aggregateMin
	case IsOption(value, "max"):
		a.aggregate = aggregateMax
	case IsOption(value, "count") && dialect.hasAggregateCount:
		a.aggregate = aggregateCount
	default:
		return syntaxErrorReply
	}
	return nil
}

func (a *algebra) parseLimit(value []byte) (failure []byte) {
	var isInteger bool
	if a.limit, isInteger = resp.ParseInt(value); !isInteger || a.limit < 0 {
		return invalidLimitReply
	}
	return nil
}
