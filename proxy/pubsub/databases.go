package pubsub

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/slots"
)

// The events of an emulated database come from the nodes' database 0, with a prefix before the key. A subscription that
// could miss them in that form gets a second source. It gets it whether or not the database is emulated yet, since another
// proxy can begin to use it at any time.

// emulatedKeysPattern matches the event channels that contain a key of an emulated database.
const emulatedKeysPattern = "[_]_[ks][eu][yb]*@0__:*" + slots.AllDatabasesPattern

var (
	// literalDatabasePattern captures the database of a name that spells one.
	literalDatabasePattern = regexp.MustCompile(`^__[a-z*]+@([0-9]+)_`)
	// keyInChannelPattern matches a name all of whose channels contain the key.
	keyInChannelPattern = regexp.MustCompile(`^__(sub)?keyspace`)
	// literalActionPattern captures what follows the database in the name of one keyevent channel.
	literalActionPattern = regexp.MustCompile(`^__((?:sub)?keyevent)@[0-9]+(__:[a-z_.-]+)$`)
)

// emulatedSource is the auxiliary pattern through which a topic receives events of emulated databases. The zero value is none.
type emulatedSource struct {
	pattern string
	// hasPayloadKeys: the pattern also delivers the events whose key is in the payload. Otherwise the topic itself does.
	hasPayloadKeys bool
}

// chooseEmulatedSource returns the source for a subscription that matches the stored form of all other events. The pattern
// matches as few events of database 0 as possible.
func chooseEmulatedSource(kind Kind, name string) emulatedSource {
	database, isLiteral := parseLiteralDatabase(name)
	mayNameDatabase := databasePattern.MatchString(name)
	switch {
	case isLiteral && (database == 0 || database > slots.MaxDatabase):
		return emulatedSource{}
	case kind == Pattern && !mayNameDatabase && (keylessPattern.MatchString(name) || !keyBoundaryPattern.MatchString(name)):
		return emulatedSource{}
	case !mayNameDatabase || keyInChannelPattern.MatchString(name):
		return emulatedSource{pattern: emulatedKeysPattern}
	case literalActionPattern.MatchString(name):
		return emulatedSource{literalActionPattern.ReplaceAllString(name, "[_]_${1}@0${2}"), true}
	}
	return emulatedSource{allEventsPattern, true}
}

// parseLiteralDatabase returns the database that the name of a subscription spells.
func parseLiteralDatabase(name string) (database int, ok bool) {
	if match := literalDatabasePattern.FindStringSubmatch(name); match != nil && (match[1] == "0" || !strings.HasPrefix(match[1], "0")) {
		database, err := strconv.Atoi(match[1])
		return database, err == nil
	}
	return 0, false
}

// usesAuxiliarySource reports whether the topic's clients receive an event, which is in stored form, through an auxiliary
// subscription instead of through the topic itself.
func (t *topic) usesAuxiliarySource(stored *keyspaceEvent) bool {
	source := t.emulatedSource
	return !t.matchesStoredEvents ||
		source.pattern != "" && stored.database == 0 && slots.HasDatabasePrefix(stored.key) && (source.hasPayloadKeys || !stored.eventType.hasKeyInPayload())
}
