// Package compute derives the result of a multi-key command from the values of its source keys, as a server would.
// It does no I/O: an Operation returns the reads that it needs, and its caller supplies the replies.
package compute

import (
	"bytes"
	"maps"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
)

const (
	// maxInlineDuration is the highest estimated CPU time that suits an event loop.
	maxInlineDuration = 500 * time.Microsecond
	// maxDuration bounds the estimated CPU time of Finish. Repeating a key multiplies that without adding any data.
	maxDuration = 2 * time.Minute
)

var (
	syntaxErrorReply = resp.Error(resp.SyntaxErrorText)
	notIntegerReply  = resp.Error(resp.NotIntegerText)
	wrongTypeReply   = resp.Error("WRONGTYPE Operation against a key holding the wrong kind of value")
	tooSlowReply     = resp.Error("ERR cross-slot command would take minutes of CPU time: name fewer keys, or give them one hash tag")
)

// Query is a read-only command on one key.
type Query struct {
	Key, Frame []byte
	// ElementCount is the expected number of members in the reply. ByteCount is its expected size, which for a
	// collection is extrapolated from a sample. Both are zero until the size of the key is known.
	ElementCount, ByteCount int
}

// Cost estimates what Finish needs.
type Cost struct {
	// Memory is in bytes. It includes the Result, and excludes the replies.
	Memory int
	// IsSlow: Finish would stall an event loop.
	IsSlow bool
}

// Result is the outcome of an Operation.
type Result struct {
	// Reply is for the client, in its protocol.
	Reply []byte
	// Value, unless it is nil, must be stored in the destination before Reply is sent.
	Value *Value
}

// algorithm is the part of an Operation that depends on the command.
type algorithm interface {
	// planReads is called when every source's type is valid and its size is known, and again after each round of
	// reads that it has requested. It requests none when it has what computeResult needs.
	planReads(op *Operation)
	estimateCost(op *Operation) (memory int, duration time.Duration)
	computeResult(op *Operation) Result
}

// Operation is a parsed command that reads source keys and writes at most one destination. An attempt consists of
// Begin, Continue until that returns no queries, and Finish. Its methods may run on any one goroutine at a time.
//
// Whatever a key contributes to the result comes from a single reply, so a key that changes between rounds is still
// seen at one instant.
type Operation struct {
	Destination    []byte
	HasDestination bool
	// Sources are the distinct keys that are read.
	Sources [][]byte
	// InputArgs are the key arguments that are read. They are a subslice of the args of Parse.
	InputArgs [][]byte
	// NeedsNode: only a node can compute the result, which has metadata that replies omit.
	NeedsNode bool

	protocol  resp.Protocol
	dialect   Dialect
	algorithm algorithm
	// sources parallels Sources. inputs has an element of it for each key argument, in the command's order.
	sources, inputs []*source
	// wrongTypeReply is the reply if a source has the wrong type. It is nil if the algorithm checks types itself.
	wrongTypeReply []byte
	// optionError is the reply to invalid options, which servers parse after they have checked the types.
	optionError []byte
}

// parser fills op from args, or returns an error reply that does not depend on any key.
type parser func(op *Operation, args [][]byte) (failure []byte)

// commandSpec describes a command. minArgumentCount includes its name.
type commandSpec struct {
	minArgumentCount int
	parse            parser
}

var commandSpecs = map[string]commandSpec{
	"sunion":      {2, newSetParser(union, replyMembers)},
	"sinter":      {2, newSetParser(intersection, replyMembers)},
	"sdiff":       {2, newSetParser(difference, replyMembers)},
	"sunionstore": {3, newSetParser(union, storeMembers)},
	"sinterstore": {3, newSetParser(intersection, storeMembers)},
	"sdiffstore":  {3, newSetParser(difference, storeMembers)},
	"sunioncard":  {3, newSetCountParser(union)},
	"sintercard":  {3, newSetCountParser(intersection)},
	"sdiffcard":   {3, newSetCountParser(difference)},
	"zunion":      {3, newSortedSetParser(union, replyMembers)},
	"zinter":      {3, newSortedSetParser(intersection, replyMembers)},
	"zdiff":       {3, newSortedSetParser(difference, replyMembers)},
	"zunionstore": {4, newSortedSetParser(union, storeMembers)},
	"zinterstore": {4, newSortedSetParser(intersection, storeMembers)},
	"zdiffstore":  {4, newSortedSetParser(difference, storeMembers)},
	"zintercard":  {3, newSortedSetParser(intersection, replyCount)},
	"pfcount":     {2, parsePFCount},
	"pfmerge":     {2, parsePFMerge},
	"lcs":         {3, parseLCS},
	"bitop":       {4, parseBitOp},
}

