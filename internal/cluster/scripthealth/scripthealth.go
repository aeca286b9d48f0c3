// Package scripthealth detects a Valkey node on which every redis.call fails. On the affected versions, one cross-slot
// command in a script leaves a flag on the internal client that all scripts share, and only a restart clears it.
package scripthealth

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

// Explanation follows the name of a node whose state is redisclient.ScriptsBroken.
const Explanation = "fails every redis.call, because a script has run a cross-slot command on it (a bug in Valkey). " +
	"Restart the node, after a failover if it is a primary, and upgrade to Valkey 9.0.8, 9.1.4 or later"

// errorText is in the error of every redis.call on a broken node, and in that for a key of another node.
const errorText = "to access a non local key in a cluster node"

// ProbeScript runs a read-only command without keys that the user may run. It returns ProbeBroken if that fails as on a
// broken node, 0 if it succeeds, and otherwise nil.
const ProbeScript = `#!lua flags=no-writes,allow-stale
for _, command in ipairs{{'command', 'count'}, {'ping'}, {'time'}, {'dbsize'}} do
  if redis.acl_check_cmd(unpack(command)) then
    local reply = redis.pcall(unpack(command))
    if type(reply) ~= 'table' or not reply.err then return 0 end
    if string.find(reply.err, '` + errorText + `', 1, true) then return 1 end
  end
end`

// ProbeBroken is the result of ProbeScript on a broken node.
const ProbeBroken = 1

// deniedRetryInterval is how long a node that has denied the probe gets no other. Each denial enters its ACL LOG.
const deniedRetryInterval = 10 * time.Minute

// probeCommands are tried in order.
var probeCommands = []string{"EVAL_RO", "EVAL"}

// IsSymptom reports whether a script's error reply is the one that a broken node gives.
func IsSymptom(reply []byte) bool { return bytes.Contains(reply, []byte(errorText)) }

// FormatMarker returns the script whose presence in a node's cache records that the process runID is broken. It informs
// users who may not run ProbeScript, and disappears with the fault. Its text is a stored format, of version 1.
func FormatMarker(runID string) string { return "-- slotwise 1: redis.call fails in run " + runID }

// isAffectedVersion reports whether version, the valkey_version of INFO, has the bug.
func isAffectedVersion(version string) bool {
	var minor, patch int
	_, err := fmt.Sscanf(version, "9.%d.%d", &minor, &patch)
	return err == nil && (minor == 0 && patch < 8 || minor == 1 && patch < 4)
}

// Result is what the checks of one server process have found. The zero value precedes the first check.
type Result struct {
	State redisclient.ScriptState
	runID string
	// deniedCount is the number of probeCommands that the node has denied since retryAt was set.
	deniedCount int
	retryAt     time.Time
}

// CheckNode returns the result for client's node, whose INFO server is info, given its previous result. It sends nothing
// to a server without the bug.
func CheckNode(ctx context.Context, client *redis.Client, info redisclient.Info, previous Result) Result {
	if !isAffectedVersion(info.Get("valkey_version")) {
		return Result{}
	}
	r := previous
	if runID := info.Get("run_id"); r.runID != runID {
		r = Result{runID: runID}
	}
	if r.State != redisclient.ScriptsBroken {
		r.State = r.runProbe(ctx, client)
	}
	if r.State == redisclient.ScriptsWorking {
		return r
	}
	marker := FormatMarker(r.runID)
	if exists := client.ScriptExists(ctx, scripts.SHA([]byte(marker))).Val(); len(exists) == 1 && exists[0] {
		r.State = redisclient.ScriptsBroken
	} else if r.State == redisclient.ScriptsBroken {
		client.ScriptLoad(ctx, marker) // the next check repeats a load that fails or is flushed
	}
	return r
}

// runProbe runs ProbeScript with the first of probeCommands that the node permits.
func (r *Result) runProbe(ctx context.Context, client *redis.Client) redisclient.ScriptState {
	if time.Now().After(r.retryAt) {
		r.deniedCount, r.retryAt = 0, time.Now().Add(deniedRetryInterval)
	}
	for ; r.deniedCount < len(probeCommands); r.deniedCount++ {
		switch result, err := client.Do(ctx, probeCommands[r.deniedCount], ProbeScript, 0).Int(); {
		case redisclient.IsDenied(err):
		case err != nil:
			return redisclient.ScriptsUnchecked
		case result == ProbeBroken:
			return redisclient.ScriptsBroken
		default:
			return redisclient.ScriptsWorking
		}
	}
	return redisclient.ScriptsUnchecked
}
