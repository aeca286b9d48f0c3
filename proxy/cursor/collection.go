package cursor

import (
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/resp"
)

// DefaultCount is the COUNT of a scan that gives none.
const DefaultCount = 10

const (
	cursorIndex = 2

	restartLimitText = "ERR the scan has restarted too often to end: its keys keep changing nodes, or its calls go to different proxies; start again from cursor 0"
)

// IsCollectionScan reports whether the command with the given lower-case name iterates over the members of one key.
func IsCollectionScan(name string) bool { return name == "sscan" || name == "hscan" || name == "zscan" }

// ConvertRequest returns the frame that process must receive for a client's SSCAN, HSCAN or ZSCAN.
func (r *Registry) ConvertRequest(frame []byte, process Process) []byte {
	args, p, ok := r.locateRequest(frame, process)
	if !ok {
		return frame // the node reports the invalid cursor
	}
	args[cursorIndex] = strconv.AppendUint(nil, p.nodeCursor, 10)
	if count, isValid := parseCount(args[cursorIndex+1:]); isValid && p.getPageSize(count) > count {
		args = append(args, []byte("COUNT"), strconv.AppendInt(nil, p.getPageSize(count), 10)) // the last COUNT takes precedence
	}
	return resp.AppendArgs(nil, args)
}

// ConvertReply returns the client's reply, given that of process to the result of ConvertRequest for frame.
func (r *Registry) ConvertReply(frame []byte, process Process, reply []byte) []byte {
	nodeCursor, members, ok := ParsePage(reply)
	if !ok || nodeCursor == 0 {
		return reply
	}
	_, p, _ := r.locateRequest(frame, process)
	if p.restartCount > maxRestartCount {
		return resp.Error(restartLimitText)
	}
	p.context, p.nodeCursor = contextID(process), nodeCursor
	return FormatPage(r.issueCursor(p), members)
}

// locateRequest returns the arguments in frame, and the position from which process must go on. ok is false if the cursor is no number.
func (r *Registry) locateRequest(frame []byte, process Process) (args [][]byte, p position, ok bool) {
	var request resp.Request
	request.Index(frame)
	encoded, err := strconv.ParseUint(string(request.Args[cursorIndex]), 10, 64)
	if err != nil {
		return nil, position{}, false
	}
	if p = r.resolveCursor(encoded, false); encoded != 0 && p.context != contextID(process) {
		p = restartScan(p)
	}
	return slices.Clone(request.Args), p, true
}

// parseCount returns the COUNT in the options of a collection's scan. isValid is false if a node is going to reject them.
func parseCount(options [][]byte) (count int64, isValid bool) {
	for count = DefaultCount; len(options) > 0; options = options[1:] {
		switch name := options[0]; {
		case resp.IsKeyword(name, "novalues"):
			continue
		case len(options) == 1:
			return 0, false
		case resp.IsKeyword(name, "count"):
			if count, isValid = resp.ParseInt(options[1]); !isValid || count < 1 {
				return 0, false
			}
		}
		options = options[1:]
	}
	return count, true
}

// ParsePage returns the cursor in a node's reply to a scan, and the array that follows it. ok is false for any other reply.
func ParsePage(reply []byte) (nodeCursor uint64, elements []byte, ok bool) {
	if reply[0] != '*' {
		return 0, nil, false
	}
	count, frames := resp.Contents(reply)
	if count != 2 {
		return 0, nil, false
	}
	cursorFrame, elements := resp.Cut(frames)
	nodeCursor, err := strconv.ParseUint(string(resp.Text(cursorFrame)), 10, 64)
	return nodeCursor, elements, err == nil
}

// FormatPage returns the reply to a scan, given its cursor and the array of its elements.
func FormatPage(cursor uint64, elements []byte) []byte {
	return resp.Array(resp.Bulk(strconv.FormatUint(cursor, 10)), elements)
}
