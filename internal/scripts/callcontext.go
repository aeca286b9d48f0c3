package scripts

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// A call context is an extra last argument that tells wrapped code what its node cannot: the subscribers of the whole
// cluster, and key layouts from the server's command table. Stored libraries parse it, so it is part of their format.
//
// Its first line is the name of a script's hook or, for a function, "mapped" or "direct". The second is a layout list,
// after a "!" if IsShardCountDenied is set.
// Sections follow, each a letter and any number of "COUNT,LENGTH:NAME": C for channels, P for patterns, N for the number
// of patterns and S for shard channels. Without a section, the code uses the node's own result.

// ChannelSet is the channels in Names, and all that begin with one of Prefixes.
type ChannelSet struct{ Names, Prefixes []string }

// IsEmpty reports whether the set has no channel.
func (s ChannelSet) IsEmpty() bool { return len(s.Names)+len(s.Prefixes) == 0 }

// ContextRequest says what one call needs in its context.
type ContextRequest struct {
	// Channels and ShardChannels are those whose subscribers the code may count.
	Channels, ShardChannels ChannelSet
	// RunsPubSub: the code may use the reply of PUBSUB CHANNELS, NUMSUB or NUMPAT. RunsShardPubSub is the same for shard channels.
	RunsPubSub, RunsShardPubSub bool
	// IsGuess: each command that needs a count has a computed name, so the call may well run none.
	IsGuess bool

	header  string
	layouts map[string]string
}

// Subscribers has the subscriber counts for a ContextRequest, by name. A nil map leaves the node's own results unchanged.
type Subscribers struct {
	Channels, Patterns, ShardChannels map[string]int64
	// PatternCount is the reply to PUBSUB NUMPAT.
	PatternCount int64
	// IsShardCountDenied makes an SPUBLISH fail if it would have to be relayed.
	IsShardCountDenied bool
}

// FormatContext returns the context argument, or nil if the call can do without one.
func (r *ContextRequest) FormatContext(subscribers Subscribers) []byte {
	if len(r.layouts) == 0 && subscribers.Channels == nil && subscribers.ShardChannels == nil && !subscribers.IsShardCountDenied {
		return nil
	}
	text := []byte(r.header + "\n")
	if subscribers.IsShardCountDenied {
		text = append(text, '!')
	}
	text = append(text, formatLayouts(r.layouts)+"\n"...)
	appendSection := func(letter byte, counts map[string]int64) {
		text = append(text, letter)
		for name, count := range counts {
			if count > 0 || letter == 'N' {
				text = fmt.Appendf(text, "%d,%d:%s", count, len(name), name)
			}
		}
	}
	if subscribers.Channels != nil {
		appendSection('C', subscribers.Channels)
		appendSection('P', subscribers.Patterns)
		appendSection('N', map[string]int64{"": subscribers.PatternCount})
	}
	if subscribers.ShardChannels != nil {
		appendSection('S', subscribers.ShardChannels)
	}
	return text
}

// contextPlan has the calls of a script or function that may need a context. Most have none.
type contextPlan struct {
	// countingCalls may use a result that depends on subscribers. unlistedCalls may run a command that is not built in.
	countingCalls, unlistedCalls []lua.Call
	// looseNames are the elements of countingCommands that a computed command name may take from the source.
	looseNames commandSet
	// hasComputedName is true if one of countingCalls has such a name.
	hasComputedName bool
}

// planScriptContext returns the plan for the script source, whose analysis is chunk or, if that is nil, unknown.
func planScriptContext(chunk *lua.Chunk, source []byte, isMapped bool) contextPlan {
	if chunk == nil {
		if !isLua(source) {
			return contextPlan{}
		}
		chunk = &lua.Chunk{HasIndirectCalls: true}
	}
	plan := newContextPlan(chunk, chunk.Calls, isMapped, 0)
	if plan.hasComputedName {
		plan.looseNames = listLooseNames(source, chunk.Calls)
	}
	return plan
}

