package chaos

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/test/harness"
)

// Each function here starts the clients of one load, and returns the check to run after they have stopped.

// startQueues checks that pops over several lists deliver each pushed entry exactly once.
func (r *crossSlotRound) startQueues() func(*harness.Conn) {
	queues := r.getKeys("queue")
	var pushed []string
	r.startClient(r.proxies[0], func(conn *harness.Conn, random *rand.Rand) error {
		pushed = append(pushed, strconv.Itoa(len(pushed)))
		_, err := runChecked(conn, "LPUSH", queues[random.IntN(len(queues))], pushed[len(pushed)-1])
		return err
	})
	popped := make([][]string, 3)
	for i := range popped {
		r.startClient(r.proxies[i%2], func(conn *harness.Conn, random *rand.Rand) error {
			commands := [][]string{
				slices.Concat([]string{"BRPOP"}, queues, []string{"0.05"}),
				slices.Concat([]string{"BLMPOP", "0.05", "3"}, queues, []string{"RIGHT", "COUNT", "2"}),
				slices.Concat([]string{"LMPOP", "3"}, queues, []string{"RIGHT"}),
			}
			reply, err := runChecked(conn, commands[random.IntN(len(commands))]...)
			switch {
			case err != nil && strings.HasPrefix(reply.Text, "CLUSTERDOWN not run"): // the timeout passed during the fault
				return nil
			case len(reply.Elements) == 0:
			case reply.Elements[1].Kind == harness.Array:
				popped[i] = append(popped[i], reply.Elements[1].Strings()...)
			default:
				popped[i] = append(popped[i], reply.Elements[1].Text)
			}
			return err
		})
	}
	return func(conn *harness.Conn) {
		require.ElementsMatch(r.t, pushed, append(slices.Concat(popped...), readElements(conn, queues)...))
	}
}

// startMSETRaces checks that two MSETs through two proxies leave the values of one.
func (r *crossSlotRound) startMSETRaces() func(*harness.Conn) {
	keys, rival := r.getKeys("value"), r.dial(r.proxies[1])
	formatMSET := func(value uint64) (command []string) {
		for _, key := range keys {
			command = append(command, key, strconv.FormatUint(value, 16))
		}
		return append([]string{"MSET"}, command...)
	}
	r.startClient(r.proxies[0], func(conn *harness.Conn, random *rand.Rand) error {
		rivalCommand, rivalResult := formatMSET(random.Uint64()), make(chan error)
		go func() {
			_, err := runChecked(rival, rivalCommand...)
			rivalResult <- err
		}()
		_, err := runChecked(conn, formatMSET(random.Uint64())...)
		if err = errors.Join(err, <-rivalResult); err != nil {
			return err
		}
		reply, err := runChecked(conn, append([]string{"MGET"}, keys...)...)
		if err == nil && len(slices.Compact(reply.Strings())) != 1 {
			return fmt.Errorf("two MSETs left the values %s", reply)
		}
		return err
	})
	return func(*harness.Conn) { rival.Close() }
}

// startAccumulation checks that a ZUNIONSTORE whose destination is a source loses no concurrent increment.
func (r *crossSlotRound) startAccumulation() func(*harness.Conn) {
	keys := r.getKeys("scores")
	total, one := keys[0], keys[1]
	r.dial(r.proxies[0]).MustDo("ZADD", one, "1", "member")
	var incrementCount atomic.Int64
	for _, proxy := range r.proxies {
		r.startClient(proxy, func(conn *harness.Conn, random *rand.Rand) error {
			commands := [][]string{{"ZUNIONSTORE", total, "2", total, one}, {"ZINCRBY", total, "1", "member"}}
			incrementCount.Add(1)
			_, err := runChecked(conn, commands[random.IntN(len(commands))]...)
			return err
		})
	}
	return func(conn *harness.Conn) {
		require.Equal(r.t, strconv.FormatInt(incrementCount.Load(), 10), conn.MustDo("ZSCORE", total, "member").Text)
	}
}

