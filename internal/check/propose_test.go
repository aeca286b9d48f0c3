package check

import (
	"bytes"
	"cmp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/slotwise/slotwise/internal/check/finding"
	"github.com/slotwise/slotwise/internal/check/monitor"
	"github.com/slotwise/slotwise/internal/check/traffic"
	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/slots"
)

// observeTraffic returns the observation of one client's commands, which are separated by semicolons.
// Those of its scripts begin with "lua".
func observeTraffic(script string, mode commands.CrossSlotMode) *observation {
	observer, database := traffic.NewObserver(commands.Builtin()), 0
	observer.Mode = mode
	for command := range strings.SplitSeq(script, ";") {
		args := bytes.Fields([]byte(command))
		if string(args[0]) == "select" {
			database, _ = strconv.Atoi(string(args[1]))
		}
		client := "client"
		if string(args[0]) == monitor.ScriptClient {
			client, args = monitor.ScriptClient, args[1:]
		}
		observer.ObserveLine(&monitor.Line{Client: client, Database: database, Args: args})
	}
	return &observation{table: commands.Builtin(), record: observer.Finish()}
}

func TestProposalKeepsTheMostDataSharded(t *testing.T) {
	const transaction, script = "multi; set job:1 x; lpush queue x; exec", "eval return 2 cart:1:items cart:1:total"
	rules, _ := slots.NewRules([]string{"{cart}:*"})
	for _, test := range []struct {
		traffic    string
		configured settings
		// expected is empty if there is no proposal.
		expected string
	}{
		{traffic: "mget a b; sunionstore a b c; brpop a b 0; select 1; set a x; move a 2; copy a b db 3"},
		{traffic: "multi; set a x; select 1; set a x; exec"},
		{traffic: transaction, expected: "split"},
		{traffic: transaction, configured: settings{mode: commands.CrossSlotSplit}},
		{traffic: transaction, configured: settings{keyMapping: proposedNamespace}},
		{traffic: "rename a b", expected: "split"},
		{traffic: "multi; mset a x b x; exec; multi; sunion a b; exec", expected: "split"},
		{traffic: "mget a b", configured: settings{mode: commands.CrossSlotReject}, expected: "safe"},
		{traffic: "mget {a}1 {a}2", configured: settings{mode: commands.CrossSlotReject}},
		{traffic: script + "; brpop cart:1:items cart:2:items 0; select 1; get a", expected: "safe {cart:*}:*"},
		{traffic: script + "; multi; del cart:1:items cart:1:total; exec", expected: "safe {cart:*}:*"},
		{traffic: script + ";" + transaction, expected: "split {cart:*}:*"},
		{traffic: script + ";" + transaction, configured: settings{keyMapping: rules}, expected: "split {cart}:*"},
		{traffic: "watch cart:1:items; multi; incr cart:1:total; exec;" + transaction, expected: "split {cart:*}:*"},
		{traffic: "multi; rename cart:1:new cart:1:items; del queue; exec", expected: "split {cart:*}:*"},
		{traffic: "eval return 2 app_report1 app_report2; eval return 2 app_queues:a:wait app_queues:a:done;" + transaction,
			expected: "split {app_queues:*}:* {app_report}*"},
		{traffic: "multi; zinterstore result 2 a b; zrange result 0 -1; del result; exec", expected: "split"},
		{traffic: "multi; sunionstore set:1:a set:1:b; sunionstore set:1:b set:1:a; exec", expected: "safe {set:*}:*"},
		{traffic: "eval return 2 stock:1 sold:1; eval return 2 rq:job:1 rq:log:1; eval return 2 rq:job:1 rq:job:2; eval return 2 rq:job:1 rq:queues",
			expected: "safe {rq}:* sold:{*} stock:{*}"},
		{traffic: "eval return 2 shop:account:1 shop:total; mget shop:cache:1 shop:cache:2 shop:session:1",
			expected: "safe {shop}:account:* {shop}:total"},
		{traffic: "sort cart:1:items by price:*"},
		{traffic: "multi; sort cart:1:items by cart:1:price:*; exec", expected: "safe {cart:*}:*"},
		{traffic: "eval return 2 a b;" + transaction, expected: "safe app"},
		{traffic: "select 10000; get a", expected: "safe app"},
		{traffic: "multi; set a x; select 1; set a x; exec", configured: settings{keyMapping: proposedNamespace}, expected: "safe"},
	} {
		options := &Options{KeyMapping: test.configured.keyMapping, CrossSlot: test.configured.mode, Shards: 3}
		report, actual := observeTraffic(test.traffic, options.CrossSlot).buildReport(nil, options), ""
		if p := report.Proposal; p != nil {
			actual = strings.TrimSpace(p.CrossSlot + " " + cmp.Or(p.Namespace, strings.Join(p.KeyRules, " ")))
			assert.Empty(t, p.Remaining, test.traffic)
			assert.Equal(t, actual == "safe", len(p.Tradeoffs) == 0, test.traffic)
		}
		assert.Equal(t, test.expected, actual, test.traffic)
		assert.Equal(t, test.expected == "", report.Passes(true), test.traffic)
	}
}

func TestScriptsThatNoSettingServesInAnotherDatabase(t *testing.T) {
	for script, expectedKind := range map[string]finding.Kind{
		"eval return 1 a; lua move a 1":        finding.Database,
		"eval return 1 a; lua copy a a db 1":   finding.Database,
		"select 1; eval return(getfenv()) 1 a": finding.RefusedScript,
	} {
		report := observeTraffic(script, commands.CrossSlotSafe).buildReport(nil, &Options{Shards: 1})
		assert.Nil(t, report.Proposal, script)
		assert.Equal(t, 1, finding.CountLevel(report.Findings, finding.Breaks), script)
		assert.Equal(t, expectedKind, report.Findings[0].Kind, script)
	}
}
