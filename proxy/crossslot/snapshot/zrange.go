package snapshot

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
)

// rangeKind is the order in which ZRANGESTORE selects members.
type rangeKind uint8

const (
	byRank rangeKind = iota
	byScore
	byLex
)

var withScoresOption = []byte("WITHSCORES")

// rangeOperation is ZRANGESTORE. The source's node runs ZRANGE, which also reports errors in the arguments.
type rangeOperation struct {
	source      []byte
	destination *destination
	// bounds are the two arguments that follow the source, and options the rest.
	bounds, options [][]byte
	kind            rangeKind
	isReversed      bool
	// offset and limit are the operands of LIMIT. limit is negative if there is none.
	offset, limit int64

	// replies are those of the latest round that has read the range. It is nil before that.
	replies [][]byte
	// lookedUpRange is the reply with the members whose scores the latest round has looked up, if it has.
	lookedUpRange []byte
	isMeasured    bool
}

func (s *Server) serveRangeStore(e *crossslot.Executor) []byte {
	op := &rangeOperation{source: e.Args[2], destination: newDestination(e.Args[1]), bounds: e.Args[3:5], options: slices.Clone(e.Args[5:]), limit: -1}
	for i := 0; i < len(op.options); i++ {
		switch option := op.options[i]; {
		case compute.IsOption(option, "byscore"):
			op.kind = byScore
		case compute.IsOption(option, "bylex"):
			op.kind = byLex
		case compute.IsOption(option, "rev"):
			op.isReversed = true
		case compute.IsOption(option, "withscores"):
			op.options[i] = invalidOption
		case compute.IsOption(option, "limit") && i+2 < len(op.options):
			op.offset, _ = resp.ParseInt(op.options[i+1])
			op.limit, _ = resp.ParseInt(op.options[i+2])
			i += 2
		}
	}
	return s.serveCommand(e, &command{operation: op, sources: e.Args[2:3], destination: op.destination, isFirstRoundAdvisory: true, acceptsErrors: true}, nil)
}

func (op *rangeOperation) Begin() []compute.Query {
	op.replies, op.lookedUpRange, op.isMeasured = nil, nil, false
	low, high := op.bounds[0], op.bounds[1]
	if op.isReversed {
		low, high = high, low
	}
	switch op.kind {
	case byScore:
		return []compute.Query{newQuery("ZCOUNT", op.source, low, high)}
	case byLex:
		return []compute.Query{newQuery("ZLEXCOUNT", op.source, low, high)}
	case byRank:
	}
	return []compute.Query{newQuery("ZCARD", op.source)}
}

// countSelected returns the size of the result, given the reply to the query of Begin.
func (op *rangeOperation) countSelected(count int64) int {
	if op.kind != byRank {
		if count = max(count-max(op.offset, 0), 0); op.limit >= 0 {
			count = min(count, op.limit)
		}
		return int(count)
	}
	var ranks [2]int64
	for i, bound := range op.bounds {
		if ranks[i], _ = resp.ParseInt(bound); ranks[i] < 0 {
			ranks[i] += count
		}
	}
	first, last := max(ranks[0], 0), min(ranks[1], count-1)
	if first > last {
		return 0
	}
	return int(last - first + 1)
}

func (op *rangeOperation) newRangeQuery(elementCount int) compute.Query {
	args := slices.Clone(op.bounds)
	if op.kind != byLex {
		args = append(args, withScoresOption)
	}
	query := newQuery("ZRANGE", op.source, append(args, op.options...)...)
	query.ElementCount = elementCount
	return query
}

// Continue needs more than one query for BYLEX, which excludes WITHSCORES. It is meant for members that all have one
// score, which the first and the last member prove. Otherwise the scores are looked up, together with the range again.
func (op *rangeOperation) Continue(replies [][]byte) []compute.Query {
	if !op.isMeasured {
		op.isMeasured = true
		queries := []compute.Query{op.newRangeQuery(op.countSelected(int64(parseCount(replies[0]))))}
		if op.kind == byLex {
			for _, rank := range [][]byte{[]byte("0"), []byte("-1")} {
				queries = append(queries, newQuery("ZRANGE", op.source, rank, rank, withScoresOption))
			}
		}
		return queries
	}
	op.replies = replies
	count, members := resp.Contents(replies[0])
	if op.kind != byLex || count == 0 || bytes.Equal(replies[0], op.lookedUpRange) || op.lookedUpRange == nil && op.getSharedScore() != nil {
		return nil
	}
	op.lookedUpRange = replies[0]
	lookup := resp.AppendBulk(resp.AppendBulk(resp.AppendHeader(nil, '*', 2+count), []byte("ZMSCORE")), op.source)
	return []compute.Query{op.newRangeQuery(0), {Key: op.source, Frame: append(lookup, members...), ByteCount: len(members)}}
}

// getSharedScore returns the score of all members of the source, or nil if they differ.
func (op *rangeOperation) getSharedScore() []byte {
	first, last := slices.Collect(iterateTexts(op.replies[1])), slices.Collect(iterateTexts(op.replies[2]))
	if len(first) != 2 || len(last) != 2 || !bytes.Equal(first[1], last[1]) {
		return nil
	}
	return first[1]
}

func (op *rangeOperation) GetCost() compute.Cost {
	return compute.Cost{Memory: 3 * sumSizes(op.replies)}
}

func (op *rangeOperation) buildResult() result {
	d, selected := op.destination, op.replies[0]
	if resp.IsError(selected) {
		return result{reply: selected}
	}
	if count, _ := resp.Contents(selected); count == 0 {
		return result{reply: zeroReply, write: newDeletion(d)}
	}
	var batches batchList
	switch {
	case op.kind != byLex:
		for member, score := range iterateScores(selected) {
			batches.addElement(score, member)
		}
	case op.lookedUpRange == nil:
		score := op.getSharedScore()
		for member := range iterateTexts(selected) {
			batches.addElement(score, member)
		}
	default:
		_, scores := resp.Contents(op.replies[1])
		for member := range iterateTexts(selected) {
			var score []byte
			score, scores = resp.Cut(scores)
			batches.addElement(resp.Text(score), member)
		}
	}
	argumentCount := 0
	for _, batch := range batches {
		argumentCount += batch.ArgumentCount
	}
	write := newCollectionWrite(d, "ZADD", batches, "ZRANGESTORE", d.key, d.temporaryKey, []byte("0"), []byte("-1"))
	return result{reply: resp.Integer(int64(argumentCount / 2)), write: write}
}
