package snapshot

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// maxUncountedUsage is the memory usage of a source up to which its elements are not counted before they are read.
	maxUncountedUsage = 64 << 10
	// sortMemoryPerValue is the memory of each element of the source and each value of the result, beside its bytes.
	sortMemoryPerValue = 64
	// maxPatternValueCount bounds the elements of a result times its GET patterns.
	maxPatternValueCount = 4 * maxKeyCount
)

var (
	lengthCommandNames = map[string]string{"list": "LLEN", "set": "SCARD", "zset": "ZCARD"}
	invalidWeightReply = resp.Error("ERR One or more scores can't be converted into double")
	tooManyValuesReply = resp.Errorf("ERR not run: the GET patterns of SORT over several slots have a size limit of %d values; add LIMIT", maxPatternValueCount)
	noSortArgs         = [][]byte{[]byte("BY"), []byte("nosort")}
)

// sortPhase is what the latest round of a sortOperation has asked for.
type sortPhase uint8

const (
	measuringSource sortPhase = iota
	countingElements
	readingElements
	readingPatterns
	collatingWeights
)

// sortOperation is SORT or SORT_RO with a destination or patterns in other slots. The source's node sorts, unless the
// order depends on other keys, or is the binary one of ALPHA with STORE.
type sortOperation struct {
	sortOptions
	source      []byte
	destination *destination
	protocol    resp.Protocol
	dialect     compute.Dialect
	// needsCollation: weights are ordered by the nodes' locale, which differs from the order of bytes.
	needsCollation bool

	phase sortPhase
	// isSet: the source is a set. failure is an error reply, or nil.
	isSet   bool
	failure []byte
	// elements are as the node has returned them. selected are those of the result, in order.
	elements, selected [][]byte
	lookups            lookupTable
	// weightRanks has the rank of each element's weight in the nodes' locale, once that is known.
	weightRanks [][]byte
}

func (s *Server) serveSort(e *crossslot.Executor) []byte {
	options, failure := parseSortOptions(e.Args)
	op := &sortOperation{sortOptions: options, source: e.Args[1], protocol: e.Protocol}
	c := &command{operation: op, sources: e.Args[1:2], isFirstRoundAdvisory: true, acceptsErrors: true}
	if options.patterns != nil {
		if denial := authorizePatterns(e, options.patternOption); denial != nil {
			return denial
		}
		if failure != nil {
			return failure
		}
		c.isAuthorized, c.discoversKeys, op.dialect = true, true, compute.ParseDialect(s.Worker.GetHelloReply())
	}
	if options.destinationKey != nil {
		op.destination = newDestination(options.destinationKey)
		c.destination = op.destination
	} else if op.isAlphabetic && op.weightPattern != nil && !op.isUnsorted {
		op.needsCollation = hasLocaleCollation(e)
	}
	return s.serveCommand(e, c, failure)
}

// authorizePatterns returns the reply for a user who may not run the command, or may not read all keys, as the
// patterns of optionName require. The command's keys may share a slot, so its probe has an invalid option.
func authorizePatterns(e *crossslot.Executor, optionName string) (denial []byte) {
	var patternDenial []byte
	awaitProbe := e.Fork(func(t *task.Task) {
		patternDenial = probePermission(t, [][]byte{e.Args[0], []byte("\x01" + rand.Text()), invalidOption})
	})
	denial = probePermission(e.Task, slices.Insert(slices.Clone(e.Args), 2, invalidOption))
	switch awaitProbe(); {
	case denial != nil:
		return denial
	case patternDenial != nil && crossslot.IsDenied(patternDenial):
		return resp.Error("ERR " + optionName + " option of SORT denied due to insufficient ACL permissions.")
	}
	return patternDenial
}

func (op *sortOperation) Begin() []compute.Query {
	op.phase, op.failure, op.elements, op.selected, op.lookups = measuringSource, nil, nil, nil, lookupTable{}
	op.weightRanks = nil
	return newSizeQueries(op.source)
}

