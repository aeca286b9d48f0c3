// Package markers names and recognizes the function libraries that record a namespace or an emulated database. Libraries
// are the only persistent, replicated state that every control user may write, and that FLUSHALL and eviction do not delete.
package markers

import (
	"context"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// Kind is the format of the markers whose subjects are identified by an ID.
type Kind[ID any] struct {
	// prefix begins each library name, and ends with the version of the format. The result of encodeID follows.
	prefix string
	// comment is the library's comment, with a verb for the ID.
	comment  string
	encodeID func(ID) string
	// decodeID may accept spellings that encodeID does not produce.
	decodeID func(string) (id ID, isValid bool)
}

// Namespace has the names of namespaces, in hexadecimal since library names cannot have "-" and function names ignore case.
var Namespace = Kind[string]{
	prefix:   recordstore.NamespaceMarkerPrefix,
	comment:  "Slotwise protects the keys of the namespace %s from flushes while this library exists.",
	encodeID: func(name string) string { return hex.EncodeToString([]byte(name)) },
	decodeID: func(text string) (string, bool) {
		name, _ := hex.DecodeString(text)
		_, err := slots.NewNamespace(string(name))
		return string(name), err == nil
	},
}

// Database has the indexes of emulated databases.
var Database = Kind[int]{
	prefix:   "slotwise_database_1_",
	comment:  "Slotwise stores database %d under a key prefix in database 0 while this library exists.",
	encodeID: strconv.Itoa,
	decodeID: func(text string) (int, bool) {
		database, _ := strconv.Atoi(text)
		return database, database > 0 && database <= slots.MaxDatabase
	},
}

// ListCommand lists the markers of both kinds.
var ListCommand = []string{"FUNCTION", "LIST", "LIBRARYNAME", "slotwise_*_1_*"}

// IsMarkerName reports whether libraryName is the name of a marker of either kind.
func IsMarkerName(libraryName string) bool {
	_, isNamespace := Namespace.ParseName(libraryName)
	_, isDatabase := Database.ParseName(libraryName)
	return isNamespace || isDatabase
}

// FormatName returns the name of the marker of id, which is also that of its only function.
func (k Kind[ID]) FormatName(id ID) string { return k.prefix + k.encodeID(id) }

// FormatCode returns the code of the marker of id.
func (k Kind[ID]) FormatCode(id ID) string {
	return fmt.Sprintf("#!lua name=%[1]s\n-- %[2]s\nredis.register_function('%[1]s', function() end)", k.FormatName(id), fmt.Sprintf(k.comment, id))
}

// ParseName is the inverse of FormatName.
func (k Kind[ID]) ParseName(libraryName string) (id ID, isMarker bool) {
	id, isValid := k.decodeID(strings.TrimPrefix(libraryName, k.prefix))
	return id, isValid && k.FormatName(id) == libraryName
}

// ParseList returns the IDs that have a marker in list, a successful reply to FUNCTION LIST.
func (k Kind[ID]) ParseList(list []byte) (ids []ID) {
	for _, library := range resp.Elements(list) {
		if id, isMarker := k.ParseName(resp.FieldText(library, "library_name")); isMarker {
			ids = append(ids, id)
		}
	}
	return ids
}

// LoadOnNode loads the marker of id over conn.
func (k Kind[ID]) LoadOnNode(ctx context.Context, conn *redisclient.Conn, id ID) error {
	_, err := conn.Do(ctx, "FUNCTION", "LOAD", "REPLACE", k.FormatCode(id))
	return err
}

// LoadOnPrimaries loads the marker of id on every primary that owns slots.
func (k Kind[ID]) LoadOnPrimaries(ctx context.Context, router *redisclient.Router, id ID) error {
	return router.ForEachPrimary(ctx, func(conn *redisclient.Conn) error { return k.LoadOnNode(ctx, conn, id) })
}
