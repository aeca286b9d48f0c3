package clientstate

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/resp"
)

func TestReplyModeMutesCommands(t *testing.T) {
	// Each command is GET, RESET, or the mode of a CLIENT REPLY. In the expected text, + is a reply and - is none.
	for commands, expected := range map[string]string{
		"skip GET GET": "--+", "skip skip GET GET": "---+", "skip on GET": "-++", "skip off GET GET": "----",
		"off GET on GET": "--++", "off skip GET GET": "----", "off RESET GET": "-++", "invalid GET": "++",
	} {
		var attributes Attributes
		actual := ""
		for command := range strings.FieldsSeq(commands) {
			if command == "RESET" {
				attributes.Reset()
			} else if command != "GET" {
				attributes.SetReplyMode(bytes.Fields([]byte("CLIENT REPLY " + command)))
			}
			actual += map[bool]string{false: "+", true: "-"}[attributes.CountCommand()]
		}
		require.Equal(t, expected, actual, commands)
		require.Equal(t, strings.HasSuffix(expected, "+"), attributes.AreRepliesEnabled(), commands)
	}
}

func TestKillSelectsClientsByFilter(t *testing.T) {
	const callerID = 1
	clients := []Snapshot{
		{ID: 1, RemoteAddress: "a:1", User: "default", Age: time.Minute},
		{ID: 2, RemoteAddress: "a:2", User: "default", Age: 10 * time.Second, IsSubscriber: true},
		{ID: 3, LocalAddress: "b:1", User: "app", Age: 9 * time.Second, Attributes: Attributes{name: "worker"}},
	}
	// The expected text is the reply, followed by the IDs of the killed clients.
	for options, expected := range map[string]string{
		"a:1": "OK [1]", "a:9": "ERR No such client []", "ADDR a:1": "0 []", "ADDR a:1 SKIPME no": "1 [1]",
		"ID 1 2 3": "2 [2 3]", "ID 2 3 USER app": "1 [3]", "LADDR b:1": "1 [3]", "NAME worker": "1 [3]", "MAXAGE 10": "1 [2]",
		"TYPE PubSub": "1 [2]", "type normal skipme NO": "2 [1 3]", "TYPE replica": "0 []",
		"ID 0":          "ERR client-id should be greater than 0 []",
		"MAXAGE 0":      "ERR maxage should be greater than 0 []",
		"TYPE other":    "ERR Unknown client type 'other' []",
		"USER app NAME": "ERR syntax error []", "SKIPME maybe": "ERR syntax error []", "OTHER x": "ERR syntax error []",
	} {
		var killedIDs []int64
		reply := ServeKill(bytes.Fields([]byte("CLIENT KILL "+options)), callerID, func(filter Filter) int64 {
			for _, client := range clients {
				if filter.Matches(client) {
					killedIDs = append(killedIDs, client.ID)
				}
			}
			return int64(len(killedIDs))
		})
		require.Equal(t, expected, fmt.Sprintf("%s %d", resp.Text(reply), killedIDs), options)
	}
}
