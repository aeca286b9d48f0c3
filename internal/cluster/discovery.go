package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/addressmap"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// requestTimeout bounds one operation on a node, dialling included.
	requestTimeout = 2 * time.Second
	// optionalReplyTimeout bounds a refresh's wait for a reply that it does not need.
	optionalReplyTimeout = 200 * time.Millisecond
	// gossipTimeout is how long every reply must conflict with the current view before that view is replaced. Epochs
	// do decrease when slots are reassigned manually.
	gossipTimeout = 2 * time.Second
)

// topologyDiscovery maintains the best available view of the cluster. It is not safe for concurrent use.
type topologyDiscovery struct {
	config redisclient.Config
	pool   *redisclient.Pool
	health *healthChecker
	tasks  *sync.WaitGroup

	current          *redisclient.View
	conflictingSince time.Time
	// Any goroutine may use reportedSlots.
	reportedSlots reportedSlots
}

// candidate is a member or seed to query for its view.
type candidate struct {
	address, serverName string
	// host replaces any host that the node leaves unnamed. It is empty for a seed whose name is still unresolved.
	host string
	// id is empty for a seed.
	id string
}

func newCandidate(member *redisclient.Member) candidate {
	host, _, _ := net.SplitHostPort(member.Address)
	return candidate{member.Address, member.ServerName, host, member.ID}
}

// queryResult holds a view, the addresses of an unresolved seed, or an error.
type queryResult struct {
	view      *redisclient.View
	addresses []candidate
	err       error
}

// refreshView updates current. It prefers the member at the address hint, and then the node that supplied current, which
// costs one connection and one command. If full is true, it queries a random member and reads all addresses again.
func (d *topologyDiscovery) refreshView(ctx context.Context, hint string, full bool) error {
	search := viewSearch{known: d.current, queue: d.listCandidates(hint, full)}
	previous := d.current
	if full {
		previous = nil
	}
	search.queryCandidates(ctx, d.tasks, func(c candidate) queryResult { return d.queryCandidate(ctx, c, previous) })

	switch {
	case search.consistent != nil:
		d.current = search.consistent
	case hasSlots(search.conflicting):
		if d.conflictingSince.IsZero() {
			d.conflictingSince = time.Now()
		}
		if time.Since(d.conflictingSince) < gossipTimeout {
			return nil
		}
		d.current = search.conflicting
	case hasSlots(search.foreign):
		d.current = search.foreign
	default:
		return annotateDiscoveryError(cmp.Or(search.err, ctx.Err(), errors.New("no reachable node reports any assigned slot")))
	}
	d.conflictingSince = time.Time{}
	return nil
}

// listCandidates returns the members and seeds in the order in which to query them. hint and full are as in refreshView.
func (d *topologyDiscovery) listCandidates(hint string, full bool) []candidate {
	var hinted, previous, healthy, seeds, unhealthy []candidate
	for _, seed := range d.config.Seeds {
		seeds = append(seeds, candidate{address: seed})
	}
	shuffleCandidates(seeds)
	if d.current == nil {
		return seeds
	}
	for _, member := range d.current.Members {
		switch c := newCandidate(member); {
		case member.Address == "":
		case member.Failed || d.health.IsUnresponsive(member.ID):
			unhealthy = append(unhealthy, c)
		case member.HasAddress(hint):
			hinted = append(hinted, c)
		case member == d.current.Self && !full:
			previous = append(previous, c)
		default:
			healthy = append(healthy, c)
		}
	}
	shuffleCandidates(healthy)
	if !hasSlots(d.current) {
		// A node that has not joined yet may never learn of the cluster that the other seeds form.
		return slices.Concat(seeds, hinted, previous, healthy, unhealthy)
	}
	return slices.Concat(hinted, previous, healthy, seeds, unhealthy)
}

func shuffleCandidates(candidates []candidate) {
	rand.Shuffle(len(candidates), func(i, j int) { candidates[i], candidates[j] = candidates[j], candidates[i] })
}

// queryCandidate resolves c if it is an unresolved seed, and otherwise reads its view. previous is passed to ReadView.
func (d *topologyDiscovery) queryCandidate(ctx context.Context, c candidate, previous *redisclient.View) (result queryResult) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if c.host == "" {
		result.addresses, result.err = resolveSeed(ctx, c.address, d.config.AddressMap)
		return result
	}
	result.err = d.pool.WithClient(ctx, c.address, c.serverName, func(client *redis.Client) (err error) {
		result.view, err = redisclient.ReadView(ctx, client, d.config, c.id, c.host, previous)
		return err
	})
	return result
}

// resolveSeed returns a candidate for each IP address of seed, a "host:port", in random order. addressMap applies
// to the seed as it is written, so the seed stays unresolved if that matches it or one of its IP addresses.
func resolveSeed(ctx context.Context, seed string, addressMap *addressmap.Map) (candidates []candidate, err error) {
	host, port, err := net.SplitHostPort(seed)
	if err != nil {
		return nil, fmt.Errorf("bad seed: %w", err)
	}
	unresolved := []candidate{{address: seed, serverName: host, host: host}}
	if addressMap.HasAddress(seed) {
		return unresolved, nil
	}
	ips, err := net.DefaultResolver.LookupHost(ctx, host)
	if err != nil {
		return nil, fmt.Errorf("seed %s: %w", seed, err)
	}
	for _, ip := range ips {
		if addressMap.HasAddress(net.JoinHostPort(ip, port)) {
			return unresolved, nil
		}
		candidates = append(candidates, candidate{address: net.JoinHostPort(ip, port), serverName: host, host: host})
	}
	shuffleCandidates(candidates)
	return candidates, nil
}

// annotateDiscoveryError wraps err, the reason why no view could be read, and appends the fix if one is known.
func annotateDiscoveryError(err error) error {
	fix := ""
	switch {
	case redis.IsAuthError(err):
		fix = "; check the user and password given for the cluster"
	case redis.IsPermissionError(err):
		fix = "; the cluster user needs +cluster|nodes, or at least +cluster|slots"
	}
	return fmt.Errorf("cannot read the cluster's topology: %w%s", err, fix)
}