// startSnapshotReads checks that SUNION finds a member that is always in at least one of two sets.
func (r *crossSlotRound) startSnapshotReads() func(*harness.Conn) {
	sets := r.getKeys("set")[:2]
	r.dial(r.proxies[0]).MustDo("SADD", sets[0], "member")
	holder := 0
	r.startClient(r.proxies[0], func(conn *harness.Conn, _ *rand.Rand) (err error) {
		if _, err = runChecked(conn, "SADD", sets[1-holder], "member"); err == nil {
			_, err = runChecked(conn, "SREM", sets[holder], "member")
		}
		holder = 1 - holder
		return err
	})
	var readCount int
	r.startClient(r.proxies[1], func(conn *harness.Conn, _ *rand.Rand) error {
		switch reply, err := runChecked(conn, "SUNION", sets[0], sets[1]); {
		case strings.HasPrefix(reply.Text, "ERR not run"): // both sets changed during every attempt
		case err != nil:
			return err
		case len(reply.Elements) != 1:
			return fmt.Errorf("SUNION returned %s, which is the union at no time", reply)
		default:
			readCount++
		}
		return nil
	})
	return func(*harness.Conn) { require.Positive(r.t, readCount) }
}

// startTransactions checks that each part of a transaction over several slots runs once, and in order.
func (r *crossSlotRound) startTransactions() func(*harness.Conn) {
	counters, count := r.getKeys("counter"), 0
	r.startClient(r.sidecar, func(conn *harness.Conn, _ *rand.Rand) error {
		for _, command := range [][]string{{"MULTI"}, {"INCR", counters[0]}, {"INCR", counters[1]}, {"INCR", counters[2]}, {"GET", counters[0]}} {
			if _, err := runChecked(conn, command...); err != nil {
				return err
			}
		}
		count++
		reply, err := runChecked(conn, "EXEC")
		if err == nil && !slices.Equal(reply.Strings(), slices.Repeat([]string{strconv.Itoa(count)}, 4)) {
			return fmt.Errorf("transaction %d returned %s", count, reply)
		}
		return err
	})
	return func(conn *harness.Conn) {
		require.Equal(r.t, slices.Repeat([]string{strconv.Itoa(count)}, 3), conn.MustDo(append([]string{"MGET"}, counters...)...).Strings())
	}
}

// startMoves checks that elements and keys that move between slots exist exactly once after the victim's death.
func (r *crossSlotRound) startMoves() func(*harness.Conn) {
	lists, sets, names, elements := r.getKeys("list"), r.getKeys("members"), r.getKeys("name"), harness.FormatNames("element:", 12)
	conn := r.dial(r.sidecar)
	conn.MustDo(append([]string{"RPUSH", lists[0]}, elements...)...)
	conn.MustDo(append([]string{"SADD", sets[0]}, elements...)...)
	conn.MustDo(append([]string{"RPUSH", names[0]}, elements...)...)
	moveRandomly := func(conn *harness.Conn, random *rand.Rand) error {
		order := random.Perm(len(lists))
		from, to := order[0], order[1]
		commands := [][]string{
			{"RPOPLPUSH", lists[from], lists[to]},
			{"BLMOVE", lists[from], lists[to], "LEFT", "RIGHT", "0.01"},
			{"SMOVE", sets[from], sets[to], elements[random.IntN(len(elements))]},
			{"RENAME", names[from], names[to]},
		}
		reply, err := runChecked(conn, commands[random.IntN(len(commands))]...)
		if reply.Text == "ERR no such key" || strings.HasPrefix(reply.Text, "CLUSTERDOWN not run") {
			return nil
		}
		return err
	}
	r.startClient(r.sidecar, moveRandomly)
	for range 4 { // without pauses, so that the kill interrupts moves
		conn, random := r.dial(r.victim), rand.New(rand.NewPCG(r.random.Uint64(), 0))
		r.group.Go(func() (err error) {
			for err == nil && r.ctx.Err() == nil {
				err = moveRandomly(conn, random)
			}
			if _, isReply := errors.AsType[errorReply](err); isReply {
				return err
			}
			return nil // the victim has been killed
		})
	}
	return func(conn *harness.Conn) {
		readAll := func() []string {
			found := slices.Concat(readElements(conn, lists), readElements(conn, names))
			for _, set := range sets {
				found = append(found, conn.MustDo("SMEMBERS", set).Strings()...)
			}
			return found
		}
		harness.WaitUntil(r.t, "another proxy to finish the victim's moves", func() bool { return len(readAll()) >= 3*len(elements) })
		require.ElementsMatch(r.t, slices.Repeat(elements, 3), readAll())
	}
}

func readElements(conn *harness.Conn, lists []string) (elements []string) {
	for _, list := range lists {
		elements = append(elements, conn.MustDo("LRANGE", list, "0", "-1").Strings()...)
	}
	return elements
}
