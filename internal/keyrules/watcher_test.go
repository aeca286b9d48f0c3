package keyrules

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/slots"
)

func TestRuleRegistration(t *testing.T) {
	runScenarios(t, map[string]func(*testing.T, testCluster){
		"each proxy registers its own rules": func(t *testing.T, s testCluster) {
			withoutRules := s.startWatcher(t)
			require.True(t, withoutRules.latest.Load().MatchesRecord())
			require.False(t, withoutRules.latest.Load().Stored)

			first, sameRule, other := s.startWatcher(t, "{a}:*"), s.startWatcher(t, "{a}:*"), s.startWatcher(t, "{b}:*")
			first.waitUntilReady(t)
			sameRule.waitUntilReady(t)
			other.waitUntilReady(t)
			withoutRules.waitForErrorReply(t, "a:1", "--key-rule '{a}:*'")
			first.waitForErrorReply(t, "b:1", "--key-rule '{b}:*'")
			require.Empty(t, first.getErrorReply("a:1")+withoutRules.getErrorReply("c:1"))
			require.True(t, withoutRules.latest.Load().Stored)

			recorded := s.getKey(t, recordKey)
			require.NoError(t, s.startWatcher(t, "{b}:*", "{a}:*").Ready())
			require.Equal(t, recorded, s.getKey(t, recordKey))
		},
		"a rule that would hide a key is rejected until the key is deleted": func(t *testing.T, s testCluster) {
			s.setKey(t, "a:1", "plain")
			s.setKey(t, "{b}b:1", "left from a lost record")
			w := s.startWatcher(t, "{a}:*", "{a:x}*", "{b}:*")
			w.waitForErrorReply(t, "a:2", "would hide keys")
			waitUntil(t, "the unrelated rule", func() bool { return s.readPhase(t, "{b}:*") == active })
			require.ErrorContains(t, w.Ready(), "would hide keys")
			require.NotContains(t, w.Ready().Error(), "a:1")
			require.NotErrorIs(t, w.Ready(), ErrRegistering)
			require.Empty(t, s.readPhase(t, "{a}:*")+s.readPhase(t, "{a:x}*"))
			s.deleteKey(t, "a:1")
			w.waitUntilReady(t)
		},
	})
}

func TestPendingRules(t *testing.T) {
	runScenarios(t, map[string]func(*testing.T, testCluster){
		"a key written before other proxies saw the pending rule withdraws the rule": func(t *testing.T, s testCluster) {
			s.setKey(t, recordKey, buildRecord("{a}:*=pending {b}:*=pending").encodeJSON())
			s.setKey(t, "a:1", "plain")
			s.startWatcher(t, "{a}:*", "{b}:*").waitForErrorReply(t, "a:1", "would hide")
			require.Equal(t, withdrawn, s.readPhase(t, "{a}:*"))
			require.Equal(t, active, s.readPhase(t, "{b}:*"))
		},
		"abandoned rules expire, and others are renewed": func(t *testing.T, s testCluster) {
			r := buildRecord("{a}:*=pending {b}:*=pending")
			s.setKey(t, recordKey, r.encodeJSON())
			registration := newRuleRegistration(s.openStore(t), nil, nil)
			registration.renewOrExpirePending(t.Context(), r, nil)
			require.Equal(t, r.encodeJSON(), s.getKey(t, recordKey))
			for e := range registration.firstSeen {
				registration.firstSeen[e] = time.Now().Add(-2 * pendingLifetime)
			}
			registration.renewOrExpirePending(t.Context(), r, []string{"{b}:*"})
			require.Equal(t, withdrawn, s.readPhase(t, "{a}:*"))
			require.Equal(t, pending, s.readPhase(t, "{b}:*"))
			require.Greater(t, registration.store.getCached().findEntry("{b}:*").Changed, r.Generation)
		},
		"a user without permissions": func(t *testing.T, s testCluster) {
			require.NoError(t, s.RunOnAllNodes(t.Context(), "ACL", "SETUSER", "keyless", "on", ">p", "+@all"))
			s.config.Credentials = func() redisclient.Credentials { return redisclient.Credentials{User: "keyless", Password: "p"} }
			require.True(t, s.startWatcher(t).waitUntilReady(t).latest.Load().MatchesRecord())
			w := s.startWatcher(t, "{a}:*")
			require.Contains(t, w.getErrorReply("a:1"), "NOPERM")
			require.Empty(t, w.getErrorReply("b:1"))
			require.ErrorContains(t, w.Ready(), "NOPERM")
		},
		"the nodes do not require the configured password yet": func(t *testing.T, s testCluster) {
			s.config.Credentials = func() redisclient.Credentials { return redisclient.Credentials{Password: "new"} }
			s.startWatcher(t, "{a}:*").waitUntilReady(t)
		},
		"a newer format is not overwritten": func(t *testing.T, s testCluster) {
			s.setKey(t, recordKey, `{"format":2}`)
			require.Contains(t, s.startWatcher(t, "{a}:*").getErrorReply("a:1"), "newer Slotwise")
			require.JSONEq(t, `{"format":2}`, s.getKey(t, recordKey))
		},
		"the record's node does not reply": func(t *testing.T, s testCluster) {
			s.setKey(t, recordKey, buildRecord("{a}:*").encodeJSON())
			require.NoError(t, s.getOwnerClient(t, recordKey).ClientPause(t.Context(), 4*time.Second).Err())
			s.startWatcher(t).waitForErrorReply(t, "a:1", "lacks it")
		},
	})
}

