// Package fanout serves the commands that concern the whole cluster, such as INFO, SCAN, DBSIZE,
// SCRIPT, FUNCTION and CONFIG. Each is a task that sends to several nodes and merges their replies.
package fanout

import (
	"time"

	"github.com/slotwise/slotwise/internal/cluster"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scriptstore"
	"github.com/slotwise/slotwise/proxy/cursor"
	"github.com/slotwise/slotwise/proxy/functionlock"
	"github.com/slotwise/slotwise/proxy/keymap"
	"github.com/slotwise/slotwise/proxy/memory"
	"github.com/slotwise/slotwise/proxy/namespace"
	"github.com/slotwise/slotwise/proxy/routing"
	"github.com/slotwise/slotwise/proxy/task"
)

// Worker is the event loop that the commands run on.
type Worker interface {
	// GetControlSession returns the session of the control user.
	GetControlSession() task.Session
	// UseDatabase calls use with the session that differs from session only in its database.
	UseDatabase(session task.Session, database int, use func(task.Session))
	// SpawnTask starts a background task.
	SpawnTask(body func(*task.Task))
	// GetStatistics returns the connection statistics of the whole proxy.
	GetStatistics(t *task.Task) Statistics
	// GetCacheFields returns the INFO fields of the reply cache, or nil if it is off.
	GetCacheFields(t *task.Task) []redisclient.InfoField
	// AnalyzeScript returns the script with the given body, without stalling the event loop.
	AnalyzeScript(t *task.Task, body []byte) *scripts.Script
	// ReconcileFunctions waits for one round of function reconciliation.
	ReconcileFunctions(t *task.Task)
	// ApplyUserChange follows a change of ACL users, which removed those in deletedUsers.
	ApplyUserChange(t *task.Task, deletedUsers [][]byte)
}

// Functions is the control plane's reconciler of function libraries.
type Functions interface {
	// Drift returns the differences between primaries that the reconciler cannot fix.
	Drift() []cluster.Drift
	functionlock.ProcessLock
}

// Options are the dependencies of one worker's handlers.
type Options struct {
	Worker       Worker
	Functions    Functions
	FunctionLock functionlock.Lock
	Scripts      *scripts.Registry
	KeyMapper    *keymap.Mapper
	Namespaces   *namespace.Keyspace
	Cursors      *cursor.Registry
	Memory       *memory.Budget
	// ScriptStore may be nil.
	ScriptStore *scriptstore.Store
	// SyncRules reads the record of key rules, restores it if it is lost, and calls done. It is nil under a namespace.
	SyncRules    func(done func())
	ReplicaReads bool
	// GetMigrationInfo, if not nil, returns lines for the section Server of INFO.
	GetMigrationInfo func() string
	// Port, Version, MaxClients and DatabaseCount describe the proxy in INFO and CONFIG GET.
	Port, MaxClients, DatabaseCount int
	Version                         string
}

// server has a method for each command that needs the options.
type server struct {
	Options
	observations        observationCache
	migrationProbes     map[*routing.Node]migrationProbe
	runningMeasurements map[measurementScope]*measurement
	infoMeasurements    infoMeasurements
	// nodeListDeniedUntil is when readNodeStates next tries CLUSTER NODES.
	nodeListDeniedUntil time.Duration
}

// NewHandlers returns the handler of each command, by commands.Command.Name.
func NewHandlers(options Options) map[string]task.Handler {
	s := &server{
		Options: options, observations: observationCache{}, migrationProbes: map[*routing.Node]migrationProbe{},
		runningMeasurements: map[measurementScope]*measurement{},
	}
	return map[string]task.Handler{
		"dbsize":    s.countOwnKeys,
		"keys":      s.listOwnKeys,
		"randomkey": s.getRandomKey,
		"scan":      s.scanOwnKeys,
		"flushall":  s.flushKeys,
		"flushdb":   s.flushDatabase,

		"script|load":   s.loadScript,
		"script|exists": s.checkScriptsExist,
		"script|flush":  s.flushScripts,
		"script|show":   s.showScript,
		"script|kill":   s.killScript,

		"function|load":    s.loadLibrary,
		"function|delete":  s.deleteLibrary,
		"function|flush":   s.flushLibraries,
		"function|restore": s.restoreLibraries,
		"function|list":    s.listLibraries,
		"function|dump":    s.dumpLibraries,
		"function|stats":   s.getFunctionStats,
		"function|kill":    s.killScript,

		"pubsub|shardchannels": newMergeHandler(mergeUnion),
		"pubsub|shardnumsub":   newMergeHandler(sumNamedCounts),

		"info":             s.getInfo,
		"config|get":       s.getConfig,
		"config|set":       setConfig,
		"config|resetstat": applyToAllNodes,
		"config|rewrite":   applyToAllNodes,
		"acl|setuser":      s.changeUsers,
		"acl|deluser":      s.changeUsers,
		"acl|load":         s.changeUsers,
		"acl|save":         applyToAllNodes,
		"acl|log":          getACLLog,
		"save":             ApplyToShards,
		"bgsave":           ApplyToShards,
		"bgrewriteaof":     ApplyToShards,
		"lastsave":         newMergeHandler(findMinimumInteger),
		"memory|purge":     ApplyToShards,

		"memory|stats":      s.getMemoryStats,
		"memory|doctor":     getShardReports,
		"latency|latest":    newMergeHandler(mergeLatestEvents),
		"latency|history":   newMergeHandler(mergeLatencyHistory),
		"latency|histogram": getLatencyHistograms,
		"latency|reset":     resetLatency,
		"latency|doctor":    getShardReports,
		"latency|graph":     getShardReports,
	}
}
