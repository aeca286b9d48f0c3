package migrate

import (
	"context"
	"fmt"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// maxClockDifference is how far the clock of a primary may be from the source's. Expiry times are copied as absolute
// times, so a key expires that much earlier or later in the cluster.
const maxClockDifference = 250 * time.Millisecond

// checkClocks fails if the clock of a primary provably differs from the source's by more than maxClockDifference. It
// skips a server that does not report its time.
func (m *migration) checkClocks(ctx context.Context) error {
	source, err := m.source.ReadClock(ctx)
	if redisclient.IsDenied(err) {
		return nil
	} else if err != nil {
		return err
	}
	return m.target.ForEachPrimary(ctx, func(conn *redisclient.Conn) error {
		primary, err := conn.ReadClock(ctx)
		advance := primary.ServerTime.Sub(source.ServerTime) // with equal clocks, this is the time between the samples
		difference := max(advance-primary.ReceivedAt.Sub(source.SentAt), primary.SentAt.Sub(source.ReceivedAt)-advance)
		if redisclient.IsDenied(err) {
			return nil
		} else if err != nil || difference <= maxClockDifference {
			return err
		}
		return fmt.Errorf("the clocks of the source and a primary of the cluster differ by at least %s, so keys would "+
			"expire at the wrong time; synchronize them to within %s", difference.Round(time.Millisecond), maxClockDifference)
	})
}
