package scripts

import "github.com/slotwise/slotwise/internal/scripts/lua"

// functionOverhead is the memory, in bytes, of a function's entry in a map.
const functionOverhead = 96

type sized interface{ estimateBytes() int }

// functionMap has a value for each function of a library, by lower-case name. The empty name stands for any other function.
// Functions can share a value.
type functionMap[T sized] map[string]*T

// mapFunctions returns the result of build for the calls that each function of the library chunk can reach.
func mapFunctions[T sized](chunk *lua.Chunk, build func(calls []lua.Call) T) functionMap[T] {
	libraryValue := new(build(chunk.Calls))
	buildValue := func(calls []lua.Call, ok bool) *T {
		if !ok {
			return libraryValue
		}
		return new(build(calls))
	}
	values := functionMap[T]{"": buildValue(chunk.CollectUnnamedFunctionCalls())}
	for i, function := range chunk.Functions {
		if function = string(AppendLowerCase(nil, function)); values[function] != nil {
			values[function] = libraryValue // only one of the two registrations can have run
		} else {
			values[function] = buildValue(chunk.CollectFunctionCalls(i))
		}
	}
	return values
}

// getValue returns the value for function, whose name is case-insensitive. It is zero if m is nil.
func (m functionMap[T]) getValue(function string) (value T) {
	if m == nil {
		return value
	}
	if found := m[string(AppendLowerCase(make([]byte, 0, 128), function))]; found != nil {
		return *found
	}
	return *m[""]
}

func (m functionMap[T]) estimateBytes() (size int) {
	isCounted := map[*T]bool{}
	for function, value := range m {
		if size += len(function) + functionOverhead; !isCounted[value] {
			isCounted[value] = true
			size += (*value).estimateBytes()
		}
	}
	return size
}
