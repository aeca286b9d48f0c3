package functions

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/recordstore"
)

// A proxy loads its marker again after a flush, usually before the next pass.
func TestMarkerDoesNotPreventCopyToFlushedNode(t *testing.T) {
	s := parseSnapshot("flushes=1 loads=1 | L | L")
	for _, p := range s {
		p.libraries[recordstore.NamespaceMarkerPrefix+"61"] = library{digest: "marker"}
	}
	history := newLibraryHistory()
	history.addSnapshot(s)
	require.Equal(t, "L>a", formatCopies(history.planCopies(s)))
}
