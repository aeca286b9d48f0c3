package proxy

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/clientstate"
	"github.com/slotwise/slotwise/proxy/task"
)

// handler says how the proxy serves a command that it does not simply forward. Exactly one of
// reply, run and dispatch is set.
type handler struct {
	// reply computes the reply at once, without holding up a pipeline.
	reply func(c *client, args [][]byte) []byte
	// run is the body of a task. That starts after the client's earlier commands, and its later ones wait for it.
	run func(c *client, t *task.Task) []byte
	// dispatch takes over from dispatchCommand, and has the same result.
	dispatch func(c *client, command parsedCommand) bool
	// permission is checked first, for a command that no node would check.
	permission acl.Permission
	// bypassesMulti: the command runs at once even inside MULTI.
	bypassesMulti bool
}

// newCoreHandlers returns the handlers of the commands that use a client's state, by commands.Command.Name.
func newCoreHandlers() map[string]*handler {
	return map[string]*handler{
		"auth":   {run: (*client).serveAuth},
		"hello":  {run: (*client).serveHello},
		"ping":   {dispatch: (*client).dispatchPing, permission: acl.Ping},
		"select": {dispatch: (*client).dispatchSelect}, // checkAccess has checked the permission
		"reset":  {run: (*client).serveReset, bypassesMulti: true},
		"quit":   {reply: (*client).serveQuit, bypassesMulti: true},
		"role":   {reply: (*client).serveRole, permission: acl.Role},

		"client|id":      {reply: (*client).serveClientID, permission: acl.ClientID},
		"client|getname": {reply: (*client).serveClientGetName, permission: acl.ClientGetName},
		"client|setname": {reply: adaptSetter((*clientstate.Attributes).SetName), permission: acl.ClientSetName},
		"client|setinfo": {reply: adaptSetter((*clientstate.Attributes).SetInfo), permission: acl.ClientSetInfo},
		"client|reply":   {reply: adaptSetter((*clientstate.Attributes).SetReplyMode), permission: acl.ClientReply},
		"client|info":    {reply: (*client).serveClientInfo, permission: acl.ClientInfo},
		"client|list":    {run: (*client).serveClientList, permission: acl.ClientList},
		"client|kill":    {run: (*client).serveClientKill, permission: acl.ClientKill},
		"client|unblock": {run: (*client).serveClientUnblock, permission: acl.ClientUnblock},

		"script|debug": {run: (*client).serveScriptDebug},

		"multi":   {reply: (*client).serveMulti, permission: acl.Multi, bypassesMulti: true},
		"discard": {reply: (*client).serveDiscard, bypassesMulti: true},
		"exec":    {dispatch: (*client).dispatchExec, bypassesMulti: true},
		"watch":   {dispatch: (*client).dispatchWatch, bypassesMulti: true},
		"unwatch": {reply: (*client).serveUnwatch},

		"subscribe":    {run: (*client).serveSubscription},
		"psubscribe":   {run: (*client).serveSubscription},
		"ssubscribe":   {run: (*client).serveSubscription},
		"unsubscribe":  {run: (*client).serveSubscription},
		"punsubscribe": {run: (*client).serveSubscription},
		"sunsubscribe": {run: (*client).serveSubscription},

		"publish":         {dispatch: (*client).dispatchPublish},
		"pubsub|numpat":   {run: (*client).serveNumPat},
		"pubsub|channels": {run: (*client).serveChannels},

		"mget":    {dispatch: (*client).dispatchMGET},
		"mset":    {dispatch: (*client).dispatchMSET},
		"sort":    {dispatch: (*client).dispatchSort},
		"sort_ro": {dispatch: (*client).dispatchSort},
		"msetnx":  {dispatch: (*client).dispatchMSET},
		"sscan":   {dispatch: (*client).dispatchCollectionScan},
		"hscan":   {dispatch: (*client).dispatchCollectionScan},
		"zscan":   {dispatch: (*client).dispatchCollectionScan},
		"wait":    {run: (*client).serveWait},
		"waitaof": {run: (*client).serveWait},
	}
}

