package pipeline_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/slotwise/slotwise/test/harness"
)

// These scenarios make the proxy's guard observable if it is not hidden: a node
// treats MULTI and EXISTS specially over maxmemory, in ACLs and in keyspace events.

const guardGroup = 1

// mixedKeyNames are all the keys of a mixed pipeline. The last never exists.
var mixedKeyNames = []string{"a", "b", "c", "absent"}

func loadMixedScripts(conn *harness.Conn) {
	for _, code := range []script{appendScript, rewriteScript, rewriteScript.withPadding(), readScript, deleteScript} {
		code.loadForForms(conn, callForms...)
	}
}

// makeMixedBlocks returns scripts, multi-key commands, transactions and plain
// commands on one slot, whose replies depend on their order. A block is a
// sequence that can start a pipeline. Key names begin with prefix.
func makeMixedBlocks(server *target, prefix, form string) [][][]string {
	var keys []string
	for _, name := range mixedKeyNames {
		keys = append(keys, server.makeKey(guardGroup, prefix+name))
	}
	a, b, c, absent := keys[0], keys[1], keys[2], keys[3]
	return [][][]string{
		{rewriteScript.makeCall(form, 1, a, "1"), {"GET", a}, {"APPEND", a, "2"}, {"GET", absent}},
		{{"MGET", a, b, absent}, {"SET", b, "3"}, {"STRLEN", b}},
		{readScript.makeCall(form, 2, a, absent), {"DEL", c}, {"GET", c}},
		{{"MULTI"}, {"APPEND", a, "4"}, rewriteScript.makeCall(form, 1, b, "5"), {"EXEC"}, {"GET", b}},
		{{"MSET", b, "6", c, "7"}, {"INCR", c}, {"LPUSH", c, "wrong type"}, {"SET", c, "wrong", "syntax"}},
		{appendScript.makeCall(form, 1, a, "8"), rewriteScript.withPadding().makeCall(form, 1, a, "9"), {"EXPIRE", a, "600"}},
		{{"MULTI"}, {"GET", a}, {"DEL", c}, {"EXEC"}, {"APPEND", c, "10"}},
		{{"APPEND", b, "11"}, deleteScript.makeCall(form, 1, b), {"EXISTS", b, absent}, {"APPEND", b, "12"}},
		{{"DEL", b, absent}, {"GET", b}, {"MGET", a, b, c}},
	}
}

func makeMixedPipeline(server *target, form string) [][]string {
	return slices.Concat(makeMixedBlocks(server, "", form)...)
}

func populateMixedKeys(conn *harness.Conn, server *target, prefix string) {
	for _, name := range mixedKeyNames[:3] {
		conn.MustDo("SET", server.makeKey(guardGroup, prefix+name), "0")
	}
}

func checkRepliesOverMaxmemory(t *testing.T, server *target) {
	for _, form := range callForms {
		t.Run(form, func(t *testing.T) {
			server.compareWithOracle(t, func(server *target) []string {
				conn, commands := server.dialClient(t), makeMixedPipeline(server, form)
				loadMixedScripts(conn)
				populateMixedKeys(conn, server, "")
				server.setConfig(t, "maxmemory-policy", "noeviction")
				server.setConfig(t, "maxmemory", "1")
				return formatTranscript(commands, maskAbortedTransactions(commands, conn.Pipeline(commands...)))
			})
		})
	}
}

// maskAbortedTransactions removes a documented difference: the proxy queues a
// transaction itself, so a node's error is reported by EXECABORT and not at queue time.
func maskAbortedTransactions(commands [][]string, replies []harness.Reply) []harness.Reply {
	multiIndex := 0
	for i, command := range commands {
		if command[0] == "MULTI" {
			multiIndex = i
		} else if command[0] == "EXEC" && strings.HasPrefix(replies[i].Text, "EXECABORT") {
			clear(replies[multiIndex+1 : i])
			replies[i] = harness.Reply{Raw: "EXECABORT"}
		}
	}
	return replies
}

func checkRepliesToRestrictedUsers(t *testing.T, server *target) {
	users := map[string]func(*target) []string{
		"exact-keys": func(server *target) (rules []string) {
			for _, name := range mixedKeyNames {
				rules = append(rules, "~"+server.getNodeKey(guardGroup, name))
			}
			return rules
		},
		"key-prefix":     func(server *target) []string { return []string{"~" + server.getNodeKey(guardGroup, "*")} },
		"no-multi":       func(*target) []string { return []string{"~*", "-multi"} },
		"no-exists":      func(*target) []string { return []string{"~*", "-exists"} },
		"no-script-load": func(*target) []string { return []string{"~*", "-script|load"} },
	}
	for user, getRules := range users {
		t.Run(user, func(t *testing.T) {
			server.compareWithOracle(t, func(server *target) (transcript []string) {
				loadMixedScripts(server.dialClient(t))
				for _, form := range callForms {
					// Each form has a new user, whose first pipeline runs before the proxy has probed its permissions.
					conn, name := server.dialClient(t), user+"-"+form
					server.runOnNodes(t, append([]string{"ACL", "SETUSER", name, "reset", "on", ">secret", "+@all"}, getRules(server)...)...)
					if server.cluster != nil {
						server.runOnNodes(t, "SCRIPT", "FLUSH")
					}
					blocks := makeMixedBlocks(server, "", form)
					if user == "no-multi" {
						blocks = slices.DeleteFunc(blocks, func(block [][]string) bool { return block[0][0] == "MULTI" })
					}
					// Only the user with exact key patterns is denied this write.
					blocks = slices.Insert(blocks, 1, [][]string{{"SET", server.makeKey(guardGroup, "unlisted"), "1"}})
					commands := slices.Concat(blocks...)
					conn.MustDo("AUTH", name, "secret")
					for range 2 {
						transcript = append(transcript, formatTranscript(commands, conn.Pipeline(commands...))...)
					}
				}
				return transcript
			})
		})
	}
}

func checkKeyspaceEvents(t *testing.T, server *target) {
	server.compareWithOracle(t, func(server *target) (transcript []string) {
		conn, subscriber, lastKey := server.dialClient(t), server.dialClient(t), server.makeKey(guardGroup, "last")
		loadMixedScripts(conn)
		server.setConfig(t, "notify-keyspace-events", "KEAmn")
		subscriber.MustDo("PSUBSCRIBE", "__key*@0__:*")
		for _, form := range callForms {
			commands := makeMixedPipeline(server, form)
			transcript = append(transcript, formatTranscript(commands, conn.Pipeline(commands...))...)
		}
		// Events of one shard are in order, so this one is the last.
		conn.MustDo("SET", lastKey, "1")
		for {
			event := subscriber.Read().Strings()
			transcript = append(transcript, strings.Join(event, " "))
			if event[2] == "__keyevent@0__:set" && event[3] == lastKey {
				return transcript
			}
		}
	})
}
