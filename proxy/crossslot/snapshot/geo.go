package snapshot

import (
	"bytes"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/crossslot/compute"
)

// Nothing predicts the size of a search's result. A large source is therefore searched for at most firstSearchLimit
// members, and then for searchLimitFactor times as many until there are fewer.
const firstSearchLimit, searchLimitFactor = 1024, 16

// geoSyntax describes the arguments of a command that stores a search.
type geoSyntax struct {
	searchName string
	// optionIndex is the index of the first option. destinationIndex is 0 if an option names the destination, and
	// centerIndex if no fixed argument names the member at the center.
	sourceIndex, destinationIndex, centerIndex, optionIndex int
	// operandCounts has the options that take operands, other than a polygon's numbers.
	operandCounts map[string]int
}

var (
	radiusOperandCounts = map[string]int{"count": 1, "store": 1, "storedist": 1}
	geoSyntaxes         = map[string]geoSyntax{
		"georadius":         {searchName: "GEORADIUS_RO", sourceIndex: 1, optionIndex: 6, operandCounts: radiusOperandCounts},
		"georadiusbymember": {searchName: "GEORADIUSBYMEMBER_RO", sourceIndex: 1, centerIndex: 2, optionIndex: 5, operandCounts: radiusOperandCounts},
		"geosearchstore": {
			searchName: "GEOSEARCH", sourceIndex: 2, destinationIndex: 1, optionIndex: 3,
			operandCounts: map[string]int{"count": 1, "frommember": 1, "fromlonlat": 2, "byradius": 2, "bybox": 3},
		},
	}
)

// geoOperation is GEOSEARCHSTORE, or GEORADIUS or GEORADIUSBYMEMBER with STORE or STOREDIST. The source's node finds the
// members, which become the temporary key. The client's command is then run on that, because replies round distances.
type geoOperation struct {
	syntax      geoSyntax
	source      []byte
	destination *destination
	// storeArgs is the client's command, with at most one STORE or STOREDIST option. searchArgs follow the key in the search.
	storeArgs, searchArgs [][]byte
	// centers are the members that the command names.
	centers [][]byte
	// resultLimit is the operand of COUNT, or 0. isIncomplete: the last option lacks an operand.
	resultLimit                   int
	isIncomplete, storesDistances bool
	elementLimit                  int

	// sourceSize is negative until it is known. searchLimit is 0 if the latest search has no limit but the client's.
	sourceSize, searchLimit, requestedCount int
	replies                                 [][]byte
	// exactScores is the reply to ZMSCORE for the members found, or nil.
	exactScores []byte
}

func (s *Server) serveGeoStore(e *crossslot.Executor) []byte {
	op := &geoOperation{syntax: geoSyntaxes[e.Command.Name], elementLimit: getElementLimit(s.Memory)}
	op.parseArguments(e.Args)
	if op.destination == nil { // the key specification has taken an operand for the STORE option
		return s.serveCommand(e, nil, resp.Error(resp.SyntaxErrorText))
	}
	c := &command{operation: op, sources: [][]byte{op.source}, destination: op.destination, isFirstRoundAdvisory: true, acceptsErrors: true}
	if len(op.storeArgs) < len(e.Args) {
		// Of several STORE options, a node may take another for the key than the proxy has, and would then run the probe.
		if denial := probePermission(e.Task, slices.Insert(slices.Clone(op.storeArgs), op.syntax.optionIndex, invalidOption)); denial != nil {
			return denial
		}
		c.isAuthorized = true
	}
	return s.serveCommand(e, c, nil)
}

func (op *geoOperation) parseArguments(args [][]byte) {
	syntax := op.syntax
	op.source, op.storeArgs = args[syntax.sourceIndex], slices.Clone(args[:syntax.optionIndex])
	op.searchArgs = slices.Concat(args[syntax.sourceIndex+1:syntax.optionIndex], [][]byte{[]byte("WITHHASH")})
	if syntax.destinationIndex > 0 {
		op.destination = newDestination(args[syntax.destinationIndex])
	}
	if syntax.centerIndex > 0 {
		op.centers = append(op.centers, args[syntax.centerIndex])
	}
	var storeOption [][]byte
	for rest := args[syntax.optionIndex:]; len(rest) > 0; {
		name := string(bytes.ToLower(cutAtNUL(rest[0])))
		option := rest[:min(1+syntax.operandCounts[name], len(rest))]
		rest, op.isIncomplete = rest[len(option):], len(option) <= syntax.operandCounts[name]
		isSearchOption := true
		switch {
		case op.isIncomplete:
		case len(option) == 2 && (name == "store" || name == "storedist"):
			storeOption, op.destination, op.storesDistances = option, newDestination(option[1]), name == "storedist"
			continue
		case name == "storedist":
			isSearchOption, op.storesDistances = false, true
		case name == "withdist", name == "withcoord":
			isSearchOption = false
		case len(option) == 2 && name == "frommember":
			op.centers = append(op.centers, option[1])
		case name == "count":
			count, _ := resp.ParseInt(option[1])
			op.resultLimit = int(max(count, 0))
		}
		if op.storeArgs = append(op.storeArgs, option...); isSearchOption {
			op.searchArgs = append(op.searchArgs, option...)
		}
	}
	op.storeArgs = slices.Insert(op.storeArgs, syntax.optionIndex, storeOption...)
}

