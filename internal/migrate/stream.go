package migrate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/migrate/largekeys"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// streamOptions describe the server whose replication stream is read.
type streamOptions struct {
	endpoint redisclient.Endpoint
	// control is an ordinary connection to endpoint, which is used only while the stream is opened.
	control      *redisclient.Conn
	changes      *changeSet
	commandTable *commands.Table
	// databases are the server's databases whose changes are recorded.
	databases redisclient.DatabaseFilter
	// isHiddenFromSentinel makes the stream announce the port -1. A Sentinel ignores that replica, whereas it would remember one
	// with the default port, 0, forever, and wait for it in failovers.
	isHiddenFromSentinel bool
	// readServerOffset returns the server's current replication offset.
	readServerOffset func(context.Context) (int64, error)
	// translateKey returns the client's database and name for a key of the command commandName, or false to ignore
	// that key. If it is nil, they are the server's.
	translateKey func(commandName string, nodeDatabase int, nodeName []byte) (database int, name []byte, ok bool)
}

// replicationStream is the changeSource that reads a server's replication stream.
type replicationStream struct {
	streamOptions

	conn          *redisclient.Conn
	replicationID string
	// offset is the replication offset up to which changes have been recorded.
	offset   atomic.Int64
	advanced chan struct{}
	ended    chan struct{}
	tasks    sync.WaitGroup

	// Only the reading goroutine uses these fields.
	database   int
	keyIndexes []int
}

// openStream returns a stream that records the server's changes in options.changes. It attributes them to database 0 until
// the server replicates a SELECT.
func openStream(ctx context.Context, options streamOptions) (*replicationStream, error) {
	s := &replicationStream{streamOptions: options, advanced: make(chan struct{}, 1), ended: make(chan struct{})}
	if err := s.connectAsReplica(ctx); err != nil {
		return nil, err
	}
	s.changes.largeKeys.EnablePositions()
	s.tasks.Go(s.readCommands)
	s.tasks.Go(s.sendKeepalives)
	return s, nil
}

