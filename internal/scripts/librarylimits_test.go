package scripts

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

func TestUnmappedLibraryNeedsOneFreeLocalAndUpvalue(t *testing.T) {
	prepareLibrary := func(localCount, upvalueCount int) error {
		var declarations, uses strings.Builder
		for i := range localCount {
			fmt.Fprintf(&declarations, "local function helper%d() end ", i)
		}
		for i := range upvalueCount {
			fmt.Fprintf(&uses, "helper%d() ", i)
		}
		_, _, err := PrepareLibrary(fmt.Sprintf("#!lua name=library\n%s redis.register_function('f', function(keys, args) %s return redis.call(args[1]) end)",
			&declarations, &uses), false)
		return err
	}
	require.NoError(t, prepareLibrary(lua.MaxLocals-1, lua.MaxUpvalues-1))
	require.ErrorContains(t, prepareLibrary(lua.MaxLocals, 0), unhookedText)
	require.ErrorContains(t, prepareLibrary(lua.MaxUpvalues, lua.MaxUpvalues), unhookedText)
}
