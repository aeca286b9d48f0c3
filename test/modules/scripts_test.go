package modules_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/slotwise/slotwise/test/harness"
)

func TestLuaMapsTheKeysOfModuleCommands(t *testing.T) {
	t.Parallel()
	cluster := harness.NewCluster(t, newDataOptions(t, 0))
	cluster.MustDoOnAllNodes("ACL", "SETUSER", "restricted", "on", "nopass", "~*", "+@all", "-@connection")
	ruleProxy := startProxy(t, cluster, cluster.RegisterKeyRules("{p:*}:*")...)
	proxyByTag := map[string]*harness.Proxy{"{p:1}": ruleProxy, "{shop}": startProxy(t, cluster, "--namespace", "shop")}

	// KEYS[1] is p:1:a, ARGV[1] is JSON.MSET, and @ stands for the tag of a stored name.
	const refusal = "cannot tell which keys it uses"
	cases := []struct {
		call, expected string
		// needsGetKeys: the proxy cannot supply the key layout.
		needsGetKeys bool
	}{
		{`'JSON.MSET', KEYS[1], '$', KEYS[1], 'p:1:b', '$', 1`, "[@p:1:a $ p:1:a @p:1:b $ 1]", false},
		{`ARGV[1], 'p:1:b', '$', #ARGV`, "[@p:1:b $ 1]", false},
		{`ARGV[1]:lower(), KEYS[1], '$', KEYS[1], KEYS[1], '$', 1`, "[@p:1:a $ p:1:a @p:1:a $ 1]", true},
		{`'JSON.DEBUG', 'MEMORY', KEYS[1]`, "[MEMORY @p:1:a]", false},
		{`'JSON.MGET', KEYS[1], 'p:1:b', '$'`, "[1 2]", false},
		{`('cms.merge'):upper(), KEYS[1], 1, 'p:1:b', 'WEIGHTS', 1`, "[@p:1:a 1 @p:1:b WEIGHTS 1]", false},
		{`'TS.INFO', KEYS[1]`, "[sourceKey p:1:a keySelfName p:1:a labels @p:1:a rules [[p:1:a AVG]]]", false},
		{`('TS.MGET'):lower(), 'FILTER', 'a=1'`, refusal, false},
		{`'LATE.SECOND', KEYS[1], KEYS[1], KEYS[1]`, "[p:1:a @p:1:a p:1:a]", true},
		{`'LATE.COUNTED', 2, KEYS[1], 'p:1:b', KEYS[1]`, "[2 @p:1:a @p:1:b p:1:a]", true},
		{`'LATE.ALL', KEYS[1]`, refusal, true},
	}
	library := "#!lua name=modules\n"
	for i, c := range cases {
		library += fmt.Sprintf("redis.register_function('f%d', function(KEYS, ARGV) return redis.call(%s) end)\n", i, c.call)
	}
	ruleProxy.Dial().MustDo("FUNCTION", "LOAD", library)
	for _, proxy := range proxyByTag {
		proxy.Dial().MustDo("FUNCTION", "LOAD", "REPLACE", library)
		assert.Contains(t, proxy.Dial().Do("EVAL", "return redis.call("+cases[8].call+")", "1", "p:1:a").Text, "Unknown")
	}
	cluster.MustDoOnAllNodes("MODULE", "LOAD", buildModule(t, "late"))

	for tag, proxy := range proxyByTag {
		conn, restricted := proxy.Dial(), proxy.Dial()
		restricted.MustDo("AUTH", "restricted", "x")
		runCommand(conn, "MSET p:1:a 1 p:1:b 2")
		for i, c := range cases {
			for _, call := range [][]string{{"EVAL", "return redis.call(" + c.call + ")"}, {"FCALL", fmt.Sprint("f", i)}} {
				command, expected := slices.Concat(call, []string{"1", "p:1:a", "JSON.MSET"}), strings.ReplaceAll(c.expected, "@", tag)
				assert.Contains(t, conn.Do(command...).String(), expected, "%s: %q", tag, command)
				if !c.needsGetKeys {
					assert.Contains(t, restricted.Do(command...).String(), expected, "%s: %q", tag, command)
				}
			}
		}
		assert.Contains(t, restricted.Do("FCALL", "f9", "1", "p:1:a").Text, "+command|getkeys")
		assert.Equal(t, "[p:1:a p:1:a]", conn.Do("EVAL", "redis.setresp(3) local info = redis.call('TS.INFO', KEYS[1]).map "+
			"return {info.sourceKey, (next(info.rules.map))}", "1", "p:1:a").String())
	}

	assert.Contains(t, ruleProxy.Dial().Do("EVAL", "return redis.pcall('JSON.MGET', KEYS[1], 'p:2:a', '$')", "1", "p:1:a").Text, "CROSSSLOT")
	// The count has the value of a key, and replacing it changes the keys that the node finds.
	assert.Equal(t, "[2 {shop}2 {shop}2 2]", proxyByTag["{shop}"].Dial().Do("EVAL", "return redis.call('LATE.COUNTED', 2, 2, '2', 2)", "0").String())
}
