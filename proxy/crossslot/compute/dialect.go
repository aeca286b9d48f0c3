package compute

import (
	"fmt"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
)

// Dialect is the behaviour in which servers differ. Its zero value is that of Redis 7.0.
type Dialect struct {
	hasShortDoubles    bool // doubles are printed with Grisu2 instead of 17 digits
	rejectsHexFloats   bool
	hasAggregateCount  bool
	hasExtendedBitOp   bool // BITOP has DIFF, DIFF1, ANDOR and ONE
	hasSetMemberExpiry bool // SUNIONSTORE, SINTERSTORE and SDIFFSTORE copy the expiry times of members
	// hasStrictSortWeights: SORT rejects a weight that is empty or begins with a space.
	hasStrictSortWeights bool
	// HasTaggedSortPatterns: a cluster node accepts the BY and GET patterns of SORT that have the key's hash tag.
	HasTaggedSortPatterns bool
}

// ParseDialect returns the dialect of the server that gave helloReply.
func ParseDialect(helloReply []byte) Dialect {
	var major, minor int
	_, _ = fmt.Sscanf(resp.FieldText(helloReply, "version"), "%d.%d", &major, &minor) // an invalid version is the oldest
	isAtLeast := func(version ...int) bool { return slices.Compare([]int{major, minor}, version) >= 0 }
	isValkey := resp.FieldText(helloReply, "server") == "valkey"
	return Dialect{
		hasShortDoubles:   isAtLeast(7, 2),
		rejectsHexFloats:  isValkey && isAtLeast(9, 1),
		hasAggregateCount: !isValkey && isAtLeast(8, 8),
		hasExtendedBitOp:  !isValkey && isAtLeast(8, 2),

		hasSetMemberExpiry:    !isValkey && isAtLeast(8, 12),
		hasStrictSortWeights:  !isValkey && isAtLeast(8) || isAtLeast(9, 1),
		HasTaggedSortPatterns: isAtLeast(7, 4),
	}
}
