package commands

import (
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/redisclient"
)

func startServer(t *testing.T, serverArgs ...string) *redis.Client {
	t.Helper()
	node, err := localcluster.StartStandalone(t.Context(), localcluster.Options{Args: serverArgs})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, node.Close()) })
	return node.Client()
}

func fetchServerTable(t *testing.T, client *redis.Client) *Table {
	t.Helper()
	table, err := FromServer(t.Context(), client)
	require.NoError(t, err)
	return table
}

func sendCommand(t *testing.T, client *redis.Client, words ...string) *redis.Cmd {
	t.Helper()
	args := make([]any, len(words))
	for i, word := range words {
		args[i] = word
	}
	return client.Do(t.Context(), args...)
}

func toArgs(words ...string) [][]byte {
	args := make([][]byte, len(words))
	for i, word := range words {
		args[i] = []byte(word)
	}
	return args
}

func TestRESP2AndRESP3GiveTheSameTable(t *testing.T) {
	resp2 := startServer(t)
	resp3 := redis.NewClient(&redis.Options{Addr: resp2.Options().Addr, Protocol: 3})
	defer func() { assert.NoError(t, resp3.Close()) }()
	lines := func(client *redis.Client) (all []string) {
		for _, c := range fetchServerTable(t, client).All() {
			all = append(all, formatBuiltinLine(*c))
		}
		return all
	}
	assert.Equal(t, lines(resp2), lines(resp3))
}

func TestFromServerNamesTheCauseOfFailure(t *testing.T) {
	_, err := FromServer(t.Context(), startServer(t, "--rename-command", "command", ""))
	require.ErrorContains(t, err, "unknown command 'command'")
	require.True(t, redisclient.IsDenied(err), "the error must wrap the server's reply")

	beforeKeySpecs := redcon.AppendAny(nil, []any{[]any{"get", int64(2), []any{}, int64(1), int64(1), int64(1), []any{}}})
	_, err = appendEntries(nil, beforeKeySpecs)
	require.ErrorContains(t, err, "needs Redis 7.0")
}

// A new name must not change a command's class: WATCH as a Keyed command would reach a shared connection.
func TestRenamedCommandsKeepTheirClassOrAreUnknown(t *testing.T) {
	table := fetchServerTable(t, startServer(t, "--rename-command", "keys", "", "--rename-command", "watch", "observe"))
	assert.Nil(t, table.LookupName("keys"))
	assert.Nil(t, table.Lookup(toArgs("observe", "key")))
}

func TestKeylessCommandsHaveAClassRule(t *testing.T) {
	for _, table := range []*Table{Builtin(), fetchServerTable(t, startServer(t))} {
		for _, c := range table.All() {
			assert.NotContains(t, []string{reasonKeyless, reasonUnknownKeys}, c.Reason, "%s needs an entry in classRules", c.Name)
			assert.Equal(t, c.Class == Refused, c.Reason != "", c.Name)
		}
	}
}

func TestClassRulesNameExistingCommandsOnce(t *testing.T) {
	seen := map[string]bool{}
	for _, rule := range classRules {
		for name := range strings.FieldsSeq(rule.names) {
			assert.False(t, seen[name], "%s is listed twice", name)
			seen[name] = true
			assert.NotNil(t, Builtin().LookupName(strings.TrimSuffix(name, "|*")), name)
		}
	}
}

func TestModuleCommands(t *testing.T) {
	spec := func(begin string, beginDetails []any, find string, findDetails []any) []any {
		return []any{
			"begin_search", []any{"type", begin, "spec", beginDetails},
			"find_keys", []any{"type", find, "spec", findDetails},
		}
	}
	atOne := []any{"index", int64(1)}
	unknown := spec("unknown", nil, "unknown", nil)
	single := spec("index", atOne, "range", []any{"lastkey", int64(0), "keystep", int64(1)})
	stepless := spec("index", atOne, "range", []any{"lastkey", int64(-1), "keystep", int64(0)})
	counted := spec("index", atOne, "keynum", []any{"firstkey", int64(1), "keystep", int64(1)})
	fromEnd := spec("keyword", []any{"keyword", "X", "startfrom", int64(-2)}, "range", []any{"keystep", int64(1)})

	for name, test := range map[string]struct {
		flag    string
		legacy  [3]int64
		specs   []any
		class   Class
		partial bool
		keys    []int
	}{
		"key spec":          {specs: []any{single}, class: Keyed, keys: []int{1}},
		"blocking":          {flag: "blocking", specs: []any{single}, class: Blocking, keys: []int{1}},
		"keyless":           {class: Refused},
		"keyless, blocking": {flag: "blocking", class: Refused},
		"legacy only":       {legacy: [3]int64{1, -1, 3}, class: Keyed, keys: []int{1, 4}},
		"unknown, legacy":   {legacy: [3]int64{2, 3, 1}, specs: []any{unknown}, class: Keyed, partial: true, keys: []int{2, 3}},
		"overlapping":       {legacy: [3]int64{1, 2, 1}, specs: []any{single, unknown}, class: Keyed, partial: true, keys: []int{1, 2}},
		"unknown only":      {specs: []any{unknown}, class: Refused, partial: true},
		"no step":           {specs: []any{stepless}, class: Refused, partial: true},
		"own key finder":    {flag: "movablekeys", specs: []any{single}, class: Keyed, partial: true, keys: []int{1}},
		"bad count":         {flag: "movablekeys", specs: []any{counted}, class: Keyed},
		"backward keyword":  {flag: "movablekeys", specs: []any{fromEnd}, class: Keyed, keys: []int{4}},
	} {
		t.Run(name, func(t *testing.T) {
			entry := []any{
				"Mod.Do", int64(-1), []any{"module", test.flag},
				test.legacy[0], test.legacy[1], test.legacy[2], nil, nil, test.specs, nil,
			}
			reported, err := appendEntries(nil, redcon.AppendAny(nil, []any{entry}))
			require.NoError(t, err)
			args := toArgs("MOD.DO", "x", "a", "x", "b")
			c := newTable(reported).Lookup(args)
			require.NotNil(t, c)
			assert.Equal(t, test.class, c.Class)
			assert.Equal(t, test.partial, c.Has(PartialKeys))
			assert.Zero(t, c.SingleKey(), "the arity allows a call without the key")

			keys, ok := c.Keys(args, nil)
			assert.True(t, ok)
			assert.Equal(t, test.keys, keys)
			keys, ok = c.Keys(args[:1], nil)
			assert.True(t, ok)
			assert.Empty(t, keys)
		})
	}
}