// Commands returns the lower-case names of the commands that Parse accepts.
func Commands() []string { return slices.Sorted(maps.Keys(commandSpecs)) }

// Parse returns the operation for args, which it retains, or else an error reply.
func Parse(args [][]byte, protocol resp.Protocol, dialect Dialect) (op *Operation, failure []byte) {
	name := bytes.ToLower(args[0])
	spec, isKnown := commandSpecs[string(name)]
	if !isKnown {
		return nil, resp.Errorf("ERR command %s cannot be computed in the proxy", resp.Quote(name))
	}
	if len(args) < spec.minArgumentCount {
		return nil, resp.Errorf("ERR wrong number of arguments for '%s' command", name)
	}
	op = &Operation{protocol: protocol, dialect: dialect, wrongTypeReply: wrongTypeReply}
	if failure := spec.parse(op, args); failure != nil {
		return nil, failure
	}
	op.NeedsNode = dialect.hasSetMemberExpiry && op.HasDestination && op.sources[0].expectedType == setType
	return op, nil
}

// IsOption reports whether arg is the lower-case keyword. Servers compare options as C strings, up to a NUL byte.
func IsOption(arg []byte, keyword string) bool {
	arg, _, _ = bytes.Cut(arg, []byte{0})
	return resp.IsKeyword(arg, keyword)
}

func (op *Operation) setDestination(key []byte) { op.Destination, op.HasDestination = key, true }

// setInputs records the key arguments, each of which is first read as expectedType.
func (op *Operation) setInputs(keys [][]byte, expectedType *keyType) {
	op.InputArgs = keys
	sourcesByKey := make(map[string]*source, len(keys))
	for _, key := range keys {
		s := sourcesByKey[string(key)]
		if s == nil {
			s = &source{key: key, expectedType: expectedType}
			sourcesByKey[string(key)] = s
			op.Sources, op.sources = append(op.Sources, key), append(op.sources, s)
		}
		op.inputs = append(op.inputs, s)
	}
}

// Begin discards any earlier attempt, and returns the first round of reads. That suffices if the sources are small.
func (op *Operation) Begin() []Query {
	for _, s := range op.sources {
		s.reset()
	}
	return op.collectQueries()
}

// Continue takes and retains a reply to each of the previous queries, in either protocol, and returns the next round.
// The only error among replies may be WRONGTYPE. The caller bounds the rounds, since a key may keep changing its type.
func (op *Operation) Continue(replies [][]byte) []Query {
	isProbing := false
	for _, s := range op.sources {
		replies = s.consumeReplies(replies)
		isProbing = isProbing || len(s.queries) > 0
	}
	if !isProbing && op.findError() == nil {
		op.algorithm.planReads(op)
	}
	return op.collectQueries()
}

func (op *Operation) requestAllValues() {
	for _, s := range op.sources {
		s.requestValue()
	}
}

func (op *Operation) collectQueries() (queries []Query) {
	for _, s := range op.sources {
		queries = append(queries, s.queries...)
	}
	return queries
}

// findError returns the error reply that makes the values of the sources irrelevant, or nil.
func (op *Operation) findError() []byte {
	if op.wrongTypeReply != nil && slices.ContainsFunc(op.sources, func(s *source) bool { return s.state == wrongType }) {
		return op.wrongTypeReply
	}
	if op.optionError != nil {
		return op.optionError
	}
	if _, duration := op.algorithm.estimateCost(op); duration > maxDuration {
		return tooSlowReply
	}
	return nil
}

// GetCost estimates the cost of Finish, once Continue has returned no queries.
func (op *Operation) GetCost() Cost {
	if op.findError() != nil {
		return Cost{}
	}
	memory, duration := op.algorithm.estimateCost(op)
	return Cost{Memory: memory, IsSlow: duration > maxInlineDuration}
}

// Finish computes the result, once Continue has returned no queries.
func (op *Operation) Finish() Result {
	if failure := op.findError(); failure != nil {
		return Result{Reply: failure}
	}
	return op.algorithm.computeResult(op)
}
