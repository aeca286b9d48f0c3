package scripts

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// Prediction says in which slots the keys of a call are, those that the code builds included. Its keys are stored names, with a
// "*" for each part that is computed at run time. They are valid until the Predictor's next call.
type Prediction struct {
	// Key selects Slot, where the call must run. It is the first declared key, or else the built key that a run is most
	// likely to use. It is nil if there is none.
	Key  []byte
	Slot slots.Slot
	// IsCertain: every run uses Slot.
	IsCertain bool
	// OtherKey is a key outside Slot, or nil. IsConflict: every run uses both slots.
	OtherKey   []byte
	IsConflict bool
	// HasUnknownKeys: the slot of some key may depend on a reply.
	HasUnknownKeys bool
	// MayPublish: the call may run PUBLISH or SPUBLISH.
	MayPublish bool
	// ErrorText, if set, rejects the call, because it may reach the keys of an emulated database from another database.
	ErrorText string
	// Cost is the work of the prediction, in steps of the interpreter.
	Cost int
}

// IsSingleSlot reports whether no run uses a key outside Slot.
func (p Prediction) IsSingleSlot() bool { return p.OtherKey == nil && !p.HasUnknownKeys }

// StaysInSlot reports whether every effect of the call is in Slot.
func (p Prediction) StaysInSlot() bool { return p.IsSingleSlot() && !p.MayPublish }

// The contributions to Prediction.Cost of each command, and of the bytes of the keys.
const commandCost, hashedBytesPerStep = 32, 8

// maxHashedBytes bounds the total length of the built keys that one prediction examines.
const maxHashedBytes = 4 << 20

// Predictor makes predictions. It reuses its buffers, so a typical one does not allocate. It is not safe for concurrent use.
type Predictor struct {
	Commands *commands.Table
	// KeyMapping is nil if keys keep their names.
	KeyMapping *slots.Naming
	// IsExhaustive: a call with declared keys is also searched for keys that only some runs use.
	IsExhaustive bool
	// Emulated lists the emulated databases in ascending order. It is empty for a call in one of them, which checks itself at run time.
	Emulated []int
	// MayHaveNativeDatabases: a node may accept one of Emulated as the index of its own database.
	MayHaveNativeDatabases bool

	predictionState
	interpreter lua.Interpreter
	// key and otherKey hold the keys of result, and stored is the key that is being examined.
	key, otherKey, stored []byte
	arguments             [][]byte
	keyIndexes            []int
}

// predictionState is the part of a Predictor that is zeroed for each call.
type predictionState struct {
	result Prediction
	// likelihood is that of result.Key. It is 0 for a guess.
	likelihood  lua.Likelihood
	hashedBytes int
}

// PredictCall returns the prediction for a call of program with keys, which are client names, and argv. It is zero if
// program is nil, and in a namespace, where all keys are in one slot.
func (p *Predictor) PredictCall(program *lua.KeyProgram, keys, argv [][]byte) Prediction {
	return p.runProgram(program, keys, argv, lua.RunOptions{NeedsCertainOnly: len(keys) > 0 && !p.IsExhaustive && !p.MayNameEmulated(program)})
}

// MayNameEmulated reports whether a command of program, which may be nil, may name one of p.Emulated.
func (p *Predictor) MayNameEmulated(program *lua.KeyProgram) bool {
	return program != nil && program.NamesDatabase && len(p.Emulated) > 0
}

// PredictAnyCall is PredictCall without arguments. ARGV has the placeholders "<ARGV1>", "<ARGV2>" and so on. Those and
// keys are used to build keys, but every condition on them is unknown.
func (p *Predictor) PredictAnyCall(program *lua.KeyProgram, keys [][]byte) Prediction {
	return p.runProgram(program, keys, nil, lua.RunOptions{HasSampleInputs: true})
}

func (p *Predictor) runProgram(program *lua.KeyProgram, keys, argv [][]byte, options lua.RunOptions) Prediction {
	if program == nil || p.KeyMapping.Namespace() != "" {
		return Prediction{}
	}
	const maxRetainedBytes = 16 << 10
	if cap(p.key)+cap(p.otherKey)+cap(p.stored)+cap(p.arguments)+cap(p.keyIndexes) > maxRetainedBytes {
		p.key, p.otherKey, p.stored, p.arguments, p.keyIndexes = nil, nil, nil, nil, nil
	}
	if p.predictionState = (predictionState{}); len(keys) > 0 {
		p.recordKey(keys[0], 0, lua.Certain, p.KeyMapping)
	}
	isComplete, stepCount := p.interpreter.Run(program, keys, argv, options, (*keyCollector)(p))
	p.result.HasUnknownKeys = p.result.HasUnknownKeys || !isComplete
	p.result.Cost += stepCount + p.hashedBytes/hashedBytesPerStep
	return p.result
}

