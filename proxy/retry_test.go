package proxy

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// scenario is one pipeline on a cluster with injected faults.
type scenario struct {
	name    string
	denied  []string
	faults  []fault
	prepare func(h *harness)
	// pipeline and expected are commands and replies, separated by "; ".
	pipeline, expected string
	// finalValue is the expected value of key a.
	finalValue string
}

// splitList splits text at each "; ".
func splitList(text string) []string { return strings.Split(text, "; ") }

// runScenarios runs each scenario with whole replies, and with replies split at every byte.
func runScenarios(t *testing.T, scenarios ...scenario) {
	for _, s := range scenarios {
		for _, chunkSize := range []int{0, 1} {
			t.Run(fmt.Sprintf("%s/chunk %d", s.name, chunkSize), func(t *testing.T) {
				h := newHarness(t, s.denied...)
				c := h.connectClient()
				c.cachePermissions()
				h.faults, h.replyChunkSize = slices.Clone(s.faults), chunkSize
				if s.prepare != nil {
					s.prepare(h)
				}
				requireReplies(t, splitList(s.expected), c.runCommands(splitList(s.pipeline)...))
				require.Equal(t, s.finalValue, h.values["a"])
				require.Empty(t, h.faults, "a fault did not trigger")
				h.requireCleanShutdown()
			})
		}
	}
}

// cachePermissions makes the proxy probe the permissions that it needs to pipeline calls.
func (c *testClient) cachePermissions() {
	c.runCommands("EVALSHA SIMPLE 1 {b}warm x", "APPEND {b}warm y")
}

// refreshPermissions renews the permissions that expire after a second, without advancing the clock.
func (c *testClient) refreshPermissions() {
	for _, pipeline := range []string{"EVALSHA SIMPLE 1 {b}warm x; EVALSHA SIMPLE 1 {b}warm y", "MULTI; DISCARD"} {
		for range 2 { // one probe leads to the next
			c.sendCommands(splitList(pipeline)...)
			c.harness.runUntilIdle()
			c.readReplies()
		}
	}
}

var (
	movedText = formatRedirect("MOVED", "a", "127.0.0.1:7000")
	askText   = formatRedirect("ASK", "a", "127.0.0.1:7000")
)

func flushScripts(h *harness) { clear(h.getOwner("a").scripts) }

func TestRetryableErrorForAnEarlierCommandKeepsOrder(t *testing.T) {
	for _, errorText := range []string{movedText, askText, loadingText, clusterDownText, tryAgainText} {
		code := strings.Fields(errorText)[0]
		singleFault := []fault{{argument: "x", errorText: errorText}}
		pipelineFault := []fault{{argument: "x", errorText: errorText, coversPipeline: true}}
		runScenarios(t,
			scenario{
				name: code + ", then a write runs", faults: singleFault,
				pipeline: "APPEND a x; APPEND a y", expected: "-ERR not run; 1", finalValue: "y",
			},
			scenario{
				name: code + ", then a read runs", faults: singleFault,
				pipeline: "APPEND a x; GET a", expected: "1; x", finalValue: "x",
			},
			scenario{
				name: code + " for a read, then a write runs", faults: []fault{{argument: "GET", errorText: errorText}},
				pipeline: "GET a; APPEND a y", expected: "-ERR not run; 1", finalValue: "y",
			},
			scenario{
				name:     code + ", then a write is rejected",
				faults:   []fault{{argument: "x", errorText: errorText}, {argument: "y", errorText: oomText}},
				pipeline: "APPEND a x; APPEND a y", expected: "1; 2", finalValue: "xy",
			},
			scenario{
				name: code + ", then another key is written", faults: singleFault,
				pipeline: "APPEND a x; APPEND {a}2 y", expected: "1; 1", finalValue: "x",
			},
			scenario{
				name:     code + " for both",
				faults:   []fault{{argument: "x", errorText: errorText}, {argument: "y", errorText: errorText}},
				pipeline: "APPEND a x; APPEND a y", expected: "1; 2", finalValue: "xy",
			},
			scenario{
				name: code + " for a script", faults: pipelineFault,
				pipeline: "EVALSHA SIMPLE 1 a x; APPEND a y", expected: "1; 2", finalValue: "xy",
			},
			scenario{
				name: code + " for a script, then a write runs", faults: singleFault,
				pipeline: "EVALSHA SIMPLE 1 a x; APPEND a y", expected: "-ERR not run; 1", finalValue: "y",
			},
			scenario{
				name: code + " for a script, then a read runs", faults: singleFault,
				pipeline: "EVALSHA SIMPLE 1 a x; GET a", expected: "1; x", finalValue: "x",
			},
			scenario{
				name: code + " for identical calls", faults: pipelineFault,
				pipeline: "EVALSHA SIMPLE 1 a x; EVALSHA SIMPLE 1 a x", expected: "1; 2", finalValue: "xx",
			},
			scenario{
				name: code + " for a function", faults: singleFault,
				pipeline: "FCALL f 1 a x; APPEND a y", expected: "1; 2", finalValue: "xy",
			},
			scenario{
				name: code + " for a script, without MULTI", denied: []string{"MULTI", "ASKING"}, faults: singleFault,
				pipeline: "EVALSHA REWRITE 1 a x; APPEND a y", expected: "1; 2", finalValue: "xy",
			},
			scenario{
				name:     code + " for several keys",
				faults:   []fault{{argument: "MGET", errorText: errorText, coversPipeline: true}},
				pipeline: "MGET a {a}2; APPEND a y", expected: "[nil nil]; 1", finalValue: "y",
			},
			scenario{
				name: code + " for part of a split", faults: []fault{{argument: "a", errorText: errorText}},
				prepare:  func(h *harness) { h.values["b"] = "B" },
				pipeline: "MGET b a {b}2; GET b", expected: "[B nil nil]; B",
			},
		)
	}
}

