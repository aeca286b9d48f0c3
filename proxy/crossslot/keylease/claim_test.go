package keylease

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/slotwise/slotwise/internal/localcluster"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/temporarykeys"
)

// modelLease is the expected state of one lease's claim.
type modelLease struct {
	claim
	id        []byte
	keys      uint8
	state     claimState
	isExpired bool
}

// TestClaimScriptMatchesItsModel makes, renews, expires and withdraws random claims in one table of a real server.
func TestClaimScriptMatchesItsModel(t *testing.T) {
	node, err := localcluster.StartStandalone(t.Context(), localcluster.Options{})
	require.NoError(t, err)
	defer node.Close()
	tableKey := string(temporarykeys.GetLeaseTableKey(0))
	parseArgs := func(frame []byte) (args []any) {
		for _, element := range resp.Elements(frame) {
			args = append(args, resp.Text(element))
		}
		return args
	}
	rapid.Check(t, func(rt *rapid.T) {
		ctx, client := t.Context(), node.Client()
		require.NoError(rt, client.Del(ctx, tableKey).Err())
		leases := make([]modelLease, 4) // from the oldest
		for i := range leases {
			l := &leases[i]
			l.id, l.keys = fmt.Appendf(nil, "%032d", i), uint8(rapid.IntRange(1, 15).Draw(rt, "keys"))
			for key := range 4 {
				if l.keys&(1<<key) != 0 {
					l.addKey([]byte{byte(key)})
				}
			}
			if l.keys == 15 {
				l.keyHashes, l.coversTable = nil, true
			}
		}
		for range 15 {
			index, action := rapid.IntRange(0, 3).Draw(rt, "lease"), rapid.SampledFrom([]string{"claim", "claim", "claim", "expire", "withdraw"}).Draw(rt, "action")
			l := &leases[index]
			switch field := string(resp.Text(l.appendField(nil, l.id))); {
			case action == "withdraw":
				require.NoError(rt, client.HDel(ctx, tableKey, field).Err())
				l.state = 0
			case action == "expire" && l.state == claimHeld:
				require.NoError(rt, client.HSet(ctx, tableKey, field, time.Now().UnixMilli()-1).Err())
				l.isExpired = true
			case action == "claim":
				var (
					call     tableCall
					expected []int64
				)
				for _, index := range rapid.SliceOfNDistinct(rapid.IntRange(0, 3), 1, 3, rapid.ID).Draw(rt, "leases") {
					l, isRenewal := &leases[index], rapid.IntRange(0, 2).Draw(rt, "renewal") == 0
					call.arguments, call.claimCount = l.appendArguments(call.arguments, l.id, time.Hour, isRenewal), call.claimCount+1
					expected = append(expected, int64(applyClaim(leases, index, isRenewal)))
				}
				actual, err := client.Do(ctx, parseArgs(call.formatClaims(evalPrefix))...).Int64Slice()
				require.NoError(rt, err)
				require.Equal(rt, expected, actual)
			}
		}
	})
}

// applyClaim returns the expected result of a claim of leases[index], and updates leases.
func applyClaim(leases []modelLease, index int, isRenewal bool) claimState {
	own, state := &leases[index], claimHeld
	if own.state != claimHeld && isRenewal {
		return claimLost
	}
	for i := range leases {
		switch other := &leases[i]; {
		case own.state == claimHeld || i == index || other.state == 0 || other.keys&own.keys == 0:
		case other.isExpired:
			other.state = 0
		case i < index:
			state = claimRefused
		case other.state == claimHeld:
			state = max(state, claimWaiting)
		}
	}
	if state == claimRefused {
		return state
	}
	own.state, own.isExpired = state, false
	return state
}

func TestFenceAddsAtMostMaxFenceSize(t *testing.T) {
	for _, command := range [][]string{{"MSET", "a", "1"}, {"MSET", "a", "1", "b", "2"}} {
		var parsed resp.Request
		parsed.Index(resp.Command(command...))
		assert.LessOrEqual(t, len(AppendFencedMSET(nil, parsed.Args, time.Now().UnixMicro())), len(parsed.Frame)+MaxFenceSize)
	}
}
