package pubsub

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// A node lists its channels but not its patterns. So each pattern is announced by a subscription to a marker: a channel
// named by a prefix, a 16-digit hexadecimal ID, a colon and the pattern. The prefixes include the format's version.
const (
	markerPrefix = "__slotwise:"
	// clientMarkerPrefix is for one client's subscription, and auxiliaryMarkerPrefix for one pool's auxiliary pattern.
	clientMarkerPrefix    = markerPrefix + "1:client:"
	auxiliaryMarkerPrefix = markerPrefix + "1:auxiliary:"
	markerIDLength        = 16

	// countTimeout bounds how long a transaction waits for the node that counts subscribers.
	countTimeout = 2 * time.Second
	// countWarningInterval is the minimum time between two warnings about denied counts.
	countWarningInterval = time.Minute
	// maxChannelsPerQuery bounds one PUBSUB NUMSUB that the proxy composes.
	maxChannelsPerQuery = 256
)

var (
	pubSubTarget = task.Target{Slot: routing.PubSubSlot}
	numPatFrame  = resp.Command("PUBSUB", "NUMPAT")
	markersFrame = resp.Command("PUBSUB", "CHANNELS", markerPrefix+"1:[ac]*")
)

func formatMarker(prefix string, id uint64, pattern string) string {
	return fmt.Sprintf("%s%0*x:%s", prefix, markerIDLength, id, pattern)
}

// patternCounts maps a pattern to its number of markers.
type patternCounts map[string]int64

// parseMarkers returns the patterns of the markers with prefix in a reply to PUBSUB CHANNELS, which may be an error.
func parseMarkers(reply []byte, prefix string) patternCounts {
	counts := patternCounts{}
	if resp.IsError(reply) {
		return counts
	}
	for _, channel := range resp.Elements(reply) {
		if rest, found := bytes.CutPrefix(resp.Text(channel), []byte(prefix)); found && len(rest) > markerIDLength {
			counts[string(rest[markerIDLength+1:])]++
		}
	}
	return counts
}

func (counts patternCounts) countMatches(channel []byte) (total int64) {
	for pattern, count := range counts {
		if slots.Glob([]byte(pattern), channel) {
			total += count
		}
	}
	return total
}

// sendAsAnyUser sends request to the node that counts subscribers in its own session or, if that is denied, as the control user.
func (b *Broker) sendAsAnyUser(t *task.Task, request task.Request) []byte {
	return b.sendToTargetAsAnyUser(t, request, pubSubTarget)
}

func (b *Broker) sendToTargetAsAnyUser(t *task.Task, request task.Request, target task.Target) []byte {
	reply := t.Send(request, target).Reply
	if resp.HasCode(reply, "NOPERM") {
		request.Session = b.Backend.GetUserSession(controlUser)
		reply = t.Send(request, target).Reply
	}
	return reply
}

// ServeNumPat serves PUBSUB NUMPAT, without the auxiliary patterns.
func (b *Broker) ServeNumPat(t *task.Task) []byte {
	return b.correctNumPat(t, t.Session, t.Send(task.Request{Session: t.Session, Frame: t.Frame}, pubSubTarget).Reply)
}

func (b *Broker) correctNumPat(t *task.Task, session task.Session, reply []byte) []byte {
	if resp.IsError(reply) || resp.Int(reply) == 0 {
		return reply
	}
	auxiliary := parseMarkers(b.sendAsAnyUser(t, task.Request{Session: session, Frame: markersFrame}), auxiliaryMarkerPrefix)
	return resp.Integer(max(resp.Int(reply)-int64(len(auxiliary)), 0))
}

// ServeChannels serves PUBSUB CHANNELS, without the channels of auxiliary subscriptions.
func (b *Broker) ServeChannels(t *task.Task) []byte {
	return b.correctChannels(t.Send(task.Request{Session: t.Session, Frame: t.Frame}, pubSubTarget).Reply)
}

func (b *Broker) correctChannels(reply []byte) []byte {
	if resp.IsError(reply) {
		return reply
	}
	return resp.Array(slices.DeleteFunc(resp.Elements(reply), func(channel []byte) bool {
		event, isEvent := parseEventChannel(string(resp.Text(channel)))
		return bytes.HasPrefix(resp.Text(channel), []byte(markerPrefix)) || isEvent && len(b.KeyMapper.GetClientName(event.key)) < len(event.key)
	})...)
}

// IsEventChannel reports whether channel is named like those of keyspace events, so that a PUBLISH needs ServeEventPublish.
func IsEventChannel(channel []byte) bool {
	return bytes.HasPrefix(channel, []byte("__")) && slots.Glob([]byte(allEventsPattern), channel)
}