func (op *sortOperation) Continue(replies [][]byte) []compute.Query {
	switch op.phase {
	case measuringSource:
		typeName, memoryUsage, isKnown := parseSizeReplies(replies)
		op.isSet = typeName == "set"
		if name := lengthCommandNames[typeName]; name != "" && (!isKnown || memoryUsage > maxUncountedUsage) {
			op.phase = countingElements
			return []compute.Query{newQuery(name, op.source)}
		}
		return op.planElementRead(0)
	case countingElements:
		return op.planElementRead(parseCount(replies[0]))
	case readingElements:
		if resp.IsError(replies[0]) {
			op.failure = replies[0]
			return nil
		}
		if len(replies) > 1 && op.isSet != (string(resp.Text(replies[1])) == "set") {
			return op.Begin()
		}
		op.phase, op.elements = readingPatterns, slices.Collect(iterateTexts(replies[0]))
	case readingPatterns:
		op.lookups.recordReplies(replies)
	case collatingWeights:
		if resp.IsError(replies[0]) {
			op.failure = replies[0]
			return nil
		}
		op.phase, op.weightRanks = readingPatterns, resp.Elements(replies[0])
	}
	return op.planLookups()
}

// storesSet reports whether a set is stored with no order. Servers then sort it alphabetically.
func (op *sortOperation) storesSet() bool { return op.isUnsorted && op.isSet && op.destination != nil }

// sortsLocally reports whether the proxy sorts the elements and applies LIMIT.
func (op *sortOperation) sortsLocally() bool {
	return op.storesSet() || !op.isUnsorted && (op.weightPattern != nil || op.isAlphabetic && op.destination != nil)
}

// planElementRead returns the queries for the elements of a source that has about elementCount.
func (op *sortOperation) planElementRead(elementCount int) []compute.Query {
	var args [][]byte
	if op.isUnsorted || op.sortsLocally() {
		args = slices.Clone(noSortArgs)
	}
	if !op.sortsLocally() {
		first, end := op.getLimitRange(elementCount)
		elementCount = end - first
		args = append(args, []byte("LIMIT"), strconv.AppendInt(nil, op.offset, 10), strconv.AppendInt(nil, op.limit, 10))
		if op.isDescending {
			args = append(args, []byte("DESC"))
		}
		if op.isAlphabetic {
			args = append(args, []byte("ALPHA"))
		}
	}
	op.phase = readingElements
	queries := []compute.Query{newQuery("SORT_RO", op.source, args...)}
	if queries[0].ElementCount = elementCount; op.isUnsorted && op.destination != nil {
		queries = append(queries, newQuery("TYPE", op.source))
	}
	return queries
}

// getLimitRange returns the indexes that LIMIT selects among count elements.
func (op *sortOperation) getLimitRange(count int) (first, end int) {
	first = int(min(max(op.offset, 0), int64(count)))
	if op.limit < 0 || op.limit > int64(count-first) {
		return first, count
	}
	return first, first + int(op.limit)
}

// planLookups returns the queries for the weights that are unknown. If there are none, it selects the elements of the
// result, and returns the queries for their unknown values.
func (op *sortOperation) planLookups() []compute.Query {
	op.selected = op.elements
	if op.sortsLocally() {
		if !op.isUnsorted && op.weightPattern != nil {
			if queries := op.lookups.planQueries(op.source, op.elements, op.weightPattern); queries != nil {
				return queries
			}
		}
		if op.needsCollation && op.weightRanks == nil && len(op.elements) > 0 {
			op.phase = collatingWeights
			return []compute.Query{op.newCollationQuery()}
		}
		if op.failure = op.sortElements(); op.failure != nil {
			return nil
		}
	}
	if len(op.getPatterns) > 0 && op.countValues() > maxPatternValueCount {
		op.failure, op.selected = tooManyValuesReply, nil
		return nil
	}
	return op.lookups.planQueries(op.source, op.selected, op.getPatterns...)
}

