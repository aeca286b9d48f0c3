package placement

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/slots"
)

// parseEvidence parses text as groups of keys separated by "|".
func parseEvidence(text string) Evidence {
	var e Evidence
	for names := range strings.SplitSeq(text, "|") {
		var group Group
		for name := range strings.FieldsSeq(names) {
			group.Keys = append(group.Keys, Key{Name: name})
		}
		e.Groups, e.Keys = append(e.Groups, group), append(e.Keys, group.Keys...)
	}
	return e
}

func TestProposeRules(t *testing.T) {
	for _, c := range []struct{ seen, rules, unseen string }{
		{"product:555:stock product:555:sold", "{product:*}:*", "product:abc:stock product:abc:price"},
		{"product:5:stock:eu product:5:stock:us", "{product:*}:*", "product:6:stock:eu product:6:sold"},
		{"bull:mail:wait bull:mail:1 | bull:mail:repeat:a bull:mail:repeat:b", "{bull:*}:*", "bull:sms:wait bull:sms:77"},
		{"bull:mail:meta bull:mail:1 | bull:idle:meta | bull:odd:thing", "{bull:*}:*", "bull:sms:wait bull:sms:77"},
		{"bull:mail:wait bull:mail:1 | bull:mail:1 bull:render:2", "{bull}:*", "bull:a:1 bull:b:1"},
		{"app:bull:mail:wait app:bull:mail:1 | app:cache:1", "{app:bull:*}:*", "app:bull:sms:wait app:bull:sms:1"},
		{"shop:cart:1 shop:cart:2", "{shop:cart}:*", "shop:cart:8 shop:cart:9"},
		{"app:stats:hits app:stats:misses | app:session:9", "{app:stats}:*", "app:stats:a app:stats:b"},
		{"tenant:7:user:9:a tenant:7:user:9:b", "{tenant:*:user:*}:*", "tenant:8:user:1:a tenant:8:user:1:b"},
		{"job:1 job:1:log", "{job:*}:*", "job:2 job:2:log"},
		{"stock:555 sold:555", "sold:{*} stock:{*}", "stock:1 sold:1"},
		{"user:4:a user:4:b | user:5:a orders:5", "orders:{*} user:{*}:*", "user:6:a user:6:b orders:6"},
		{"stock:5 stock:6", "{stock}:*", "stock:1 stock:2"},
		{"cart/12/items cart/12/total", "{cart/*}/*", "cart/1/items cart/1/total"},
		{"a:1:x a:1:y | {t}:p {t}:q", "{a:*}:*", "{u}:p {u}:q"},
		{"a:1:x a:1:y | a:2:{t} a:3:{t}", "{a}:*", "a:4:{u} a:5:{u}"},
		{"queues queue:default", "", ""},
		{"\xff:a \xff:b", "", ""},
	} {
		keyMapping := ProposeRules(parseEvidence(c.seen))
		require.Equal(t, c.rules, strings.Join(keyMapping.Rules(), " "), c.seen)
		if keyMapping != nil {
			require.True(t, parseEvidence(c.unseen).IsSatisfiedBy(keyMapping), c.seen)
		}
	}
}

func TestProposedRulesNeverRejectObservedKeys(t *testing.T) {
	require.Equal(t, []string{"{a}:*"}, ProposeRules(parseEvidence("a:1:x a:1:y | a:{t}:z")).Rules())
}

func TestManyTenantsShareOneRule(t *testing.T) {
	var groups []string
	for i := range 500 {
		groups = append(groups, fmt.Sprintf("q:n%[1]d:wait q:n%[1]d:done", i))
	}
	require.Equal(t, []string{"{q:*}:*"}, ProposeRules(parseEvidence(strings.Join(groups, "|"))).Rules())
}

func TestPrefixedKeysAlwaysGetValidRules(t *testing.T) {
	word := rapid.SampledFrom([]string{"a", "b", "1", "2", "", "x-1", "{t}"})
	rapid.Check(t, func(t *rapid.T) {
		groups := []string{"p:a p:b"}
		for range rapid.IntRange(0, 5).Draw(t, "groups") {
			prefix, names := rapid.SampledFrom([]string{"q", "r"}).Draw(t, "prefix"), ""
			for range rapid.IntRange(2, 4).Draw(t, "keys") {
				names += " " + prefix + ":" + strings.Join(rapid.SliceOfN(word, 1, 4).Draw(t, "words"), ":")
			}
			groups = append(groups, names)
		}
		e := parseEvidence(strings.Join(groups, "|"))
		keyMapping := ProposeRules(e)
		require.NotNil(t, keyMapping)
		for _, group := range e.Groups {
			first, _ := group.Keys[0].ComputeTag(keyMapping)
			for _, key := range group.Keys {
				tag, err := key.ComputeTag(keyMapping)
				require.NoError(t, err)
				require.Equal(t, slots.Of(first), slots.Of(tag))
			}
		}
	})
}

func TestShardSharesAreWeightedBySampleTotal(t *testing.T) {
	// The slots of "b" and "a" are 3300 and 15495.
	samples := []Sample{{Keys: []Key{{Name: "b"}}, Total: 30}, {Keys: []Key{{Name: "a"}, {Name: "{a}x"}}, Total: 10}}
	require.Equal(t, []float64{0.75, 0, 0.25}, ComputeShardShares(samples, nil, 3))
	require.Equal(t, []float64{0, 0}, ComputeShardShares(nil, nil, 2))
}