// newContextPlan returns the plan for calls, which are among those of chunk. isMapped says whether keys may be renamed.
func newContextPlan(chunk *lua.Chunk, calls []lua.Call, isMapped bool, looseNames commandSet) contextPlan {
	plan := contextPlan{looseNames: looseNames}
	for _, call := range calls {
		if mayUseCount(call, isMapped) {
			plan.countingCalls = append(plan.countingCalls, call.Detach())
		}
		if isMapped && slices.ContainsFunc(call.CommandNames(), mayBeUnlisted) {
			plan.unlistedCalls = append(plan.unlistedCalls, call.Detach())
		}
	}
	if chunk.HasIndirectCalls {
		plan.countingCalls = append(plan.countingCalls, lua.Call{Rest: &lua.Part{Kind: lua.Unknown}})
	}
	plan.hasComputedName = slices.ContainsFunc(plan.countingCalls, func(call lua.Call) bool { return slices.ContainsFunc(call.CommandNames(), isComputed) })
	return plan
}

func (p contextPlan) isEmpty() bool { return len(p.countingCalls)+len(p.unlistedCalls) == 0 }

func (p contextPlan) estimateBytes() int {
	return estimateCallBytes(p.countingCalls) + estimateCallBytes(p.unlistedCalls)
}

// mayBeUnlisted reports whether KEYS and ARGV determine name, and it may be that of a command without a built-in layout.
func mayBeUnlisted(name lua.Text) bool {
	literal, isLiteral := name.Literal()
	return !isComputed(name) && (!isLiteral || !isListed(strings.ToLower(literal)))
}

// takeScriptContext returns Lua code that moves the context, if the call has one, from ARGV to the variable context.
func takeScriptContext(hookName string) string {
	return fmt.Sprintf("if string.find(ARGV[#ARGV] or '','^%s\\n') then context=table.remove(ARGV) end ", hookName)
}

// RequestContext returns what a call with keys and argv, which are the client's, needs in its context, or nil.
func (s *Script) RequestContext(table *commands.Table, keys, argv [][]byte) *ContextRequest {
	if s.context.isEmpty() {
		return nil
	}
	request := s.context.buildRequest(table, invocation{keys: keys, argv: argv, keyMapping: s.keyMapping})
	if request != nil {
		request.header = formatHookName(s.Original.SHA)
	}
	return request
}

// buildRequest returns the request for an invocation, without its header, or nil if it needs no context.
func (p contextPlan) buildRequest(table *commands.Table, in invocation) *ContextRequest {
	request, guessed := ContextRequest{IsGuess: true}, commandSet(0)
	if p.hasComputedName {
		guessed = p.guessCommands(in.argv)
	}
	for i := range p.countingCalls {
		call := &p.countingCalls[i]
		for _, command := range countingCommands {
			if isNamed, mayBeComputed := in.matchCommand(call, command); isNamed || mayBeComputed && guessed.contains(command) {
				request.addChannels(in, call, command)
				request.IsGuess = request.IsGuess && !isNamed
			}
		}
	}
	if in.keyMapping != nil {
		for i := range p.unlistedCalls {
			request.addLayouts(table, in, &p.unlistedCalls[i])
		}
	}
	if request.Channels.IsEmpty() && request.ShardChannels.IsEmpty() && !request.RunsPubSub && request.layouts == nil {
		return nil
	}
	return new(request)
}

// guessCommands returns the commands that a computed name is assumed to stand for: those that the source or argv
// spells. Every call of such code would otherwise wait for counts.
func (p contextPlan) guessCommands(argv [][]byte) commandSet {
	guessed := p.looseNames
	for _, argument := range argv {
		for _, command := range countingCommands {
			if resp.IsKeyword(argument, command) {
				guessed.add(command)
			}
		}
		visitQuotedCommands(argument, guessed.add)
	}
	return guessed
}