func TestMissingScriptIsReloadedInOrder(t *testing.T) {
	enableEviction := func(h *harness) { flushScripts(h); h.getOwner("a").evictsScripts = true }
	for _, denied := range [][]string{
		nil, {"MULTI"}, {"SCRIPT"}, {"MULTI", "SCRIPT"}, {"SCRIPT", "EVAL"}, {"MULTI", "SCRIPT", "EVAL"},
	} {
		for _, s := range []scenario{
			{name: "alone", pipeline: "EVALSHA SIMPLE 1 a x", expected: "1", finalValue: "x"},
			{name: "with a follower", pipeline: "EVALSHA SIMPLE 1 a x; SET a 100", expected: "1; OK", finalValue: "100"},
			{
				name:     "in a run",
				pipeline: "EVALSHA REWRITE 1 a x; EVALSHA REWRITE 1 a y; EVALSHA REWRITE 1 a z", expected: "1; 2; 3",
				finalValue: "xyz",
			},
			{
				name:     "mixed",
				pipeline: "APPEND a w; EVALSHA SIMPLE 1 a x; EVALSHA REWRITE 1 a y; GET a; APPEND a z",
				expected: "1; 2; 3; wxy; 4", finalValue: "wxyz",
			},
		} {
			s.name, s.denied, s.prepare = fmt.Sprint(s.name, " without ", denied), denied, flushScripts
			runScenarios(t, s)
		}
	}
	runScenarios(t,
		scenario{
			name: "twice in a row", denied: []string{"MULTI"},
			faults:   []fault{{argument: "x", errorText: noScriptText}, {argument: "x", errorText: noScriptText}},
			pipeline: "EVALSHA SIMPLE 1 a x; APPEND a y", expected: "1; 2", finalValue: "xy",
		},
		scenario{
			name: "flushed after every command", prepare: enableEviction,
			pipeline: "EVALSHA SIMPLE 1 a x; APPEND a y", expected: "1; 2", finalValue: "xy",
		},
		scenario{
			name: "in a transaction", prepare: enableEviction,
			pipeline: "MULTI; APPEND a x; EVALSHA SIMPLE 1 a y; EXEC", expected: "OK; QUEUED; QUEUED; [1 2]",
			finalValue: "xy",
		},
		scenario{
			name:     "unknown SHA",
			pipeline: "EVALSHA " + computeSHA("other") + " 1 a x; APPEND a y", expected: "-NOSCRIPT; 1", finalValue: "y",
		},
	)
}

func TestConcurrentScriptMissesShareOneReload(t *testing.T) {
	h := newHarness(t)
	var clients []*testClient
	for range 20 {
		clients = append(clients, h.connectClient())
	}
	flushScripts(h)
	for _, c := range clients {
		c.sendCommands("EVALSHA SIMPLE 1 a x")
	}
	for i, c := range clients {
		require.Equal(t, []string{fmt.Sprint(i + 1)}, c.awaitReplies())
	}
	require.EqualValues(t, 1, h.getCounters().Reloads)
	h.requireCleanShutdown()
}

func TestErrorRaisedByAFunctionIsNotRetried(t *testing.T) {
	raised := scenario{name: "with MULTI", pipeline: "FCALL raise 1 a x; APPEND a y", expected: "-LOADING; 2", finalValue: "xy"}
	runScenarios(t, raised)
	raised.name, raised.denied = "without MULTI", []string{"MULTI"}
	runScenarios(t, raised)
}

