package redisclient

import (
	"cmp"
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"
)

// MinMajorVersion is the oldest supported major version of Redis. Valkey reports 7 as its Redis version.
const MinMajorVersion = 7

// explainUnsupportedServer returns an error that names the unmet requirement, if the server behind client is too old or
// is no cluster node, and otherwise nil. cause is its error reply to a CLUSTER command.
func explainUnsupportedServer(ctx context.Context, client *redis.Client, cause error) error {
	text, _ := client.Info(ctx, "server").Result() // without it, cause is the only evidence
	info := ParseInfo(text)
	mode, version := cmp.Or(info.Get("server_mode"), info.Get("redis_mode")), info.Get("redis_version")
	isTooOld := version != "" && info.Int("redis_version") < MinMajorVersion
	requirement := fmt.Sprintf("Slotwise needs Redis %d.0 or later, or Valkey", MinMajorVersion)
	var problem string
	switch {
	case mode == "sentinel":
		problem = "this is a Sentinel, so give the address of a cluster node"
	case mode == "standalone", HasCode(cause, "ERR This instance has cluster support disabled"):
		problem = "this is a standalone server, with cluster support disabled, so give the address of a cluster node"
		if isTooOld {
			problem += fmt.Sprintf(". It also runs Redis %s, and %s", version, requirement)
		}
	case isTooOld:
		problem = fmt.Sprintf("the server runs Redis %s, and %s", version, requirement)
	case version == "" && HasCode(cause, "ERR Unknown subcommand or wrong number of arguments"): // the wording before 7.0
		problem = fmt.Sprintf("the server runs a version before Redis %d.0, and %s", MinMajorVersion, requirement)
	default:
		return nil
	}
	return ServerError(problem) // which is never retried
}