func adaptSetter(set func(*clientstate.Attributes, [][]byte) []byte) func(*client, [][]byte) []byte {
	return func(c *client, args [][]byte) []byte { return set(&c.attributes, args) }
}

// commandTable is the servers' command table, with the proxy's own commands and its handlers.
type commandTable struct {
	*commands.Table
	serverTable    *commands.Table
	cache          *commandTableCache
	handlersByName map[string]*handler
	// handlersByID caches handlersByName, by commands.Command.ID.
	handlersByID []*handler
}

// commandTableCache shares the latest table among the workers, since building one allocates 500 KiB.
type commandTableCache struct {
	mutex                      sync.Mutex
	serverTable, extendedTable *commands.Table
}

// extendTable returns serverTable with the commands that only the proxy has.
func (c *commandTableCache) extendTable(serverTable *commands.Table) *commands.Table {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if serverTable != c.serverTable {
		c.serverTable, c.extendedTable = serverTable, serverTable.WithProxyCommands(map[string]int{topCommandName: topArity})
	}
	return c.extendedTable
}

// newCommandTable returns the built-in table. taskHandlers serve the commands that need several nodes.
func newCommandTable(cache *commandTableCache, taskHandlers map[string]task.Handler) commandTable {
	table := commandTable{cache: cache, handlersByName: newCoreHandlers()}
	table.handlersByName[topCommandName] = &handler{run: (*client).serveTop}
	for name, run := range taskHandlers {
		table.handlersByName[name] = &handler{run: func(_ *client, t *task.Task) []byte { return run(t) }}
	}
	table.setServerTable(commands.Builtin())
	return table
}

// addHandlers adds each of byName before the table's first use. They replace handlers of the same names.
func (t *commandTable) addHandlers(byName ...map[string]*handler) {
	for _, handlers := range byName {
		maps.Copy(t.handlersByName, handlers)
	}
}

func (t *commandTable) setServerTable(serverTable *commands.Table) {
	if serverTable != t.serverTable {
		t.serverTable, t.Table = serverTable, t.cache.extendTable(serverTable)
	}
}

// getHandler returns nil for a command that is forwarded.
func (t *commandTable) getHandler(spec *commands.Command) *handler {
	for spec.ID >= len(t.handlersByID) {
		t.handlersByID = append(t.handlersByID, t.handlersByName[commands.NameOf(len(t.handlersByID))])
	}
	return t.handlersByID[spec.ID]
}

// runHandler checks h's permission and then serves command with it. Its result is that of dispatchCommand.
func (c *client) runHandler(h *handler, command parsedCommand) (isConsumed bool) {
	switch denial, isKnown := c.checkPermission(h.permission, acl.MaxAge); {
	case !isKnown:
		return false
	case denial != nil:
		return c.replyLocally(command.spec, denial)
	case h.dispatch != nil:
		return h.dispatch(c, command)
	case h.reply != nil:
		return c.replyLocally(command.spec, h.reply(c, command.Args))
	case len(command.Frame) > maxSharedFrame && !slices.Contains([]string{"script|load", "function|load", "function|restore"}, command.spec.Name):
		return c.replyLocally(command.spec, resp.Errorf("ERR '%s' is limited to %d bytes through Slotwise", command.spec.Name, maxSharedFrame))
	}
	return c.serveInTask(command, h.run)
}

// checkPermission returns the error reply if the client's user lacks permission, by a decision no
// older than maxAge. If isKnown is false, it has suspended the client until there is such a decision.
func (c *client) checkPermission(permission acl.Permission, maxAge time.Duration) (denial []byte, isKnown bool) {
	if permission == acl.None {
		return nil, true
	}
	permissions := c.session.account.permissions
	if denial, isKnown = permissions.Authorize(permission, maxAge); !isKnown {
		c.suspendInput()
		permissions.AfterProbe(permission, c.resumeInput)
	}
	c.closeIfRevoked(denial)
	return denial, isKnown
}