func TestRejectedTransactionIsReplayedWhole(t *testing.T) {
	const pipeline, expected = "MULTI; APPEND a x; EVALSHA SIMPLE 1 a y; EXEC; APPEND a z", "OK; QUEUED; QUEUED; [1 2]; 3"
	for _, errorText := range []string{movedText, askText, loadingText, clusterDownText, tryAgainText} {
		for skipCount, phase := range []string{" at queue time", " from EXEC"} {
			name := strings.Fields(errorText)[0] + phase
			faults := []fault{{argument: "y", errorText: errorText, skipCount: skipCount, coversPipeline: true}}
			runScenarios(t,
				scenario{name: name, faults: faults, pipeline: pipeline, expected: expected, finalValue: "xyz"},
				scenario{
					name: name + " for a guarded call", faults: faults,
					pipeline: "APPEND a x; EVALSHA LARGE 1 a y; APPEND a z", expected: "1; 2; 3", finalValue: "xyz",
				},
				scenario{
					name: name + " while watching", faults: faults,
					pipeline: "WATCH a; MULTI; APPEND a y; EXEC", expected: "OK; OK; QUEUED; nil",
				},
			)
		}
	}
	runScenarios(t,
		scenario{
			name: "permanent error", faults: []fault{{argument: "y", errorText: oomText}},
			pipeline: pipeline, expected: "OK; QUEUED; QUEUED; -EXECABORT; 1", finalValue: "z",
		},
		scenario{
			name: "one guarded command, permanent error", faults: []fault{{argument: "y", errorText: oomText}},
			pipeline: "EVALSHA SIMPLE 1 a x; APPEND a y; EVALSHA SIMPLE 1 a z", expected: "1; -OOM; 2", finalValue: "xz",
		},
		scenario{
			name: "on a node that queues nothing", prepare: func(h *harness) { h.getOwner("a").isOutOfMemory = true },
			pipeline: "EVALSHA REWRITE 1 a x; APPEND a y; SET a 1; EVALSHA SIMPLE 1 a 2; MULTI; SET a 4; EXEC; FCALL f 1 a 3; GET a",
			expected: "1; -OOM; OK; 2; OK; QUEUED; -EXECABORT; 3; 123", finalValue: "123",
		},
	)
}

func TestMultiDeniedAfterItWasAllowed(t *testing.T) {
	denyMulti := func(h *harness) { h.denied = []string{"MULTI"} }
	runScenarios(t,
		scenario{
			name: "guarded commands", prepare: denyMulti,
			pipeline: "EVALSHA SIMPLE 1 a x; APPEND a y; FCALL f 1 a z", expected: "1; 2; 3", finalValue: "xyz",
		},
		scenario{
			name: "a retryable error", prepare: denyMulti, faults: []fault{{argument: "x", errorText: loadingText}},
			pipeline: "APPEND a x; EVALSHA SIMPLE 1 a y", expected: "-ERR not run; 1", finalValue: "y",
		},
		scenario{
			name: "a redirect", prepare: func(h *harness) { denyMulti(h); h.transferSlot("a") },
			pipeline: "EVALSHA SIMPLE 1 a x; APPEND a y", expected: "1; 2", finalValue: "xy",
		},
		scenario{
			name: "an error raised by a function", prepare: denyMulti,
			pipeline: "FCALL raise 1 a x", expected: "-LOADING", finalValue: "x",
		},
		scenario{
			name: "transaction", prepare: func(h *harness) { denyMulti(h); h.advanceClock(time.Second) },
			pipeline: "MULTI", expected: "-NOPERM",
		},
	)
}

