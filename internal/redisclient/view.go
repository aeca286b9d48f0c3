package redisclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/addressmap"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// ClusterNodesFrame is the command whose reply ParseView parses. It must not be modified.
var ClusterNodesFrame = resp.Command("CLUSTER", "NODES")

// View is the cluster's topology as one node reports it. It is immutable.
type View struct {
	// Self is the reporting node.
	Self *Member
	// Members are indexed by node ID. HandshakeCount counts the nodes that are omitted because they are still joining.
	Members        map[string]*Member
	HandshakeCount int
	// HandshakeAddress is the announced address of one of those nodes.
	HandshakeAddress string
	// Assignments are ascending and disjoint.
	Assignments []Assignment
	// IsPartial is true if CLUSTER NODES was denied. The view then has no epochs, migrations or suspicions, and Members may
	// lack Self and other nodes that serve no slot.
	IsPartial bool
}

// Assignment is a range of slots and the primary that owns it.
type Assignment struct {
	Range
	Owner *Member
}

// Member is one line of CLUSTER NODES.
type Member struct {
	Node
	// Announced is the unparsed address field: "ip:port@bus,hostname,...".
	Announced string
	// PrimaryID identifies the primary of a replica. It is empty for a primary.
	PrimaryID string
	Epoch     uint64
	Slots     []Range
	// Migrating and Importing have the other node's ID for each slot in a key-by-key migration. Only View.Self has them,
	// and only if it is a primary. A migrating slot is also in Slots.
	Migrating, Importing map[slots.Slot]string
	// Suspected is true if the reporting node has lost contact with this one.
	Suspected bool
}

// ReadView reads the view of the node behind client, whose ID is nodeID if that is known. host replaces any host that the
// node leaves unnamed. Endpoints are not read again if every member announces the same address as in previous, which may
// be nil. CLUSTER NODES is not tried if previous is partial.
func ReadView(ctx context.Context, client *redis.Client, config Config, nodeID, host string, previous *View) (view *View, err error) {
	if previous == nil || !previous.IsPartial {
		if view, err = readNodeList(ctx, client); err != nil && !IsDenied(err) {
			return nil, err
		}
		if view != nil && previous != nil && view.copyAddresses(previous) {
			return view, view.checkDialAddresses(config.AddressMap)
		}
	}
	shards, err := readSlotMap(ctx, client, view == nil)
	switch {
	case view == nil && IsDenied(err):
		return nil, fmt.Errorf("CLUSTER NODES, SHARDS and SLOTS are all withheld: %w", Redact(err))
	case err != nil && !IsDenied(err):
		return nil, err
	case view == nil:
		if view, err = convertSlotMap(shards, nodeID); err != nil {
			return nil, err
		}
	}
	entries := map[string]redis.Node{}
	for _, shard := range shards {
		for _, entry := range shard.Nodes {
			entries[entry.ID] = entry
		}
	}
	for id, member := range view.Members {
		member.resolveAddress(entries[id], host, config.TLS != nil, config.AddressMap)
	}
	return view, view.checkDialAddresses(config.AddressMap)
}

// readNodeList returns the view in CLUSTER NODES.
func readNodeList(ctx context.Context, client *redis.Client) (*View, error) {
	text, err := client.ClusterNodes(ctx).Result()
	if IsRejected(err) {
		err = cmp.Or(explainUnsupportedServer(ctx, client, err), err)
	}
	if err != nil {
		return nil, err
	}
	return ParseView(text)
}

// checkDialAddresses returns an error if addressMap sends two live members' addresses to the same one.
func (v *View) checkDialAddresses(addressMap *addressmap.Map) error {
	announcedAddresses := make(map[string]string, len(v.Members)) // by dialed address
	for _, id := range slices.Sorted(maps.Keys(v.Members)) {
		if member := v.Members[id]; !member.Failed {
			dialed := addressMap.TranslateAddress(member.Address)
			if other := announcedAddresses[dialed]; other != "" && other != member.Address {
				return ServerError(fmt.Sprintf("with %s, the nodes %s and %s would both be dialed at %s; give each its own address",
					addressmap.Setting, other, member.Address, dialed))
			}
			announcedAddresses[dialed] = member.Address
		}
	}
	return nil
}

