package keyrules

import (
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/resp"
)

func TestRuleChanges(t *testing.T) {
	const rule = "{a:*}:*"
	runScenarios(t, map[string]func(*testing.T, testCluster){
		"keys are renamed in both directions with their expiry": func(t *testing.T, s testCluster) {
			for i := range 20 {
				s.setKey(t, fmt.Sprintf("a:%d:\xff", i), fmt.Sprint(i))
			}
			s.setKey(t, "a:unmatched", "stays")
			expiry := time.Now().Add(time.Hour).Truncate(time.Second)
			require.True(t, s.getOwnerClient(t, "a:7:\xff").ExpireAt(t.Context(), "a:7:\xff", expiry).Val())
			for _, remove := range []bool{false, true} {
				_, err := s.applyChange(t, Change{Rule: rule, Remove: remove})
				require.ErrorContains(t, err, "--move-keys")
				out, err := s.applyChange(t, Change{Rule: rule, Remove: remove, MoveKeys: true})
				require.NoError(t, err)
				require.Contains(t, out, "Keys renamed: 20.")

				from, to, list := "a:7:\xff", "{a:7}a:7:\xff", "STATE   RULE\nactive  {a:*}:*\n"
				if remove {
					from, to, list = to, from, "No key rules are in force.\n"
				}
				require.Equal(t, []string{"", "7", "stays"}, []string{s.getKey(t, from), s.getKey(t, to), s.getKey(t, "a:unmatched")})
				require.EqualValues(t, expiry.Unix(), s.getOwnerClient(t, to).ExpireTime(t.Context(), to).Val()/time.Second)
				var listed strings.Builder
				require.NoError(t, List(t.Context(), s.config, &listed))
				require.Equal(t, list, listed.String())
			}
		},
		"conflicting keys fail a change before it starts": func(t *testing.T, s testCluster) {
			_, err := s.applyChange(t, Change{Rule: rule, Remove: true})
			require.ErrorContains(t, err, "not on record")
			s.setKey(t, "a:1:x", "one")
			s.setKey(t, "{a:1}a:1:x", "another")
			_, err = s.applyChange(t, Change{Rule: rule, MoveKeys: true})
			require.ErrorContains(t, err, "exists and differs")
			require.Equal(t, "one another", s.getKey(t, "a:1:x")+" "+s.getKey(t, "{a:1}a:1:x"))
			s.deleteKey(t, "a:1:x")
			s.setKey(t, "a:}:x", "can have no tag")
			_, err = s.applyChange(t, Change{Rule: rule, MoveKeys: true})
			require.ErrorContains(t, err, "empty or holds a brace")
			require.Empty(t, s.getKey(t, recordKey))
		},
	})
}

