package largekeys

import (
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/migrate/values"
)

// XREADGROUP and XAUTOCLAIM are replicated as XCLAIM and XGROUP. Without a replication stream, see copyDeliveries.
var streamRules = map[string]rule{
	"XADD": recordTrim, "XTRIM": recordTrim, "XGROUP": recordGroupCommand, "XREADGROUP": recordGroupRead,
	"XDEL": newMemberRule(2, 1), "XDELEX": newCountedRule("IDS", 2, 1), "XACKDEL": newCountedRule("IDS", 3, 1),
	"XACK": newPendingRule(3), "XCLAIM": newPendingRule(5),
}

// recordTrim accepts an XADD or XTRIM that removes at most a prefix of the entries, and changes nothing else. Each step
// finds both ends of the stream by itself.
func recordTrim(_ *changes, recorded recordedCommand) bool {
	for i := 2; i < len(recorded.arguments); i++ {
		switch strings.ToUpper(recorded.arguments[i]) {
		case "DELREF", "ACKED", "IDMP", "IDMPAUTO":
			return false
		case "NOMKSTREAM", "KEEPREF":
		case "MAXLEN", "MINID":
			if i++; i < len(recorded.arguments) && slices.Contains([]string{"~", "="}, recorded.arguments[i]) {
				i++
			}
		case "LIMIT":
			i++
		default: // the ID
			return true
		}
	}
	return len(recorded.arguments) > 2 // a script's command may be reported without its options
}

// recordGroupRead accepts an XREADGROUP without the option CLAIM, which changes pending entries that it does not name.
func recordGroupRead(_ *changes, recorded recordedCommand) bool {
	const firstOptionIndex = 4
	options := recorded.arguments[min(firstOptionIndex, recorded.keyIndex):recorded.keyIndex]
	return !slices.ContainsFunc(options, func(option string) bool { return strings.EqualFold(option, "CLAIM") })
}

// recordGroupCommand retains the subcommands that remove something. Each step reads the groups and consumers that exist.
func recordGroupCommand(c *changes, recorded recordedCommand) bool {
	if len(recorded.arguments) < 4 {
		return false
	}
	switch subcommand := strings.ToUpper(recorded.arguments[1]); subcommand {
	case "DESTROY", "DELCONSUMER":
		c.addCommand(recorded)
		return recorded.hasPosition() // otherwise it may have failed
	case "SETID":
		return recorded.hasPosition() // otherwise it hides deliveries from copyDeliveries
	default:
		return subcommand == "CREATE" || subcommand == "CREATECONSUMER"
	}
}

// newPendingRule returns the rule for a command that names a group, and IDs from firstIndex up to its options.
func newPendingRule(firstIndex int) rule {
	return func(c *changes, recorded recordedCommand) bool {
		if len(recorded.arguments) <= firstIndex {
			return false
		}
		for _, argument := range recorded.arguments[firstIndex:] {
			id, isValid := values.ParseStreamID(argument)
			if !isValid {
				break
			}
			c.addPendingID(recorded.arguments[2], id)
		}
		return true
	}
}

func (c *changes) addPendingID(group string, id values.StreamID) {
	if c.pendingIDs == nil {
		c.pendingIDs = map[string]map[values.StreamID]struct{}{}
	}
	if c.pendingIDs[group] == nil {
		c.pendingIDs[group] = map[values.StreamID]struct{}{}
		c.byteCount += len(group)
	}
	c.pendingIDs[group][id] = struct{}{}
	c.byteCount += stringOverheadBytes
}
