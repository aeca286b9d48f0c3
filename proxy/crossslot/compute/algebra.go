package compute

import (
	"cmp"
	"math"
	"slices"
	"time"
)

const (
	// lookupRatio is how many times larger than the candidates a source must be for lookups to replace reading it.
	lookupRatio = 4

	// memberMemory covers a member, its share of a memberTable, and a score in the output.
	memberMemory   = 96
	memberDuration = 300 * time.Nanosecond
)

type setOperator uint8

const (
	union setOperator = iota
	intersection
	difference
)

type outputForm uint8

const (
	replyMembers outputForm = iota
	replyCount
	storeMembers
)

type aggregateFunction uint8

const (
	aggregateSum aggregateFunction = iota
	aggregateMin
	aggregateMax
	aggregateCount // the sum of the weights
)

// algebra is the algorithm of the set and sorted-set commands.
type algebra struct {
	operator                            setOperator
	output                              outputForm
	isSorted, withScores, isApproximate bool
	aggregate                           aggregateFunction
	// weights parallels the inputs of a sorted-set command.
	weights []float64
	// limit, unless it is zero, bounds a count.
	limit int64
}

// selectCandidates returns the source of an intersection or difference whose members include the whole result. Once
// other sources have been looked up, it returns the source whose members were used for that.
func (a *algebra) selectCandidates(op *Operation) *source {
	if a.operator == difference {
		return op.inputs[0]
	}
	for _, s := range op.sources {
		if s.state == lookedUp {
			return s.candidates
		}
	}
	return slices.MinFunc(op.sources, func(x, y *source) int { return cmp.Compare(x.size, y.size) })
}

// isTriviallyEmpty reports whether the result is empty whatever the members of the sources are.
func (a *algebra) isTriviallyEmpty(op *Operation) bool {
	return a.operator != union && a.selectCandidates(op).size == 0 ||
		a.operator == difference && slices.Contains(op.inputs[1:], op.inputs[0])
}

func (a *algebra) planReads(op *Operation) {
	if a.isTriviallyEmpty(op) {
		return
	}
	if a.operator == union {
		op.requestAllValues()
		return
	}
	candidates := a.selectCandidates(op)
	hasCandidates := candidates.state == loaded
	for _, s := range op.sources {
		if s.size <= lookupRatio*candidates.size {
			s.requestValue()
		} else if s.state == probed && hasCandidates {
			s.requestLookup(candidates)
		}
	}
}

func (a *algebra) estimateCost(op *Operation) (memory int, duration time.Duration) {
	if a.isTriviallyEmpty(op) {
		return 0, 0
	}
	resultSources, maxSize := op.sources, math.MaxInt
	if a.operator != union {
		candidates := a.selectCandidates(op)
		resultSources, maxSize = []*source{candidates}, lookupRatio*candidates.size
	}
	for _, s := range resultSources {
		memory += len(s.reply) + s.size*memberMemory
	}
	for _, s := range op.inputs {
		duration += time.Duration(min(s.size, maxSize))*memberDuration + time.Duration(len(s.reply)/4)
	}
	return memory, duration
}

func (a *algebra) computeResult(op *Operation) Result {
	var members []member
	switch {
	case a.isTriviallyEmpty(op):
	case a.operator == union:
		members = a.computeUnion(op)
	default:
		members = a.filterCandidates(op)
	}
	return a.encodeResult(op, members)
}

// sortInputsBySize returns the indexes of the inputs in the order in which servers aggregate their scores, which
// determines the rounding of a sum.
func sortInputsBySize(inputs []*source) []int {
	indexes := make([]int, len(inputs))
	for i := range indexes {
		indexes[i] = i
	}
	slices.SortStableFunc(indexes, func(i, j int) int { return cmp.Compare(inputs[i].size, inputs[j].size) })
	return indexes
}

func (a *algebra) computeUnion(op *Operation) []member {
	capacity := 0
	for _, s := range op.sources {
		capacity += s.size
	}
	table := newMemberTable(capacity)
	for _, inputIndex := range sortInputsBySize(op.inputs) {
		for name, scoreText := range op.inputs[inputIndex].iterateMembers {
			m, isNew := table.insert(name)
			if score := replaceNaN(a.weighScore(scoreText, inputIndex)); isNew {
				m.score = score
			} else {
				m.score = a.aggregateScores(m.score, score)
			}
		}
	}
	return table.members
}

// filterCandidates computes an intersection or a difference.
func (a *algebra) filterCandidates(op *Operation) []member {
	candidates := a.selectCandidates(op)
	table := newMemberTable(candidates.size)
	for name := range candidates.iterateMembers {
		table.insert(name)
	}
	// matchCounts has the number of inputs so far that contain each candidate.
	matchCounts := make([]int32, len(table.members))
	for _, inputIndex := range sortInputsBySize(op.inputs) {
		for index, scoreText := range table.iterateMatches(op.inputs[inputIndex], candidates) {
			m := &table.members[index]
			if score := a.weighScore(scoreText, inputIndex); matchCounts[index] == 0 {
				m.score = replaceNaN(score)
			} else {
				m.score = a.aggregateScores(m.score, score)
			}
			matchCounts[index]++
		}
	}
	requiredCount := int32(len(op.inputs))
	if a.operator == difference {
		requiredCount = 1
	}
	members := table.members[:0]
	for index, m := range table.members {
		if matchCounts[index] == requiredCount {
			members = append(members, m)
		}
	}
	return members
}

// weighScore returns what a member of an input contributes to its score. That is NaN for zero times infinity.
func (a *algebra) weighScore(scoreText []byte, inputIndex int) float64 {
	switch {
	case !a.isSorted || a.output == replyCount:
		return 0
	case a.aggregate == aggregateCount:
		return a.weights[inputIndex]
	}
	return float64(a.weights[inputIndex] * parseScore(scoreText)) // the conversion prevents a fused multiply-add
}

// aggregateScores keeps total if score is NaN or an equal zero of the other sign, unlike the built-in min and max.
func (a *algebra) aggregateScores(total, score float64) float64 {
	switch {
	case a.aggregate == aggregateSum, a.aggregate == aggregateCount:
		return replaceNaN(total + score)
	case a.aggregate == aggregateMin && score < total, a.aggregate == aggregateMax && score > total:
		return score
	}
	return total
}

func replaceNaN(score float64) float64 {
	if math.IsNaN(score) {
		return 0
	}
	return score
}