func TestRecordRestoration(t *testing.T) {
	runScenarios(t, map[string]func(*testing.T, testCluster){
		"every kind of loss": func(t *testing.T, s testCluster) {
			r := buildRecord("{a}:*=pending")
			older, expected := r.encodeJSON(), r.withPhase("{a}:*", active).encodeJSON()
			s.setKey(t, recordKey, expected)
			w := s.startWatcher(t, "{a}:*")
			for _, corruption := range [][]any{
				{"FLUSHALL"}, {"SET", recordKey, "junk"}, {"SET", recordKey, older},
				{"EVAL", "redis.call('DEL', KEYS[1]) return redis.call('SADD', KEYS[1], 1)", 1, recordKey},
			} {
				require.NoError(t, s.getOwnerClient(t, recordKey).Do(t.Context(), corruption...).Err())
				w.syncRecord()
				require.Equal(t, expected, s.getKey(t, recordKey), corruption)
				require.True(t, w.latest.Load().MatchesRecord())
			}

			s.setKey(t, recordKey, buildRecord("{recreated}:*").encodeJSON())
			waitUntil(t, "both records merged", func() bool { return s.readPhase(t, "{a}:*") == active })
			require.Equal(t, active, s.readPhase(t, "{recreated}:*"))
		},
		"while the record's slot migrates": func(t *testing.T, s testCluster) {
			s.setKey(t, recordKey, buildRecord("{a}:*").encodeJSON())
			w := s.startWatcher(t, "{a}:*")
			target := s.Nodes()[0]
			if target.Client() == s.getOwnerClient(t, recordKey) {
				target = s.Nodes()[1]
			}
			migration, err := s.BeginSlotMigration(t.Context(), slots.Of([]byte(recordKey)), target)
			require.NoError(t, err)
			require.NoError(t, s.RunOnPrimaries(t.Context(), "FLUSHALL"))
			w.syncRecord()
			require.EqualValues(t, 1, target.Client().DBSize(t.Context()).Val())
			require.NoError(t, migration.Finish(t.Context()))
			require.Equal(t, active, s.readPhase(t, "{a}:*"))
		},
		"a stale proxy restores only rules that the stored keys confirm": func(t *testing.T, s testCluster) {
			s.setKey(t, recordKey, buildRecord("{used}:* {unused}:* {own}:* {moved}:*").encodeJSON())
			stale := s.openStore(t, "{own}:*", "{moved}:*")
			_, err := stale.refreshRecord(t.Context())
			require.NoError(t, err)
			s.deleteKey(t, recordKey)
			s.setKey(t, "{used}used:1", "x")
			s.setKey(t, "moved:1", "x")
			stale.getCached().readTime = time.Now().Add(-time.Minute)
			r, err := stale.refreshRecord(t.Context())
			require.NoError(t, err)
			require.Equal(t, []string{"{used}:*", "{own}:*"}, r.buildKeyMapping(phase.isLive).Rules())
			require.Equal(t, r.encodeJSON(), s.getKey(t, recordKey))
		},
		"a removed rule is registered again only by a newly started proxy": func(t *testing.T, s testCluster) {
			before := buildRecord("{a}:*").encodeJSON()
			s.setKey(t, recordKey, before)
			w := s.startWatcher(t, "{a}:*")
			_, err := s.applyChange(t, Change{Rule: "{a}:*", Remove: true})
			require.NoError(t, err)
			w.waitForErrorReply(t, "a:1", "was removed")
			s.setKey(t, recordKey, before)
			w.syncRecord()
			require.Equal(t, removed, s.readPhase(t, "{a}:*"))
			require.ErrorContains(t, w.Ready(), "was removed")
			s.startWatcher(t, "{a}:*").waitUntilReady(t)
			w.waitUntilReady(t)
		},
	})
}
