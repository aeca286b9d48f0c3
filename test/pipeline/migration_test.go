package pipeline_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// migrationClient has keys of its own in the migrating slot, and one pipeline for them.
type migrationClient struct {
	conn     *harness.Conn
	commands [][]string
	expected []string
}

// Clients differ in their proxy, their call form, the block that starts their
// pipeline, and how many of their keys have already migrated.
func TestPipelinesKeepOrderThroughSlotMigration(t *testing.T) {
	t.Parallel()
	forEachMapping(t, func(t *testing.T, deployment *deployment) {
		steady, oracle := deployment.startProxy(t), deployment.oracle.dialClient(t)
		loadMixedScripts(oracle)
		loadMixedScripts(steady.dialClient(t))
		steady.waitUntilSteady(t)

		var (
			clients      []migrationClient
			migratedKeys []string
		)
		for state, server := range map[string]*target{"steady": steady, "fresh": deployment.startProxy(t)} {
			setup := server.dialClient(t)
			loadMixedScripts(setup)
			for firstBlock := range len(makeMixedBlocks(server, "", "EVAL")) {
				for migratedCount := range len(mixedKeyNames) {
					form := callForms[(firstBlock+migratedCount)%len(callForms)]
					prefix := fmt.Sprintf("%s:block%d:migrated%d:", state, firstBlock, migratedCount)
					blocks := makeMixedBlocks(server, prefix, form)
					commands := slices.Concat(slices.Concat(blocks[firstBlock:], blocks[:firstBlock])...)
					populateMixedKeys(setup, server, prefix)
					populateMixedKeys(oracle, server, prefix)
					for _, name := range mixedKeyNames[:migratedCount] {
						migratedKeys = append(migratedKeys, server.makeStoredKey(guardGroup, prefix+name))
					}
					expected := formatTranscript(commands, oracle.Pipeline(commands...))
					clients = append(clients, migrationClient{server.dialClient(t), commands, expected})
				}
			}
		}

		cluster, storedKey := deployment.cluster, migratedKeys[0]
		migration, err := cluster.BeginSlotMigration(t.Context(), harness.SlotOf(storedKey), cluster.OtherPrimary(storedKey))
		require.NoError(t, err)
		require.NoError(t, migration.MigrateKeys(t.Context(), migratedKeys...))
		for _, client := range clients {
			client.conn.SendPipeline(slices.Concat([][]string{{"PING"}}, client.commands)...)
		}
		for _, client := range clients {
			require.Equal(t, "PONG", client.conn.Read().String(), "the proxy has read the pipeline")
		}
		harness.WaitUntil(t, "the migration to cause ASK and TRYAGAIN", func() bool {
			source, err := migration.From.Info(t.Context(), "errorstats")
			require.NoError(t, err)
			destination, err := migration.To.Info(t.Context(), "errorstats")
			require.NoError(t, err)
			return source["errorstat_ASK"] != "" && source["errorstat_TRYAGAIN"]+destination["errorstat_TRYAGAIN"] != ""
		})
		require.NoError(t, migration.Finish(t.Context()))

		for _, client := range clients {
			actual := formatTranscript(client.commands, client.conn.ReadN(len(client.commands)))
			requireSameTranscript(t, client.expected, actual)
		}
	})
}
