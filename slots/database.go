package slots

import (
	"bytes"
	"sync"
)

// A key of an emulated database is stored in the nodes' database 0, under a database prefix followed by its base name,
// which is the stored name that it would have in database 0:
//
//	{.TTTT}v1dbNNNN:BASE
//
// TTTT is the DatabaseTag of the base name's slot, 1 is the version of the format, and NNNN is the database's index.
// The name of a namespace cannot contain a dot, so no such key belongs to a namespace.
const (
	// DatabasePrefixLength is the length of every database prefix.
	DatabasePrefixLength = indexOffset + len("NNNN:")
	// MaxDatabase is the highest index that a database prefix can hold.
	MaxDatabase = 9999
	// AllDatabasesPattern is a pattern of KEYS or SCAN that matches the keys of all emulated databases.
	AllDatabasesPattern = tagStart + "????" + tagEnd + "[0-9][0-9][0-9][0-9]:*"
	// DatabaseTagAlphabet has the characters of a DatabaseTag, in ascending order. They differ in four independent bits, so
	// the tag is an affine function of the slot, which Lua code can compute without a table.
	DatabaseTagAlphabet = "01234567pqrstuvw"

	tagStart, tagEnd = "{.", "}v1db"
	tagLength        = 4
	indexOffset      = len(tagStart) + tagLength + len(tagEnd)
)

// DatabaseTag returns the lexicographically first four characters of DatabaseTagAlphabet that, after a dot, hash to s.
func DatabaseTag(s Slot) string { return string(getDatabaseTags()[s][:]) }

var getDatabaseTags = sync.OnceValue(func() *[Count][tagLength]byte {
	const digits = DatabaseTagAlphabet
	var table [Count][tagLength]byte
	for n := 1<<(4*tagLength) - 1; n >= 0; n-- {
		tag := [...]byte{'.', digits[n>>12], digits[n>>8&15], digits[n>>4&15], digits[n&15]}
		table[Of(tag[:])] = [tagLength]byte(tag[1:])
	}
	return &table
})

// AppendDatabasePrefix appends the prefix of the keys in slot s of database, which is from 1 to MaxDatabase.
func AppendDatabasePrefix(dst []byte, s Slot, database int) []byte {
	return appendDatabaseIndex(append(append(dst, tagStart...), getDatabaseTags()[s][:]...), database)
}

// appendDatabaseIndex appends the part of a database prefix that follows the tag.
func appendDatabaseIndex(dst []byte, database int) []byte {
	return append(append(dst, tagEnd...),
		'0'+byte(database/1000), '0'+byte(database/100%10), '0'+byte(database/10%10), '0'+byte(database%10), ':')
}

// AppendDatabaseKey appends the stored name, in the emulated database, of the key whose base name is base. Both names
// are in the same slot.
func AppendDatabaseKey(dst, base []byte, database int) []byte {
	return append(AppendDatabasePrefix(dst, Of(base), database), base...)
}

// CutDatabasePrefix is the inverse of AppendDatabaseKey. base is a suffix of stored. For a name without a database prefix
// it returns that name and 0.
func CutDatabasePrefix(stored []byte) (base []byte, database int) {
	if database = parseDatabasePrefix(stored); database == 0 {
		return stored, 0
	}
	return stored[DatabasePrefixLength:], database
}

// parseDatabasePrefix returns the index in the database prefix of stored, or 0 if it has none.
func parseDatabasePrefix(stored []byte) (database int) {
	if len(stored) < DatabasePrefixLength || string(stored[:len(tagStart)]) != tagStart ||
		string(stored[indexOffset-len(tagEnd):indexOffset]) != tagEnd || stored[DatabasePrefixLength-1] != ':' {
		return 0
	}
	for _, digit := range stored[indexOffset : DatabasePrefixLength-1] {
		if digit < '0' || digit > '9' {
			return 0
		}
		database = 10*database + int(digit-'0')
	}
	return database
}

// HasDatabasePrefix reports whether name begins with a database prefix. A client may not use such a name.
func HasDatabasePrefix(name []byte) bool {
	return len(name) >= DatabasePrefixLength && name[1] == tagStart[1] && parseDatabasePrefix(name) != 0
}

// MayBeginDatabasePrefix reports whether a stored name of an emulated database may begin with head.
func MayBeginDatabasePrefix(head []byte) bool {
	const sample = tagStart + "0000" + tagEnd + "0001:"
	return HasDatabasePrefix(append(head[:len(head):len(head)], sample[min(len(head), len(sample)):]...))
}

// AppendDatabasePattern appends a pattern of KEYS or SCAN that matches the keys of the emulated database whose base names
// match basePattern, and no others. It also matches an empty base name if basePattern has only stars. If basePattern
// determines the slot, the result has a literal tag, by which newer servers visit only that slot.
func AppendDatabasePattern(dst, basePattern []byte, database int) []byte {
	if index := bytes.IndexAny(basePattern, GlobWildcards); index >= 0 {
		return append(appendPatternPrefix(dst, basePattern[:index], database), basePattern...)
	}
	return AppendDatabaseKey(dst, basePattern, database)
}

// appendPatternPrefix appends a pattern for the database prefixes of the base names that start with head.
func appendPatternPrefix(dst, head []byte, database int) []byte {
	if _, hasTag := Tag(head); hasTag {
		return AppendDatabasePrefix(dst, Of(head), database)
	}
	return appendDatabaseIndex(append(dst, tagStart+"????"...), database)
}
