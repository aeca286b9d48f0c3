package values

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	// pageBytes is the size of a string's pages, and the expected size of a collection's.
	pageBytes = 256 << 10
	// A collection's first page has firstPageLength elements. Later pages adapt to the size of the elements.
	firstPageLength = 64
	maxPageLength   = 1024

	// pipelineBytes is the expected size of the values that are read together, and the size at which writes are flushed.
	pipelineBytes    = 2 << 20
	firstChunkLength = 16
	maxChunkLength   = 2048
)

// write is a command that rebuilds part of a value. Its words are command, beforeKey, the key and arguments.
type write struct {
	command   string
	beforeKey []string
	arguments [][]byte
}

// query is a read command, in the same form as a write, and the handler of its reply. The handler may retain the reply.
type query struct {
	write
	handleReply func(reply []byte)
}

// addToBatch appends the command for the key name.
func (w write) addToBatch(batch *redisclient.Batch, name []byte) {
	if w.beforeKey == nil {
		batch.Add(w.command, name, w.arguments...)
		return
	}
	words := slices.Concat([]string{w.command}, w.beforeKey, []string{string(name)})
	for _, argument := range w.arguments {
		words = append(words, string(argument))
	}
	batch.AddCommand(string(name), words...)
}

// reader is the state of reading one key. It does no I/O.
type reader struct {
	name                []byte
	origin, destination Features
	// emit receives the writes that replace any value with the key's, in order. They set no expiry time on the key.
	emit func(write)
	// dumpsModuleTypes makes the reader emit a RESTORE, without the payload's version, for a type that it does not know.
	dumpsModuleTypes bool

	queries    []query
	pageLength int
	// needsExistenceCheck is set if a deletion of the key during the read would look like the end of its value.
	needsExistenceCheck bool
	// unsupported, once it is set, means that the writes do not recreate the whole value in the destination.
	unsupported *UnsupportedError
}

func newReader(name []byte, origin, destination Features, emit func(write)) *reader {
	r := &reader{name: name, origin: origin, destination: destination, emit: emit, pageLength: firstPageLength}
	r.queueQuery(r.handleType, "TYPE")
	return r
}

func (r *reader) queueQuery(handleReply func([]byte), command string, arguments ...[]byte) {
	r.queries = append(r.queries, query{write{command, nil, arguments}, handleReply})
}

func (r *reader) emitWrite(command string, arguments ...[]byte) {
	for _, argument := range arguments {
		r.checkLength("has an element", len(argument))
	}
	r.emit(write{command, nil, arguments})
}

func (r *reader) markUnsupported(format string, arguments ...any) {
	if r.unsupported == nil {
		r.unsupported = &UnsupportedError{r.name, fmt.Sprintf(format, arguments...)}
	}
}

// checkLength marks the key as unsupported if length exceeds the destination's limit. predicate begins the reason.
func (r *reader) checkLength(predicate string, length int) {
	if limit := r.destination.BulkLimit; limit > 0 && int64(length) > limit {
		r.markUnsupported("%s of more than %d bytes; raise the destination's proto-max-bulk-len and client-query-buffer-limit", predicate, limit)
	}
}

// adaptPageLength sets the length of the next page from the size of reply, a page of the current length.
func (r *reader) adaptPageLength(reply []byte) {
	r.pageLength = max(1, min(4*r.pageLength, maxPageLength, pageBytes*r.pageLength/len(reply)))
}

func (r *reader) handleType(reply []byte) {
	valueType := string(resp.Text(reply))
	if valueType == "string" {
		r.queueStringPage(0)
		return
	}
	r.emitWrite("UNLINK")
	switch valueType {
	case "none":
	case "list":
		r.queueListPage(0)
	case "set":
		r.queueScanPage("SSCAN", "0", func(members [][]byte) { r.emitWrite("SADD", members...) })
	case "zset":
		r.queueScanPage("ZSCAN", "0", r.emitScoredMembers)
	case "hash":
		r.queueScanPage("HSCAN", "0", r.handleHashPage)
	case "stream":
		r.needsExistenceCheck = true
		readStream(r)
	default:
		r.markUnsupported("has the type %s, which only RESTORE can create; use a destination that can restore it, or delete the key", valueType)
		if r.dumpsModuleTypes {
			r.queueQuery(func(reply []byte) { r.emitWrite("RESTORE", TrimPayloadFooter(resp.Text(reply))) }, "DUMP")
		}
	}
}

// queueExistenceCheck discards the value of a key that no longer exists. An eviction is not always reported as a change.
func (r *reader) queueExistenceCheck() {
	r.needsExistenceCheck = false
	r.queueQuery(func(reply []byte) {
		if resp.Int(reply) == 0 {
			r.emitWrite("UNLINK")
		}
	}, "EXISTS")
}

// runReaders runs the queries of readers on server until none is left, and returns the total size of the replies.
// afterReply, which may be nil, is called after each reply has been handled.
func runReaders(ctx context.Context, server Server, readers []*reader, afterReply func()) (size int, err error) {
	active := slices.Clone(readers)
	batch := redisclient.Batch{Idempotent: true}
	for {
		if active = slices.DeleteFunc(active, func(r *reader) bool { return len(r.queries) == 0 }); len(active) == 0 {
			return size, nil
		}
		batch.Reset()
		for _, r := range active {
			r.queries[0].addToBatch(&batch, r.name)
		}
		if err := server.Run(ctx, &batch, func(i int, reply []byte) error {
			r := active[i]
			size += len(reply)
			if isChangeError(reply) {
				r.queries = nil
				r.queueExistenceCheck()
				return nil
			} else if err := parseReadError(r.name, reply); err != nil {
				return err
			}
			handleReply := r.queries[0].handleReply
			r.queries[0], r.queries = query{}, r.queries[1:]
			if handleReply(bytes.Clone(reply)); len(r.queries) == 0 && r.needsExistenceCheck {
				r.queueExistenceCheck()
			}
			if afterReply != nil {
				afterReply()
			}
			return nil
		}); err != nil {
			return size, err
		}
	}
}

// isChangeError reports whether reply says that a key or consumer group has been deleted or replaced since an earlier query.
func isChangeError(reply []byte) bool {
	return resp.IsError(reply) && redisclient.HasCode(redisclient.ParseError(reply), "WRONGTYPE", "NOGROUP", "ERR no such key")
}

// parseReadError returns the error in reply, the reply to a read of the key name, or nil.
func parseReadError(name, reply []byte) error {
	if err := redisclient.ParseError(reply); err != nil {
		return fmt.Errorf("reading key %.100q: %w", name, err)
	}
	return nil
}

// forEachChunk divides the indexes below count into ranges whose values are expected to total pipelineBytes. process
// returns the number of bytes that it read for a range.
func forEachChunk(count int, process func(start, end int) (size int, err error)) error {
	for start, length := 0, firstChunkLength; start < count; {
		end := min(start+length, count)
		size, err := process(start, end)
		if err != nil {
			return err
		}
		start, length = end, max(1, min(4*length, maxChunkLength, pipelineBytes*length/max(size, 1)))
	}
	return nil
}

func formatInt[Integer int | int64](n Integer) []byte { return strconv.AppendInt(nil, int64(n), 10) }
