package temporarykeys

import (
	"sync"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/slots"
)

// LeaseTableCount is the number of lease tables. Each serves one range of slots, and is stored in the middle of that
// range, in the nodes' database 0. The number is small so that DBSIZE can test each name.
const LeaseTableCount = 64

const (
	slotsPerLeaseTable = slots.Count / LeaseTableCount
	leaseTablePrefix   = recordstore.MigrationPrefix + "leases-v1:{."
)

// GetLeaseTableIndex returns the index of the lease table for the keys in slot.
func GetLeaseTableIndex(slot slots.Slot) int { return int(slot) / slotsPerLeaseTable }

// GetLeaseTableSlot returns the slot of the lease table with index.
func GetLeaseTableSlot(index int) slots.Slot {
	return slots.Slot(index*slotsPerLeaseTable + slotsPerLeaseTable/2)
}

// GetLeaseTableKey returns the name of the lease table with index. The caller must not modify it.
func GetLeaseTableKey(index int) []byte { return getLeaseTableKeys()[index] }

var getLeaseTableKeys = sync.OnceValue(func() (keys [][]byte) {
	for index := range LeaseTableCount {
		keys = append(keys, []byte(leaseTablePrefix+slots.DatabaseTag(GetLeaseTableSlot(index))+"}"))
	}
	return keys
})
