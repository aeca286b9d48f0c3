package lua

import "strings"

// effect is a bit set of operations that may occur anywhere in a script.
type effect uint

const (
	// createsErrorTables: some value may be a table with an "err" field.
	createsErrorTables effect = 1 << iota
	// writesFields: an existing table may gain any field.
	writesFields
	setsMetatables
	// usesReflection: the script accesses values that the analysis cannot track.
	usesReflection
	raisesError
	raisesAtLevel
	registersUnknown
)

// builtin describes a global, or a field of one, that the servers provide.
type builtin struct {
	effects effect
	// result is the return value of a call. Nil means any value.
	result *abstractValue
	// readOnly is true if a call neither modifies nor retains its table arguments.
	readOnly bool
	// nonEscaping is true if a read-only table or function of the server cannot escape through the first argument.
	nonEscaping bool
	// affectsKeyMapping is true if the builtin takes keys, registers functions, or exposes the real globals.
	affectsKeyMapping bool
}

const (
	globalTable      = "_G"
	redisTable       = "redis"
	redisCall        = "redis.call"
	redisPcall       = "redis.pcall"
	registerFunction = "redis.register_function"
)

// builtins is the allowlist. "table.*" matches every field of a table, and a bare table has the effects of all fields.
var builtins = map[string]builtin{
	"KEYS": {}, "ARGV": {}, "_VERSION": {},
	"assert": {}, "select": {}, "pcall": {}, "pairs": {}, "ipairs": {},
	"collectgarbage": {}, "gcinfo": {},
	"next": {readOnly: true}, "unpack": {readOnly: true}, "rawget": {readOnly: true},
	"rawequal": {result: &abstractValue{}, readOnly: true, nonEscaping: true},
	"type":     {result: &anyScalar, readOnly: true, nonEscaping: true},
	"tostring": {result: &anyScalar, readOnly: true, nonEscaping: true},
	"tonumber": {result: &anyNumber, readOnly: true},

	"error":        {effects: raisesError},
	"xpcall":       {effects: createsErrorTables},
	"rawset":       {effects: writesFields, nonEscaping: true},
	"setmetatable": {effects: setsMetatables, nonEscaping: true},
	"getmetatable": {effects: setsMetatables, nonEscaping: true},
	"getfenv":      {effects: usesReflection, affectsKeyMapping: true},
	"setfenv":      {effects: usesReflection, affectsKeyMapping: true},

	"string": {}, "string.*": {result: &anyScalar},
	"struct": {}, "struct.*": {result: &anyScalar},
	"math": {}, "math.*": {result: &anyNumber},
	"bit": {}, "bit.*": {result: &anyNumber}, "bit.tohex": {result: &anyScalar},
	"os": {}, "os.clock": {result: &anyNumber},
	"table": {}, "table.*": {},
	"table.concat": {result: &anyScalar, readOnly: true},
	"table.getn":   {result: &anyNumber, readOnly: true},

	"coroutine": {effects: createsErrorTables}, "coroutine.*": {effects: createsErrorTables},
	"cjson": {effects: createsErrorTables}, "cjson.*": {effects: createsErrorTables}, "cjson.null": {},
	"cjson.encode": {result: &anyScalar, readOnly: true},
	"cmsgpack":     {effects: createsErrorTables}, "cmsgpack.*": {effects: createsErrorTables},
	"cmsgpack.pack": {result: &anyScalar, readOnly: true},

	redisTable:            {effects: createsErrorTables | registersUnknown},
	redisCall:             {result: &anyReply},
	redisPcall:            {effects: createsErrorTables},
	registerFunction:      {affectsKeyMapping: true},
	"redis.acl_check_cmd": {affectsKeyMapping: true},
	"redis.error_reply":   {effects: createsErrorTables},
	"redis.status_reply":  {result: &anyReply},
	// A RESP3 map holds the user's field names, and one may be "err".
	"redis.setresp": {effects: createsErrorTables},
	"redis.sha1hex": {result: &anyScalar},
	"redis.log":     {}, "redis.set_repl": {}, "redis.replicate_commands": {}, "redis.breakpoint": {}, "redis.debug": {},
}

// lookupBuiltin returns the description of the global or field at path. An unknown path counts as reflection.
func lookupBuiltin(path string) builtin {
	if known, ok := builtins[path]; ok {
		return known
	}
	table, field, isField := strings.Cut(path, ".")
	if known, ok := builtins[table+".*"]; ok {
		return known
	}
	if isField && table == redisTable && field == strings.ToUpper(field) {
		return builtin{} // a constant, such as LOG_NOTICE
	}
	return builtin{effects: usesReflection}
}

func runsCommand(path string) bool {
	return path == redisCall || path == redisPcall
}

// leadsToCommands reports whether a reference to the builtin at path is enough to run commands.
func leadsToCommands(path string) bool {
	return runsCommand(path) || path == redisTable || path == globalTable || path == "loadstring" || path == "load" || path == "getfenv"
}
