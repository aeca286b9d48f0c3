package redisclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

const (
	// defaultRetryTimeout outlasts a failover at the servers' default node timeout.
	defaultRetryTimeout = 30 * time.Second
	retryDelay          = 50 * time.Millisecond
)

// Router sends commands to the primaries of a cluster, and dials only seeds and members. It is safe for concurrent
// use, and holds one connection per node for each concurrent call. Set its fields before the first call.
//
// There is one retry rule. A command that provably did not run (it was not sent, or its reply is a redirect or a
// transient error) is retried until RetryTimeout. A command whose outcome is unknown, because its connection failed,
// is never resent unless the caller has declared it idempotent.
type Router struct {
	Config Config
	// GetShards, if set, supplies the topology. Otherwise the router reads the topology.
	GetShards func() []*Shard
	// RetryTimeout is the time after which a call starts no further attempt, except to follow its first redirects.
	// The default is 30 seconds.
	RetryTimeout time.Duration
	// OnConnect, if set, is called on each new connection before any command of the caller.
	OnConnect func(context.Context, *Conn) error
	// DefersKeepalives limits keepalives to a connection that replaces one which the node has closed while it was idle.
	DefersKeepalives bool

	resendCount atomic.Int64
	// current is false when shards must be read again.
	current atomic.Bool
	// firstCandidate is the index of the node from which the topology is read first. It advances by one if that node
	// fails, so that a caller with a short deadline does not start with the same unresponsive node each time.
	firstCandidate atomic.Int64

	mutex  sync.Mutex
	shards []*Shard
	idle   []*Conn
}