// openSourceStream returns a stream that records the source's changes in changes.
func (m *migration) openSourceStream(ctx context.Context, changes *changeSet) (_ *replicationStream, err error) {
	if err := m.prepareOldSource(ctx); err != nil {
		return nil, err
	}
	s, err := openStream(ctx, streamOptions{
		endpoint: m.Source, control: m.source, changes: changes, commandTable: m.commandTable, readServerOffset: m.readSourceOffset,
		databases: m.Source.Databases, isHiddenFromSentinel: true,
	})
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			s.stopRecording()
		}
	}()

	// A stream that starts midway contains no SELECT until the database changes. These commands have no effect but
	// are replicated, which forces a SELECT. A source with one database rejects the first SELECT, and needs none.
	for _, database := range []int{1, 0} {
		if err := m.source.SelectDatabase(ctx, database); err != nil && !redisclient.HasCode(err, "ERR") {
			return nil, err
		}
		if _, err := m.source.Do(ctx, m.getReplicatedNoOp()...); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// connectAsReplica requests the stream from the current offset, which needs no snapshot. A source without a backlog
// creates one for the first request, and so accepts the second.
func (s *replicationStream) connectAsReplica(ctx context.Context) error {
	for range 5 {
		conn, err := s.endpoint.Dial(ctx)
		if err != nil {
			return err
		}
		accepted, err := s.requestPartialSync(ctx, conn)
		if accepted {
			s.conn = conn
			return nil
		}
		defer conn.Close()
		if err != nil {
			return err
		}
	}
	return errors.New("its repl-backlog-size is too small for the rate of writes")
}

// requestPartialSync sends PSYNC on conn for the offset that it reads over s.control, and reports whether the source
// accepted it.
func (s *replicationStream) requestPartialSync(ctx context.Context, conn *redisclient.Conn) (accepted bool, err error) {
	if s.isHiddenFromSentinel {
		_, _ = conn.Do(ctx, "REPLCONF", "listening-port", "-1") // a rejection is harmless, and the next command reports a lost connection
	}
	// If the source does start a snapshot, the filter keeps it empty. Redis 5 and 6 reject it after applying the rest.
	_, err = conn.Do(ctx, "REPLCONF", "capa", "eof", "capa", "psync2", "rdb-filter-only", "")
	if err != nil && !redisclient.HasCode(err, "ERR Unrecognized REPLCONF option:") {
		return false, err
	}
	info, err := s.control.ReadInfo(ctx, "replication")
	if err != nil {
		return false, err
	}
	offset := info.Int("master_repl_offset")
	s.offset.Store(offset)
	s.replicationID = info.Get("master_replid")
	psync := []string{"PSYNC", s.replicationID, strconv.FormatInt(offset+1, 10)}
	if info.Get("repl_backlog_active") != "1" {
		// The reply would arrive only with the snapshot, seconds later.
		return false, waitForBacklog(ctx, conn, s.control, psync)
	}
	reply, err := conn.Do(ctx, psync...)
	return err == nil && bytes.HasPrefix(reply, []byte("+CONTINUE")), err
}

// waitForBacklog sends request, a PSYNC, on conn, and polls over control until the source has a backlog or has replied.
func waitForBacklog(ctx context.Context, conn, control *redisclient.Conn, request []string) error {
	psyncResult := make(chan error, 1)
	go func() { // it ends when conn is closed
		_, err := conn.Do(ctx, request...)
		psyncResult <- err
	}()
	for {
		if info, err := control.ReadInfo(ctx, "replication"); err != nil || info.Get("repl_backlog_active") == "1" {
			return err
		}
		select {
		case err := <-psyncResult:
			return err
		case <-time.After(time.Millisecond):
		}
	}
}

// parseDatabase returns the database number in text, or 0.
func parseDatabase(text []byte) int {
	n, _ := strconv.Atoi(string(text))
	return n
}

func (s *replicationStream) stopRecording() {
	s.conn.Close()
	s.tasks.Wait()
}

func (s *replicationStream) hasEnded() bool {
	select {
	case <-s.ended:
		return true
	default:
		return false
	}
}

// sendKeepalives acknowledges offset 0 each second, so that a WAIT counts migrate only on a connection at that offset. Proxies
// correct those counts.
func (s *replicationStream) sendKeepalives() {
	for s.conn.Send("REPLCONF", "ACK", "0") == nil {
		_ = redisclient.SleepUntilSignal(context.Background(), time.Second, s.ended)
	}
}

// readCommands records each replicated command and advances offset, until the connection fails.
func (s *replicationStream) readCommands() {
	defer close(s.ended)
	var args [][]byte
	for {
		frame, err := s.conn.Read()
		if err != nil {
			return
		}
		args = resp.AppendElements(args[:0], frame)
		for i, element := range args {
			args[i] = resp.Text(element)
		}
		if len(args) > 0 {
			s.recordCommand(args, s.offset.Load()+int64(len(frame)))
		}
		s.offset.Add(int64(len(frame)))
		redisclient.SendSignal(s.advanced)
	}
}

// recordCommand adds to the change set whatever the replicated command args may have changed. The command ends at
// the replication offset endOffset.
func (s *replicationStream) recordCommand(args [][]byte, endOffset int64) {
	if !mayChangeDatabases(s.databases, s.database, args) {
		return
	}
	command := s.commandTable.Lookup(args)
	if command == nil || !command.AcceptsCount(len(args)) {
		s.changes.requestFullPass(fmt.Sprintf("a server ran the unknown command %.40q", args[0]))
		return
	}
	change := largekeys.Change{Arguments: args, Position: largekeys.Position{ReplicationID: s.replicationID, Offset: endOffset}}
	switch command.Name {
	case "ping", "multi", "exec", "replconf", "publish", "spublish", "script|flush", "script|load", "cluster|setslot":
		return
	case "eval", "evalsha":
		s.changes.requestFullPass(errVerbatimScripts.Error())
		return
	case "select":
		s.database = parseDatabase(args[1])
		return
	case "function|load", "function|delete", "function|flush", "function|restore":
		s.changes.markLibrariesChanged()
		return
	case "move":
		s.recordKey(command, parseDatabase(args[2]), 1, change)
	case "copy":
		for i := 3; i+1 < len(args); i++ {
			if bytes.EqualFold(args[i], []byte("db")) {
				s.recordKey(command, parseDatabase(args[i+1]), 2, change)
			}
		}
	}
	s.keyIndexes, _ = command.Keys(args, s.keyIndexes[:0])
	if len(s.keyIndexes) == 0 || command.Has(commands.PartialKeys) { // such as FLUSHDB and SWAPDB
		s.changes.requestFullPass("a server ran " + command.Name)
	}
	for _, index := range s.keyIndexes {
		s.recordKey(command, s.database, index, change)
	}
}

// recordKey records change, a call of command, for its argument at keyIndex, which is a key in the server's database.
func (s *replicationStream) recordKey(command *commands.Command, database, keyIndex int, change largekeys.Change) {
	name, ok := change.Arguments[keyIndex], s.databases.Includes(database)
	if s.translateKey != nil {
		database, name, ok = s.translateKey(command.Name, database, name)
	}
	if change.KeyIndex = keyIndex; ok {
		s.changes.addCommand(database, name, change)
	}
}

// readSourceOffset returns the source's replication offset, or an error if the source is another process or a replica.
func (m *migration) readSourceOffset(ctx context.Context) (int64, error) {
	info, err := m.source.ReadInfo(ctx) // before Redis 7.0, naming several sections is a syntax error
	if err == nil && !m.isSamePrimary(info) {
		err = errSourceReplaced
	}
	return info.Int("master_repl_offset"), err
}

func (s *replicationStream) waitForChanges(ctx context.Context) error {
	serverOffset, err := s.readServerOffset(ctx)
	for err == nil && s.offset.Load() < serverOffset {
		select {
		case <-s.advanced:
		case <-s.ended:
			return errChangesLost
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return err
}
