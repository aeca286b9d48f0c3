package redisclient

import (
	"context"
	"fmt"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
)

// ClockSample is a time that a server's clock showed between the local times SentAt and ReceivedAt.
type ClockSample struct{ ServerTime, SentAt, ReceivedAt time.Time }

// ReadClock samples the server's clock. It prefers INFO to TIME, which fewer users may run.
func (c *Conn) ReadClock(ctx context.Context) (ClockSample, error) {
	sentAt := time.Now()
	info, err := c.ReadInfo(ctx, "server")
	if microseconds := info.Int("server_time_usec"); microseconds != 0 || err != nil && !IsDenied(err) {
		return ClockSample{time.UnixMicro(microseconds), sentAt, time.Now()}, err
	}
	sentAt = time.Now()
	reply, err := c.Do(ctx, "TIME")
	if err != nil {
		return ClockSample{}, err
	}
	parts := resp.Elements(reply)
	if len(parts) != 2 {
		return ClockSample{}, fmt.Errorf("unexpected reply %.40q to TIME", reply)
	}
	return ClockSample{time.Unix(resp.Int(parts[0]), resp.Int(parts[1])*1000), sentAt, time.Now()}, nil
}
