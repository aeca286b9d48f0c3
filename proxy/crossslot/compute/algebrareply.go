package compute

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
)

// maxIntegerSetSize is the servers' default for set-max-intset-entries.
const maxIntegerSetSize = 512

func (a *algebra) encodeResult(op *Operation, members []member) Result {
	if a.output == replyCount {
		return Result{Reply: resp.Integer(a.countMembers(members))}
	}
	if a.isSorted { // a node also inserts members faster in this order
		slices.SortFunc(members, compareMembers)
	}
	if a.output == storeMembers {
		return Result{Reply: resp.Integer(int64(len(members))), Value: newCollectionValue(members, a.isSorted)}
	}
	if !a.isSorted {
		sortIntegerSet(members)
	}
	return Result{Reply: a.encodeMembers(members, op.protocol, op.dialect)}
}

func (a *algebra) countMembers(members []member) int64 {
	count := int64(len(members))
	if a.isApproximate {
		var sketch hyperLogLog
		for _, m := range members {
			sketch.addElement(m.name)
		}
		count = sketch.estimateCardinality()
	}
	if a.limit > 0 {
		return min(count, a.limit)
	}
	return count
}

func compareMembers(x, y member) int {
	if x.score != y.score {
		return cmp.Compare(x.score, y.score)
	}
	return bytes.Compare(x.name, y.name)
}

// sortIntegerSet sorts members if they are a few integers. The order of a set is unspecified, but servers give such a
// set in ascending order, and programs come to depend on that.
func sortIntegerSet(members []member) {
	isText := func(m member) bool {
		_, isInteger := resp.ParseInt(m.name)
		return !isInteger
	}
	if len(members) > maxIntegerSetSize || slices.ContainsFunc(members, isText) {
		return
	}
	slices.SortFunc(members, func(x, y member) int {
		first, _ := resp.ParseInt(x.name)
		second, _ := resp.ParseInt(y.name)
		return cmp.Compare(first, second)
	})
}

func (a *algebra) encodeMembers(members []member, protocol resp.Protocol, dialect Dialect) []byte {
	const framingSize = len("$1000\r\n\r\n")
	kind, count, size := byte('*'), len(members), (1+len(members))*framingSize
	for _, m := range members {
		size += len(m.name)
	}
	if a.withScores {
		size += len(members) * maxDoubleSize
	}
	if protocol == resp.RESP2 && a.withScores {
		count *= 2
	} else if protocol == resp.RESP3 && !a.isSorted {
		kind = '~'
	}
	reply := resp.AppendHeader(make([]byte, 0, size), kind, count)
	var digits [maxDoubleSize]byte
	for _, m := range members {
		switch {
		case !a.withScores:
			reply = resp.AppendBulk(reply, m.name)
		case protocol == resp.RESP2:
			reply = resp.AppendBulk(resp.AppendBulk(reply, m.name), dialect.appendDouble(digits[:0], m.score))
		default:
			reply = resp.AppendBulk(append(reply, "*2\r\n"...), m.name)
			reply = append(dialect.appendDouble(append(reply, ','), m.score), "\r\n"...)
		}
	}
	return reply
}
