// Package status reports on a cluster's shards, health, function libraries and ACL users.
// It changes nothing in the cluster.
package status

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/cluster/acldrift"
	"github.com/slotwise/slotwise/internal/cluster/scripthealth"
	"github.com/slotwise/slotwise/internal/databases"
	"github.com/slotwise/slotwise/internal/markers"
	"github.com/slotwise/slotwise/internal/migrate/summary"
	"github.com/slotwise/slotwise/internal/namespaces"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scriptstore"
	"github.com/slotwise/slotwise/slots"
)

// ErrUnhealthy says that the report was printed and lists problems.
var ErrUnhealthy = errors.New("the cluster is not healthy")

// health is a node's state in one word.
type health string

const (
	healthy       health = "ok"
	busy          health = "busy"
	unreachable   health = "unreachable"
	failed        health = "failed"
	brokenScripts health = "broken_scripts"
)

// report is the JSON output. Its lists are never null, except for libraries, namespaces and databases
// that could not be read.
type report struct {
	Healthy      bool             `json:"healthy"`
	CoveredSlots int              `json:"covered_slots"`
	Shards       []shard          `json:"shards"`
	Drift        []cluster.Drift  `json:"drift"`
	ACLDrift     []acldrift.Drift `json:"acl_drift"`
	// ACLUnchecked has the nodes whose ACL users could not be read.
	ACLUnchecked []string `json:"acl_unchecked"`
	// ScriptsUnchecked has the nodes that may have broken scripts, and could not be probed.
	ScriptsUnchecked []string            `json:"scripts_unchecked"`
	Namespaces       []namespaces.Report `json:"namespaces"`
	Databases        []databases.Report  `json:"emulated_databases"`
	// ScriptStore is null if the store could not be read.
	ScriptStore *scriptstore.Usage `json:"script_store"`
	// Migrations is null if they could not be read.
	Migrations []summary.Migration `json:"migrations"`
	Problems   []string            `json:"problems"`

	isACLListDenied bool
	scriptStoreErr  error
}

type shard struct {
	// Slots are pairs of a first and a last slot.
	Slots     [][2]slots.Slot `json:"slots"`
	Primary   node            `json:"primary"`
	Replicas  []node          `json:"replicas"`
	Libraries []string        `json:"libraries"`
}

type node struct {
	ID      string `json:"id"`
	Address string `json:"address"`
	Health  health `json:"health"`
}

// Run inspects the cluster once and prints a table to out, or JSON if asJSON is true. It returns ErrUnhealthy after a
// report that lists problems. If no node returns a topology, it prints nothing and returns the cause.
func Run(ctx context.Context, config redisclient.Config, out io.Writer, asJSON bool) error {
	inspection, err := cluster.Inspect(ctx, config)
	if err != nil {
		return err
	}
	r := newReport(inspection)
	pool := redisclient.NewPool(config)
	defer pool.CloseIdle()
	r.addACLReport(acldrift.ReadReport(ctx, pool, redisclient.ListNodes(inspection.Shards...)))
	r.Namespaces, err = namespaces.Inspect(ctx, config, inspection.Shards)
	r.addReadError("", err)
	r.Databases, err = databases.Inspect(ctx, config, inspection.Shards)
	r.addReadError("", err)
	for _, database := range r.Databases {
		if database.NativeKeys > 0 {
			r.Problems = append(r.Problems, fmt.Sprintf("database %[1]d is emulated, so clients cannot see the %[2]d keys in the nodes' "+
				"own database %[1]d; they were written directly or through an earlier release", database.Database, database.NativeKeys))
		}
	}
	if usage, err := scriptstore.Inspect(ctx, config, inspection.Shards); err == nil {
		r.ScriptStore = &usage
	} else {
		r.scriptStoreErr = err
	}
	r.Migrations, err = summary.ListMigrations(ctx, config, inspection.Shards)
	r.addReadError("cannot read the migrations: ", err)
	r.Healthy = len(r.Problems) == 0
	if asJSON {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		err = encoder.Encode(r)
	} else {
		_, err = io.WriteString(out, r.formatTable())
	}
	if err != nil {
		return fmt.Errorf("print the status: %w", err)
	}
	if !r.Healthy {
		return ErrUnhealthy
	}
	return nil
}