// copyAddresses takes each member's addresses from previous. It returns false if a member is new or has changed.
func (v *View) copyAddresses(previous *View) bool {
	for id, member := range v.Members {
		old := previous.Members[id]
		if old == nil || old.Announced != member.Announced {
			return false
		}
		member.Address, member.ServerName, member.Aliases = old.Address, old.ServerName, old.Aliases
	}
	return true
}

// ParseView parses a reply to CLUSTER NODES. Addresses are the announced ones; ReadView finds the preferred ones.
func ParseView(text string) (*View, error) {
	view := &View{Members: map[string]*Member{}}
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) == 0 {
			continue
		}
		member, flags, err := parseMember(fields)
		if err != nil {
			return nil, fmt.Errorf("CLUSTER NODES line %.120q: %w", line, err)
		}
		if slices.Contains(flags, "handshake") {
			view.HandshakeCount++
			view.HandshakeAddress, _, _ = strings.Cut(member.Announced, "@")
			continue
		}
		if view.Members[member.ID] != nil {
			return nil, fmt.Errorf("CLUSTER NODES lists node %.40q twice", member.ID)
		}
		view.Members[member.ID] = member
		if slices.Contains(flags, "myself") {
			view.Self = member
		}
		for _, slotRange := range member.Slots {
			view.Assignments = append(view.Assignments, Assignment{slotRange, member})
		}
	}
	if view.Self == nil {
		return nil, errors.New("CLUSTER NODES does not list the answering node")
	}
	if err := view.sortAssignments(); err != nil {
		return nil, err
	}
	return view, nil
}

// sortAssignments sorts Assignments, and returns an error if any overlap.
func (v *View) sortAssignments() error {
	slices.SortFunc(v.Assignments, func(a, b Assignment) int { return cmp.Compare(a.First, b.First) })
	for i := 1; i < len(v.Assignments); i++ {
		if first := v.Assignments[i].First; first <= v.Assignments[i-1].Last {
			return fmt.Errorf("the node lists slot %d twice", first)
		}
	}
	return nil
}

// parseMember parses the fields of one line of CLUSTER NODES.
func parseMember(fields []string) (member *Member, flags []string, err error) {
	if len(fields) < 8 {
		return nil, nil, errors.New("too few fields")
	}
	flags = strings.Split(fields[2], ",")
	member = &Member{
		ID: fields[0], Announced: fields[1],
		Suspected: slices.Contains(flags, "fail?") || fields[7] != "connected",
	}
	member.resolveAddress(redis.Node{}, "", false, nil)
	member.Failed = member.Failed || slices.Contains(flags, "fail")
	if member.Epoch, err = strconv.ParseUint(fields[6], 10, 64); err != nil {
		return nil, nil, errors.New("bad epoch")
	}
	if !slices.Contains(flags, "master") { // Valkey lists a primary's migrations on its replicas too
		member.PrimaryID = fields[3]
		return member, flags, nil
	}
	for _, field := range fields[8:] {
		if strings.HasPrefix(field, "[") {
			if err := member.parseMigration(field); err != nil {
				return nil, nil, err
			}
			continue
		}
		from, to, isRange := strings.Cut(field, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 16)
		last, lastErr := strconv.ParseUint(to, 10, 16)
		if firstErr != nil || lastErr != nil || first > last || last >= slots.Count {
			return nil, nil, fmt.Errorf("bad slot range %.20q", field)
		}
		member.Slots = append(member.Slots, Range{slots.Slot(first), slots.Slot(last)})
	}
	return member, flags, nil
}

