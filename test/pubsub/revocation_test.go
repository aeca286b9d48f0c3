package pubsub_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/test/harness"
)

func TestRevokedSubscriptionCommandsMatchStandaloneServer(t *testing.T) {
	cluster, server := harness.AcquireSharedCluster(t), harness.NewStandalone(t, localcluster.Options{})
	f := fixture{server: server.Address(), proxy: cluster.StartProxy().Address}
	f.otherProxy = f.proxy
	setRules := func(rules string) {
		command := "ACL SETUSER listener " + rules
		cluster.MustDoOnAllNodes(strings.Fields(command)...)
		dialAndRun(t, f.server, command)
	}
	for _, protocol := range []string{"2", "3"} {
		for prefix, publishCommand := range map[string]string{"": "PUBLISH", "P": "PUBLISH", "S": "SPUBLISH"} {
			name, subscribe, unsubscribe := fmt.Sprint("news", prefix, protocol), prefix+"SUBSCRIBE", prefix+"UNSUBSCRIBE"
			setRules("reset on >secret +@all &*")
			onServer, onProxy := f.subscribeOnBoth(t, subscribe+" "+name, "HELLO "+protocol+" AUTH listener secret")
			requireEqualReplies := func(commands ...string) {
				for _, command := range commands {
					require.Equal(t, onServer.Do(strings.Fields(command)...).Raw, onProxy.Do(strings.Fields(command)...).Raw, command)
				}
			}
			setRules("-" + subscribe + " -" + unsubscribe)
			requireEqualReplies(subscribe+" "+name, subscribe+" other", unsubscribe+" "+name, unsubscribe+" other", unsubscribe)
			f.runOnBoth(t, publishCommand+" "+name+" delivered")
			require.Equal(t, onServer.Read().Raw, onProxy.Read().Raw)

			setRules("+@all")
			requireEqualReplies(subscribe+" "+name, unsubscribe)
			setRules("-" + unsubscribe)
			requireEqualReplies(unsubscribe, "PING")
		}
	}
}
