package scripts

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/slotwise/slotwise/slots"
)

// This file prepares scripts and libraries for emulated databases. One copy of the code serves all of them.

// DatabaseFunctionPrefix is prepended to a function's name to name its wrapper function for emulated databases. That takes stored
// names, a guard key if there are keys, the result of AppendDatabaseArgument followed by KeyMappingArgument, and optionally a call
// context. A library that lacks it rejects the call, so no function reaches database 0 instead.
const DatabaseFunctionPrefix = WrapperFunctionPrefix + "slotwise_database_1_"

// AppendDatabaseArgument appends the index of database as it is in a database prefix.
func AppendDatabaseArgument(dst []byte, database int) []byte {
	return append(dst, '0'+byte(database/1000), '0'+byte(database/100%10), '0'+byte(database/10%10), '0'+byte(database%10))
}

// DatabaseArgumentLength is the number of bytes that AppendDatabaseArgument appends.
const DatabaseArgumentLength = 4

// family connects a script with all its variants.
type family struct {
	// registered is the variant that a Registry holds.
	registered *Script
	// forDatabases is nil until the first call in an emulated database.
	forDatabases atomic.Pointer[Script]
}

// GetDatabaseVariant returns the copy of s for emulated databases, or nil before Registry.AddDatabaseVariant.
func (s *Script) GetDatabaseVariant() *Script { return s.family.forDatabases.Load() }

// GetRegisteredVariant returns the copy of s that Registry.Prepare has returned.
func (s *Script) GetRegisteredVariant() *Script { return s.family.registered }

// IsMapped reports whether s maps keys, so that Original must not run in place of Wrapped.
func (s *Script) IsMapped() bool { return s.keyMapping != nil }

// getTotalBytes returns the memory of s and all its variants.
func (s *Script) getTotalBytes() int64 {
	if variant := s.GetDatabaseVariant(); variant != nil {
		return s.sizeBytes + variant.sizeBytes - int64(cap(s.Original.Body))
	}
	return s.sizeBytes
}

// AddDatabaseVariant creates the result of s.GetDatabaseVariant. It takes as long as Prepare. If s is registered, its growth
// may evict scripts, but none of a higher origin.
func (r *Registry) AddDatabaseVariant(s *Script) {
	if s.GetDatabaseVariant() != nil {
		return
	}
	s.family.forDatabases.CompareAndSwap(nil, analyzeScript(s.Original, r.keyMapping.WithEmulatedDatabases(), s.family))
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if e := r.index.findBySHA(s.Original.SHA); e != nil && e.script.family == s.family {
		r.dequeueEntry(e)
		r.enqueueEntry(e, e.origin)
		for retained := r.sumBytesFrom(min(e.origin+1, preloaded)); r.sumBytesFrom(evaluated) > max(r.maxBytes, retained); {
			r.evictOne()
		}
	}
}

// buildDatabaseStart returns database.lua. databaseArgument is a Lua expression for the database of a call without keys.
// defineMatcher is code that defines find_rule, or "" if there are no key rules.
func buildDatabaseStart(databaseArgument, defineMatcher, rulesExpression string) string {
	stripRulePrefix, addRulePrefix := "", ""
	if defineMatcher != "" {
		stripRulePrefix = defineMatcher + " name=select(3,find_rule(name,true)) or name"
		addRulePrefix = defineMatcher + " local match_rule,rules=find_rule," + rulesExpression + " " + prologueCode["rule_fallback"]
	}
	return strings.NewReplacer("$DATABASE_ARGUMENT", databaseArgument, "$STRIP_RULE_PREFIX", stripRulePrefix,
		"$ADD_RULE_PREFIX", addRulePrefix, "$DATABASE_TAG", getDatabaseTagCode()).Replace(joinPrologues("database"))
}

// fillDatabasePlaceholders replaces the statements in code that only emulated databases need, or removes them.
func fillDatabasePlaceholders(code string, isForDatabases bool) string {
	for placeholder, statement := range map[string]string{
		"$REGISTER_FOR_DATABASES ": "register_for_databases(register,named,name,callback) ",
		"$STRIP_DATABASE_PREFIX ":  "if database then stored=string.gsub(stored,'^{%.....}v1db%d%d%d%d:','') end ",
	} {
		if !isForDatabases {
			statement = ""
		}
		code = strings.ReplaceAll(code, placeholder, statement)
	}
	return code
}

// buildDatabaseWrapper returns Lua code that defines register_for_databases in the prologue of a library.
func buildDatabaseWrapper() string {
	return "local database_prefix=" + quoteLua(DatabaseFunctionPrefix) + " local function enter_database(keys,index) local known,forwarded={},0 " +
		joinPrologues("rule_matcher") + buildDatabaseStart("index", " ", "rules") + "end " + joinPrologues("library_database")
}

// getDatabaseTagCode returns database_tag.lua with its constants.
var getDatabaseTagCode = sync.OnceValue(func() string {
	getDigits := func(slot slots.Slot) (digits int) {
		for _, character := range slots.DatabaseTag(slot) {
			digits = digits<<4 | strings.IndexRune(slots.DatabaseTagAlphabet, character)
		}
		return digits
	}
	terms := strconv.Itoa(getDigits(0))
	for bit := slots.Slot(1); bit < slots.Count; bit <<= 1 {
		terms += "," + strconv.Itoa(getDigits(bit)^getDigits(0))
	}
	return strings.NewReplacer("$TAG_TERMS", terms, "$TAG_ALPHABET", quoteLua(slots.DatabaseTagAlphabet)).Replace(joinPrologues("database_tag"))
})

// IsDatabaseFunction reports whether name begins with DatabaseFunctionPrefix.
func IsDatabaseFunction(name []byte) bool {
	return bytes.HasPrefix(name, []byte(DatabaseFunctionPrefix))
}

// HasDatabaseFunctions reports whether the library stored has wrapper functions for emulated databases.
func HasDatabaseFunctions(stored string) bool { return registersPrefix(stored, DatabaseFunctionPrefix) }

// AddDatabaseFunctions returns the library stored, which may be wrapped, in a form that has wrapper functions for emulated databases.
func AddDatabaseFunctions(stored string) (string, error) {
	if HasDatabaseFunctions(stored) {
		return stored, nil
	}
	code, _ := UnwrapLibrary(stored)
	source := []byte(code)
	_, chunk, err := analyzeLibrary(source)
	if err != nil {
		return "", fmt.Errorf("the library cannot be analysed: %w", err)
	}
	return wrapLibrary(source, chunk, wrapperKinds{forMapping: HasWrapperFunctions(stored), forDatabases: true})
}
