package memory

import (
	"context"
	"fmt"
)

const (
	// analysisFactor is roughly the memory that the analysis of Lua code takes for each byte of the code.
	analysisFactor = 200
	// maxConcurrentAnalyses bounds the analyses of small code, which compete with the workers for the CPU.
	maxConcurrentAnalyses = 4
)

// RunAnalysis calls analyze, which analyzes sourceSize bytes of Lua code, once that fits into analysisLevel or
// no other analysis is running. It blocks, and may be called from any goroutine.
func (b *Budget) RunAnalysis(sourceSize int, analyze func()) {
	capacity := b.getLevel(analysisLevel)
	weight := min(max(int64(sourceSize)*analysisFactor, capacity/maxConcurrentAnalyses), capacity)
	_ = b.analyses.Acquire(context.Background(), weight) // it fails only if the context ends
	defer b.analyses.Release(weight)
	analyze()
}

// The limit divided by these is the size of the largest script and library. A library is analyzed whole, by the worker
// and by the control plane, whereas a large script is only copied and tokenized.
const scriptsPerLimit, librariesPerLimit = 16, 224

// GetMaxScriptSize returns the size of the largest script body that can be analyzed within the limit.
func (b *Budget) GetMaxScriptSize() int { return int(b.limit / scriptsPerLimit) }

// CheckCodeSize returns an error text if the command name has a script or library among its args that is too large
// to be analyzed within the limit, or "".
func (b *Budget) CheckCodeSize(name string, args [][]byte) (errorText string) {
	code, maxSize := args[len(args)-1], int64(b.GetMaxScriptSize())
	switch name {
	case "eval", "eval_ro":
		code = args[1]
	case "function|load":
		maxSize = int64(b.GetMaxLibrarySize())
	case "function|restore":
		code, maxSize = args[2], int64(b.GetMaxPayloadSize())
	case "script|load":
	default:
		return ""
	}
	if int64(len(code)) <= maxSize {
		return ""
	}
	return fmt.Sprintf("ERR not run: the code has %d bytes, and the proxy's --max-memory allows %d", len(code), maxSize)
}
