package pubsub

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// maxScriptNames and maxScriptNameBytes bound the channels, and the patterns, whose counts one call of a script is given.
const (
	maxScriptNames     = 10_000
	maxScriptNameBytes = 512 << 10
)

var (
	errCountDenied  = errors.New("neither the client's user nor the control user may count subscribers")
	errTooManyNames = fmt.Errorf("more than %d channels or patterns, or %d bytes of their names, could match; "+
		"build the channel from literals, KEYS and ARGV, or ignore the result", maxScriptNames, maxScriptNameBytes)

	globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`)
)

// counter queries nodes for subscribers on behalf of one client, whose session belongs to user.
type counter struct {
	broker  *Broker
	task    *task.Task
	session task.Session
	user    acl.Identity
}

// NeedsCounts reports whether a call with request, on the owner of slot, cannot rely on that node's own subscriber counts.
func (b *Broker) NeedsCounts(request *scripts.ContextRequest, slot slots.Slot) bool {
	return needsShardCounts(request, slot) || b.needsChannelCounts(request, slot)
}

func needsShardCounts(request *scripts.ContextRequest, slot slots.Slot) bool {
	return request.RunsShardPubSub || request.ShardChannels.Prefixes != nil ||
		slices.ContainsFunc(request.ShardChannels.Names, func(name string) bool { return getSlot(ShardChannel, name) != slot })
}

func (b *Broker) needsChannelCounts(request *scripts.ContextRequest, slot slots.Slot) bool {
	n := b.Routing.GetOwner(routing.PubSubSlot)
	// The node's count for an event channel includes auxiliary patterns.
	mayBeEvent := func(name string) bool { return strings.HasPrefix(name, "__") }
	return request.RunsPubSub || !request.Channels.IsEmpty() && (n == nil || b.Routing.GetOwner(slot) != n ||
		slices.ContainsFunc(request.Channels.Names, mayBeEvent) || slices.ContainsFunc(request.Channels.Prefixes, mayBeEvent))
}

// CountForScript returns the subscribers that request asks for, for a call on slot. session belongs to user. If errorText is
// not empty, the counts are unknown and the call must be rejected with it.
func (b *Broker) CountForScript(
	t *task.Task, session task.Session, user acl.Identity, request *scripts.ContextRequest, slot slots.Slot,
) (subscribers scripts.Subscribers, errorText string) {
	c := counter{b, t, session, user}
	var err error
	switch {
	case !b.needsChannelCounts(request, slot):
	case t.Routing.IsUnreachable(t.Routing.GetOwner(routing.PubSubSlot)):
		subscribers.Channels = map[string]int64{} // no subscriber is connected to it
	default:
		// A control user of an earlier release has no permission to count, and its scripts must still run.
		if subscribers, err = c.countChannelsAndPatterns(request.Channels); errors.Is(err, errCountDenied) {
			b.warnOfUnknownCount(err)
			err = nil
		}
	}
	if err == nil && needsShardCounts(request, slot) {
		subscribers.ShardChannels, err = c.countSet(ShardChannel, request.ShardChannels)
		if errors.Is(err, errCountDenied) && !request.RunsShardPubSub {
			subscribers.IsShardCountDenied, err = true, nil // the node may accept the SPUBLISH, and then counts it
		}
	}
	if err != nil && request.IsGuess {
		b.warnOfUnknownCount(err) // the call may not need a count at all
		return scripts.Subscribers{}, ""
	}
	if err != nil {
		return scripts.Subscribers{}, "ERR not run: the script uses a count of subscribers, which cannot be determined: " + err.Error()
	}
	return subscribers, ""
}

// countChannelsAndPatterns returns the subscribers of the channels in set, and of the patterns that may match them.
func (c counter) countChannelsAndPatterns(set scripts.ChannelSet) (scripts.Subscribers, error) {
	channels, err := c.countSet(Channel, set)
	if err != nil {
		return scripts.Subscribers{}, err
	}
	reply, err := c.sendQuery(pubSubTarget, numPatFrame)
	if err != nil || resp.Int(reply) == 0 {
		return scripts.Subscribers{Channels: channels}, err
	}
	markers, err := c.sendQuery(pubSubTarget, markersFrame)
	if err != nil {
		return scripts.Subscribers{Channels: channels, PatternCount: resp.Int(reply)}, err
	}
	patterns := parseMarkers(markers, clientMarkerPrefix)
	maps.DeleteFunc(patterns, func(pattern string, _ int64) bool {
		return set.Prefixes == nil && !slices.ContainsFunc(set.Names, func(name string) bool { return slots.Glob([]byte(pattern), []byte(name)) })
	})
	patternCount := max(resp.Int(reply)-int64(len(parseMarkers(markers, auxiliaryMarkerPrefix))), 0)
	return scripts.Subscribers{Channels: channels, Patterns: patterns, PatternCount: patternCount}, checkNameLimits(slices.Collect(maps.Keys(patterns)))
}

func checkNameLimits(names []string) error {
	size := 0
	for _, name := range names {
		size += len(name)
	}
	if len(names) > maxScriptNames || size > maxScriptNameBytes {
		return errTooManyNames
	}
	return nil
}

// countSet returns the number of subscribers of each channel in set. kind is Channel or ShardChannel.
func (c counter) countSet(kind Kind, set scripts.ChannelSet) (map[string]int64, error) {
	names := slices.Clone(set.Names)
	for _, prefix := range slices.Compact(slices.Sorted(slices.Values(set.Prefixes))) {
		listed, err := c.listChannels(kind, prefix)
		if err != nil {
			return nil, err
		}
		names = append(append(names, prefix), listed...) // no pattern lists the empty name
	}
	slices.Sort(names)
	names = slices.Compact(names)
	if err := checkNameLimits(names); err != nil {
		return nil, err
	}
	return c.countChannels(kind, names)
}

// listChannels returns the channels of kind that clients have subscribed to, and that begin with prefix.
func (c counter) listChannels(kind Kind, prefix string) (names []string, err error) {
	subcommand, targets := "CHANNELS", []task.Target{pubSubTarget}
	if kind == ShardChannel {
		subcommand, targets = "SHARDCHANNELS", c.task.GetShardTargets()
	}
	for _, target := range targets {
		reply, err := c.sendQuery(target, resp.Command("PUBSUB", subcommand, globEscaper.Replace(prefix)+"*"))
		if err != nil {
			return nil, err
		}
		if count, _ := resp.Contents(reply); count > maxScriptNames {
			return nil, errTooManyNames
		}
		if kind == Channel {
			reply = c.broker.correctChannels(reply)
		}
		for _, channel := range resp.Elements(reply) {
			names = append(names, string(resp.Text(channel)))
		}
	}
	return names, nil
}

// countChannels returns the number of subscribers of each of names, which are of kind Channel or ShardChannel.
func (c counter) countChannels(kind Kind, names []string) (map[string]int64, error) {
	namesByNode := map[*routing.Node][]string{}
	for _, name := range names {
		n := c.task.Routing.GetOwner(getSlot(kind, name))
		namesByNode[n] = append(namesByNode[n], name)
	}
	counts := map[string]int64{}
	for _, names := range namesByNode {
		for chunk := range slices.Chunk(names, maxChannelsPerQuery) {
			reply, err := c.sendQuery(task.Target{Slot: getSlot(kind, chunk[0])}, formatNumSub(kind, chunk...))
			if err != nil {
				return nil, err
			}
			for pair := range slices.Chunk(resp.Elements(reply), 2) {
				name, count := string(resp.Text(pair[0])), resp.Int(pair[len(pair)-1])
				if count > maxPlausibleCount {
					var isKnown bool
					if count, isKnown = c.recountSubscribers(kind, name); !isKnown {
						return nil, errors.New("the node's PUBSUB NUMSUB returns an impossible count")
					}
				}
				counts[name] = count
			}
		}
	}
	return counts, nil
}

// formatNumSub returns the command that counts the subscribers of names, which are of kind Channel or ShardChannel.
func formatNumSub(kind Kind, names ...string) []byte {
	subcommand := "NUMSUB"
	if kind == ShardChannel {
		subcommand = "SHARDNUMSUB"
	}
	return resp.Command(append([]string{"PUBSUB", subcommand}, names...)...)
}

// sendQuery sends frame to target as the client's user or, if that is denied, as the control user. It returns the reply
// even with an error.
func (c counter) sendQuery(target task.Target, frame []byte) (reply []byte, err error) {
	switch reply = c.broker.sendToTargetAsAnyUser(c.task, task.Request{Session: c.session, Frame: frame}, target); {
	case !resp.IsError(reply):
		return reply, nil
	case isDenial(reply):
		return reply, fmt.Errorf("%w: %s", errCountDenied, resp.Text(reply))
	}
	return reply, errors.New(string(resp.Text(reply)))
}
