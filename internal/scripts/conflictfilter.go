package scripts

import (
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// MayConflict reports whether PredictCall can find a conflict for a call of program whose declared keys are all in slot. It
// only fills in the program's templates, so it spares most such calls an evaluation. keys are client names.
func (p *Predictor) MayConflict(program *lua.KeyProgram, keys, argv [][]byte, slot slots.Slot) bool {
	if p.KeyMapping.Namespace() != "" {
		return false
	}
	for i := range program.CertainKeys {
		template, elements := &program.CertainKeys[i], argv
		if template.Table == lua.Key {
			elements = keys
		}
		if template.Index > len(elements) || template.Table == lua.Unknown {
			elements = nil
		} else if template.Index > 0 {
			elements = elements[template.Index-1:][:1]
		}
		// Unknown text in place of a missing element leaves a key in the slot that the prefix decides.
		if len(elements) == 0 && (template.Table == lua.Unknown || template.Prefix != "") && !p.isInSlot(template, nil, slot) {
			return true
		}
		for _, element := range elements {
			if !p.isInSlot(template, element, slot) {
				return true
			}
		}
	}
	return false
}

// isInSlot reports whether all keys that template describes with element are in slot.
func (p *Predictor) isInSlot(template *lua.KeyTemplate, element []byte, slot slots.Slot) bool {
	const maxElementBytes = 1 << 10
	name := element
	switch {
	case len(element) > maxElementBytes:
		return false
	case template.Prefix != "": // otherwise it has no suffix either
		p.otherKey = append(append(append(p.otherKey[:0], template.Prefix...), element...), template.Suffix...)
		name = p.otherKey
	case template.Table == lua.Key && p.KeyMapping == nil:
		_, hasTag := slots.Tag(element)
		return hasTag
	}
	hasTag, err := true, error(nil)
	if template.IsOpen {
		p.stored, hasTag = appendKnownTag(p.stored[:0], name, p.KeyMapping)
	} else if p.stored, err = p.KeyMapping.AppendPrefix(p.stored[:0], name, 0); len(p.stored) == 0 {
		return err == nil && slots.Of(name) == slot
	}
	return hasTag && slots.Of(p.stored) == slot
}
