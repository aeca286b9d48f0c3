package keymap

import (
	"bytes"
	"slices"

	"github.com/slotwise/slotwise/internal/markers"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/scriptcall"
)

// RestoreFunctionList returns a FUNCTION LIST reply with the libraries as they were loaded, without wrapper functions
// and the markers of namespaces and databases. A proxy with no key mapping needs that too, since libraries are global to the cluster.
func RestoreFunctionList(list []byte) []byte {
	libraries := slices.DeleteFunc(resp.Elements(list), isMarker)
	for i, library := range libraries {
		library = resp.ReplaceField(library, "functions", func(functions []byte) []byte {
			return resp.Array(slices.DeleteFunc(resp.Elements(functions), isWrapperFunction)...)
		})
		libraries[i] = resp.ReplaceField(library, "library_code", func(stored []byte) []byte {
			code, _ := scripts.UnwrapLibrary(string(resp.Text(stored)))
			return resp.Bulk(code)
		})
	}
	return resp.Array(libraries...)
}

// isMarker takes the description of a library in FUNCTION LIST.
func isMarker(library []byte) bool {
	return markers.IsMarkerName(resp.FieldText(library, "library_name"))
}

// countWrapperFunctions returns the number of wrapper functions in a node's FUNCTION LIST reply.
func countWrapperFunctions(list []byte) (count int64) {
	for _, library := range resp.Elements(list) {
		for _, function := range resp.Elements(resp.Field(library, "functions")) {
			if isWrapperFunction(function) {
				count++
			}
		}
	}
	return count
}

// isWrapperFunction takes the description of a function in FUNCTION LIST or FUNCTION STATS.
func isWrapperFunction(function []byte) bool {
	return bytes.HasPrefix(resp.Text(resp.Field(function, "name")), []byte(scripts.WrapperFunctionPrefix))
}

// RestoreFunctionStats returns a FUNCTION STATS reply as it would be without the wrapper functions and markers in list,
// a node's FUNCTION LIST reply.
func (m *Mapper) RestoreFunctionStats(stats, list []byte) []byte {
	subtractCount := func(engine []byte, field string, hiddenCount int64) []byte {
		return resp.ReplaceField(engine, field, func(count []byte) []byte { return resp.Integer(max(resp.Int(count)-hiddenCount, 0)) })
	}
	markerCount := int64(len(markers.Namespace.ParseList(list)) + len(markers.Database.ParseList(list)))
	stats = resp.ReplaceField(stats, "engines", func(engines []byte) []byte {
		return resp.ReplaceField(engines, "LUA", func(engine []byte) []byte {
			return subtractCount(subtractCount(engine, "libraries_count", markerCount), "functions_count", markerCount+countWrapperFunctions(list))
		})
	})
	return resp.ReplaceField(stats, "running_script", func(running []byte) []byte {
		if resp.IsNull(running) || !isWrapperFunction(running) {
			return running
		}
		return resp.ReplaceField(resp.ReplaceField(running, "name", trimWrapperPrefix), "command", m.restoreCall)
	})
}

// GetClientFunctionName returns the name that the client sent in an FCALL that was mapped to storedName.
func (m *Mapper) GetClientFunctionName(storedName []byte) []byte {
	if m.RenamesKeys() || bytes.HasPrefix(storedName, []byte(scripts.ContextFunctionPrefix)) || scripts.IsDatabaseFunction(storedName) {
		return scripts.TrimWrapperPrefix(storedName)
	}
	return storedName
}

func trimWrapperPrefix(name []byte) []byte {
	return resp.AppendBulk(nil, scripts.TrimWrapperPrefix(resp.Text(name)))
}

// restoreCall is the inverse of MapCommand, for the FCALL of a wrapper function.
func (m *Mapper) restoreCall(call []byte) []byte {
	const first = scriptcall.FirstKeyIndex
	args := resp.Elements(call)
	if last := len(args) - 1; last >= first && bytes.HasPrefix(resp.Text(args[1]), []byte(scripts.ContextFunctionPrefix)) {
		isMapped := scripts.IsMappedContext(resp.Text(args[last]))
		if args = args[:last]; !isMapped {
			args[1] = trimWrapperPrefix(args[1])
			return resp.Array(args...)
		}
	}
	if last := len(args) - 1; last > first && scripts.IsDatabaseFunction(resp.Text(args[1])) && scripts.IsMappedContext(resp.Text(args[last])) {
		args = args[:last]
	}
	storedCount, _ := resp.ParseInt(resp.Text(args[2]))
	if int(storedCount) >= len(args)-first {
		return call // a client has called the wrapper function directly
	}
	keyCount := max(int(storedCount)-1, 0)
	args[1], args[2] = trimWrapperPrefix(args[1]), resp.AppendBulkInt(nil, keyCount)
	for i := first; i < first+keyCount; i++ {
		args[i] = resp.AppendBulk(nil, m.GetClientName(resp.Text(args[i])))
	}
	return resp.Array(slices.Concat(args[:first+keyCount], args[first+storedCount:len(args)-1])...)
}