// weightedElement is an element with its weight: text for ALPHA, where nil comes first, and otherwise number.
type weightedElement struct {
	element, text []byte
	number        float64
}

// sortElements sets selected. It returns an error reply if a weight is not a number.
func (op *sortOperation) sortElements() (failure []byte) {
	hasWeights := !op.isUnsorted && op.weightPattern != nil
	isNumeric := hasWeights && !op.isAlphabetic
	weighted := make([]weightedElement, len(op.elements))
	for i, element := range op.elements {
		w := weightedElement{element: element, text: element}
		if hasWeights {
			w.text = op.lookups.getValue(op.weightPattern, element)
		}
		if op.weightRanks != nil {
			w.number = float64(resp.Int(op.weightRanks[i]))
		} else if op.isAlphabetic && op.destination == nil {
			w.text = cutAtNUL(w.text) // as strcoll does
		}
		if isNumeric && w.text != nil {
			var isValid bool
			if w.number, isValid = op.dialect.ParseSortWeight(w.text); !isValid {
				return invalidWeightReply
			}
		}
		weighted[i] = w
	}
	compare := func(a, b weightedElement) int {
		switch {
		case isNumeric:
			return cmp.Or(cmp.Compare(a.number, b.number), bytes.Compare(a.element, b.element))
		case a.text == nil && b.text != nil:
			return -1
		case a.text != nil && b.text == nil:
			return 1
		case op.weightRanks != nil:
			return cmp.Compare(a.number, b.number)
		}
		return bytes.Compare(a.text, b.text)
	}
	sortFunc := slices.SortFunc[[]weightedElement]
	if hasWeights && !isNumeric { // only then can different elements be equal
		sortFunc = slices.SortStableFunc[[]weightedElement]
	}
	if op.isDescending {
		sortFunc(weighted, func(a, b weightedElement) int { return compare(b, a) })
	} else {
		sortFunc(weighted, compare)
	}
	first, end := op.getLimitRange(len(weighted))
	op.selected = make([][]byte, end-first)
	for i := range op.selected {
		op.selected[i] = weighted[first+i].element
	}
	return nil
}

// iterateValues yields the values of the result. A missing one is nil.
func (op *sortOperation) iterateValues(yield func([]byte) bool) {
	for _, element := range op.selected {
		if op.getPatterns == nil && !yield(element) {
			return
		}
		for _, pattern := range op.getPatterns {
			if !yield(op.lookups.getValue(pattern, element)) {
				return
			}
		}
	}
}

func (op *sortOperation) countValues() int { return len(op.selected) * max(len(op.getPatterns), 1) }

// GetCost sums the values, since patterns can repeat a large one many times.
func (op *sortOperation) GetCost() compute.Cost {
	cost := compute.Cost{Memory: (len(op.elements) + op.countValues()) * sortMemoryPerValue}
	for value := range op.iterateValues {
		cost.Memory += 3 * len(value)
	}
	return cost
}

func (op *sortOperation) buildResult() result {
	switch d := op.destination; {
	case op.failure != nil:
		return result{reply: op.failure}
	case d != nil && len(op.selected) == 0:
		return result{reply: zeroReply, write: newDeletion(d)}
	case d != nil:
		var batches batchList
		for value := range op.iterateValues {
			batches.addElement(value)
		}
		write := newCollectionWrite(d, "RPUSH", batches, "SORT", d.temporaryKey, noSortArgs[0], noSortArgs[1], []byte("STORE"), d.key)
		return result{reply: resp.Integer(int64(op.countValues())), write: write}
	}
	reply := resp.AppendHeader(nil, '*', op.countValues())
	for value := range op.iterateValues {
		if value == nil {
			reply = append(reply, op.protocol.Null()...)
		} else {
			reply = resp.AppendBulk(reply, value)
		}
	}
	return result{reply: reply}
}
