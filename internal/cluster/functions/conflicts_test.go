package functions

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFindConflicts(t *testing.T) {
	for _, c := range []struct {
		name, earlier, current string
		isExpected             bool
	}{
		{"lasting difference", "L1 | L2", "L1 | L2", true},
		{"another library changes", "L1 M1 | L2 M1", "L1 M2 | L2 M2", true},
		{"one replacement in progress", "L1 | L1", "L2 | L1", false},
		{"two replacements in progress", "L2 | L1", "L3 | L2", false},
		{"new shard without slots", "L1 | L2 slotless", "L1 | L2 slotless", false},
		{"new shard without the library", "L1 | ", "L1 | ", false},
	} {
		current := parseSnapshot(c.current)
		for _, p := range current.getDistribution("L").holders {
			version := p.libraries["L"]
			version.functions = []string{"f"}
			p.libraries["L"] = version
		}
		conflicts := current.findConflicts(current.findDrift(), parseSnapshot(c.earlier))
		assert.Equal(t, c.isExpected, conflicts["f"] != nil, c.name)
	}
}
