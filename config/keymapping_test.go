package config

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestKeyRulesKeepTheirCommasAndOrder(t *testing.T) {
	expected := []string{"{b,c}:*", "{a:*}:*"}
	line, err := parseSettings(t, "serve --cluster a:1 --key-rule {b,c}:* --key-rule {a:*}:*", "SLOTWISE_KEY_RULE={x}*", "")
	require.NoError(t, err)
	require.Equal(t, expected, line.Serve.KeyMapping.Naming().Rules())

	line, err = parseSettings(t, "slot k", "", "workers: 2\r\nkey-rule: ['{b,c}:*', '{a:*}:*']\r\n")
	require.NoError(t, err)
	require.Equal(t, expected, line.Slot.KeyMapping.Naming().Rules())

	line, err = Parse([]string{"slot", "k"}, []string{"SLOTWISE_KEY_RULE={b,c}:*\r\n{a:*}:*\r\n"})
	require.NoError(t, err)
	require.Equal(t, expected, line.Slot.KeyMapping.Naming().Rules())
}

func TestNamespace(t *testing.T) {
	line, err := parseSettings(t, "serve --cluster a:1", "SLOTWISE_NAMESPACE=shop", "")
	require.NoError(t, err)
	require.Equal(t, "shop", line.Serve.KeyMapping.Naming().Namespace())
}

func TestRulesCommand(t *testing.T) {
	line, err := parseSettings(t, "rules remove {a,b}:* --move-keys", "SLOTWISE_CLUSTER=redis://u:p@h", "key-rule: '{x}*'\n")
	require.NoError(t, err)
	require.Equal(t, "rules remove", line.Command)
	require.Equal(t, KeyRule("{a,b}:*"), line.Rules.Remove.Rule)
	require.True(t, line.Rules.Remove.MoveKeys)
	require.Equal(t, "u", line.Rules.Remove.Cluster.User)
}

func TestInvalidKeyMappingSettings(t *testing.T) {
	for arguments, expected := range map[string]string{
		"slot k --key-rule {a}* --namespace n":   "--namespace: puts every key in one slot",
		"slot k --namespace a:b":                 "--namespace: namespace \"a:b\"",
		"slot k --namespace=":                    "--namespace: namespace \"\"",
		"slot k --key-rule a:*":                  "one pair of braces",
		"slot k --key-rule=":                     "one pair of braces",
		"slot k --key-rule {\xff}*":              "UTF-8",
		"slot k --key-rule {a}* --key-rule {a}*": "given twice",
		"rules add a:* --cluster a:1":            "one pair of braces",
		"rules list":                             "--cluster: is required",
	} {
		_, err := parseSettings(t, arguments, "", "")
		require.ErrorContains(t, err, expected, arguments)
	}
}