// parseMigration adds field, which is "[SLOT->-ID]" or "[SLOT-<-ID]", to Migrating or Importing.
func (m *Member) parseMigration(field string) error {
	migrations, entry := &m.Migrating, strings.Trim(field, "[]")
	slotText, nodeID, found := strings.Cut(entry, "->-")
	if !found {
		migrations = &m.Importing
		slotText, nodeID, found = strings.Cut(entry, "-<-")
	}
	slot, err := strconv.ParseUint(slotText, 10, 16)
	if !found || err != nil || slot >= slots.Count {
		return fmt.Errorf("invalid slot migration %.60q", field)
	}
	if *migrations == nil {
		*migrations = map[slots.Slot]string{}
	}
	(*migrations)[slots.Slot(slot)] = strings.Clone(nodeID)
	return nil
}

// resolveAddress sets Address, ServerName and Aliases from Announced and from the member's entry in the slot map,
// which alone has the preferred endpoint and may be the zero value. defaultHost replaces an unnamed host. A name of the
// member that addressMap matches overrides both.
func (m *Member) resolveAddress(entry redis.Node, defaultHost string, useTLS bool, addressMap *addressmap.Map) {
	address, extras, _ := strings.Cut(m.Announced, ",")
	address, _, _ = strings.Cut(address, "@")
	hostname, _, _ := strings.Cut(extras, ",")
	ip, listedPort := splitAddress(address)

	host, port := ip, listedPort
	if entry.ID != "" {
		host = entry.Endpoint
	}
	if useTLS && entry.TLSPort > 0 {
		port = strconv.FormatInt(entry.TLSPort, 10)
	} else if !useTLS && entry.Port > 0 {
		port = strconv.FormatInt(entry.Port, 10)
	}
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		m.Node = Node{ID: m.ID, Failed: true}
		return
	}
	names := []string{host, ip, entry.IP, hostname}
	if i := slices.IndexFunc(names, func(name string) bool {
		return addressMap != nil && addressMap.HasAddress(net.JoinHostPort(name, port))
	}); i >= 0 {
		host = names[i]
	} else if host == "" || host == "?" {
		host = defaultHost
	}
	m.Address, m.ServerName, m.Aliases = net.JoinHostPort(host, port), cmp.Or(hostname, host), nil
	for _, name := range append(names, host) {
		for _, number := range []string{port, listedPort} {
			if name == "" || name == "?" || name == host && number == port {
				continue
			}
			if alias := net.JoinHostPort(name, number); !m.HasAddress(alias) {
				m.Aliases = append(m.Aliases, alias)
			}
		}
	}
}

// AssignedSlotCount returns the number of slots that have an owner.
func (v *View) AssignedSlotCount() (count int) {
	for _, assignment := range v.Assignments {
		count += assignment.Len()
	}
	return count
}

// Shards returns the shards in order of their lowest slot, with new Nodes that the caller may modify. Healthy
// primaries without slots come last. Failed primaries without slots and replicas without an address are omitted.
func (v *View) Shards() (shards []*Shard) {
	byPrimaryID := map[string]*Shard{}
	getShard := func(primary *Member) *Shard {
		if byPrimaryID[primary.ID] == nil {
			byPrimaryID[primary.ID] = &Shard{Primary: new(primary.Node)}
			shards = append(shards, byPrimaryID[primary.ID])
		}
		return byPrimaryID[primary.ID]
	}
	for _, assignment := range v.Assignments {
		shard := getShard(assignment.Owner)
		shard.Slots = append(shard.Slots, assignment.Range)
	}
	ids := slices.Sorted(maps.Keys(v.Members))
	for _, id := range ids {
		if member := v.Members[id]; member.PrimaryID == "" && !member.Failed {
			getShard(member)
		}
	}
	for _, id := range ids {
		member := v.Members[id]
		if shard := byPrimaryID[member.PrimaryID]; shard != nil && member.Address != "" {
			shard.Replicas = append(shard.Replicas, new(member.Node))
		}
	}
	return shards
}
