package commands

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyUnreportedKeysAreHidden(t *testing.T) {
	for _, reported := range [][]KeySpec{nil, {firstKey}, mergeKeys} {
		table := newTable([]Command{{Name: "CMS.MERGE", Arity: -1, Flags: Module | Write, specs: reported}})
		for _, table := range []*Table{table, table.WithProxyCommands(map[string]int{"example": 1})} {
			merge := table.LookupName("cms.merge")
			keys, _ := merge.Keys(toArgs("CMS.MERGE", "total", "2", "a", "b", "WEIGHTS", "1", "2"), nil)
			assert.Equal(t, []int{1, 3, 4}, keys)
			assert.Equal(t, len(reported) < 2, merge.Has(HiddenKeys))
		}
	}
}

func TestOldTimeSeriesModuleCannotGather(t *testing.T) {
	for _, reported := range [][]KeySpec{nil, {firstKey}} {
		table := newTable([]Command{{Name: "ts.queryindex", Arity: -1, specs: reported}, {Name: "ts.mrange", Arity: -1}})
		assert.Equal(t, Cluster, table.LookupName("ts.mrange").Class)
		assert.Equal(t, reported != nil, table.LookupName("ts.mrange").Has(SingleShard))
	}
}
