package lint

import (
	"strings"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scripts/lua"
	"github.com/slotwise/slotwise/slots"
)

// flagFindings holds the finding for each script or function flag that affects execution on a cluster.
var flagFindings = map[string]finding.Finding{
	"no-cluster": {Level: finding.Breaks, Message: "a cluster refuses to run code with the flag no-cluster; remove the flag"},
	"allow-cross-slot-keys": {Level: finding.Unknown,
		Message: "the flag allow-cross-slot-keys reaches only the slots of one node; check that the code does not rely on it"},
}

// FindFlags returns the level, line and message for each such flag on the "#!" line of code or in a library's tables.
func FindFlags(code []byte) (flags []finding.Finding) {
	addFlag := func(line int, name string) {
		if flag, isRelevant := flagFindings[strings.ToLower(name)]; isRelevant {
			flag.Line = line
			flags = append(flags, flag)
		}
	}
	if _, isLibrary := scripts.ParseLibraryName(code); isLibrary {
		// Function flags are list items, whether they are passed inline or through a variable.
		lua.VisitListStrings(code, addFlag)
	}
	for _, word := range scripts.SplitShebang(code) {
		if list, ok := strings.CutPrefix(string(word), "flags="); ok {
			for name := range strings.SplitSeq(list, ",") {
				addFlag(1, name)
			}
		}
	}
	return flags
}

// AdjustFlagLevel returns the level of a finding of kind under keyMapping. In a namespace, no script crosses slots, so
// allow-cross-slot-keys has no effect.
func AdjustFlagLevel(kind finding.Kind, level finding.Level, keyMapping *slots.Naming) finding.Level {
	if kind == finding.Flag && level == finding.Unknown && keyMapping.Namespace() != "" {
		return finding.Fixed
	}
	return level
}
