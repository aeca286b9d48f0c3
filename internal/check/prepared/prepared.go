// Package prepared answers how the proxy treats a call of a script or function, with the proxy's own code.
package prepared

import (
	"bytes"
	"errors"

	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

var errUsesEnvironments = errors.New("the proxy rejects getfenv and setfenv under key rules or a namespace, and in an emulated database")

// Code is a script or a library, as a proxy with one key mapping prepares it.
type Code struct {
	// Err, if set, says why the code cannot run under the key mapping, whatever the arguments.
	Err error

	keyMapping *slots.Naming
	// At most one of script and library is set.
	script  *scripts.Script
	library *scripts.Library
}

// NewCode prepares source for keyMapping, which may be nil. chunk is the analysis of source, if the caller has it.
func NewCode(source []byte, chunk *lua.Chunk, keyMapping *slots.Naming) *Code {
	c := &Code{keyMapping: keyMapping}
	if _, isLibrary := scripts.ParseLibraryName(source); isLibrary {
		_, c.library, c.Err = scripts.PrepareLibrary(string(source), keyMapping != nil)
	} else {
		c.script = scripts.Prepare(source, keyMapping)
	}
	if c.Err == nil && keyMapping != nil && bytes.Contains(source, []byte("etfenv")) {
		if chunk == nil {
			chunk, _ = lua.Analyze(source)
		}
		if chunk != nil && (chunk.UsesGlobal("getfenv") || chunk.UsesGlobal("setfenv")) {
			c.Err = errUsesEnvironments
		}
	}
	return c
}

// ListFunctions returns the names of a library's functions, except those computed at run time.
func (c *Code) ListFunctions() []string {
	if c.library == nil {
		return nil
	}
	return c.library.Functions
}

// ValidateCall returns the error text with which the proxy rejects a call before it starts, or "". A script ignores function.
func (c *Code) ValidateCall(function string, keys, argv [][]byte) string {
	switch {
	case c.script != nil:
		return c.script.ValidateCall(keys, argv)
	case c.library != nil:
		return c.library.ValidateCall(c.keyMapping, function, keys, argv)
	}
	return ""
}

// GetKeyProgram returns the program with which the proxy predicts the keys of a call, or nil. A script ignores function.
func (c *Code) GetKeyProgram(function string) *lua.KeyProgram {
	switch {
	case c.script != nil:
		return c.script.KeyProgram
	case c.library != nil:
		return c.library.GetKeyProgram(function)
	}
	return nil
}
