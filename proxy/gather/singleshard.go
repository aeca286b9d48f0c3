package gather

import (
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

const (
	reasonOldTimeSeries = "this version of RedisTimeSeries would cover only one shard; use version 1.6 or later"
	reasonNoCoordinator = "this build of RediSearch has no coordinator, so it would cover only one shard; use Redis 8 " +
		"or a build with the coordinator, or give the index's name and each of its prefixes the same hash tag"
)

// serveOnOneShard serves a command of a module that never involves other shards. That is correct only for a search
// index whose documents are all in the slot of its name.
func (s *server) serveOnOneShard(t *task.Task, gathering commands.Gathering) []byte {
	if gathering.Family == commands.TimeSeries {
		return formatRefusal(t, reasonOldTimeSeries)
	}
	name := getIndexName(t, gathering)
	if _, isTagged := slots.Tag(name); !isTagged {
		return formatRefusal(t, reasonNoCoordinator)
	}
	prefixes, failure := getPrefixes(t, name)
	if failure != nil {
		return failure
	}
	if len(prefixes) == 0 || slices.ContainsFunc(prefixes, func(prefix []byte) bool {
		_, isTagged := slots.Tag(prefix)
		return !isTagged || slots.Of(prefix) != slots.Of(name)
	}) {
		return formatRefusal(t, reasonNoCoordinator)
	}
	result := s.sendCommand(t, gathering)
	if gathering.IsQuery && result.WasAnswered() && result.Node != t.Routing.GetOwner(slots.Of(name)) {
		return resp.Errorf("ERR the slot of the index %s is migrating, so its documents are on two shards", resp.Quote(name))
	}
	return result.Reply
}

// getPrefixes returns the key prefixes of the index called name: from the command of t if that creates the index, and
// otherwise from FT.INFO.
func getPrefixes(t *task.Task, name []byte) (prefixes [][]byte, failure []byte) {
	if t.Command.Name == "ft.create" || t.Command.Name == "ft._createifnx" {
		return parsePrefixes(t.Args[2:]), nil
	}
	reply := t.Send(task.Request{Session: t.Session, Frame: resp.Command("FT.INFO", string(name))}, task.KeyTarget(name)).Reply
	if resp.IsError(reply) {
		return nil, reply
	}
	for _, prefix := range resp.Elements(resp.Field(resp.Field(reply, "index_definition"), "prefixes")) {
		prefixes = append(prefixes, resp.Text(prefix))
	}
	return prefixes, nil
}

// parsePrefixes returns the operands of every PREFIX among the options of FT.CREATE, or nil if a count is invalid.
func parsePrefixes(options [][]byte) (prefixes [][]byte) {
	for len(options) > 1 && !resp.IsKeyword(options[0], "schema") {
		if !resp.IsKeyword(options[0], "prefix") {
			options = options[1:]
			continue
		}
		count, isValid := resp.ParseInt(options[1])
		if options = options[2:]; !isValid || count < 1 || count > int64(len(options)) {
			return nil
		}
		prefixes, options = append(prefixes, options[:count]...), options[count:]
	}
	return prefixes
}
