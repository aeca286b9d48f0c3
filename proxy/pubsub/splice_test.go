package pubsub

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// arrival is one copy of a published message. number counts the messages of its origin node.
type arrival struct {
	at             time.Duration
	isOld          bool
	origin, number int
	frame          []byte
}

// generateArrivals returns both copies of the messages that originCount nodes publish in three seconds. Each copy takes
// up to maxDelay, but keeps its order within its origin. A share of the messages, repeatShare, has one content.
func generateArrivals(random *rand.Rand, originCount int, interval, maxDelay time.Duration, repeatShare float64) (arrivals []arrival) {
	for origin := range originCount {
		var latest [2]time.Duration
		for number, at := 0, time.Duration(0); at < 3*time.Second; number, at = number+1, at+time.Duration(random.Int64N(int64(2*interval))) {
			frame := fmt.Appendf(nil, ">%d:%d", origin, number)
			if random.Float64() < repeatShare {
				frame = fmt.Appendf(nil, ">%d:repeated", origin)
			}
			for side := range latest {
				latest[side] = max(latest[side], at+time.Duration(random.Int64N(int64(maxDelay))))
				arrivals = append(arrivals, arrival{latest[side], side == 0, origin, number, frame})
			}
		}
	}
	slices.SortStableFunc(arrivals, func(a, b arrival) int { return cmp.Compare(a.at, b.at) })
	return arrivals
}

// runSplicer subscribes to the new stream at subscribedAt, and switches to it at the first exact splice. It returns the delivered frames.
func runSplicer(arrivals []arrival, subscribedAt time.Duration) (delivered [][]byte, hasSwitched bool) {
	s, checkAt := newSplicer[int](subscribedAt), subscribedAt
	var duplicates duplicateSet
	for _, a := range arrivals {
		for ; !hasSwitched && checkAt <= a.at; checkAt += checkInterval {
			s.removeExpired(checkAt)
			var result splice[int]
			result, hasSwitched = s.findSplice(checkAt)
			for _, message := range result.onlyOld {
				duplicates.addMessage(message.hash, checkAt)
			}
			for _, message := range result.onlyNew {
				delivered = append(delivered, message.frame)
			}
		}
		if !hasSwitched && a.at >= subscribedAt {
			s.addMessage(a.isOld, 0, a.frame, a.at)
		}
		if a.isOld != hasSwitched && !duplicates.removeMessage(a.frame) {
			delivered = append(delivered, a.frame)
		}
	}
	return delivered, hasSwitched
}

func TestSpliceLosesRepeatsAndReordersNothing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		originCount, repeatShare := rapid.IntRange(1, 3).Draw(t, "origins"), rapid.SampledFrom([]float64{0, 0.5, 1}).Draw(t, "repeatShare")
		if repeatShare == 0.5 { // with several origins, different histories could give the same two streams
			originCount = 1
		}
		interval, maxDelay := time.Duration(rapid.IntRange(3, 50).Draw(t, "interval")), time.Duration(rapid.IntRange(1, 90).Draw(t, "maxDelay"))
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		arrivals := generateArrivals(random, originCount, interval*time.Millisecond, maxDelay*time.Millisecond, repeatShare)
		delivered, hasSwitched := runSplicer(arrivals, 200*time.Millisecond)

		expectedByOrigin, actualByOrigin := map[byte][]string{}, map[byte][]string{}
		for _, a := range arrivals {
			if a.isOld {
				expectedByOrigin[a.frame[1]] = append(expectedByOrigin[a.frame[1]], string(a.frame))
			}
		}
		for _, frame := range delivered {
			actualByOrigin[frame[1]] = append(actualByOrigin[frame[1]], string(frame))
		}
		require.Equal(t, expectedByOrigin, actualByOrigin)
		if originCount == 1 && repeatShare < 1 {
			require.True(t, hasSwitched)
		}
	})
}

func TestSplicerKeepsBoundedFrames(t *testing.T) {
	s, frame := newSplicer[int](0), make([]byte, 1<<20)
	for range 2 * maxSplicerBytes / len(frame) {
		s.addMessage(false, 0, frame, time.Second)
	}
	require.Equal(t, maxSplicerBytes, s.frameBytes)
	require.Len(t, s.estimateSplice(time.Second).onlyNew, maxSplicerBytes/len(frame))
	s.removeExpired(time.Minute)
	require.Zero(t, s.frameBytes)
}