// ServeEventPublish serves a PUBLISH for which IsEventChannel is true. The node authorizes and counts the client's own command.
// Subscribers receive events in their stored form, so under key mapping that form is published too.
func (b *Broker) ServeEventPublish(t *task.Task) []byte {
	channel, payload := t.Args[1], t.Args[2]
	auxiliary := parseMarkers(b.sendAsAnyUser(t, task.Request{Session: t.Session, Frame: markersFrame}), auxiliaryMarkerPrefix)
	reply := t.Send(task.Request{Session: t.Session, Frame: t.Frame, AtMostOnce: true}, pubSubTarget).Reply
	if resp.IsError(reply) {
		return reply
	}
	t.Commit()
	if frame := b.FormatStoredPublish(channel, payload); frame != nil {
		if failure := b.sendAsAnyUser(t, task.Request{Session: t.Session, Frame: frame, AtMostOnce: true}); resp.IsError(failure) {
			return failure
		}
	}
	return resp.Integer(max(resp.Int(reply)-auxiliary.countMatches(channel), 0))
}

// FormatStoredPublish returns the PUBLISH of the stored form of the event on channel with payload, or nil if that form does not differ.
func (b *Broker) FormatStoredPublish(channel, payload []byte) []byte {
	event, isEvent := parseEvent(channel, payload)
	stored, ok := event.toStoredForm(b.KeyMapper.GetMapping())
	if !isEvent || !ok || len(stored.key) <= len(event.key) {
		return nil
	}
	storedChannel, storedPayload := formatEvent(stored)
	return resp.AppendArgs(nil, [][]byte{[]byte("PUBLISH"), storedChannel, storedPayload})
}

// Query is a command in a transaction whose result depends on the subscribers.
type Query struct {
	// Channel is set for a PUBLISH. Otherwise Name is "pubsub|numsub", "pubsub|numpat" or "pubsub|channels", and Frame is the command.
	Name           string
	Channel, Frame []byte
}

// RunQueries returns the result that each of queries has on the node that counts subscribers, without publishing
// anything. session belongs to user. A result is nil if it is unknown.
func (b *Broker) RunQueries(t *task.Task, session task.Session, user acl.Identity, queries []Query) (results [][]byte) {
	results = make([][]byte, len(queries))
	if t.Routing.IsUnreachable(t.Routing.GetOwner(routing.PubSubSlot)) {
		return results // no subscriber is connected to it
	}
	t.RestartTimeout(t.Now() + min(countTimeout-t.Routing.WaitTimeout, 0))
	counts := b.countSubscribers(t, session, user, queries)
	for i, query := range queries {
		if count, isKnown := counts[string(query.Channel)]; query.Name == "publish" {
			if isKnown {
				results[i] = resp.Integer(count)
			}
			continue
		}
		reply := t.Send(task.Request{Session: session, Frame: query.Frame}, pubSubTarget).Reply
		switch query.Name {
		case "pubsub|numpat":
			reply = b.correctNumPat(t, session, reply)
		case "pubsub|channels":
			reply = b.correctChannels(reply)
		}
		results[i] = reply
	}
	return results
}

// countSubscribers returns the number of subscribers that each PUBLISH in queries would reach, by channel, as far as nodes tell.
func (b *Broker) countSubscribers(t *task.Task, session task.Session, user acl.Identity, queries []Query) map[string]int64 {
	var channels []string
	for _, query := range queries {
		if query.Name == "publish" {
			channels = append(channels, string(query.Channel))
		}
	}
	slices.Sort(channels)
	counts, err := counter{b, t, session, user}.countChannels(Channel, slices.Compact(channels))
	if err != nil {
		b.warnOfUnknownCount(err)
		return nil
	}
	// Listing the markers takes time in proportion to all channels, so it is skipped if there is no pattern.
	if len(counts) > 0 && string(b.sendAsAnyUser(t, task.Request{Session: session, Frame: numPatFrame})) != string(resp.Integer(0)) {
		patterns := parseMarkers(b.sendAsAnyUser(t, task.Request{Session: session, Frame: markersFrame}), clientMarkerPrefix)
		for channel := range counts {
			counts[channel] += patterns.countMatches([]byte(channel))
		}
	}
	return counts
}

func (b *Broker) warnOfUnknownCount(cause error) {
	if now := b.Scheduler.Now(); now >= b.countWarningAt {
		b.countWarningAt = now + countWarningInterval
		b.Log.Warn("PUBLISH in a transaction or script returns only its own node's count", zap.NamedError("cause", cause))
	}
}
