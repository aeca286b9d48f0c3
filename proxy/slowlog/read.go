package slowlog

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// maxReadCount bounds the entries that are read from one node.
	maxReadCount = "10000"
	// optionalTimeout is the timeout of a command without which a log can still be shown.
	optionalTimeout = time.Second
	// deniedRetryInterval is how long an optional command is not sent again after NOPERM.
	deniedRetryInterval = 10 * time.Minute
	// clockTolerance covers the coarse clock of an entry's timestamp, and the length of a loop iteration.
	clockTolerance = 100 * time.Millisecond
	// scriptAddress is the address that Redis logs for a command inside a script.
	scriptAddress = "?:0"
)

// The indexes of an entry's fields. Redis 8.8 has the argument count, and later versions have more fields.
const (
	idField = iota
	timestampField
	valueField
	commandField
	addressField
	nameField
	argumentCountField
)

var timeFrame = resp.Command("TIME")

// entryKey identifies an entry. A node that restarts uses its IDs again.
type entryKey struct {
	nodeAddress          string
	id, timestamp, value int64
}

// entry is an entry of a node's log, during one read.
type entry struct {
	entryKey
	command
	fields [][]byte
	conn   ConnKey
	// The command has finished between earliest and latest, on the event loops' clock.
	earliest, latest time.Duration
	// maxNestedCount is how many of the next older entries can be commands inside this one.
	maxNestedCount int

	// cause is the command that the entry is for or, if isNested, inside of.
	cause *sentCommand
	// isUnrecorded: the records of the connection are complete, and have no such command.
	isAligned, isNested, isUnrecorded bool
	// isInGap: the command may have no record. mayPrecedeCommands: it may be older than all that are aligned.
	isInGap, mayPrecedeCommands bool
}

// nodeRead is one node's log, newest first.
type nodeRead struct {
	node    *routing.Node
	entries []*entry
	// The node has answered between sentAt and repliedAt.
	sentAt, repliedAt time.Duration
	// logsAll: the node's threshold is 0. No client has changed it since configuredAt.
	logsAll      bool
	configuredAt time.Duration
}

// listReplicas returns the targets of the replicas that serve reads.
func (s *Server) listReplicas(t *task.Task) (targets []task.Target) {
	for _, primary := range t.Routing.Primaries {
		for _, replica := range primary.Replicas {
			if s.ReplicaReads && replica.IsUsable() && !replica.HasDialError() {
				targets = append(targets, task.Target{Node: replica})
			}
		}
	}
	return targets
}

// readNodes sends frame, and returns the log of each primary, and of each replica of listReplicas that answers.
func (s *Server) readNodes(t *task.Task, frame []byte) (reads []*nodeRead, failure []byte) {
	sentAt := t.Now()
	results, failure := t.SendToShards(frame)
	if failure != nil {
		return nil, failure
	}
	results = append(results, t.SendToEach(task.Request{Session: t.Session, Frame: frame, Deadline: t.Now() + optionalTimeout}, s.listReplicas(t)...)...)
	for _, result := range results {
		if resp.IsError(result.Reply) {
			continue
		}
		read := &nodeRead{node: result.Node, sentAt: sentAt, repliedAt: t.Now(), configuredAt: s.Log.getConfiguredAt()}
		for _, element := range resp.Elements(result.Reply) {
			fields := resp.Elements(element)
			if len(fields) <= nameField {
				return nil, resp.UnexpectedReply
			}
			e := &entry{command: parseCommand(fields[commandField]), fields: fields}
			e.entryKey = entryKey{result.Node.Address, resp.Int(fields[idField]), resp.Int(fields[timestampField]), resp.Int(fields[valueField])}
			if e.conn = (ConnKey{result.Node.Address, string(resp.Text(fields[addressField]))}); len(e.args) > 0 {
				read.entries = append(read.entries, e)
			}
		}
		reads = append(reads, read)
	}
	return reads, nil
}

// readClocks sets the period of each entry, and logsAll. If the control user may not run TIME, a node's clock is assumed to
// be within a second of the proxy's.
func (s *Server) readClocks(t *task.Task, k kind, reads []*nodeRead) {
	targets := make([]task.Target, len(reads))
	for index, read := range reads {
		targets[index].Node = read.node
	}
	sentAt := t.Now()
	request := task.Request{Session: s.Worker.GetControlSession(), Frame: timeFrame, Deadline: sentAt + optionalTimeout}
	clocks, repliedAt := t.SendToEach(request, targets...), t.Now()
	request.Frame, request.Deadline = resp.Command("CONFIG", "GET", redisclient.LogThresholdSettings[k]), t.Now()+optionalTimeout
	for index, setting := range t.SendToEach(request, targets...) {
		reads[index].logsAll = !resp.IsError(setting.Reply) && resp.FieldText(setting.Reply, redisclient.LogThresholdSettings[k]) == "0"
		nodeTime, tolerance := time.Now().Add(repliedAt-t.Now()), time.Second
		if fields := resp.Elements(clocks[index].Reply); len(fields) == 2 {
			nodeTime, tolerance = time.Unix(resp.Int(fields[0]), resp.Int(fields[1])*1000), clockTolerance
		}
		for _, e := range reads[index].entries {
			age := nodeTime.Sub(time.Unix(e.timestamp, 0))
			margin := tolerance + age/10_000 // for the drift of the clocks
			e.earliest, e.latest = sentAt-age-margin, repliedAt-age+time.Second+margin
		}
	}
}

