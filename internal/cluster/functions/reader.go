package functions

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// libraryReader reads the libraries of one node, in replies of at most Memory.GetMaxPayloadSize bytes.
type libraryReader struct {
	nodes Nodes
	node  *redisclient.Node
	// conn is dialled on demand.
	conn *redisclient.Conn
}

// libraryEntry is an element of a reply to FUNCTION LIST.
type libraryEntry []byte

func (e libraryEntry) getName() string { return resp.FieldText(e, "library_name") }

func (e libraryEntry) getCode() []byte { return resp.Text(resp.Field(e, "library_code")) }

// listFunctions returns the function names in lower case.
func (e libraryEntry) listFunctions() (names []string) {
	for _, function := range resp.Elements(resp.Field(e, "functions")) {
		names = append(names, strings.ToLower(resp.FieldText(function, "name")))
	}
	return names
}

func (r *libraryReader) closeConn() {
	r.conn.Close()
	r.conn = nil
}

// readEntries sends FUNCTION LIST with options. The entries are valid until the next call.
func (r *libraryReader) readEntries(ctx context.Context, options ...string) (entries []libraryEntry, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if r.conn == nil {
		if r.conn, err = r.nodes.Pool.Dial(ctx, r.node); err != nil {
			return nil, err
		}
		r.conn.MaxFrameSize = r.nodes.Memory.GetMaxPayloadSize()
	}
	reply, err := redisclient.Batch{}.Do(ctx, r.conn, "", append([]string{"FUNCTION", "LIST"}, options...)...)
	if err != nil {
		r.closeConn()
		if errors.Is(err, redisclient.ErrFrameTooLarge) {
			err = fmt.Errorf("%w: --max-memory allows %d bytes for a reply to FUNCTION LIST", redisclient.ErrFrameTooLarge, r.nodes.Memory.GetMaxPayloadSize())
		}
		return nil, err
	}
	for _, entry := range resp.Elements(reply) {
		entries = append(entries, entry)
	}
	return entries, nil
}

// readLibrary returns the library called name with its code, or nil if the node lacks it. It is valid until the next call.
func (r *libraryReader) readLibrary(ctx context.Context, name string) (libraryEntry, error) {
	// A name has no wildcards, but the pattern ignores case.
	entries, err := r.readEntries(ctx, "LIBRARYNAME", name, "WITHCODE")
	for _, entry := range entries {
		if entry.getName() == name {
			return entry, nil
		}
	}
	return nil, err
}

// listLibraries returns the node's libraries by name. totalSize is an estimate of their size, or 0 if there is none. Unless
// that is small, they are transferred one at a time.
func (r *libraryReader) listLibraries(ctx context.Context, totalSize int64, versions *versionCache) (map[string]library, error) {
	if err := versions.readers.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer versions.readers.Release(1)
	libraries := map[string]library{}
	if totalSize > 0 && totalSize <= int64(r.nodes.Memory.GetMaxLibrarySize()) {
		entries, err := r.readEntries(ctx, "WITHCODE")
		for _, entry := range entries {
			libraries[entry.getName()] = versions.describeLibrary(entry)
		}
		return libraries, err
	}
	entries, err := r.readEntries(ctx)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		libraries[entry.getName()] = library{functions: entry.listFunctions()}
	}
	for name := range libraries {
		switch entry, err := r.readLibrary(ctx, name); {
		case errors.Is(err, redisclient.ErrFrameTooLarge): // its digest stays empty
		case err != nil:
			return nil, err
		case entry == nil:
			delete(libraries, name)
		default:
			libraries[name] = versions.describeLibrary(entry)
		}
	}
	return libraries, nil
}
