package scripts

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// variantSet has the copies of a script that differ in their wrapped bodies. Each copy refers to the set.
type variantSet struct {
	standard *Script
	// unhooked, unless nil, runs the calls to which exemption applies.
	unhooked  *Script
	exemption *hookExemption
	// publishing, unless nil, maps a PUBLISH to a channel of keyspace events, and runs the calls whose arguments name one.
	publishing *Script
}

// addVariants gives s, which is otherwise complete and whose analysis is chunk, the variants that a call can use.
func (s *Script) addVariants(chunk *lua.Chunk) {
	set, mapsEvents := variantSet{standard: s}, mayNameEventChannel(s.Original.Body)
	if exemption, kept := planHookExemption(chunk, planRuntimeChecks(chunk, true), s.keyMapping); exemption != nil {
		var body []byte
		if s.keyMapping == nil {
			body = wrapScript(s.Original, chunk, kept)
		} else if plans := planMappedCalls(chunk, &kept, mapsEvents); !s.onlyForwardsKeys {
			body = wrapWithKeyMapping(s.Original, chunk, plans, kept, s.keyMapping)
		}
		if body != nil {
			set.unhooked, set.exemption = new(*s), exemption
			if set.unhooked.Wrapped = new(newVariant(body)); s.keyMapping == nil {
				set.unhooked.context = contextPlan{}
			}
			s.sizeBytes += int64(scriptOverhead + cap(set.unhooked.Wrapped.Body) + exemption.estimateBytes())
		}
	}
	if s.keyMapping != nil && !mapsEvents && len(listEventPublishCalls(chunk)) > 0 {
		set.publishing = new(*s)
		set.publishing.wrapBody(chunk, nil, true)
		s.sizeBytes += int64(scriptOverhead + cap(set.publishing.Wrapped.Body))
	}
	for _, variant := range []*Script{set.unhooked, set.publishing} {
		if variant != nil {
			s.variants, variant.variants, variant.sizeBytes = &set, &set, s.sizeBytes
		}
	}
}

// HasVariants reports whether the result of SelectVariant depends on the call.
func (s *Script) HasVariants() bool { return s.variants != nil }

// SelectVariant returns the copy of s that must run a call with keys and argv. s may be the result for another call.
// needsSlotCheck is false if no node has Valkey's cross-slot bug. It does not allocate.
func (s *Script) SelectVariant(keys, argv [][]byte, needsSlotCheck bool) *Script {
	isEventChannel := func(argument []byte) bool {
		return bytes.HasPrefix(argument, []byte("__")) && mayNameEventChannel(argument)
	}
	switch set := s.variants; {
	case set == nil:
		return s
	case set.publishing != nil && (slices.ContainsFunc(keys, isEventChannel) || slices.ContainsFunc(argv, isEventChannel)):
		return set.publishing
	case set.unhooked != nil && set.exemption.appliesTo(invocation{keys: keys, argv: argv}, needsSlotCheck):
		return set.unhooked
	default:
		return set.standard
	}
}
