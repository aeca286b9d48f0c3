package acl

import (
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

// probeUnrestricted is probePermission for UnrestrictedData or UnrestrictedChannels. It denies a user whose rules cannot be read.
func (c *Cache) probeUnrestricted(t *task.Task, permission Permission) (Decision, []byte) {
	user, failure := c.readUser(t)
	if failure != nil {
		return Unknown, failure
	}
	if user == nil || resp.IsNull(user) {
		return Denied, restrictedReply
	}
	databases := resp.Field(user, "databases")
	if resp.FieldText(user, "commands") != "+@all" || resp.FieldText(user, "keys") != "~*" ||
		!resp.IsNull(databases) && string(resp.Text(databases)) != "alldbs" ||
		permission == UnrestrictedChannels && resp.FieldText(user, "channels") != "&*" {
		return Denied, restrictedReply
	}
	return Allowed, nil
}

var restrictedReply = resp.Error("NOPERM the user's ACL has restrictions")

// renewUnrestricted starts probes for those of the two permissions that are granted. It accompanies a probe of Multi, so
// that a transaction that needs both decisions waits for one round trip.
func (c *Cache) renewUnrestricted() {
	for _, permission := range []Permission{UnrestrictedData, UnrestrictedChannels} {
		if entry := &c.entries[permission]; entry.decision == Allowed {
			c.startProbe(permission, entry)
		}
	}
}
