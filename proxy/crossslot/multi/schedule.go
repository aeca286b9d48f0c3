// Package multi has the decisions about a transaction whose keys span slots. Such a transaction runs as one part for each
// slot, which is a MULTI on that slot's node. The package orders the parts, and reports partial failures. It does no I/O.
package multi

import (
	"cmp"
	"iter"
	"math"
	"slices"
)

// Effect is the set of properties by which a command is ordered against those in other slots.
type Effect uint8

// The effects. A read has none.
const (
	// Writes: a consumer may depend on the command's changes.
	Writes Effect = 1 << iota
	// Pushes: the command may wake a consumer of its key.
	Pushes
	// PublishesToShard and Publishes: the command sends a message to subscribers.
	PublishesToShard
	Publishes
	// MayUseAnyKey: the command is a call whose keys are unknown, so later commands must follow it too.
	MayUseAnyKey
)

// Command describes one command of a transaction.
type Command struct {
	// Part is the index of the command's part.
	Part   int
	Effect Effect
	// Key is the command's only key, or nil if it may use several. It is borrowed until the next command.
	Key []byte
}

// never is the position of a command that does not exist. The sum of two positions does not overflow.
const never = math.MaxInt / 2

// dependencies has the positions of a part's commands in the transaction. Part a must precede part b if a.start < b.end.
type dependencies struct {
	part int
	// start is the position of the first command that others must follow, and end that of the last one that must follow others.
	start, end, firstPush int
	effects               Effect
}

// PlanRounds groups the indexes of partCount parts into rounds, each of which may start when the one before it has run.
// It iterates commands twice.
//
// Parts that notify nobody come first, since a consumer on one server sees even the writes that follow its notification.
// Parts that only publish come last. In between, a part follows each one that has a write before its last notification,
// unless the reverse holds too. Pushes are not ordered against each other, nor against the other writes to their keys.
func PlanRounds(partCount int, commands iter.Seq[Command]) [][]int {
	var silent, shardPublishing, publishing []int
	var notifying []dependencies
	lastPublish := 0
	for _, part := range findDependencies(partCount, commands) {
		switch {
		case part.end < 0:
			silent = append(silent, part.part)
		case part.effects == PublishesToShard:
			shardPublishing = append(shardPublishing, part.part)
		case part.effects == Publishes:
			publishing = append(publishing, part.part)
		default:
			if notifying = append(notifying, part); part.effects&(PublishesToShard|Publishes) != 0 {
				lastPublish = max(lastPublish, part.end)
			}
		}
	}
	for i, part := range notifying {
		if part.firstPush < lastPublish {
			notifying[i].start = min(part.start, part.firstPush)
		}
	}
	rounds := slices.Concat([][]int{silent}, orderNotifyingParts(notifying), [][]int{shardPublishing, publishing})
	return slices.DeleteFunc(rounds, func(round []int) bool { return round == nil })
}

// OrderAfterSources refines rounds so that each part follows its sourcesByPart, which must be acyclic. A source moves to an
// earlier round only if a part that needs it is due, and then follows all that can run without it.
func OrderAfterSources(rounds [][]int, sourcesByPart map[int][]int) (refined [][]int) {
	isDue, hasRun := map[int]bool{}, map[int]bool{}
	var pending []int
	markDue := func(parts []int) {
		for _, part := range parts {
			if !isDue[part] {
				isDue[part], pending = true, append(pending, part)
			}
		}
	}
	for _, round := range rounds {
		for markDue(round); len(pending) > 0; {
			var ready, blocked []int
			for _, part := range pending {
				if slices.ContainsFunc(sourcesByPart[part], func(source int) bool { return !hasRun[source] }) {
					blocked = append(blocked, part)
				} else {
					ready = append(ready, part)
				}
			}
			if pending = blocked; ready == nil {
				for _, part := range blocked {
					markDue(sourcesByPart[part])
				}
				continue
			}
			for _, part := range ready {
				hasRun[part] = true
			}
			refined = append(refined, ready)
		}
	}
	return refined
}

func findDependencies(partCount int, commands iter.Seq[Command]) []dependencies {
	isPushedTo := map[string]bool{}
	for command := range commands {
		if command.Effect&Pushes != 0 && command.Key != nil && !isPushedTo[string(command.Key)] {
			isPushedTo[string(command.Key)] = true
		}
	}
	parts := make([]dependencies, partCount)
	for i := range parts {
		parts[i] = dependencies{part: i, start: never, end: -1, firstPush: never}
	}
	position, barrierEnd := 0, -1
	for command := range commands {
		part, effect := &parts[command.Part], command.Effect
		if part.effects |= effect; effect&Writes != 0 && (command.Key == nil || !isPushedTo[string(command.Key)]) {
			part.start = min(part.start, position)
		}
		if effect&Pushes != 0 {
			part.firstPush = min(part.firstPush, position)
		}
		if part.end = max(part.end, barrierEnd); effect&^Writes != 0 {
			part.end = position
		}
		if effect&MayUseAnyKey != 0 {
			barrierEnd = position + 1
		}
		position += 2
	}
	return parts
}

// orderNotifyingParts returns rounds in which a precedes b whenever a must precede b, but not b a. Then a.start < b.end
// and a.end < b.start, so the sum of both positions is a topological order.
func orderNotifyingParts(parts []dependencies) (rounds [][]int) {
	slices.SortStableFunc(parts, func(a, b dependencies) int { return cmp.Compare(a.start+a.end, b.start+b.end) })
	minStart, minEnd := -1, -1 // of the last round
	for _, part := range parts {
		if rounds == nil || minStart < part.end && minEnd <= part.start {
			rounds, minStart, minEnd = append(rounds, nil), never, never
		}
		rounds[len(rounds)-1] = append(rounds[len(rounds)-1], part.part)
		minStart, minEnd = min(minStart, part.start), min(minEnd, part.end)
	}
	return rounds
}
