package largekeys

import (
	"context"
	"fmt"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/values"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

var fieldListRule = newCountedRule("FIELDS", 2, 1)

var hashRules = map[string]rule{
	"HSET": newMemberRule(2, 2), "HMSET": newMemberRule(2, 2), "HDEL": newMemberRule(2, 1),
	"HSETNX": newMemberRule(2, 0), "HINCRBY": newMemberRule(2, 0), "HINCRBYFLOAT": newMemberRule(2, 0),
	"HEXPIRE": fieldListRule, "HPEXPIRE": fieldListRule, "HEXPIREAT": fieldListRule, "HPEXPIREAT": fieldListRule,
	"HPERSIST": fieldListRule, "HGETDEL": fieldListRule, "HGETEX": fieldListRule, "HSETEX": newCountedRule("FIELDS", 2, 2),
}

type hashCollection struct {
	// originLacksExpiry is set once the origin has rejected HPEXPIRETIME as unknown.
	originLacksExpiry bool
}

func (*hashCollection) getScanCommand() string { return "HSCAN" }

func (h *hashCollection) parseScanPage(ctx context.Context, s *session, elements [][]byte) ([]member, error) {
	members := make([]member, len(elements)/2)
	for i := range members {
		members[i] = member{name: string(elements[2*i]), isPresent: true, value: string(elements[2*i+1])}
	}
	return members, h.readExpiries(ctx, s, &s.Origin, members)
}

func (h *hashCollection) readMembers(ctx context.Context, s *session, side *Side, names []string) ([]member, error) {
	reply, err := side.readOne(ctx, "HMGET", names...)
	if err != nil {
		return nil, err
	}
	members := make([]member, len(names))
	for i, value := range resp.Elements(reply) {
		if members[i].name = names[i]; !resp.IsNull(value) {
			members[i].isPresent, members[i].value = true, string(resp.Text(value))
		}
	}
	return members, h.readExpiries(ctx, s, side, members)
}

// readExpiries sets the expiry time of each of members, or marks it as absent if it no longer exists on side.
func (h *hashCollection) readExpiries(ctx context.Context, s *session, side *Side, members []member) error {
	if h.originLacksExpiry || len(members) == 0 {
		return nil
	}
	reply, err := side.readOne(ctx, "HPEXPIRETIME", append([]string{"FIELDS", formatInteger(int64(len(members)))}, listMemberNames(members)...)...)
	if redisclient.HasCode(err, "ERR unknown command") {
		h.originLacksExpiry = side == &s.Origin
		return nil
	} else if err != nil {
		return err
	}
	expiries := resp.Elements(reply)
	if len(expiries) != len(members) {
		return fmt.Errorf("%w: the key was deleted", errDiverged)
	}
	for i, element := range expiries {
		if expiry := resp.Int(element); expiry == values.NoSuchKey {
			members[i] = member{name: members[i].name}
		} else if expiry > 0 && members[i].isPresent {
			members[i].expiresAt = expiry
			s.lengthCommand = "" // HLEN counts the expired fields that a server has not deleted yet
		}
	}
	return nil
}

func (*hashCollection) buildWrites(side Side, members []member, absentNames []string) []command {
	writes := []command{side.buildCommand("HSET"), side.buildCommand("HDEL", absentNames...)}
	for _, m := range members {
		writes[0] = append(writes[0], m.name, m.value) // which also removes the field's expiry
		if m.expiresAt > 0 {
			writes = append(writes, side.buildCommand("HPEXPIREAT", formatInteger(m.expiresAt), "FIELDS", "1", m.name))
		}
	}
	return writes
}

// isNearExpiry reports whether expiresAt, in Unix milliseconds or 0, may have passed on either side.
func isNearExpiry(expiresAt int64) bool {
	return expiresAt > 0 && expiresAt < time.Now().Add(clockMargin).UnixMilli()
}