// translateAddresses handles a NAT between the proxy and the node. If no entry has the address of an open connection, it asks
// the node how it sees those, whose CLIENT IDs are in conns.
func (s *Server) translateAddresses(t *task.Task, read *nodeRead, conns map[ConnKey]int64) {
	args, connsByID := []string{"CLIENT", "LIST", "ID"}, map[string]ConnKey{}
	for conn, id := range conns {
		if conn.NodeAddress != read.node.Address || id == 0 {
			continue
		}
		if slices.ContainsFunc(read.entries, func(e *entry) bool { return e.conn == conn }) {
			return
		}
		args, connsByID[strconv.FormatInt(id, 10)] = append(args, strconv.FormatInt(id, 10)), conn
	}
	if len(connsByID) == 0 || t.Now() < s.listClientsAt {
		return
	}
	request := task.Request{Session: t.Session, Frame: resp.Command(args...), Deadline: t.Now() + optionalTimeout}
	reply := t.Send(request, task.Target{Node: read.node}).Reply
	if resp.HasCode(reply, "NOPERM") {
		request.Session = s.Worker.GetControlSession()
		if reply = t.Send(request, task.Target{Node: read.node}).Reply; resp.HasCode(reply, "NOPERM") {
			s.listClientsAt = t.Now() + deniedRetryInterval
		}
	}
	connsByAddress := map[string]ConnKey{}
	for line := range strings.Lines(string(resp.Text(reply))) {
		if fields := strings.Fields(line); len(fields) > 1 && !resp.IsError(reply) {
			connsByAddress[strings.TrimPrefix(fields[1], "addr=")] = connsByID[strings.TrimPrefix(fields[0], "id=")]
		}
	}
	for _, e := range read.entries {
		if conn, isOwn := connsByAddress[e.conn.LocalAddress]; isOwn {
			e.conn = conn
		}
	}
}

// countNested sets maxNestedCount, for a node that logs a script's commands with the address of its caller. They directly
// precede the call, and take less time.
func (read *nodeRead) countNested() {
	for index, call := range read.entries {
		remaining := call.value
		for _, e := range read.entries[index+1:] {
			if remaining -= e.value; call.getKeyCount() < 0 || remaining < 0 || e.conn != call.conn || e.getKeyCount() >= 0 || e.hasReservedKey() ||
				e.hasName("multi", "script", "hello", "asking", "select", "client", "watch", "unwatch", "readonly") {
				break
			}
			call.maxNestedCount++
		}
	}
}

// findCauses aligns the entries in reads, of the log k, with the workers' records. It returns the frames of the clients' commands
// by CommandID, and the open backend connections.
func (s *Server) findCauses(t *task.Task, k kind, reads []*nodeRead) (origins map[uint64][]byte, conns map[ConnKey]int64) {
	s.readClocks(t, k, reads)
	conns = s.Worker.ListBackendConns(t)
	entriesByConn, readsByConn, isLogged := map[ConnKey][]*entry{}, map[ConnKey]*nodeRead{}, map[ConnKey]bool{}
	for _, read := range reads {
		if s.translateAddresses(t, read, conns); k == slowKind && s.Worker.LogsScriptCaller() {
			read.countNested()
		}
		for _, e := range read.entries {
			entriesByConn[e.conn], readsByConn[e.conn], isLogged[e.conn] = append(entriesByConn[e.conn], e), read, true
		}
	}
	snapshots, origins := s.Worker.TakeSnapshots(t, isLogged), map[uint64][]byte{}
	t.RunBlocking(func() {
		for _, snapshot := range snapshots {
			recordsByConn := map[ConnKey][]*Record{}
			for index := range snapshot.records {
				if record := &snapshot.records[index]; record.Role == Origin {
					origins[record.CommandID] = record.frames
				} else {
					recordsByConn[record.Conn] = append(recordsByConn[record.Conn], record)
				}
			}
			for conn, records := range recordsByConn {
				alignEntries(k, entriesByConn[conn], records, &snapshot, readsByConn[conn])
			}
		}
	})
	return origins, conns
}