func TestRedirectsAreValidated(t *testing.T) {
	failOnce := func(errorText string) []fault { return []fault{{argument: "x", errorText: errorText}} }
	transferSlot := func(h *harness) { h.transferSlot("a") }
	runScenarios(t,
		scenario{
			name: "MOVED to a non-member", faults: failOnce(formatRedirect("MOVED", "a", "127.0.0.9:7000")),
			pipeline: "APPEND a x", expected: "1", finalValue: "x",
		},
		scenario{
			name: "ASK to a non-member", faults: failOnce(formatRedirect("ASK", "a", "127.0.0.9:7000")),
			pipeline: "APPEND a x", expected: "1", finalValue: "x",
		},
		scenario{
			name: "to the node itself", faults: failOnce(formatRedirect("MOVED", "a", "127.0.0.1:7001")),
			pipeline: "APPEND a x", expected: "1", finalValue: "x",
		},
		// No server redirects a command for a slot that is not its own, so it is not sent again.
		scenario{
			name: "for another slot", faults: failOnce(formatRedirect("MOVED", "b", "127.0.0.1:7000")),
			pipeline: "APPEND a x", expected: "-",
		},
		scenario{
			name: "before a topology update", prepare: transferSlot,
			pipeline: "APPEND a x; EVALSHA REWRITE 1 a y; GET a", expected: "1; 2; xy", finalValue: "xy",
		},
	)
	for _, address := range []string{":7000", "?:7000"} {
		h := newHarness(t)
		h.transferSlot("a")
		h.faults = failOnce(formatRedirect("MOVED", "a", address))
		require.Equal(t, splitList("1"), h.connectClient().runCommands("APPEND a x"))
		require.Equal(t, 2, h.commandCounts["APPEND"], "%s was not followed immediately", address)
		require.Contains(t, h.refreshHints, "127.0.0.1:7000")
		h.requireCleanShutdown()
	}
}

func TestScriptsWaitForAMigratingSlot(t *testing.T) {
	for _, denied := range [][]string{nil, {"MULTI", "ASKING"}} {
		for _, call := range []string{"EVALSHA REWRITE 1 a x", "EVAL BODY 1 a x", "FCALL DEL 1 a x", "EVALSHA SIMPLE 2 a {a}2 x"} {
			for _, isOnSource := range []bool{true, false} {
				t.Run(fmt.Sprint(call, denied, isOnSource), func(t *testing.T) {
					h := newHarness(t, denied...)
					h.values["a"] = "w"
					h.beginSlotMigration("a").keysOnSource["a"] = isOnSource
					c := h.connectClient()
					require.Empty(t, c.runCommands(call, "APPEND a y"))
					require.Equal(t, splitList("1"), h.connectClient().runCommands("APPEND b x"), "other slots are still served")
					h.transferSlot("a")
					require.Equal(t, splitList("2; 3"), c.awaitReplies())
					require.Equal(t, "wxy", h.values["a"])
					h.requireCleanShutdown()
				})
			}
		}
	}
	runScenarios(t, scenario{
		name: "plain commands follow ASK", prepare: func(h *harness) { h.beginSlotMigration("a") },
		pipeline: "APPEND a x; APPEND a y", expected: "1; 2", finalValue: "xy",
	})
}

func TestConnLossAtEachPoint(t *testing.T) {
	const unknownOutcomeError = "-ERR outcome unknown"
	for name, pipeline := range map[string][]string{
		"plain":       splitList("APPEND a x; APPEND a y"),
		"script":      splitList("EVALSHA REWRITE 1 a x; EVALSHA REWRITE 1 a y"),
		"guarded":     splitList("APPEND a x; EVALSHA SIMPLE 1 a y"),
		"transaction": splitList("MULTI; APPEND a x; FCALL f 1 a y; EXEC"),
	} {
		t.Run(name, func(t *testing.T) {
			// The node runs some commands, and the proxy receives none, half or all of their replies.
			for executedCount, hasMoreCommands := 0, true; hasMoreCommands; executedCount++ {
				for halfCount := range 3 {
					h := newHarness(t)
					c := h.connectClient()
					c.cachePermissions()
					c.refreshPermissions()
					c.sendCommands(pipeline...)
					conn := h.getBusyConn()
					for len(conn.flushed) > 0 && !strings.Contains(string(conn.flushed), "\r\nx\r\n") {
						h.serveConn(conn) // a probe that precedes the pipeline
						conn = h.getBusyConn()
					}
					for range executedCount {
						conn.processNextCommand()
					}
					hasMoreCommands = len(conn.flushed) > 0
					valueBefore, replyBytes, deliveredBytes := h.values["a"], len(conn.replies), len(conn.replies)*halfCount/2
					if deliveredBytes > 0 {
						h.deliverReplies(conn, deliveredBytes)
					}
					h.dropConn(conn)
					replies := c.awaitReplies()
					require.Len(t, replies, len(pipeline))
					description := fmt.Sprintf("executed %d commands, delivered %d bytes", executedCount, deliveredBytes)
					require.Equal(t, valueBefore, h.values["a"], "%s: sent again", description)
					lastReply := replies[len(replies)-1]
					isUnknown := hasMoreCommands || deliveredBytes < replyBytes
					require.Equal(t, isUnknown, strings.HasPrefix(lastReply, unknownOutcomeError), "%s: %s", description, lastReply)
					require.Equal(t, []string{fmt.Sprint(len(valueBefore) + 1)}, c.runCommands("APPEND a z"))
					h.requireCleanShutdown()
				}
			}
		})
	}
}

