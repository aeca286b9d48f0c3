package pubsub

import (
	"math/rand/v2"
	"slices"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/task"
)

// auxiliaryNeed is an auxiliary subscription that parent needs. Its options are tried in order.
type auxiliaryNeed struct {
	parent  *subscription
	role    role
	options []auxiliaryOption
	// attempt is the subscription for options[0].
	attempt *subscription
}

// auxiliaryOption is a name and the user who subscribes to it.
type auxiliaryOption struct {
	user acl.Identity
	kind Kind
	name string
}

// newAuxiliaryNeed returns the need for a name, as the user of parent or else as the control user. The node has
// authorized parent by then, and the client receives only what parent matches, so it borrows no permission.
func newAuxiliaryNeed(parent *subscription, role role, kind Kind, name string) auxiliaryNeed {
	options := []auxiliaryOption{{parent.topic.route.pool.user, kind, name}, {controlUser, kind, name}}
	return auxiliaryNeed{parent: parent, role: role, options: slices.Compact(options)}
}

// appendNeeds appends the auxiliary subscriptions that a client's subscription needs.
func (s *subscription) appendNeeds(needs []auxiliaryNeed) []auxiliaryNeed {
	t := s.topic
	if t.kind == Pattern {
		needs = append(needs, newAuxiliaryNeed(s, roleMarker, Channel, formatMarker(clientMarkerPrefix, rand.Uint64(), t.name)))
	}
	switch {
	case t.kind == ShardChannel && t.route.pool.broker.needsRelay():
		needs = append(needs, newAuxiliaryNeed(s, roleRelay, Channel, scripts.RelayChannelPrefix+t.name))
	case !mayMatchEvents(t.kind, t.name):
	case !t.matchesStoredEvents:
		needs = append(needs, s.newEventSourceNeed(allEventsPattern))
	case needsMigrationEvents(t.kind, t.name):
		needs = append(needs, newAuxiliaryNeed(s, roleMigrationEvents, Pattern, migrationEventsPattern))
	}
	if t.emulatedSource.pattern != "" {
		needs = append(needs, s.newEventSourceNeed(t.emulatedSource.pattern))
	}
	return needs
}

// newEventSourceNeed returns the need of s for the events that pattern matches. A channel can do with its stored name.
func (s *subscription) newEventSourceNeed(pattern string) auxiliaryNeed {
	t, p := s.topic, s.topic.route.pool
	need := newAuxiliaryNeed(s, roleEventSource, Pattern, pattern)
	if isEmulated := t.namesEmulatedDatabase(); t.kind == Channel && (isEmulated || !t.matchesStoredEvents) {
		need.options = append(need.options, auxiliaryOption{p.user, Channel, getStoredChannel(p.broker.KeyMapper.GetMapping(), t.name, isEmulated)})
	}
	return need
}

// namesEmulatedDatabase reports whether the topic's name spells a database that is known to be emulated.
func (t *topic) namesEmulatedDatabase() bool {
	database, _ := parseLiteralDatabase(t.name)
	return t.route.pool.broker.KeyMapper.IsEmulated(database)
}

// addAuxiliarySubscriptions adds and awaits the auxiliary subscriptions of parents. It returns an error reply if a parent
// has no source of keyspace events. A parent does without any other that nodes reject.
func (s *Subscriber) addAuxiliarySubscriptions(t *task.Task, parents []*subscription) (failure []byte) {
	var needs []auxiliaryNeed
	relayDeadline := t.Now() + relayTimeout
	for _, parent := range parents {
		needs = parent.appendNeeds(needs)
	}
	for len(needs) > 0 {
		var sharedTopics []*topic
		for _, need := range needs {
			if option := need.options[0]; need.role == roleEventSource {
				sharedTopics = s.broker.appendIfShared(sharedTopics, option.user, option.kind, option.name)
			}
		}
		skipEarlierMessages(t, sharedTopics)
		needs = slices.DeleteFunc(needs, func(need auxiliaryNeed) bool { return need.parent.isRemoved() })
		for i := range needs {
			need, option := &needs[i], needs[i].options[0]
			need.attempt = s.broker.getPool(option.user).getTopic(option.kind, option.name).addSubscription(s, need.role, need.parent)
		}
		var remaining []auxiliaryNeed
		for _, need := range needs {
			awaitConfirmation := need.attempt.awaitConfirmation
			if need.role == roleRelay {
				awaitConfirmation = func(t *task.Task) []byte { return need.attempt.awaitRelay(t, relayDeadline) }
			}
			topic, failure := need.attempt.topic, awaitConfirmation(t)
			if failure == nil {
				if topic.kind == Pattern {
					marker := formatMarker(auxiliaryMarkerPrefix, topic.route.pool.id, topic.name)
					remaining = append(remaining, newAuxiliaryNeed(need.attempt, roleMarker, Channel, marker))
				}
				continue
			}
			need.attempt.removeFromTopic()
			switch isDenied := isDenial(failure); {
			case isDenied && len(need.options) > 1:
				need.options = need.options[1:]
				remaining = append(remaining, need)
			case need.role == roleEventSource && isDenied && need.parent.topic.matchesStoredEvents && !need.parent.topic.namesEmulatedDatabase():
			case need.role == roleEventSource && isDenied:
				return resp.Errorf("NOPERM the keyspace events for %s have other names under key rules, in a namespace or in an emulated database, and neither "+
					"this user nor Slotwise's control user may subscribe to those", resp.Quote([]byte(need.parent.topic.name)))
			case need.role == roleEventSource:
				return failure
			}
		}
		needs = remaining
	}
	return nil
}
