package lint

import (
	"bytes"
	"cmp"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/placement"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

const declareKeyRemedy = "pass it in KEYS"

// sampleArguments show whether the proxy can evaluate keys that are computed from numbers in ARGV.
var sampleArguments = bytes.Fields([]byte("11 12 13 14 15 16 17 18 19 20 21 22"))

// route is what the source shows of the slot in which an entry point runs, under one key mapping.
type route struct {
	keyMapping *slots.Naming
	isKeyless  bool
	// prediction is the proxy's, for a keyless call with any arguments. samplePrediction is for sampleArguments.
	prediction, samplePrediction scripts.Prediction
	// requiredTag is the first hash tag that a key rule gives an undeclared key. The declared keys must have it.
	requiredTag string
	// usesUntaggedArgument and usesTaggedKey record which forms the keys of a keyless call have had so far.
	usesUntaggedArgument, usesTaggedKey bool
}

func newRoute(entry entryPoint, program *lua.KeyProgram, table *commands.Table, keyMapping *slots.Naming) *route {
	r := &route{keyMapping: keyMapping, isKeyless: entry.isKeyless}
	if entry.isKeyless {
		predictor := scripts.Predictor{Commands: table, KeyMapping: keyMapping, IsExhaustive: true}
		samplePredictor := predictor // a prediction borrows its predictor's buffers
		r.prediction, r.samplePrediction = predictor.PredictAnyCall(program, nil), samplePredictor.PredictCall(program, nil, sampleArguments)
	}
	return r
}

// checkKey adds a finding for text, a key of command on line, unless text is an element of KEYS.
func (l *linter) checkKey(line int, command string, text lua.Text) {
	if len(text) == 1 && hasSource(text, lua.Key) {
		return
	}
	kind, cause := finding.ComputedKey, "is built at run time"
	switch _, isLiteral := text.Literal(); {
	case isLiteral:
		kind, cause = finding.HardCodedKey, "is hard-coded"
	case hasSource(text, lua.Key):
		cause = "is built from a declared key"
	case hasSource(text, lua.Argument):
		kind, cause = finding.KeyFromArguments, "comes from ARGV"
	case !hasSource(text, lua.Literal):
		cause = "cannot be followed to KEYS"
	}
	level, remedy := l.route.classifyKey(text)
	if unmappedLevel, _ := l.unmappedRoute.classifyKey(text); level == finding.Harmless && unmappedLevel != finding.Harmless {
		level = finding.Fixed
	}
	l.addFinding(line, level, kind, "the key "+finding.QuoteIfNeeded(formatWithPlaceholders(text))+" of "+command+" "+cause+"; "+remedy)
}

// classifyKey returns the level of the undeclared key text, which is Harmless if it works, and the reason or remedy.
func (r *route) classifyKey(text lua.Text) (finding.Level, string) {
	if r.keyMapping.Namespace() != "" {
		return finding.Harmless, namespaceRemedy
	}
	name := formatWithPlaceholders(text)
	tag, err := placement.Key{Name: name}.ComputeTag(r.keyMapping)
	switch {
	case err != nil:
		return finding.Breaks, err.Error()
	case r.isKeyless:
		return r.classifyKeyOfKeylessCall(text, name, string(tag))
	}
	return r.classifyKeyBesideDeclared(text, name, string(tag))
}

// classifyKeyBesideDeclared is classifyKey for code with declared keys, whose names are unknown. name is text with
// placeholders, and tag is the part of its stored name that determines the slot.
func (r *route) classifyKeyBesideDeclared(text lua.Text, name, tag string) (finding.Level, string) {
	rulePrefix, _ := r.keyMapping.AppendPrefix(nil, []byte(name), 0)
	quotedTag := finding.QuoteIfNeeded("{" + tag + "}")
	// A rule is certain to apply only after a literal prefix, because a placeholder may have any value.
	switch isRenamed := len(rulePrefix) > 0 && text[0].Kind == lua.Literal; {
	case isRenamed && !isComputed(tag) && !strings.Contains(tag, keyPlaceholderStart):
		if r.requiredTag = cmp.Or(r.requiredTag, quotedTag); r.requiredTag != quotedTag {
			return finding.Unknown, "a key rule gives it the tag " + quotedTag + ", but another key has " + r.requiredTag
		}
		return finding.Harmless, "a key rule gives it the tag " + quotedTag + ", which the declared keys must have too"
	case tag != name && strings.HasPrefix(tag, keyPlaceholderStart) && strings.Index(tag, placeholderClose) == len(tag)-1:
		return finding.Unknown, "it is in the same slot only if that has no braces and matches no key rule; " + useSourceHint
	case tag != name:
		return finding.Unknown, "it works only if the declared keys have the tag " + quotedTag + "; " + useSourceHint
	case hasSource(text, lua.Key):
		return finding.Unknown, "it is in the same slot only if that has a hash tag"
	case isChosenByCaller(name, r.keyMapping):
		return finding.Unknown, "it works only if it gets the hash tag of the declared keys; " + useSourceHint
	}
	return finding.Breaks, declareKeyRemedy
}

// classifyKeyOfKeylessCall is classifyKeyBesideDeclared for code that the proxy routes by the keys that it builds.
func (r *route) classifyKeyOfKeylessCall(text lua.Text, name, tag string) (finding.Level, string) {
	p := r.prediction
	routingKey := placement.Key{Name: string(p.Key)}
	routingTag, _ := routingKey.ComputeTag(nil) // the name is already a stored name
	// Without the arguments, the prediction cannot follow a loop over ARGV.
	loopsOverArguments := slices.ContainsFunc(text, func(part lua.Part) bool { return part.Table == lua.Argument })
	r.usesUntaggedArgument = r.usesUntaggedArgument || tag == name && text[0].Kind == lua.Argument
	r.usesTaggedKey = r.usesTaggedKey || tag != name
	switch {
	case r.usesUntaggedArgument && r.usesTaggedKey && p.IsSingleSlot(): // as ARGV[1] and 'count:{' .. ARGV[1] .. '}'
		return finding.Unknown, "the keys share a slot only if the argument has no braces and matches no key rule; " + useSourceHint
	case p.Key != nil && (p.IsSingleSlot() || tag == string(routingTag) && (p.IsCertain || p.OtherKey == nil)):
		return finding.Harmless, "the proxy routes a call without keys by it"
	case p.IsConflict && isComputed(name) && r.isSlotFixedBySource(p.Key) && r.isSlotFixedBySource(p.OtherKey):
		return finding.Breaks, "the proxy rejects a call without keys, because it uses both " + routingKey.String() +
			" and " + finding.QuoteIfNeeded(string(p.OtherKey))
	case r.samplePrediction.Key == nil && p.Key == nil && !loopsOverArguments && hasSource(text, lua.Literal):
		return finding.Breaks, "the proxy cannot derive its slot from the arguments; " + declareKeyRemedy
	case loopsOverArguments, !p.IsCertain, r.samplePrediction.IsSingleSlot(), !r.isSlotFixedBySource(p.Key),
		isChosenByCaller(name, r.keyMapping) && (tag == name || strings.Contains(tag, placeholderOpen)):
		return finding.Unknown, "it works only if all the keys of a call share a slot; " + useSourceHint
	}
	return finding.Breaks, "it is not in the slot of " + routingKey.String() + ", by which the proxy routes a call without keys"
}

// isComputed reports whether name has a placeholder for text that is computed at run time.
func isComputed(name string) bool { return strings.Contains(name, unknownPlaceholder) }

// isSlotFixedBySource reports whether callers cannot choose the hash tag of storedName, a key of r.prediction.
func (r *route) isSlotFixedBySource(storedName []byte) bool {
	name, _, _ := r.keyMapping.ClientName(storedName)
	return len(name) < len(storedName) || !isChosenByCaller(string(name), r.keyMapping)
}
