// Package scripts_test holds black-box tests of scripts, functions and transactions on real clusters.
package scripts_test

import (
	"crypto/sha1"
	"encoding/hex"
	"flag"
	"fmt"
	"log"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestMain(m *testing.M) {
	// Tests that start their own cluster are mostly idle, so they run with high parallelism.
	if err := flag.Set("test.parallel", "6"); err != nil {
		log.Fatal(err)
	}
	harness.Main(m)
}

const (
	// incrementScript is proven safe, so the proxy sends it unwrapped. multiCallIncrementScript is wrapped.
	incrementScript          = "return redis.call('INCR', KEYS[1])"
	multiCallIncrementScript = "redis.call('TYPE', KEYS[1]) return redis.call('INCR', KEYS[1])"

	// noReplyPeriod is how long a test waits to confirm that no reply arrives.
	noReplyPeriod = 300 * time.Millisecond
)

// listOf returns its arguments as a slice.
func listOf(values ...string) []string { return values }

// parseCommands splits each line at spaces into a command.
func parseCommands(lines ...string) [][]string {
	split := make([][]string, len(lines))
	for i, line := range lines {
		split[i] = strings.Fields(line)
	}
	return split
}

func encodeCommands(pipeline ...[]string) string {
	var frames strings.Builder
	for _, command := range pipeline {
		frames.WriteString(harness.EncodeCommand(command...))
	}
	return frames.String()
}

func runPipeline(conn *harness.Conn, pipeline ...[]string) []string {
	return harness.FormatReplies(conn.Pipeline(pipeline...))
}

func computeSHA1(body string) string {
	sum := sha1.Sum([]byte(body))
	return hex.EncodeToString(sum[:])
}

// makeLibrary returns a library with one function that runs body. Both are called name.
func makeLibrary(name, body string) string {
	return fmt.Sprintf("#!lua name=%s\nredis.register_function('%[1]s', function(KEYS, ARGV) %s end)", name, body)
}

// newStableCluster starts a cluster whose node timeout is too long for a loaded machine to cause a failover.
func newStableCluster(t *testing.T, primaries, replicas int) *harness.Cluster {
	return harness.NewCluster(t, localcluster.Options{Primaries: primaries, Replicas: replicas, NodeTimeout: time.Minute})
}

func dialNode(t *testing.T, node *localcluster.Node) *harness.Conn {
	return harness.Dial(t, node.Address())
}

// countCalls returns the number of times that node has run command, which is named as in INFO commandstats.
func countCalls(t *testing.T, node *localcluster.Node, command string) int {
	t.Helper()
	info, err := node.Info(t.Context(), "commandstats")
	require.NoError(t, err)
	count, _, found := strings.Cut(strings.TrimPrefix(info["cmdstat_"+command], "calls="), ",")
	if !found {
		return 0
	}
	number, err := strconv.Atoi(count)
	require.NoError(t, err)
	return number
}

// aclProfile is an ACL user with a particular set of permissions.
type aclProfile struct {
	name string
	// rules are applied after +@all. If rules is empty, the user may access only the keys passed to dialAsUser.
	rules string
}

var aclProfiles = []aclProfile{
	{"everything", "~*"},
	{"no-multi", "~* -multi"},
	{"no-asking", "~* -asking"},
	{"no-eval", "~* -eval"},
	{"no-load", "~* -script|load"},
	{"no-exists", "~* -exists"},
	{"calls-only", "~* -multi -asking -eval -script|load -exists"},
	{"no-eval-or-load", "~* -eval -script|load"},
	{"key-prefix", "~{*"},
	{"exact-keys", ""},
}

func (p aclProfile) isAllowed(command string) bool {
	return !slices.Contains(strings.Fields(p.rules), "-"+command)
}

// dialAsUser creates the profile's user on every node, and returns a proxy connection that is authenticated as it. keys
// become the user's key patterns if p.rules is empty.
func (p aclProfile) dialAsUser(cluster *harness.Cluster, proxy *harness.Proxy, keys ...string) *harness.Conn {
	rules := append(listOf("ACL", "SETUSER", p.name, "on", ">secret", "+@all"), strings.Fields(p.rules)...)
	if p.rules == "" {
		for _, key := range keys {
			rules = append(rules, "~"+key)
		}
	}
	cluster.MustDoOnAllNodes(rules...)
	conn := proxy.Dial()
	conn.MustDo("AUTH", p.name, "secret")
	return conn
}

// callMethod is a command that calls Lua code, and its first argument: a script body, a SHA or a function name.
type callMethod struct{ name, command, code string }

func (method callMethod) makeCall(keys []string, args ...string) []string {
	return slices.Concat(listOf(method.command, method.code, strconv.Itoa(len(keys))), keys, args)
}

// installCode loads body as a script and as the function name, and returns the methods that call it. The script of
// "unknown-sha" is loaded directly on the nodes, so the proxy does not have its body.
func installCode(cluster *harness.Cluster, conn *harness.Conn, name, body string) []callMethod {
	nodeOnlyBody := body + " -- loaded on the nodes"
	cluster.MustDoOnAllNodes("SCRIPT", "LOAD", nodeOnlyBody)
	conn.MustDo("FUNCTION", "LOAD", makeLibrary(name, body))
	return []callMethod{
		{"body", "EVAL", body + " -- sent whole"},
		{"known-sha", "EVALSHA", conn.MustDo("SCRIPT", "LOAD", body).Text},
		{"unknown-sha", "EVALSHA", computeSHA1(nodeOnlyBody)},
		{"function", "FCALL", name},
	}
}

// callContext is how a call is sent: alone, in a pipeline, or in a transaction.
type callContext string

const (
	singleCall      callContext = "bare"
	pipelinedCall   callContext = "pipelined"
	transactionCall callContext = "in-multi"
)

// surroundCall returns the commands that send call in this context. In a pipeline or a transaction, an INCR of
// siblingKey precedes and follows the call.
func (s callContext) surroundCall(call []string, siblingKey string) [][]string {
	incrementSibling := listOf("INCR", siblingKey)
	switch s {
	case pipelinedCall:
		return [][]string{incrementSibling, call, incrementSibling}
	case transactionCall:
		return [][]string{{"MULTI"}, incrementSibling, call, incrementSibling, {"EXEC"}}
	}
	return [][]string{call}
}

// readCallReply reads the replies to the commands of surroundCall, checks those of the INCRs, and returns the call's.
func (s callContext) readCallReply(t *testing.T, conn *harness.Conn, label string) string {
	t.Helper()
	var replies []string
	switch s {
	case singleCall:
		return conn.Read().String()
	case pipelinedCall:
		replies = harness.FormatReplies(conn.ReadN(3))
	case transactionCall:
		exec := conn.ReadN(5)[4]
		require.Len(t, exec.Elements, 3, "%s: %s", label, exec)
		replies = exec.Strings()
	}
	require.Equal(t, listOf("1", "2"), listOf(replies[0], replies[2]), label)
	return replies[1]
}

// forEachCase calls visit for every combination of method and context that the profile's permissions allow.
func (p aclProfile) forEachCase(methods []callMethod, visit func(method callMethod, s callContext, label string)) {
	for _, method := range methods {
		for _, s := range []callContext{singleCall, pipelinedCall, transactionCall} {
			if p.isAllowed(strings.ToLower(method.command)) && (s != transactionCall || p.isAllowed("multi")) {
				visit(method, s, p.name+"/"+method.name+"/"+string(s))
			}
		}
	}
}
