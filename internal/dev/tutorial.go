package dev

import (
	"context"
	"fmt"
	"io"
	"net"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/localcluster"
)

const (
	tutorialScript = `return redis.call("INCR", KEYS[1])`
	tutorialKey    = "visits"
)

// tutorial prints example commands for the user to run. Each indented line can be pasted into a shell, and no other
// line is indented.
type tutorial struct {
	cluster          *localcluster.Cluster
	primary, replica *localcluster.Node // the shard of tutorialKey
	cli              string             // empty if none is installed
}

// newTutorial finds the shard of tutorialKey, and a command-line client for the server binary at the path server.
func newTutorial(ctx context.Context, cluster *localcluster.Cluster, server string) (tutorial, error) {
	primary, err := cluster.OwnerOfKey(ctx, tutorialKey)
	if err != nil {
		return tutorial{}, err
	}
	replica, err := cluster.FindReplica(ctx, primary)
	return tutorial{cluster: cluster, primary: primary, replica: replica, cli: findCLI(server)}, err
}

// findCLI returns a client that will be found from another terminal: a bare name if it is on PATH, or else the path of
// the one in the server's directory.
func findCLI(server string) string {
	for _, directory := range []string{"", filepath.Dir(server)} {
		for _, name := range []string{"redis-cli", "valkey-cli"} {
			if _, err := exec.LookPath(filepath.Join(directory, name)); err == nil {
				return filepath.Join(directory, name)
			}
		}
	}
	return ""
}

func (t tutorial) printSteps(out io.Writer, address string) {
	var text strings.Builder
	fmt.Fprintf(&text, "\nSlotwise is listening on %s, in front of a cluster of %s.\n", address, t.cluster.Version())
	fmt.Fprintf(&text, "The nodes are %s\n", t.cluster.Seeds())
	if t.cli == "" {
		t.cli = "redis-cli"
		text.WriteString("No redis-cli was found. Install it to follow the steps below.\n")
	}
	writeStep := func(title string, commands ...string) {
		fmt.Fprintf(&text, "\n%s\n  %s\n", title, strings.Join(commands, "\n  "))
	}
	proxy, replica := t.formatCLICommand(address), t.formatCLICommand(t.replica.Address())
	call := fmt.Sprintf("%s EVALSHA %s 1 %s", proxy, redis.NewScript(tutorialScript).Hash(), tutorialKey)
	writeStep("In another terminal, load a script and run it, as on a single server:",
		proxy+" SCRIPT LOAD "+quoteShellWord(tutorialScript), call)
	writeStep(fmt.Sprintf("Fail over from the key's primary, %s, to its replica, and empty that node's script cache:", t.primary),
		replica+" CLUSTER FAILOVER",
		fmt.Sprintf("until %s ROLE | grep -q master; do sleep 0.1; done", replica),
		replica+" SCRIPT FLUSH")
	writeStep("The script still runs, and the count goes on:", call)
	text.WriteString("\nCtrl-C stops everything and deletes the data.\n")
	fmt.Fprint(out, text.String())
}

// formatCLICommand returns the start of a command line that connects to address.
func (t tutorial) formatCLICommand(address string) string {
	host, port, err := net.SplitHostPort(address)
	switch {
	case err != nil || host == "unix":
		return quoteShellWord(t.cli) + " -s " + quoteShellWord(strings.TrimPrefix(address, "unix:"))
	case host == "127.0.0.1" || net.ParseIP(host).IsUnspecified():
		return quoteShellWord(t.cli) + " -p " + port
	default:
		return quoteShellWord(t.cli) + " -h " + quoteShellWord(host) + " -p " + port
	}
}

var shellSafeWord = regexp.MustCompile(`^[\w./:-]+$`)

// quoteShellWord quotes word so that a POSIX shell reads it as one argument.
func quoteShellWord(word string) string {
	if shellSafeWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
