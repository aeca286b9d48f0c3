package fanout

import (
	"errors"
	"maps"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// observation is what a primary has said of itself on one connection of the control user.
type observation struct {
	nodeReport
	// process is the one behind conn.
	process cursor.Process
	// requestedAt is no later than the time at which the node was in state.
	requestedAt time.Duration
}

// observationCache has the latest observation of each primary, by node ID.
type observationCache map[string]observation

// scannedCluster is the cursor.Cluster of one SCAN or KEYS.
type scannedCluster struct {
	*server
	task *task.Task
	// formatRequest returns the client's command for one page of a node's keys, and parseReply takes its reply apart.
	formatRequest func(nodeCursor uint64, count int64) []byte
	parseReply    func(reply []byte) (nextCursor uint64, keys []byte, ok bool)
}

// ListPrimaries implements cursor.Cluster.
func (c *scannedCluster) ListPrimaries() (primaries []cursor.Primary) {
	if topology := c.task.Routing.Topology; topology != nil {
		for _, shard := range topology.Shards {
			primaries = append(primaries, cursor.Primary{ID: shard.Primary.ID, Slots: cursor.NewSlotSet(shard.Slots...)})
		}
	}
	return primaries
}

// AwaitChange implements cursor.Cluster.
func (c *scannedCluster) AwaitChange() error {
	t := c.task
	if failure := t.AwaitSlotCoverage(); failure != nil {
		return convertToError(failure)
	}
	if t.Now()+2*task.PollInterval >= t.GetDeadline() { // a timeout within the next query would blame its node
		return convertToError(keysMovingReply)
	}
	t.Routing.Discovery.Refresh("")
	t.Sleep(task.PollInterval)
	return nil
}

// ObserveNode implements cursor.Cluster.
func (c *scannedCluster) ObserveNode(nodeID string) (cursor.Process, *cursor.NodeState, error) {
	o, err := c.renewObservation(nodeID)
	return o.process, o.state, err
}

// ReadPage implements cursor.Cluster. It observes the node after the page. An observation from before the call
// serves as the one before the page, unless the two differ.
func (c *scannedCluster) ReadPage(nodeID string, nodeCursor uint64, count int64) (cursor.Page, error) {
	for before := c.observations[nodeID]; ; {
		result, err := c.queryPrimary(c.task.Session, nodeID, c.formatRequest(nodeCursor, count))
		if err != nil {
			return cursor.Page{}, err
		}
		after, err := c.renewObservation(nodeID)
		if err != nil {
			return cursor.Page{}, err
		}
		if before.process != after.process || before.state.Epoch != after.state.Epoch || before.requestedAt < c.task.ArrivedAt && !before.state.Equal(after.state) {
			before = after
			continue
		}
		nextCursor, keys, ok := c.parseReply(result.Reply)
		if !ok {
			return cursor.Page{}, convertToError(resp.UnexpectedReply)
		}
		return cursor.Page{Keys: resp.Elements(keys), NextCursor: nextCursor, Process: after.process, Before: before.state, After: after.state}, nil
	}
}

// renewObservation asks a primary for its state, and for its process if the connection is a new one.
func (c *scannedCluster) renewObservation(nodeID string) (observation, error) {
	session := c.Worker.GetControlSession()
	for o := c.observations[nodeID]; ; {
		o.requestedAt = c.task.Now()
		var reports []nodeReport
		var failure []byte
		if n := c.findPrimary(nodeID); n != nil {
			reports, failure = c.readNodeStates(c.task, task.Request{Session: session, Deadline: c.task.GetDeadline()}, []*routing.Node{n})
		}
		if failure != nil {
			return observation{}, convertToError(failure)
		} else if reports == nil {
			return observation{}, cursor.ErrNotPrimary
		}
		o.state = reports[0].state
		if reports[0].conn != o.conn {
			info, err := c.queryPrimary(session, nodeID, redisclient.ServerInfoFrame)
			if err != nil {
				return observation{}, err
			}
			o.conn, o.process = info.Conn, cursor.ParseProcess(nodeID, info.Reply)
			maps.DeleteFunc(c.observations, func(id string, _ observation) bool { return c.findPrimary(id) == nil })
		}
		if reports[0].conn == o.conn {
			c.observations[nodeID] = o
			return o, nil
		}
	}
}

// queryPrimary sends an idempotent command to the primary nodeID. It returns an error for any error reply.
func (c *scannedCluster) queryPrimary(session task.Session, nodeID string, frame []byte) (task.Result, error) {
	if n := c.findPrimary(nodeID); n != nil {
		results, failure := queryPrimaries(c.task, task.Request{Session: session, Frame: frame, Deadline: c.task.GetDeadline()}, []*routing.Node{n})
		if failure != nil {
			return task.Result{}, convertToError(failure)
		}
		if results != nil {
			return results[0], nil
		}
	}
	return task.Result{}, cursor.ErrNotPrimary
}

// findPrimary returns the primary with the given ID, or nil.
func (c *scannedCluster) findPrimary(nodeID string) *routing.Node {
	table := c.task.Routing
	for index, n := range table.Primaries {
		if table.Topology.Shards[index].Primary.ID == nodeID {
			return n
		}
	}
	return nil
}

// convertToError returns the error whose text is that of an error reply.
func convertToError(failure []byte) error { return errors.New(string(resp.Text(failure))) }
