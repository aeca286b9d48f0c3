package cluster

import (
	"context"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/redisclient"
)

// configRetryInterval is how long CONFIG GET is not sent to a node that has rejected it.
const configRetryInterval = time.Minute

// outputLimit says whether a node closes a connection whose replies take too much of its memory.
type outputLimit struct {
	isSet bool
	// logThresholds is read with the same CONFIG GET. It is nil if that is denied.
	logThresholds *redisclient.LogThresholds
	// configRetryAt is when CONFIG GET may next be sent.
	configRetryAt time.Time
}

// queueConfigGet adds the command for readOutputLimit to pipeline and returns it, or returns nil before l.configRetryAt.
func (l outputLimit) queueConfigGet(ctx context.Context, pipeline redis.Pipeliner) *redis.MapStringStringCmd {
	if time.Now().Before(l.configRetryAt) {
		return nil
	}
	command := redis.NewMapStringStringCmd(ctx, "CONFIG", "GET", "maxmemory-clients", "client-output-buffer-limit",
		redisclient.LogThresholdSettings[0], redisclient.LogThresholdSettings[1], redisclient.LogThresholdSettings[2])
	_ = pipeline.Process(ctx, command) // which only queues it
	return command
}

// readOutputLimit returns the limit of client's node, or previous if that cannot be read. configGet is the result of
// queueConfigGet. Where that is denied or disabled, as on managed services, the limit counts as set once the node has closed
// a connection for it.
func readOutputLimit(ctx context.Context, client *redis.Client, configGet *redis.MapStringStringCmd, previous outputLimit) outputLimit {
	if configGet != nil {
		if settings, err := configGet.Result(); err == nil && len(settings) > 0 {
			return outputLimit{isSet: hasOutputLimit(settings), logThresholds: redisclient.ParseLogThresholds(settings)}
		} else if err != nil && !redisclient.IsRejected(err) {
			return previous
		}
		previous.configRetryAt = time.Now().Add(configRetryInterval)
	}
	if text, err := client.Info(ctx, "stats").Result(); err == nil {
		info := redisclient.ParseInfo(text)
		previous.isSet = previous.isSet || info.Int("evicted_clients")+info.Int("client_output_buffer_limit_disconnections") > 0
	}
	return previous
}

// hasOutputLimit reports whether settings, from CONFIG GET, limit the memory of ordinary connections.
func hasOutputLimit(settings map[string]string) bool {
	total, perClass := settings["maxmemory-clients"], settings["client-output-buffer-limit"]
	return strings.Trim(total, "0%") != "" || strings.Contains(perClass, "normal ") && !strings.Contains(perClass, "normal 0 0 ")
}
