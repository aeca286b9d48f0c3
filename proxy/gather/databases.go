package gather

import (
	"fmt"
	"slices"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
	"github.com/slotwise/slotwise/slots"
)

// A module indexes the nodes' database 0, which also holds the keys of emulated databases.

const reasonEmulatedDatabase = "the module indexes all emulated databases together with database 0, so it would show the keys of " +
	"other databases; use database 0"

// checkOtherDatabases returns an error reply if the command of t, in database 0, could reach a key of an emulated database.
func (s *server) checkOtherDatabases(t *task.Task, gathering commands.Gathering) (failure []byte) {
	if gathering.Family == commands.TimeSeries {
		return s.checkMatchingSeries(t, gathering)
	}
	name := getIndexName(t, gathering)
	// An index that is refused can still be dropped, without its documents.
	keepsDocuments := t.Command.Name == "ft.dropindex" && len(t.Args) == 2
	if name == nil || keepsDocuments {
		return nil
	}
	prefixes, failure := getPrefixes(t, name)
	if failure != nil && !resp.HasCode(failure, "NOPERM") && !gathering.IsQuery {
		return nil // the argument names no index yet, or the node reports that itself
	}
	if failure == nil && (len(prefixes) == 0 || slices.ContainsFunc(prefixes, slots.MayBeginDatabasePrefix)) {
		return formatRefusal(t, "the index "+resp.Quote(name)+" would cover the keys of emulated databases too; create it with a PREFIX")
	}
	return failure
}

// checkMatchingSeries is checkOtherDatabases for a query of time series.
func (s *server) checkMatchingSeries(t *task.Task, gathering commands.Gathering) (failure []byte) {
	findOption := func(args [][]byte, option string) int {
		return slices.IndexFunc(args, func(arg []byte) bool { return resp.IsKeyword(arg, option) })
	}
	filterIndex := findOption(t.Args, "filter")
	if filterIndex < 0 && t.Command.Name == "ts.querylabels" {
		return formatRefusal(t, "without FILTER it would cover the series of emulated databases too")
	}
	filters := t.Args[max(filterIndex, 0)+1:]
	if end := findOption(filters, "groupby"); end >= 0 {
		filters = filters[:end]
	}
	frame := resp.AppendArgs(nil, append([][]byte{[]byte("TS.QUERYINDEX")}, filters...))
	reply := t.Send(task.Request{Session: s.worker.GetDedicatedSession(t), Frame: frame}, getTarget(t, gathering)).Reply
	if resp.IsError(reply) {
		return reply
	}
	for _, key := range resp.Elements(reply) {
		if name, database := slots.CutDatabasePrefix(resp.Text(key)); database != 0 {
			return formatRefusal(t, fmt.Sprintf("its filter also matches the series %s of the emulated database %d; use labels "+
				"that only database 0 has", resp.Quote(name), database))
		}
	}
	return nil
}
