package traffic

import (
	"bytes"
	"strings"

	"github.com/slotwise/slotwise/internal/check/prepared"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/slots"
)

const (
	// maxMonitoredSourceBytes limits the memory, and so the time, that the analysis of scripts seen in traffic takes.
	maxMonitoredSourceBytes = 16 << 20
	// A source takes about sourceOverheadBytes, and sourceSizeFactor times its length.
	sourceOverheadBytes, sourceSizeFactor = 4 << 10, 8
)

// sourceCode is a script or library that monitored calls may run.
type sourceCode struct {
	text     []byte
	table    *commands.Table
	unmapped *prepared.Code
	// mapped is the code under keyMapping, which is the latest one that prepareFor got.
	mapped     *prepared.Code
	keyMapping *slots.Naming
}

// prepareFor returns the code as a proxy with keyMapping prepares it.
func (s *sourceCode) prepareFor(keyMapping *slots.Naming) *prepared.Code {
	if keyMapping == nil {
		if s.unmapped == nil {
			s.unmapped = prepared.NewCode(s.text, nil, nil)
		}
		return s.unmapped
	}
	if keyMapping != s.keyMapping {
		s.mapped, s.keyMapping = prepared.NewCode(s.text, nil, keyMapping), keyMapping
	}
	return s.mapped
}

// sourceIndex finds the code of a call by its SHA or function name, in lower case.
type sourceIndex struct {
	table             *commands.Table
	bySHA, byFunction map[string]*sourceCode
	// monitoredBytes is the memory of the scripts that were seen in traffic.
	monitoredBytes int
}

func newSourceIndex(table *commands.Table) *sourceIndex {
	return &sourceIndex{table: table, bySHA: map[string]*sourceCode{}, byFunction: map[string]*sourceCode{}}
}

// AddSource makes text, a script or library that was loaded before monitoring, known to o. Clients may call a script by
// any of shas.
func (o *Observer) AddSource(text []byte, shas ...string) {
	source := &sourceCode{text: text, table: o.table}
	if _, isLibrary := scripts.ParseLibraryName(text); !isLibrary {
		for _, sha := range shas {
			o.sources.bySHA[sha] = source
		}
		return
	}
	for _, function := range source.prepareFor(nil).ListFunctions() {
		o.sources.byFunction[strings.ToLower(function)] = source
	}
}

// addMonitoredScript returns the script with sha, and indexes a copy of body if it is new. It returns nil if x is full.
func (x *sourceIndex) addMonitoredScript(sha string, body []byte) *sourceCode {
	if size := sourceOverheadBytes + sourceSizeFactor*len(body); x.bySHA[sha] == nil && x.monitoredBytes+size <= maxMonitoredSourceBytes {
		x.bySHA[sha] = &sourceCode{text: bytes.Clone(body), table: x.table}
		x.monitoredBytes += size
	}
	return x.bySHA[sha]
}
