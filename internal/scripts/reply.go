package scripts

import (
	"bytes"
	"slices"
)

// retryableCodes are the error codes with which a server rejects a command that may be retried. The wrapped variant
// adds a marker to a script's own errors that have one of these codes.
var retryableCodes = []string{
	"MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "NOSCRIPT", "NOPERM", "BUSY", "UNBLOCKED",
}

// otherServerCodes are the other error codes that a server may return without starting a script.
var otherServerCodes = []string{
	"OOM", "READONLY", "MISCONF", "NOREPLICAS", "NOAUTH", "CROSSSLOT", "REDIRECT", "EXECABORT", "DENIED",
}

// markerCode starts the marker, which continues with the original's SHA and a space. The SHA prevents a script's own
// error text from being mistaken for a marker.
const markerCode = "SLOTWISE "

func formatMarker(original Variant) string {
	return markerCode + string(original.SHA) + " "
}

// RestoreError converts reply, an error frame from the wrapped variant, to the original's error: it removes the marker
// and restores the SHA. It never modifies reply, and returns reply itself if nothing differs.
func (s *Script) RestoreError(reply []byte) []byte {
	if s.Wrapped == nil || !bytes.HasPrefix(reply, []byte("-")) {
		return reply
	}
	if text, marked := bytes.CutPrefix(reply[1:], []byte(formatMarker(s.Original))); marked {
		reply = append([]byte("-"), text...)
	}
	if bytes.Contains(reply, s.Wrapped.SHA) {
		reply = bytes.ReplaceAll(reply, s.Wrapped.SHA, s.Original.SHA)
	}
	return reply
}

// WasExecuted reports whether reply, a complete frame before RestoreError, proves that the server compiled and started s.
func (s *Script) WasExecuted(reply []byte) bool {
	if len(reply) == 0 || reply[0] == '!' || string(reply) == "+QUEUED\r\n" {
		return false
	}
	if reply[0] != '-' {
		return true
	}
	text := bytes.TrimSuffix(reply[1:], []byte("\r\n"))
	if bytes.HasPrefix(text, []byte(formatMarker(s.Original))) {
		return true
	}
	code, message, _ := bytes.Cut(text, []byte(" "))
	switch {
	case isCompileError(text):
		return false
	case hasLocation(text):
		return true
	case !s.parsed || s.Simple:
		return false
	case string(code) == "ERR":
		return len(message) > 0 && bytes.Contains(s.Original.Body, message)
	}
	return !slices.Contains(retryableCodes, string(code)) && !slices.Contains(otherServerCodes, string(code))
}

// isCompileError reports whether the error text rejects a script's code or "#!" line. Such errors quote the script, so
// they may have any suffix.
func isCompileError(text []byte) bool {
	reason, _, _ := bytes.Cut(text, []byte(":"))
	return bytes.HasPrefix(text, []byte("ERR Error compiling script")) ||
		bytes.HasPrefix(text, []byte("ERR Could not find scripting engine")) ||
		bytes.Contains(reason, []byte("shebang"))
}

// hasLocation reports whether the error text ends with the line number that servers append to a raised error.
func hasLocation(text []byte) bool {
	text, ok := bytes.CutSuffix(text, []byte("."))
	return ok && bytes.HasSuffix(bytes.TrimRight(text, "0123456789"), []byte(" on @user_script:"))
}
