package chaos

import (
	"flag"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/slots"
	"github.com/slotwise/slotwise/test/harness"
)

var mappingFlag = flag.String("naming", "", "plain, namespace or rules; empty runs all three key mappings")

// keyMapping is a proxy configuration that determines the stored names of keys.
type keyMapping struct {
	name   string
	flags  []string
	mapper *slots.Naming
	// keyFormat takes a round and a random number. With a rule or a namespace it has no hash tag, so only the key
	// mapping puts a list and its second key in one slot.
	keyFormat string
}

// selectKeyMappings returns the key mappings that -naming selects, with the plain one first.
func selectKeyMappings(t *testing.T) []keyMapping {
	const namespace, rule = "chaos", "{chaos:*:*}:*"
	namespaceMapper, err := slots.NewNamespace(namespace)
	require.NoError(t, err)
	ruleMapper, err := slots.NewRules([]string{rule})
	require.NoError(t, err)
	mappings := slices.DeleteFunc([]keyMapping{
		{"plain", nil, nil, "chaos:%d:{%x}"},
		{"namespace", []string{"--namespace", namespace}, namespaceMapper, "chaos:%d:%x"},
		{"rules", []string{"--key-rule", rule}, ruleMapper, "chaos:%d:%x:list"},
	}, func(mapping keyMapping) bool { return *mappingFlag != "" && *mappingFlag != mapping.name })
	require.NotEmpty(t, mappings, "-naming must be plain, namespace or rules")
	return mappings
}

// getStoredSlot returns the slot in which the proxies store a client's key. The suite uses it only to inject faults
// into slots that have traffic.
func (s *suite) getStoredSlot(key string) slots.Slot {
	prefix, err := s.mapping.mapper.AppendPrefix(nil, []byte(key), 0)
	require.NoError(s.t, err)
	return harness.SlotOf(string(prefix) + key)
}