func TestInterruptedChanges(t *testing.T) {
	runScenarios(t, map[string]func(*testing.T, testCluster){
		"a rerun finishes": func(t *testing.T, s testCluster) {
			s.setKey(t, recordKey, buildRecord("{a}:*=adding").encodeJSON())
			for i := range 600 { // equal sets that were filled in opposite orders
				require.NoError(t, s.getOwnerClient(t, "a:1").SAdd(t.Context(), "a:1", fmt.Sprint("m", i)).Err())
				require.NoError(t, s.getOwnerClient(t, "a").SAdd(t.Context(), "{a}a:1", fmt.Sprint("m", 599-i)).Err())
			}
			w := s.startWatcher(t, "{a}:*")
			require.Contains(t, w.getErrorReply("a:1"), "is adding")
			_, err := s.applyChange(t, Change{Rule: "{b}:*"})
			require.ErrorContains(t, err, "is adding")
			_, err = s.applyChange(t, Change{Rule: "{a}:*", MoveKeys: true})
			require.NoError(t, err)
			require.Zero(t, s.getOwnerClient(t, "a:1").Exists(t.Context(), "a:1").Val())
			require.EqualValues(t, 600, s.getOwnerClient(t, "a").SCard(t.Context(), "{a}a:1").Val())
			w.waitUntilReady(t)
		},
		"the opposite change renames keys stored under a later rule": func(t *testing.T, s testCluster) {
			s.setKey(t, recordKey, buildRecord("{a:*}:*=removing {a}:*").encodeJSON())
			s.setKey(t, "{a}a:1:x", "moved")
			s.setKey(t, "{a}a:2", "the later rule's own")
			out, err := s.applyChange(t, Change{Rule: "{a:*}:*", MoveKeys: true})
			require.NoError(t, err)
			require.Contains(t, out, "Keys renamed: 1.")
			require.Equal(t, "moved", s.getKey(t, "{a:1}a:1:x"))
		},
		"an interruption before the first rename is undone": func(t *testing.T, s testCluster) {
			ctx, interrupt := context.WithCancel(t.Context())
			defer interrupt()
			result := make(chan error, 1)
			go func() { result <- Change{Rule: "{a}:*"}.Apply(ctx, s.config, io.Discard) }()
			waitUntil(t, "announced", func() bool { return s.readPhase(t, "{a}:*") != "" })
			interrupt()
			require.ErrorContains(t, <-result, "interrupted")
			require.Equal(t, withdrawn, s.readPhase(t, "{a}:*"))
		},
		"a superseded operation deletes nothing": func(t *testing.T, s testCluster) {
			r := buildRecord("{a}:*=adding")
			s.setKey(t, recordKey, r.withPhase("{a}:*", removing).encodeJSON())
			s.setKey(t, "a:1", "x")
			ruleStore := s.openStore(t)
			o := &operation{Change: Change{Rule: "{a}:*"}, store: ruleStore, entry: r.findEntry("{a}:*")}
			require.ErrorIs(t, o.renameAllKeys(t.Context(), r), errConcurrentChange)
			require.Equal(t, "x", s.getKey(t, "a:1"))
		},
	})
}

// Only Valkey 9 has more than one database in a cluster; elsewhere the key is in database 0.
func TestEveryDatabaseIsScanned(t *testing.T) {
	t.Parallel()
	probe, err := localcluster.StartStandalone(t.Context(), localcluster.Options{})
	require.NoError(t, err)
	options, database := localcluster.Options{Primaries: 1}, 0
	if probe.Version().AtLeast(localcluster.Valkey, 9, 0) {
		options.Args, database = []string{"--cluster-databases", "4"}, 3
	}
	require.NoError(t, probe.Close())
	servers, err := localcluster.Start(t.Context(), options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, servers.Close()) })
	s := testCluster{Cluster: servers}
	s.config.Seeds = servers.Addresses()
	keys := s.openStore(t).keyspace
	_, err = keys.runCommand(t.Context(), database, "a:1", "SET", "a:1", "x")
	require.NoError(t, err)

	_, err = s.applyChange(t, Change{Rule: "{*}:*", MoveKeys: true})
	require.NoError(t, err)
	value, err := keys.runCommand(t.Context(), database, "a", "GET", "{a}a:1")
	require.NoError(t, err)
	require.Equal(t, "x", string(resp.Text(value)))
}

// A node with a timeout closes the connection of a scan while the keys of a page are being renamed.
func TestScanContinuesAfterItsConnectionCloses(t *testing.T) {
	runScenarios(t, map[string]func(*testing.T, testCluster){"closed between pages": func(t *testing.T, s testCluster) {
		const keyCount = 5000
		var pairs []string
		for i := range keyCount {
			pairs = append(pairs, "a:{x}"+strconv.Itoa(i), "x")
		}
		owner := s.getOwnerClient(t, pairs[0])
		require.NoError(t, owner.MSet(t.Context(), pairs).Err())
		change, err := newMappingChange(record{}, "{a}:*", true)
		require.NoError(t, err)
		visitedCount := 0
		require.NoError(t, s.openStore(t).keyspace.scanAffectedKeys(t.Context(), change, func(page []affectedKey) error {
			visitedCount += len(page)
			return owner.ClientKillByFilter(t.Context(), "TYPE", "normal").Err()
		}))
		require.Equal(t, keyCount, visitedCount)
	}})
}
