package placement

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

func TestRulesWithDifferentSeparatorsDoNotShadowEachOther(t *testing.T) {
	e := parseEvidence("app_db_queues:mail app_db_queues:mail:notify | app_db_cache:a app_db_cache:b | app_db_report app_db_summary")
	require.Equal(t, []string{"{app_*}_*"}, ProposeRules(e).Rules())
}

func TestNumberedNamesGetARuleOfTheirOwn(t *testing.T) {
	e := parseEvidence("app_db_queues:mail app_db_queues:mail:notify | app_db_report1 app_db_report2")
	require.Equal(t, []string{"{app_db_queues:*}:*", "{app_db_report}*"}, ProposeRules(e).Rules())
}

// colocatesGroups reports whether rules accept every key of groups, and store those of each group with one hash tag.
func colocatesGroups(t *rapid.T, rules []string, groups []Group) bool {
	keyMapping, err := slots.NewRules(rules)
	require.NoError(t, err)
	for _, group := range groups {
		tags := map[string]bool{}
		for _, key := range group.Keys {
			stored, err := keyMapping.AppendPrefix(nil, []byte(key.Name), 0)
			if err != nil {
				return false
			}
			stored = append(stored, key.Name...)
			if tag, hasTag := slots.Tag(stored); hasTag {
				stored = tag
			}
			tags[string(stored)] = true
		}
		if len(tags) > 1 {
			return false
		}
	}
	return true
}

func TestProposedRulesAreSufficientAndEachIsNecessary(t *testing.T) {
	prefix := rapid.SampledFrom([]string{"app", "app_db", "app_db_queues", "app:db", "shop", "shop:7", "shop/cart", "{t}"})
	suffix := rapid.StringMatching(`([:_/-](a|b|mail|1|22|\{t\})){0,3}`)
	proposalCount := 0
	rapid.Check(t, func(t *rapid.T) {
		for range 20 {
			var groups []string
			for range rapid.IntRange(1, 5).Draw(t, "groupCount") {
				start := prefix.Draw(t, "prefix") + suffix.Draw(t, "commonSuffix")
				groups = append(groups, start+strings.Join(rapid.SliceOfN(suffix, 1, 3).Draw(t, "suffixes"), " "+start))
			}
			e := parseEvidence(strings.Join(groups, "|"))
			rules := ProposeRules(e).Rules()
			if rules == nil {
				continue
			}
			proposalCount++
			require.True(t, colocatesGroups(t, rules, e.Groups), "%q for %q", rules, groups)
			for i, rule := range rules {
				require.False(t, colocatesGroups(t, slices.Delete(slices.Clone(rules), i, i+1), e.Groups),
					"%s is redundant in %q for %q", rule, rules, groups)
			}
		}
	})
	require.Positive(t, proposalCount)
}