// serveConn runs all commands that conn has received, and delivers their replies.
func (h *harness) serveConn(conn *nodeConn) {
	for conn.processNextCommand() { //nolint:revive // the condition has the side effect
	}
	h.deliverReplies(conn, 0)
}

func TestRetriesEndAtTheWaitTimeout(t *testing.T) {
	h := newHarness(t)
	c, other := h.connectClient(), h.connectClient()
	h.getOwner("a").errorText = loadingText
	c.sendCommands("APPEND a x", "EVALSHA SIMPLE 1 a y", "APPEND b z")
	require.Equal(t, splitList("z"), other.runCommands("GET b"))
	h.advanceClock(harnessTimeout - 2*time.Second)
	require.Empty(t, c.readReplies())
	h.advanceClock(2 * time.Second)
	replies := c.readReplies()
	requireReplies(t, splitList("-CLUSTERDOWN not run; -CLUSTERDOWN not run; 1"), replies)
	require.Contains(t, replies[0], loadingText)
	require.Less(t, h.commandCounts["APPEND"], 1000, "retries back off")

	h.getOwner("a").errorText = ""
	require.Equal(t, splitList("nil"), c.runCommands("GET a"))
	require.EqualValues(t, 2, h.getCounters().Timeouts)
	h.requireCleanShutdown()
}

func TestUnresponsiveNodeTimesOut(t *testing.T) {
	h := newHarness(t)
	early, late := h.connectClient(), h.connectClient()
	h.getOwner("a").isPaused = true
	require.Empty(t, early.runCommands("APPEND a x"))
	late.sendCommands("APPEND a y")
	h.advanceClock(harnessTimeout + time.Second)
	requireReplies(t, splitList("-ERR outcome unknown"), early.readReplies())
	requireReplies(t, splitList("-CLUSTERDOWN not run"), late.readReplies())
	h.getOwner("a").isPaused = false
	require.Equal(t, splitList("nil"), late.runCommands("GET a"))
	h.requireCleanShutdown()
}

func TestTopologyChangeWithRequestsInFlight(t *testing.T) {
	for _, executedCount := range []int{0, 1, 2} {
		h := newHarness(t)
		c := h.connectClient()
		oldOwner := h.getOwner("a")
		oldOwner.isPaused = true
		c.sendCommands("APPEND a x", "APPEND a y")
		for range executedCount {
			h.getBusyConn().processNextCommand()
		}
		h.transferSlot("a")
		h.publishTopology()
		c.sendCommands("APPEND a z")
		h.advanceClock(10 * time.Millisecond)
		require.NotContains(t, h.values["a"], "z", "the new owner was used before the old one had replied")
		oldOwner.isPaused = false
		require.Equal(t, splitList("1; 2; 3"), c.awaitReplies())
		require.Equal(t, "xyz", h.values["a"])
		h.requireCleanShutdown()
	}
}

func TestCallDoesNotWaitForTheGuardOfAFailedNode(t *testing.T) {
	h := newHarness(t, "MULTI")
	c := h.connectClient()
	c.cachePermissions()
	h.getOwner("a").isPaused = true
	require.Empty(t, c.runCommands("FCALL f 1 a x"))
	h.transferSlot("a")
	h.topologyVersion++
	failedOver := h.buildTopology(h.topologyVersion)
	failedOver.Shards[1].Primary.Failed = true
	h.onTopology(failedOver)
	require.Equal(t, splitList("1"), c.awaitReplies())
	h.requireCleanShutdown()
}

func TestTransactionIsPreparedAgainForANewOwner(t *testing.T) {
	h := newHarness(t, "SCRIPT", "EVAL")
	c := h.connectClient()
	const transaction = "MULTI; APPEND a x; EVALSHA SIMPLE 1 a y; EXEC"
	c.runCommands(splitList(transaction)...)
	h.advanceClock(time.Second)
	clear(h.values)
	clear(h.getNonOwner("a").scripts)
	h.getOwner("a").isPaused = true
	c.sendCommands(splitList(transaction)...)
	h.advanceClock(10 * time.Millisecond) // the control plane's SCRIPT LOAD is in flight to the old owner
	h.getOwner("a").isPaused = false
	h.transferSlot("a")
	h.publishTopology()
	require.Equal(t, splitList("OK; QUEUED; QUEUED; [1 2]"), c.awaitReplies())
	h.requireCleanShutdown()
}
