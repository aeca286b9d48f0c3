package largekeys

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/values"
)

// stringOverheadBytes is the memory that a recorded string costs beyond its length.
const stringOverheadBytes = 32

// Position is a point in one server's replication stream.
type Position struct {
	ReplicationID string
	Offset        int64
}

// Change is a command that the origin has run.
type Change struct {
	// Arguments begin with the command name.
	Arguments [][]byte
	// KeyIndex is the index in Arguments of the key for which the change is recorded. 0 stands for 1.
	KeyIndex int
	// Position is the end of the command in the replication stream, or zero if there is no stream.
	Position Position
}

func (c Change) getName() string { return strings.ToUpper(string(c.Arguments[0])) }

// recordedCommand is a retained Change. Its first argument is in upper case.
type recordedCommand struct {
	arguments command
	keyIndex  int
	position  Position
}

func (r recordedCommand) hasPosition() bool { return r.position != Position{} }

// changes are the unapplied changes of one key.
type changes struct {
	// members are the fields, members or stream IDs to read again, and blocks the indexes of a string's blocks.
	members map[string]struct{}
	blocks  map[int64]struct{}
	// commands are those that the copier of the type interprets itself, in order.
	commands []recordedCommand
	// poppedEnds has ZRANGE and ZREVRANGE if a sorted set has lost its lowest and its highest members.
	poppedEnds []string
	// pendingIDs are, by consumer group, the stream IDs whose pending entries must be read again.
	pendingIDs map[string]map[values.StreamID]struct{}
	byteCount  int
}

// A rule records one command in c, and reports false if the effect of that command cannot be applied.
type rule func(c *changes, recorded recordedCommand) bool

// expiryCommands need no rule, since every Sync copies the expiry time.
var expiryCommands = []string{"EXPIRE", "PEXPIRE", "EXPIREAT", "PEXPIREAT", "PERSIST"}

// getExpiry returns the expiry time that the command sets, in Unix milliseconds, or math.MaxInt64 if it sets none.
func (c Change) getExpiry() int64 {
	name := c.getName()
	if len(c.Arguments) < 3 || !slices.Contains(expiryCommands, name) {
		return math.MaxInt64
	}
	const maxArgument = 1 << 50 // which cannot overflow below
	expiry := min(max(parseInteger(string(c.Arguments[2])), 0), maxArgument)
	if !strings.HasPrefix(name, "P") {
		expiry *= 1000
	}
	if !strings.HasSuffix(name, "AT") {
		expiry += time.Now().UnixMilli()
	}
	return expiry
}

// storeCommands write to one key, whose index is the value, and only read their other keys.
var storeCommands = map[string]int{
	"SINTERSTORE": 1, "SUNIONSTORE": 1, "SDIFFSTORE": 1, "ZINTERSTORE": 1, "ZUNIONSTORE": 1, "ZDIFFSTORE": 1,
	"ZRANGESTORE": 1, "GEOSEARCHSTORE": 1, "BITOP": 2, "COPY": 2,
}

// addChange records change by the rule for its command, and reports false if there is none or the rule does.
func (c *changes) addChange(rules map[string]rule, change Change) bool {
	name, keyIndex := change.getName(), max(change.KeyIndex, 1)
	if writtenIndex, isStore := storeCommands[name]; isStore && change.KeyIndex > 0 && keyIndex != writtenIndex {
		return true
	} else if slices.Contains(expiryCommands, name) { // a script's command may be reported without its time
		return len(change.Arguments) > 2 || name == "PERSIST"
	}
	record := rules[name]
	if record == nil {
		return false
	}
	arguments := make(command, len(change.Arguments))
	for i, argument := range change.Arguments {
		arguments[i] = string(argument)
	}
	arguments[0] = name
	return record(c, recordedCommand{arguments, keyIndex, change.Position})
}

func (c *changes) addMember(member string) {
	if c.members == nil {
		c.members = map[string]struct{}{}
	}
	if !c.hasMember(member) {
		c.members[member] = struct{}{}
		c.byteCount += len(member) + stringOverheadBytes
	}
}

func (c *changes) hasMember(member string) bool {
	_, found := c.members[member]
	return found
}

func (c *changes) addCommand(recorded recordedCommand) {
	c.commands = append(c.commands, recorded)
	c.byteCount += recorded.getByteCount()
}

func (r recordedCommand) getByteCount() (byteCount int) {
	for _, argument := range r.arguments {
		byteCount += len(argument) + stringOverheadBytes
	}
	return byteCount
}

// ignoreCommand is the rule for a command whose effect each step finds by itself.
func ignoreCommand(*changes, recordedCommand) bool { return true }

// newMemberRule returns the rule for a command that names a member at firstIndex, and, unless stride is 0, at every
// stride arguments after it.
func newMemberRule(firstIndex, stride int) rule {
	return func(c *changes, recorded recordedCommand) bool {
		for i := firstIndex; i < len(recorded.arguments); i += stride {
			if c.addMember(recorded.arguments[i]); stride == 0 {
				break
			}
		}
		return firstIndex < len(recorded.arguments)
	}
}

// newCountedRule returns the rule for a command that names its members after keyword and their count, one every stride
// arguments. The keyword is at firstIndex or later.
func newCountedRule(keyword string, firstIndex, stride int) rule {
	return func(c *changes, recorded recordedCommand) bool {
		arguments := recorded.arguments
		for i := firstIndex; i+2 < len(arguments); i++ {
			if !strings.EqualFold(arguments[i], keyword) {
				continue
			}
			count, err := strconv.Atoi(arguments[i+1])
			for index := i + 2; index < len(arguments) && count > 0; index, count = index+stride, count-1 {
				c.addMember(arguments[index])
			}
			return err == nil
		}
		return false
	}
}

// parseInteger returns the value of text, which a server has accepted as an integer.
func parseInteger(text string) int64 {
	value, _ := strconv.ParseInt(text, 10, 64)
	return value
}

func formatInteger(value int64) string { return strconv.FormatInt(value, 10) }
