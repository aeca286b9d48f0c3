package pubsub

import (
	"bytes"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// The proxy's own patterns. Their unusual spelling distinguishes them from any client's.
const (
	// allEventsPattern is subscribed to for the names that key mapping affects, which the proxy then matches itself.
	allEventsPattern = "[_]_[ks][eu][yb]*@*__:*"
	// migrationEventsPattern matches the channels of the events del and restore.
	migrationEventsPattern = "[_]_keyevent@*__:[dr]e[ls]*"
)

// eventType is a kind of channel on which a node publishes its own keyspace events, which it does not forward to other
// nodes. The channel is "__TYPE@DATABASE__:SUFFIX".
type eventType uint8

const (
	keyspace         eventType = iota // suffix KEY, payload ACTION
	keyevent                          // suffix ACTION, payload KEY
	subkeyspace                       // suffix KEY, payload ACTION|SUBKEYS
	subkeyevent                       // suffix ACTION, payload LENGTH:KEY|SUBKEYS
	subkeyspaceitem                   // suffix KEY\nSUBKEY, payload ACTION
	subkeyspaceevent                  // suffix ACTION|KEY, payload SUBKEYS
)

var eventPrefixes = [...]string{"__keyspace@", "__keyevent@", "__subkeyspace@", "__subkeyevent@", "__subkeyspaceitem@", "__subkeyspaceevent@"}

func (e eventType) hasKeyInPayload() bool { return e == keyevent || e == subkeyevent }

// keyspaceEvent is a parsed keyspace notification.
type keyspaceEvent struct {
	eventType eventType
	database  int
	// The channel's suffix or the payload is beforeKey, key and afterKey, without the length of the key. keyless is the other of the two.
	beforeKey, key, afterKey, keyless []byte
}

// parseEvent returns false for a message that no node generates as a keyspace event. The event borrows channel and payload.
func parseEvent(channel, payload []byte) (event keyspaceEvent, ok bool) {
	if !bytes.HasPrefix(channel, []byte("__")) {
		return event, false
	}
	index := slices.IndexFunc(eventPrefixes[:], func(prefix string) bool { return bytes.HasPrefix(channel, []byte(prefix)) })
	if index < 0 {
		return event, false
	}
	databaseText, suffix, ok := bytes.Cut(channel[len(eventPrefixes[index]):], []byte("__:"))
	database, isInteger := resp.ParseInt(databaseText)
	if !ok || !isInteger || database < 0 {
		return event, false
	}
	event = keyspaceEvent{eventType: eventType(index), database: int(database), key: suffix, keyless: payload}
	if event.eventType.hasKeyInPayload() {
		event.key, event.keyless = payload, suffix
	}
	switch event.eventType {
	case subkeyevent:
		lengthText, rest, _ := bytes.Cut(payload, []byte(":"))
		length, isInteger := resp.ParseInt(lengthText)
		if ok = isInteger && length >= 0 && length < int64(len(rest)) && rest[length] == '|'; ok {
			event.key, event.afterKey = rest[:length], rest[length:]
		}
	case subkeyspaceitem:
		event.key, _, ok = bytes.Cut(suffix, []byte("\n"))
		event.afterKey = suffix[len(event.key):]
	case subkeyspaceevent:
		_, event.key, ok = bytes.Cut(suffix, []byte("|"))
		event.beforeKey = suffix[:len(suffix)-len(event.key)]
	}
	return event, ok
}

// parseEventChannel is parseEvent for any message on channel. The key is empty if it is part of the payload.
func parseEventChannel(channel string) (event keyspaceEvent, ok bool) {
	return parseEvent([]byte(channel), []byte("0:|"))
}

// formatEvent is the inverse of parseEvent. The results do not alias the event.
func formatEvent(event keyspaceEvent) (channel, payload []byte) {
	channel = append(strconv.AppendInt([]byte(eventPrefixes[event.eventType]), int64(event.database), 10), "__:"...)
	if event.eventType == subkeyevent {
		payload = append(strconv.AppendInt(nil, int64(len(event.key)), 10), ':')
	}
	if event.eventType.hasKeyInPayload() {
		return append(channel, event.keyless...), slices.Concat(payload, event.key, event.afterKey)
	}
	return slices.Concat(channel, event.beforeKey, event.key, event.afterKey), slices.Clone(event.keyless)
}

// hasAction reports whether the event is about a whole key, and has the given name.
func (e keyspaceEvent) hasAction(action string) bool {
	return e.eventType <= keyevent && string(e.keyless) == action
}

// toClientForm replaces the stored key and database with the client's. isVisible is false for a key that clients cannot see.
func (e keyspaceEvent) toClientForm(mapping *slots.Naming) (event keyspaceEvent, isVisible bool) {
	base := e.key
	if e.database == 0 && mapping.Namespace() == "" {
		base, e.database = slots.CutDatabasePrefix(e.key)
	}
	name, database, ok := mapping.ClientName(base)
	if !ok || recordstore.IsReserved(e.key) || bytes.HasSuffix(e.key, []byte(recordstore.GuardSuffix)) {
		return e, false
	}
	if e.key = name; mapping.Namespace() != "" {
		e.database, ok = database, e.database == 0
	}
	return e, ok
}

// toStoredForm is the inverse of toClientForm, for a database that is not emulated. ok is false for a key that mapping rejects.
func (e keyspaceEvent) toStoredForm(mapping *slots.Naming) (event keyspaceEvent, ok bool) {
	prefix, err := mapping.AppendPrefix(nil, e.key, e.database)
	if e.key = append(prefix, e.key...); mapping.Namespace() != "" {
		e.database = 0
	}
	return e, err == nil
}

// getStoredChannel returns the channel on which nodes publish the events that a client expects on channel.
// isEmulated describes its database.
func getStoredChannel(mapping *slots.Naming, channel string, isEmulated bool) string {
	event, isEvent := parseEventChannel(channel)
	event, ok := event.toStoredForm(mapping)
	if !isEvent || !ok {
		return channel
	}
	if isEmulated {
		event.key, event.database = slots.AppendDatabaseKey(nil, event.key, event.database), 0
	}
	stored, _ := formatEvent(event)
	return string(stored)
}

// mayMatchEvents reports whether a subscription could receive keyspace events. It has false positives, but no false negatives.
func mayMatchEvents(kind Kind, name string) bool {
	wildcardIndex := strings.IndexAny(name, slots.GlobWildcards)
	if kind != Pattern || wildcardIndex < 0 {
		_, isEvent := parseEventChannel(name)
		return isEvent && kind != ShardChannel
	}
	literal := name[:wildcardIndex]
	return slices.ContainsFunc(eventPrefixes[:], func(prefix string) bool {
		return strings.HasPrefix(prefix, literal) || strings.HasPrefix(literal, prefix)
	})
}

var (
	// keylessPattern matches a pattern whose channels have no key in them.
	keylessPattern = regexp.MustCompile(`^__(sub)?keyevent@`)
	// keyBoundaryPattern finds what could match exactly at the start of a key, where mapping inserts a hash tag.
	keyBoundaryPattern = regexp.MustCompile(`[?\[\\]|[:|]([^*]|$)`)
	// databasePattern finds what could match a database number. In a namespace, every stored event has database 0.
	databasePattern = regexp.MustCompile(`[?\[\\0-9]`)
)

// isUnaffectedByMapping reports whether a subscription matches the stored form of every event that it matches in client form,
// apart from those of emulated databases. It has false negatives, but no false positives.
func isUnaffectedByMapping(mapping *slots.Naming, kind Kind, name string) bool {
	switch {
	case mapping == nil:
		return true
	case kind == Channel:
		return getStoredChannel(mapping, name, false) == name
	case mapping.Namespace() != "" && databasePattern.MatchString(strings.Replace(name, "@0_", "@_", 1)):
		return false
	}
	return keylessPattern.MatchString(name) || !keyBoundaryPattern.MatchString(name)
}

// needsMigrationEvents reports whether a subscription could receive a slot migration's events without receiving
// both del and restore, by which they are recognized.
func needsMigrationEvents(kind Kind, name string) bool {
	const defaultDatabaseCount = 16
	for database := range defaultDatabaseCount {
		matchesAction := func(action string) bool {
			channel, _ := formatEvent(keyspaceEvent{eventType: keyevent, database: database, keyless: []byte(action)})
			return matchesChannel(kind, name, channel)
		}
		if hasDel, hasRestore := matchesAction("del"), matchesAction("restore"); hasDel != hasRestore || !hasDel && matchesAction("new") {
			return true
		}
	}
	return false
}
