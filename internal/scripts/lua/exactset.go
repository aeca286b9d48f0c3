package lua

import (
	"slices"
	"strconv"
)

// KeyTemplate describes the strings that consist of Prefix, an element of KEYS or ARGV, and Suffix.
type KeyTemplate struct {
	Prefix, Suffix string
	// Table is Key or Argument. If it is Unknown, the strings have neither an element nor Suffix.
	Table PartKind
	// Index is that of the element, from 1. It is 0 for any element.
	Index int
	// IsOpen: any text may follow.
	IsOpen bool
}

// getLiteral returns the only string of t, or nil if there are several.
func (t KeyTemplate) getLiteral() []byte {
	if t.IsOpen || t.Table != Unknown {
		return nil
	}
	return append([]byte{}, t.Prefix...)
}

// concatenateWith returns the template of t .. right.
func (t KeyTemplate) concatenateWith(right KeyTemplate) KeyTemplate {
	switch {
	case t.IsOpen:
	case len(t.Prefix)+len(t.Suffix)+len(right.Prefix) > maxLiteralBytes, t.Table != Unknown && t.Prefix == "":
		t.IsOpen = true // a leading element normally has the hash tag, so all its keys share one template
	case t.Table == Unknown:
		right.Prefix = t.Prefix + right.Prefix
		return right
	default:
		t.Suffix, t.IsOpen = t.Suffix+right.Prefix, right.IsOpen || right.Table != Unknown
	}
	return t
}

// exactSet has the values of an expression that an Interpreter can know in some run. It omits guesses and unknown values,
// so it is empty for a reply. Its slice is never modified.
type exactSet struct {
	// templates describes the strings, and the numbers as text.
	templates []KeyTemplate
	kinds     exactKinds
}

type exactKinds uint8

const (
	hasKeysTable exactKinds = 1 << iota
	hasArgvTable
	hasOtherTable
	hasFunction
	// hasOtherValue is for nil, booleans, and strings that start with unknown text. They decide conditions, but no slot.
	hasOtherValue
)

// maxTemplates is the number of templates above which an exactSet has any text.
const maxTemplates = 32

var (
	anyText    = newTemplateSet(KeyTemplate{IsOpen: true})
	otherValue = exactSet{kinds: hasOtherValue}
)

func newTemplateSet(t KeyTemplate) exactSet { return exactSet{templates: []KeyTemplate{t}} }

func (s exactSet) isEmpty() bool { return s.kinds == 0 && len(s.templates) == 0 }

func (s exactSet) unionWith(other exactSet) exactSet {
	if s.kinds |= other.kinds; len(s.templates) == 0 {
		s.templates = other.templates
		return s
	}
	for _, t := range other.templates {
		if !slices.Contains(s.templates, t) {
			s.templates = append(slices.Clip(s.templates), t)
		}
	}
	if len(s.templates) > maxTemplates || slices.Contains(s.templates, anyText.templates[0]) {
		s.templates = anyText.templates
	}
	return s
}

// concatenateWith returns the values of s .. right. If a string of s decides a hash tag before unknown text, it also
// decides the tag of each result.
func (s exactSet) concatenateWith(right exactSet) exactSet {
	if len(right.templates) == 0 {
		right = anyText
	}
	result := otherValue
	for _, head := range s.templates {
		for _, tail := range right.templates {
			result = result.unionWith(newTemplateSet(head.concatenateWith(tail)))
		}
	}
	return result
}

// exactList has the exactSet of each value of a list. If isOpen is set, any number of values from rest follow.
type exactList struct {
	items  []exactSet
	rest   exactSet
	isOpen bool
}

// getItem returns the values at the zero-based index, as Lua adjusts a list.
func (list exactList) getItem(index int) exactSet {
	switch {
	case index < len(list.items):
		return list.items[index]
	case list.isOpen:
		return list.rest
	}
	return otherValue
}

// mergeFrom returns the union of the values from the zero-based index on.
func (list exactList) mergeFrom(index int) exactSet {
	merged := list.getItem(len(list.items))
	for _, item := range list.items[min(index, len(list.items)):] {
		merged = merged.unionWith(item)
	}
	return merged
}

// describeConstant returns the exactSet of constants[index].
func (c *compiledChunk) describeConstant(index int32) exactSet {
	v := c.constants[index]
	switch integer, isInteger := v.getInteger(); {
	case isInteger:
		return newTemplateSet(KeyTemplate{Prefix: strconv.Itoa(integer)})
	case v.kind == numberValue:
		return anyText
	case v.kind == stringValue:
		return newTemplateSet(KeyTemplate{Prefix: string(c.literals[v.index:][:min(v.length, maxLiteralBytes)]), IsOpen: v.length > maxLiteralBytes})
	case v.kind == tableValue:
		return exactSet{kinds: hasKeysTable << v.index}
	case v.kind == functionValue:
		return exactSet{kinds: hasFunction}
	}
	return otherValue
}

// getConstantPosition returns the value of n if that is a positive integer constant, and otherwise 0.
func (c *compiledChunk) getConstantPosition(n node) int {
	if n.operation == opConstant {
		if position, isInteger := c.constants[n.operand].getInteger(); isInteger {
			return max(position, 0)
		}
	}
	return 0
}
