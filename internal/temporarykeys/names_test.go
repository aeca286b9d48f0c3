package temporarykeys

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/slots"
)

func TestSlotKeyIsReservedAndInTheSlotOfItsClientKey(t *testing.T) {
	for _, storedKey := range []string{"a", "", "x{tag}y", "{}a", "{shop:2}a"} {
		slot := slots.Of([]byte(storedKey))
		for _, name := range [][]byte{FormatSlotKey([]byte(storedKey), "{7}"), FormatIndexKey(slot)} {
			assert.Equal(t, slot, slots.Of(name), "%s", name)
			assert.True(t, recordstore.IsReserved(name) && IsTemporary(name), "%s", name)
		}
	}
	assert.False(t, IsTemporary([]byte(recordstore.ScriptStoreKey)))
}

func TestLeaseTableIsStoredInItsOwnRange(t *testing.T) {
	for index := range LeaseTableCount {
		key := GetLeaseTableKey(index)
		assert.Equal(t, GetLeaseTableSlot(index), slots.Of(key))
		assert.Equal(t, index, GetLeaseTableIndex(slots.Of(key)))
		assert.True(t, IsTemporary(key))
	}
}