// permanentError marks an error that must not be retried.
type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// isTransient reports whether err is a reply that proves that the command did not run and may succeed later.
func isTransient(err error) bool {
	return HasCode(err, "MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "LOADING", "BUSY", "READONLY")
}

// classifyError marks a callback's error as permanent, unless it is transient or a connection failure.
func classifyError(err error) error {
	if _, failed := errors.AsType[connectionError](err); err == nil || failed || isTransient(err) {
		return err
	}
	return permanentError{err}
}

// retryAttempts calls attempt with the topology until it succeeds, fails permanently or RetryTimeout expires.
func (r *Router) retryAttempts(ctx context.Context, attempt func([]*Shard) error) error {
	const maxRedirects = 5
	deadline := time.Now().Add(cmp.Or(r.RetryTimeout, defaultRetryTimeout))
	for retryCount := 0; ; retryCount++ {
		shards, err := r.loadShards(ctx)
		if err == nil {
			err = attempt(shards)
		}
		if err == nil {
			return nil
		}
		r.current.Store(false)
		if permanent, ok := errors.AsType[permanentError](err); ok {
			return permanent.error
		}
		ignoreDeadline := HasCode(err, "MOVED", "ASK") && retryCount < maxRedirects
		if IsServerError(err) && !isTransient(err) || !ignoreDeadline && time.Now().After(deadline) || ctx.Err() != nil {
			return err
		}
		if retryCount > 0 && Sleep(ctx, retryDelay) != nil {
			return err
		}
	}
}

// acquireConn takes an idle connection to node, or dials one, and selects database.
func (r *Router) acquireConn(ctx context.Context, node *Node, database int) (conn *Conn, err error) {
	wasClosed := false
	r.mutex.Lock()
	r.idle = slices.DeleteFunc(r.idle, func(c *Conn) bool {
		if conn != nil || c.address != node.Address {
			return false
		}
		if c.isStale() { // a command sent over c would fail with an unknown outcome
			c.Close()
			wasClosed = true
		} else {
			conn = c
		}
		return true
	})
	r.mutex.Unlock()
	if conn == nil {
		endpoint := r.Config.Endpoint(node.Address, node.ServerName)
		endpoint.omitsKeepalives = r.DefersKeepalives && !wasClosed
		if conn, err = endpoint.Dial(ctx); err != nil {
			return nil, err
		}
		if err = conn.checkIdentity(ctx, node, r.Config.AddressMap); err == nil && r.OnConnect != nil {
			err = r.OnConnect(ctx, conn)
		}
	}
	if err == nil {
		err = conn.SelectDatabase(ctx, database)
	}
	if err != nil {
		conn.Close()
		return nil, classifyError(err)
	}
	return conn, nil
}

// releaseConn makes conn idle if reusable, and otherwise closes it.
func (r *Router) releaseConn(conn *Conn, reusable bool) {
	if !reusable {
		conn.Close()
		return
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.idle = append(r.idle, conn)
}

// takeIdleConns removes and returns all idle connections.
func (r *Router) takeIdleConns() (conns []*Conn) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	conns, r.idle = r.idle, nil
	return conns
}

// CloseIdle closes every connection that no call is using. The router remains usable.
func (r *Router) CloseIdle() {
	for _, conn := range r.takeIdleConns() {
		conn.Close()
	}
}

// ForEachPrimary calls use with a connection to each primary that owns slots. After a connection failure or a
// transient error it starts again, so use must be idempotent.
func (r *Router) ForEachPrimary(ctx context.Context, use func(*Conn) error) error {
	return r.retryAttempts(ctx, func(shards []*Shard) error {
		for _, shard := range shards {
			if len(shard.Slots) > 0 {
				if err := r.withConn(ctx, shard.Primary, 0, use); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// WithOwner is like ForEachPrimary, for only the primary that owns key.
func (r *Router) WithOwner(ctx context.Context, key string, use func(*Conn) error) error {
	return r.retryAttempts(ctx, func(shards []*Shard) error {
		owner, err := FindOwner(shards, []byte(key))
		if err != nil {
			return err
		}
		return r.withConn(ctx, owner, 0, use)
	})
}

// DoOnNode runs one command on node in database, without retries. The results are those of Batch.Do.
func (r *Router) DoOnNode(ctx context.Context, node *Node, database int, command ...string) (reply []byte, err error) {
	reply = resp.RESP2.Null()
	err = r.withConn(ctx, node, database, func(conn *Conn) (err error) {
		reply, err = conn.Do(ctx, command...)
		return err
	})
	return reply, err
}

func (r *Router) withConn(ctx context.Context, node *Node, database int, use func(*Conn) error) error {
	conn, err := r.acquireConn(ctx, node, database)
	if err != nil {
		return err
	}
	err = use(conn)
	r.releaseConn(conn, err == nil && ctx.Err() == nil)
	return classifyError(err)
}

// FindOwner returns the primary that owns the slot of key.
func FindOwner(shards []*Shard, key []byte) (*Node, error) {
	slot := slots.Of(key)
	for _, shard := range shards {
		i, _ := slices.BinarySearchFunc(shard.Slots, slot, func(r Range, s slots.Slot) int { return cmp.Compare(r.Last, s) })
		if i < len(shard.Slots) && shard.Slots[i].Contains(slot) {
			return shard.Primary, nil
		}
	}
	return nil, fmt.Errorf("slot %d has no owner", slot)
}

// WaitForReplicas waits, at most timeout per connection, until the online replicas have acknowledged all writes that
// were sent over the idle connections.
func (r *Router) WaitForReplicas(ctx context.Context, timeout time.Duration) (err error) {
	// The most recently used connection is first, so that the failure of another cannot skip the latest write.
	for _, conn := range slices.Backward(r.takeIdleConns()) {
		reusable := true
		if err == nil {
			reusable, err = conn.waitForReplicas(ctx, timeout)
		}
		r.releaseConn(conn, reusable)
	}
	return err
}

// waitForReplicas sends WAIT for all online replicas. reusable is false if a command failed.
func (c *Conn) waitForReplicas(ctx context.Context, timeout time.Duration) (reusable bool, err error) {
	info, err := c.ReadInfo(ctx, "replication")
	var onlineCount int64
	for _, value := range info.All() {
		if strings.Contains(value, ",state=online,") && !strings.Contains(value, ",port=0,") { // port 0 is a replication stream of migrate
			onlineCount++
		}
	}
	if onlineCount == 0 {
		return err == nil, err
	}
	reply, err := c.Do(ctx, "WAIT", strconv.FormatInt(onlineCount, 10), strconv.FormatInt(timeout.Milliseconds(), 10))
	if err == nil && resp.Int(reply) < onlineCount {
		return true, fmt.Errorf("%s: only %d of %d replicas kept up within %s", c.address, resp.Int(reply), onlineCount, timeout)
	}
	return err == nil, err
}