// keyCollector is the lua.CommandVisitor of a Predictor.
type keyCollector Predictor

// VisitCommand records the keys of command.
func (collector *keyCollector) VisitCommand(command *lua.Command) lua.Validity {
	p, likelihood := (*Predictor)(collector), command.Likelihood
	p.result.Cost += commandCost
	var spec *commands.Command
	if len(command.Arguments) > 0 && command.Precisions[0]&lua.Partial == 0 {
		spec = p.Commands.Lookup(command.Arguments)
	}
	if spec == nil || spec.Has(commands.NoScript) {
		p.result.HasUnknownKeys = p.result.HasUnknownKeys || spec == nil
		return lua.MaybeInvalid
	}
	if command.Precisions[0] != 0 {
		p.result.HasUnknownKeys, likelihood = true, 0
	}
	p.result.MayPublish = p.result.MayPublish || spec.Notification == commands.Publish
	if len(p.Emulated) > 0 {
		p.checkDatabaseArguments(spec, command)
	}
	keyMapping := p.KeyMapping
	if spec.Has(commands.Channels) && keyMapping != nil {
		return lua.Valid // the wrapped script relays a message for another slot
	}
	isValid := p.findKeyIndexes(spec, command)
	isLayoutKnown := hasKnownLayout(spec, len(command.Arguments), command.IsOpen, func(index int) bool { return command.Precisions[index] == 0 })
	if !isLayoutKnown || command.IsOpen && spec.SingleKey() == 0 && len(spec.KeySpecs()) > 0 || len(p.keyIndexes) == 0 && spec.Has(commands.Write) {
		p.result.HasUnknownKeys = true
	}
	for _, index := range p.keyIndexes {
		switch {
		case index >= len(command.Arguments):
			p.result.HasUnknownKeys = true
		case isLayoutKnown, index == 1 && spec.KeySpecs()[0].Keyword == "":
			isValid = p.recordKey(command.Arguments[index], command.Precisions[index], likelihood, keyMapping) && isValid
		default:
			p.recordKey(command.Arguments[index], command.Precisions[index], 0, keyMapping)
		}
	}
	switch {
	case p.result.IsConflict, p.hashedBytes > maxHashedBytes:
		return lua.Final
	case !isValid:
		return lua.MaybeInvalid
	}
	return lua.Valid
}

// checkDatabaseArguments sets the result's ErrorText if command names one of p.Emulated, or an unknown database that a node could accept.
// A node would use its own database of that index.
func (p *Predictor) checkDatabaseArguments(spec *commands.Command, command *lua.Command) {
	const firstCopyIndex = 4
	isUnknown := false
	checkArgument := func(index int) {
		if index >= len(command.Arguments) {
			isUnknown = isUnknown || command.IsOpen
			return
		}
		isUnknown = isUnknown || command.Precisions[index] != 0
		if database, ok := resp.ParseInt(command.Arguments[index]); ok && slices.Contains(p.Emulated, int(database)) {
			p.result.ErrorText = fmt.Sprintf("ERR %s inside a script cannot reach database %d, which is emulated. Send it as a command of its own",
				strings.ToUpper(spec.Name), database)
		}
	}
	switch spec.Name {
	case "select":
		checkArgument(1)
	case "move":
		checkArgument(2)
	case "copy":
		isUnknown = command.IsOpen
		for index := firstCopyIndex; index < len(command.Arguments); index++ {
			if resp.IsKeyword(command.Arguments[index-1], "db") || command.Precisions[index-1] != 0 {
				checkArgument(index)
			}
		}
	}
	if isUnknown && p.MayHaveNativeDatabases && p.result.ErrorText == "" {
		p.result.ErrorText = fmt.Sprintf("ERR %s inside a script has a database index that is computed at run time, and could name database %d, "+
			"which is emulated. Pass the index in ARGV", strings.ToUpper(spec.Name), p.Emulated[0])
	}
}

