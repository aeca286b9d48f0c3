package recordstore

import "bytes"

// The reserved keys, all in database 0. They are never renamed, and the proxy hides them from clients.
const (
	// KeyRulesKey holds the record of the key rules. No rule or namespace can produce this name, but a rule can match
	// it, so the proxy must reject it before renaming keys.
	KeyRulesKey = "{slotwise.key-rules}"
	// MigrationPrefix starts every key that a migration stores for itself, in the cluster and on the source.
	MigrationPrefix = "slotwise:handover:"
	// MigrationIndexKey is the set of all such keys that may exist in the cluster, itself included, so that any proxy
	// can count them. A name is added before its key is written.
	MigrationIndexKey = MigrationPrefix + "index"
	// NamespacesKey holds the record of the namespaces. It has a migration's prefix because every control user may
	// read such keys, and every release hides them. It is not a member of MigrationIndexKey.
	NamespacesKey = MigrationPrefix + "namespaces"
	// ScriptStoreKey is the hash of the script store, and carries its format version. It is a member of
	// MigrationIndexKey, and its hash tag puts it in the same slot.
	ScriptStoreKey = MigrationPrefix + "scripts-v1:{" + MigrationIndexKey + "}"
)

// NamespaceMarkerPrefix begins the name of each function library that registers a namespace.
const NamespaceMarkerPrefix = "slotwise_namespace_1_"

// GuardSuffix ends every guard key. Such a key is never stored, so a node rejects it while its slot migrates.
const GuardSuffix = ":slotwise:guard"

// IsReserved reports whether storedKey is one of Slotwise's own keys.
func IsReserved(storedKey []byte) bool {
	return string(storedKey) == KeyRulesKey || IsMigrationKey(storedKey)
}

// IsMigrationKey reports whether key starts with MigrationPrefix.
func IsMigrationKey(key []byte) bool { return bytes.HasPrefix(key, []byte(MigrationPrefix)) }