// newReport converts inspection to a report, and lists its problems.
func newReport(inspection *cluster.Inspection) *report {
	r := &report{
		CoveredSlots:     redisclient.CountSlots(inspection.Shards...),
		Shards:           []shard{},
		Drift:            append([]cluster.Drift{}, inspection.Drift...),
		ScriptsUnchecked: []string{},
		Problems:         []string{},
	}
	if r.CoveredSlots < slots.Count {
		r.Problems = append(r.Problems, fmt.Sprintf("%d of %d slots have no owner", slots.Count-r.CoveredSlots, slots.Count))
	}
	for _, inspected := range inspection.Shards {
		s := shard{Slots: [][2]slots.Slot{}, Replicas: []node{}}
		s.Primary = r.classifyNode("primary", inspected.Primary, inspection)
		for _, replica := range inspected.Replicas {
			s.Replicas = append(s.Replicas, r.classifyNode("replica", replica, inspection))
		}
		for _, slotRange := range inspected.Slots {
			s.Slots = append(s.Slots, [2]slots.Slot{slotRange.First, slotRange.Last})
		}
		if libraries, listed := inspection.Libraries[inspected.Primary.ID]; listed {
			s.Libraries = slices.DeleteFunc(append([]string{}, libraries...), markers.IsMarkerName)
		}
		if err := inspection.ListErrors[inspected.Primary.ID]; err != nil && s.Primary.Health == healthy && !redisclient.IsDenied(err) {
			r.Problems = append(r.Problems, fmt.Sprintf("cannot list the function libraries of %v", err))
		}
		r.Shards = append(r.Shards, s)
	}
	for _, drift := range r.Drift {
		r.Problems = append(r.Problems, drift.String())
	}
	return r
}

// addReadError adds prefix and err as a problem, unless err is nil or a denial of the control user. It adds nothing after
// another problem, such as a shard that is down, which is the likely cause of err.
func (r *report) addReadError(prefix string, err error) {
	if err != nil && len(r.Problems) == 0 && !redisclient.IsDenied(err) {
		r.Problems = append(r.Problems, prefix+err.Error())
	}
}

// addACLReport adds users to r. Drift is a problem, but a control user that may not list users is not.
func (r *report) addACLReport(users acldrift.Report) {
	r.ACLDrift, r.ACLUnchecked = append([]acldrift.Drift{}, users.Drift...), append([]string{}, users.Unchecked...)
	r.isACLListDenied = users.IsDenied
	for _, drift := range users.Drift {
		r.Problems = append(r.Problems, drift.String())
	}
}

// classifyNode returns the report entry of member, and adds a problem to r unless member is healthy. role is "primary"
// or "replica".
func (r *report) classifyNode(role string, member *redisclient.Node, inspection *cluster.Inspection) node {
	n := node{ID: member.ID, Address: member.Address, Health: healthy}
	switch err := inspection.CheckErrors[member.ID]; {
	case member.Failed && member.MappingError == nil:
		n.Health = failed
		r.Problems = append(r.Problems, fmt.Sprintf("the cluster has flagged %s %s as failed", role, n.getDisplayName()))
	case member.Busy:
		n.Health = busy
		r.Problems = append(r.Problems, fmt.Sprintf("%s %s is busy with a long script; "+
			"SCRIPT KILL or FUNCTION KILL ends one that has not written", role, n.getDisplayName()))
	case err != nil:
		n.Health = unreachable
		r.Problems = append(r.Problems, fmt.Sprintf("cannot reach %s %v", role, err))
	case member.Scripts == redisclient.ScriptsBroken:
		n.Health = brokenScripts
		r.Problems = append(r.Problems, fmt.Sprintf("%s %s %s", role, n.getDisplayName(), scripthealth.Explanation))
	case member.Scripts == redisclient.ScriptsUnchecked:
		r.ScriptsUnchecked = append(r.ScriptsUnchecked, n.getDisplayName())
	}
	return n
}