// findKeyIndexes sets p.keyIndexes for command, and reports whether its arguments are valid. An open list is extended until it is.
func (p *Predictor) findKeyIndexes(spec *commands.Command, command *lua.Command) (isValid bool) {
	const maxAddedCount = 8
	p.keyIndexes, isValid = spec.Keys(command.Arguments, p.keyIndexes[:0])
	if isValid || !command.IsOpen {
		return isValid
	}
	p.arguments = append(p.arguments[:0], command.Arguments...)
	for addedCount := 0; !isValid && addedCount < maxAddedCount; addedCount++ {
		p.arguments = append(p.arguments, nil)
		p.keyIndexes, isValid = spec.Keys(p.arguments, p.keyIndexes[:0])
	}
	clear(p.arguments)
	return isValid
}

// recordKey adds the key with the client name to the result. It reports false if keyMapping rejects the name.
func (p *Predictor) recordKey(name []byte, precision lua.Precision, likelihood lua.Likelihood, keyMapping *slots.Naming) (isValid bool) {
	result := &p.result
	if p.hashedBytes += len(name); p.hashedBytes > maxHashedBytes && result.Key != nil {
		result.HasUnknownKeys = true
		return true
	}
	if slots.HasDatabasePrefix(name) {
		result.ErrorText = "ERR the key " + resp.Quote(name) + " is reserved for Slotwise's own use"
	}
	var err error
	if p.stored, err = keyMapping.AppendPrefix(p.stored[:0], name, 0); err != nil {
		result.HasUnknownKeys = result.HasUnknownKeys || precision != 0
		return false
	}
	p.stored = append(p.stored, name...)
	if precision&lua.Partial != 0 {
		if tag, hasTag := slots.Tag(p.stored); !hasTag || bytes.IndexByte(tag, lua.UnknownText) >= 0 {
			result.HasUnknownKeys = true
			return true
		}
	}
	slot := slots.Of(p.stored)
	isRedundant := result.IsCertain && slot == result.Slot
	if precision&lua.Guessed != 0 || precision != 0 && !isRedundant && !hasKnownTag(name, keyMapping) {
		result.HasUnknownKeys, likelihood = true, 0
	}
	switch isOtherSlot := result.Key != nil && slot != result.Slot; {
	case result.Key == nil, likelihood > p.likelihood:
		if isOtherSlot {
			p.key, p.otherKey = p.otherKey, p.key
			result.OtherKey = result.Key
		}
		p.key = p.appendStoredName(p.key[:0], precision)
		result.Key, result.Slot, result.IsCertain, p.likelihood = p.key, slot, likelihood == lua.Certain, likelihood
	case isOtherSlot && !result.IsConflict && (result.OtherKey == nil || likelihood == lua.Certain):
		p.otherKey = p.appendStoredName(p.otherKey[:0], precision)
		result.OtherKey, result.IsConflict = p.otherKey, likelihood == lua.Certain
	}
	return true
}

// appendStoredName appends p.stored as a Prediction has it. The result is not nil even for an empty name.
func (p *Predictor) appendStoredName(buffer []byte, precision lua.Precision) []byte {
	if buffer == nil {
		buffer = []byte{}
	}
	buffer = append(buffer, p.stored...)
	for i := 0; precision&lua.Partial != 0 && i < len(buffer); i++ {
		if buffer[i] == lua.UnknownText {
			buffer[i] = '*'
		}
	}
	return buffer
}

// hasKnownTag reports whether the text before the first unknown part of name decides its hash tag under keyMapping.
func hasKnownTag(name []byte, keyMapping *slots.Naming) bool {
	var buffer [256]byte
	head, _, _ := bytes.Cut(name, []byte{lua.UnknownText})
	_, ok := appendKnownTag(buffer[:0], head, keyMapping)
	return ok
}

// appendKnownTag appends the hash tag that keyMapping gives every key that starts with head. ok is false if there is none.
func appendKnownTag(buffer, head []byte, keyMapping *slots.Naming) (_ []byte, ok bool) {
	extended, ok := keyMapping.AppendHeadPrefix(buffer, head)
	if !ok || len(extended) > len(buffer) {
		return extended, ok
	}
	tag, ok := slots.Tag(head)
	return append(buffer, tag...), ok
}