func (op *geoOperation) Begin() []compute.Query {
	op.sourceSize, op.searchLimit, op.requestedCount, op.replies, op.exactScores = -1, 0, 0, nil, nil
	return []compute.Query{newQuery("ZCARD", op.source)}
}

func (op *geoOperation) Continue(replies [][]byte) []compute.Query {
	if op.sourceSize < 0 {
		op.sourceSize = parseCount(replies[0])
		return op.planSearch(firstSearchLimit)
	}
	if op.replies != nil {
		op.exactScores = replies[0]
		return nil
	}
	if count, _ := resp.Contents(replies[0]); op.searchLimit == 0 || count < op.searchLimit {
		op.replies = replies
		return op.planScoreLookup()
	}
	limit := op.searchLimit * searchLimitFactor
	if allowedCount := op.elementLimit - op.requestedCount; allowedCount > op.searchLimit {
		limit = min(limit, allowedCount)
	}
	return op.planSearch(limit)
}

// planSearch returns the queries for at most limit members.
func (op *geoOperation) planSearch(limit int) []compute.Query {
	args, count := op.searchArgs, op.sourceSize
	if op.searchLimit = 0; op.resultLimit > 0 {
		count = min(count, op.resultLimit)
	}
	if count > limit && !op.isIncomplete {
		count, op.searchLimit = limit, limit
		args = append(slices.Clip(args), []byte("COUNT"), strconv.AppendInt(nil, int64(limit), 10), []byte("ANY"))
	}
	queries := []compute.Query{newQuery(op.syntax.searchName, op.source, args...)}
	queries[0].ElementCount = min(count, limit)
	op.requestedCount += queries[0].ElementCount
	for _, member := range op.centers {
		queries = append(queries, newQuery("ZSCORE", op.source, member))
	}
	return queries
}

// planScoreLookup returns the query for the scores of the members found, whose fractions a search omits.
func (op *geoOperation) planScoreLookup() []compute.Query {
	var members [][]byte
	for member := range iterateScores(op.replies[0]) {
		members = append(members, member)
	}
	if members == nil || op.storesDistances {
		return nil
	}
	return []compute.Query{newQuery("ZMSCORE", op.source, members...)}
}

// restoreFraction returns the score in scoreReply if hash is its integer part. Otherwise the member has changed since
// the search, and it returns hash.
func restoreFraction(hash, scoreReply []byte) []byte {
	if !resp.IsNull(scoreReply) {
		score, _ := strconv.ParseFloat(string(resp.Text(scoreReply)), 64)
		if integer, _ := resp.ParseInt(hash); int64(score) == integer {
			return resp.Text(scoreReply)
		}
	}
	return hash
}

func (op *geoOperation) GetCost() compute.Cost { return compute.Cost{Memory: 3 * sumSizes(op.replies)} }

func (op *geoOperation) buildResult() result {
	d, found := op.destination, op.replies[0]
	// These errors concern the options as a whole. The storing command words them differently, or has another first.
	if resp.IsError(found) && !bytes.Contains(found, []byte("exactly one of")) && !bytes.Contains(found, []byte("ANY argument")) {
		return result{reply: found}
	}
	var batches batchList
	var exactScores []byte
	if op.exactScores != nil {
		_, exactScores = resp.Contents(op.exactScores)
	}
	for member, score := range iterateScores(found) {
		if len(exactScores) > 0 {
			var scoreReply []byte
			scoreReply, exactScores = resp.Cut(exactScores)
			score = restoreFraction(score, scoreReply)
		}
		batches.addElement(score, member)
	}
	for i, member := range op.centers {
		if score := op.replies[1+i]; !resp.IsNull(score) && !resp.IsError(score) {
			batches.addElement(resp.Text(score), member)
		}
	}
	tx := newStagedWrite(d, measureBatches(d, batches))
	tx.addBatches("ZADD", d.temporaryKey, batches)
	args := slices.Clone(op.storeArgs)
	args[op.syntax.sourceIndex] = d.temporaryKey
	return result{write: tx.finishStagedWrite(d, string(args[0]), args[1:]...)}
}