// matchCommand reports whether a possible name of call is command, and whether a computed one may be.
func (in invocation) matchCommand(call *lua.Call, command string) (isNamed, mayBeComputed bool) {
	var buffer [16]byte
	names, _ := in.getArgument(call, 0, lua.Value{{{}}})
	for _, name := range names {
		text, known := in.appendText(buffer[:0], name, len(buffer))
		isNamed = isNamed || known == fullyKnown && resp.IsKeyword(text, command)
		mayBeComputed = mayBeComputed || known == prefixKnown && isComputed(name) && mayNameCommand(name, command)
	}
	return isNamed, mayBeComputed
}

// addChannels adds the channels whose subscribers call counts if it runs command.
func (r *ContextRequest) addChannels(in invocation, call *lua.Call, command string) {
	switch command {
	case publishCommand:
		r.Channels.addArgument(in, call, 1)
		return
	case shardPublishCommand:
		if in.keyMapping != nil {
			r.ShardChannels.addArgument(in, call, 1)
		}
		return
	}
	var subcommands ChannelSet
	subcommands.addArgument(in, call, 1)
	for _, subcommand := range []string{"numpat", "numsub", "channels", "shardnumsub", "shardchannels"} {
		if subcommands.Prefixes == nil && !slices.ContainsFunc(subcommands.Names, func(name string) bool { return strings.EqualFold(name, subcommand) }) {
			continue
		}
		set := &r.ShardChannels
		if strings.HasPrefix(subcommand, "shard") {
			r.RunsShardPubSub = true
		} else {
			set, r.RunsPubSub = &r.Channels, true
		}
		switch strings.TrimPrefix(subcommand, "shard") {
		case "numsub":
			index := 2
			for set.addArgument(in, call, index) {
				index++
			}
		case "channels":
			set.addPattern(in, call, 2)
		}
	}
}

// addArgument adds the possible values of the argument of call at index, and reports whether a different one may follow.
func (s *ChannelSet) addArgument(in invocation, call *lua.Call, index int) (mayContinue bool) {
	values, exists := in.getArgument(call, index, lua.Value{{{}}})
	for _, value := range values {
		switch text, known := in.appendText(nil, value, math.MaxInt); known {
		case fullyKnown:
			s.Names = append(s.Names, string(text))
		case prefixKnown:
			s.Prefixes = append(s.Prefixes, string(text))
		}
	}
	return exists && (index < len(call.Arguments) || call.Rest.Kind != lua.Unknown)
}

// addPattern adds the channels that the optional argument of call at index, a glob, may match.
func (s *ChannelSet) addPattern(in invocation, call *lua.Call, index int) {
	var patterns ChannelSet
	if patterns.addArgument(in, call, index); patterns.IsEmpty() {
		patterns.Prefixes = []string{""}
	}
	for _, pattern := range slices.Concat(patterns.Names, patterns.Prefixes) {
		s.Prefixes = append(s.Prefixes, pattern[:strings.IndexAny(pattern+"*", slots.GlobWildcards)])
	}
}

// addLayouts adds the layouts in table of the commands that call can run, unless they are built in.
func (r *ContextRequest) addLayouts(table *commands.Table, in invocation, call *lua.Call) {
	const maxNameLength = 128
	listWords := func(index int) (words [][]byte) {
		values, _ := in.getArgument(call, index, lua.Value{{{}}})
		for _, value := range values {
			if word, known := in.appendText(nil, value, maxNameLength); known == fullyKnown {
				words = append(words, bytes.ToLower(word))
			}
		}
		return words
	}
	for _, name := range listWords(0) {
		if isListed(string(name)) {
			continue
		}
		for _, subcommand := range append(listWords(1), nil) {
			command := table.Lookup([][]byte{name, subcommand})
			if command == nil {
				continue
			}
			if layout := encodeKeyLayout(command); layout != unmappableLayout {
				if r.layouts == nil {
					r.layouts = map[string]string{}
				}
				r.layouts[command.Name] = layout
			}
		}
	}
}
