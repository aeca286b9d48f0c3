package redisclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
)

// askingIndex stands for an ASKING command in nodeBatch.indexes.
const askingIndex = -1

// dispatch is the state of one Router.Run across its attempts.
type dispatch struct {
	router *Router
	batch  *Batch
	handle ReplyHandler

	completed []bool
	// redirects holds, by command index, the redirect that the command received in the previous attempt.
	redirects map[int]redirect
}

// redirect is a MOVED or ASK reply from sender that names address.
type redirect struct {
	sender  *Node
	address string
	isAsk   bool
}

// nodeBatch is the part of a batch that one attempt sends to one node.
type nodeBatch struct {
	node    *Node
	conn    *Conn
	indexes []int
	// repliesPending is true from the write until the last reply has been read.
	repliesPending bool
}

// Do runs one command at most once, on the owner of key. The results are those of Batch.Do.
func (r *Router) Do(ctx context.Context, key string, command ...string) ([]byte, error) {
	return Batch{}.Do(ctx, r, key, command...)
}

// DoIdempotent is Do for a read, or another command that may be resent when its outcome is unknown.
func (r *Router) DoIdempotent(ctx context.Context, key string, command ...string) ([]byte, error) {
	return Batch{Idempotent: true}.Do(ctx, r, key, command...)
}

// ResendCount returns how many connection failures have left idempotent commands with an unknown outcome.
func (r *Router) ResendCount() int64 { return r.resendCount.Load() }

// Run sends each command of batch to the owner of its key, and calls handle once per command, in any order. A retried
// command may run after later ones, so the commands must be independent.
func (r *Router) Run(ctx context.Context, batch *Batch, handle ReplyHandler) error {
	d := dispatch{router: r, batch: batch, handle: handle, completed: make([]bool, batch.Len()), redirects: map[int]redirect{}}
	return r.retryAttempts(ctx, func(shards []*Shard) error { return d.runAttempt(ctx, shards) })
}

// runAttempt sends the commands that are not completed, and reads their replies.
func (d *dispatch) runAttempt(ctx context.Context, shards []*Shard) (err error) {
	parts, err := d.groupByNode(ctx, shards)
	clear(d.redirects) // after a failure, the slots' owners will redirect again
	if err != nil {
		return err
	}
	for _, part := range parts {
		if part.conn, err = d.router.acquireConn(ctx, part.node, d.batch.Database); err != nil {
			return err
		}
		stop := context.AfterFunc(ctx, part.conn.Close)
		defer func() { d.router.releaseConn(part.conn, stop() && !part.repliesPending) }()
	}
	for _, part := range parts {
		part.repliesPending = true
		for _, index := range part.indexes {
			if index == askingIndex {
				part.conn.writeCommand(batchCommand{name: "ASKING"})
			} else {
				part.conn.writeCommand(d.batch.commands[index])
			}
		}
		_ = part.conn.flushOutput() // a failure closes the connection, so the read reports it
	}
	for _, part := range parts {
		partErr := d.readReplies(ctx, part)
		if _, permanent := errors.AsType[permanentError](partErr); permanent {
			return partErr
		}
		err = cmp.Or(partErr, err)
	}
	return err
}

// groupByNode assigns each uncompleted command to the target of its redirect, or else to the owner of its key.
func (d *dispatch) groupByNode(ctx context.Context, shards []*Shard) (parts []*nodeBatch, err error) {
	targets := map[string]*Node{} // by redirect address
	for index, command := range d.batch.commands {
		if d.completed[index] {
			continue
		}
		var node *Node
		to, redirected := d.redirects[index]
		if !redirected {
			node, err = FindOwner(shards, command.key)
		} else if node = targets[to.address]; node == nil {
			node, err = d.router.resolveRedirect(ctx, shards, to)
			targets[to.address] = node
		}
		if err != nil {
			return nil, err
		}
		i := slices.IndexFunc(parts, func(part *nodeBatch) bool { return part.node.Address == node.Address })
		if i < 0 {
			i, parts = len(parts), append(parts, &nodeBatch{node: node})
		}
		if to.isAsk {
			parts[i].indexes = append(parts[i].indexes, askingIndex)
		}
		parts[i].indexes = append(parts[i].indexes, index)
	}
	return parts, nil
}

// resolveRedirect returns the member that a redirect names. It fails if the address is neither in shards nor in the
// sender's own view, which may include a node that has just joined.
func (r *Router) resolveRedirect(ctx context.Context, shards []*Shard, to redirect) (*Node, error) {
	isTarget := func(node *Node) bool { return node.HasAddress(to.address) }
	nodes := ListNodes(shards...)
	if !slices.ContainsFunc(nodes, isTarget) {
		senderShards, err := r.readShardsFrom(ctx, to.sender)
		if err != nil {
			return nil, err
		}
		nodes = ListNodes(senderShards...)
	}
	if i := slices.IndexFunc(nodes, isTarget); i >= 0 {
		return nodes[i], nil
	}
	return nil, fmt.Errorf("%s redirects to %.100q, which it does not list as a member", to.sender.Address, to.address)
}

// readReplies reads the replies to part. It returns an error if any of its commands remains uncompleted.
func (d *dispatch) readReplies(ctx context.Context, part *nodeBatch) (retryReason error) {
	for i, index := range part.indexes {
		reply, err := part.conn.Read()
		if err != nil {
			if ctx.Err() != nil {
				err = fmt.Errorf("%s: %w", part.node.Address, context.Cause(ctx))
			}
			if !d.batch.Idempotent {
				return permanentError{err}
			}
			d.router.resendCount.Add(1)
			return err
		}
		part.repliesPending = i+1 < len(part.indexes)
		if index == askingIndex {
			continue
		}
		if err := ParseError(reply); err != nil && isTransient(err) {
			retryReason = fmt.Errorf("%s: %w", part.node.Address, err)
			if address := ParseRedirect(err, part.node.Address); address != "" {
				d.redirects[index] = redirect{part.node, address, HasCode(err, "ASK")}
			}
			continue
		}
		d.completed[index] = true
		if err := d.handle(index, reply); err != nil {
			return permanentError{err}
		}
	}
	return retryReason
}
