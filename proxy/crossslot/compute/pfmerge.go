package compute

import (
	"time"

	"github.com/slotwise/slotwise/internal/resp"
)

// hyperLogLogUnion is the algorithm of PFMERGE and of PFCOUNT with several keys, which neither reads nor writes the
// cached cardinalities.
type hyperLogLogUnion struct{}

func parsePFCount(op *Operation, args [][]byte) []byte {
	op.algorithm, op.wrongTypeReply = hyperLogLogUnion{}, nil // the first invalid key determines the error
	op.setInputs(args[1:], hyperLogLogType)
	return nil
}

func parsePFMerge(op *Operation, args [][]byte) []byte {
	op.setDestination(args[1]) // which is also the first input
	return parsePFCount(op, args)
}

func (hyperLogLogUnion) planReads(*Operation) {}

func (hyperLogLogUnion) estimateCost(op *Operation) (memory int, duration time.Duration) {
	return registerCount + 2*denseSize, time.Duration(len(op.sources)) * 30 * time.Microsecond
}

func (hyperLogLogUnion) computeResult(op *Operation) Result {
	var merged hyperLogLog
	for _, s := range op.sources {
		if s.state == wrongType {
			return Result{Reply: wrongTypeReply}
		} else if resp.IsNull(s.reply) {
			continue
		}
		if failure := merged.mergeValue(s.getText()); failure != nil {
			return Result{Reply: failure}
		}
	}
	if op.HasDestination {
		return Result{Reply: resp.OKReply, Value: &Value{Kind: HyperLogLog, Text: merged.encodeValue()}}
	}
	return Result{Reply: resp.Integer(merged.estimateCardinality())}
}
