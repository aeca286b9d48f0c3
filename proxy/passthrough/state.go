package passthrough

import (
	"bytes"
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/clientstate"
	"github.com/slotwise/slotwise/proxy/pubsub"
	"github.com/slotwise/slotwise/proxy/tracking"
)

// SessionState is the state of a client's connection to the source, as far as the source's replies have confirmed it.
type SessionState struct {
	// IsAuthenticated: the source needs no further AUTH. Credentials has the arguments of the latest, if any.
	IsAuthenticated bool
	Credentials     [][]byte
	Database        int
	Subscriptions   pubsub.Set
	IsWatching      bool
	Tracking        tracking.Settings
	// TransactionSize is the size in bytes of the commands queued since MULTI.
	TransactionSize int
	// HasCopiedWrites: a rollback has copied writes that no WAITAOF has confirmed, and none has reported that.
	HasCopiedWrites bool
	// HasUnpersistedWrites: no WAITAOF has confirmed the latest write to the source.
	HasUnpersistedWrites bool

	protocol resp.Protocol
	// transaction has the frames of MULTI and of the commands queued since.
	transaction        [][]byte
	queuedWaits        []queuedWait
	mayReceiveMessages bool
	// cachingFrame is the CLIENT CACHING that applies to the next command or the open transaction, if any.
	cachingFrame []byte
	// hasUnconfirmedWrites: no WAIT has succeeded since the latest write. mayHaveLostWrites: the primary was replaced in that state.
	hasUnconfirmedWrites, mayHaveLostWrites bool
}

// SetProtocol records the protocol that the client has selected on the cluster.
func (s *SessionState) SetProtocol(protocol resp.Protocol) { s.protocol = protocol }

// GetProtocol returns the protocol that HELLO has selected, or RESP2.
func (s *SessionState) GetProtocol() resp.Protocol { return cmp.Or(s.protocol, resp.RESP2) }

// countConfirmations returns the number of replies to the subscription command r.
func (s *SessionState) countConfirmations(r *request) int {
	if kind, _, _ := pubsub.ParseCommand(r.command.Name); len(r.args) == 1 {
		return max(len(s.Subscriptions[kind]), 1)
	}
	return len(r.args) - 1
}

// isMessage reports whether frame is a published message or a push of client tracking, rather than a reply.
func (s *SessionState) isMessage(frame []byte) bool {
	return isTrackingPush(frame) ||
		s.mayReceiveMessages && frame[0] == s.GetProtocol().PushType() && bytes.HasSuffix(getPushType(frame), []byte("message"))
}

// isTrackingPush reports whether frame is a RESP3 push of client tracking. A client gets those without any setting of its
// own if another redirects to it.
func isTrackingPush(frame []byte) bool {
	if !resp.IsPush(frame) {
		return false
	}
	pushType := string(getPushType(frame))
	return pushType == "invalidate" || pushType == "tracking-redir-broken"
}

// getPushType returns the text of the first element of frame, or nil if it has none.
func getPushType(frame []byte) []byte {
	count, elements := resp.Contents(frame)
	if count <= 0 {
		return nil
	}
	pushType, _ := resp.Cut(elements)
	return resp.Text(pushType)
}

// parseTracking returns the settings after the CLIENT TRACKING in args, or an error reply. Only the source knows which IDs exist.
func (s *SessionState) parseTracking(args [][]byte) (settings tracking.Settings, errorReply []byte) {
	return s.Tracking.ParseTracking(args, func(int64) bool { return true })
}

// recordReply updates the session state with the source's reply to r.
func (c *Conn) recordReply(r *request, reply []byte) {
	s, name := &c.state, ""
	if r.command != nil {
		name = r.command.Name
		c.gateway.recordScript(r, reply)
		if r.command.Has(commands.Write) || r.command.Class == commands.Script {
			s.hasUnconfirmedWrites, s.HasUnpersistedWrites = true, true
		}
		if result := s.mapWaitResults(r, reply, s.recordWait); !bytes.Equal(result, reply) {
			r.replacementReply = result
		}
		if name == "exec" && s.transaction != nil && s.queuedWaits != nil { // a queued WAIT covers none of its transaction's writes
			s.hasUnconfirmedWrites, s.HasUnpersistedWrites = true, true
		}
	}
	switch {
	case name == "exec" || name == "discard":
		if s.transaction != nil {
			s.applyQueuedSelects(reply)
			s.transaction, s.TransactionSize, s.IsWatching = nil, 0, false
		}
	case s.transaction != nil && name != "reset":
		if bytes.Equal(reply, resp.QueuedReply) {
			if r.command != nil && isWait(r.command) {
				s.queuedWaits = append(s.queuedWaits, queuedWait{r.args, len(s.transaction) - 1})
			}
			s.transaction, s.TransactionSize = append(s.transaction, r.frame), s.TransactionSize+len(r.frame)
		} else if name != "multi" && name != "watch" && !bytes.Equal(s.transaction[len(s.transaction)-1], unknownFrame) { // one aborts it
			s.transaction = append(s.transaction, unknownFrame)
		}
	case resp.IsError(reply) || r.command == nil:
		c.isInMulti = c.isInMulti && name != "multi"
	case r.command.Class == commands.Subscribe:
		s.recordSubscription(name, r.args[1:])
	default:
		c.recordSuccess(r)
	}
	// As on a server, CLIENT CACHING lasts through other CLIENT commands and a transaction.
	if s.transaction == nil && !strings.HasPrefix(name, "client|") || !s.Tracking.IsOn {
		s.cachingFrame = nil
	}
}

// applyQueuedSelects applies each SELECT of the transaction that has succeeded according to reply, the reply to EXEC or DISCARD.
func (s *SessionState) applyQueuedSelects(reply []byte) {
	const selectPrefix = "*2\r\n$6\r\nSELECT"
	var results [][]byte
	for index, frame := range s.transaction[1:] {
		if reply[0] != '*' || !bytes.EqualFold(frame[:min(len(frame), len(selectPrefix))], []byte(selectPrefix)) {
			continue
		}
		if results == nil {
			results = resp.Elements(reply)
		}
		if index < len(results) && !resp.IsError(results[index]) {
			database, _ := resp.ParseInt(resp.Text(resp.Elements(frame)[1]))
			s.Database = int(database)
		}
	}
}

// recordSuccess applies a command that the source has run outside a transaction.
func (c *Conn) recordSuccess(r *request) {
	s, attributes := &c.state, c.client.GetAttributes()
	switch r.command.Name {
	case "multi":
		s.transaction, s.queuedWaits = [][]byte{r.frame}, nil
	case "watch":
		s.IsWatching = true
	case "unwatch":
		s.IsWatching = false
	case "auth":
		s.Credentials, s.IsAuthenticated = r.args[1:], true
		c.requestID()
	case "hello":
		hello, _ := clientstate.ParseHello(r.args, s.GetProtocol())
		if s.protocol, s.IsAuthenticated = hello.Protocol, true; hello.Credentials != nil {
			s.Credentials = hello.Credentials
		}
		attributes.ApplyHello(hello)
		c.requestID()
	case "select":
		database, _ := resp.ParseInt(r.args[1])
		s.Database = int(database)
	case "client|setname":
		attributes.SetName(r.args)
	case "client|setinfo":
		attributes.SetInfo(r.args)
	case "client|no-touch":
		attributes.SetNoTouch(r.args)
	case "client|no-evict":
		attributes.SetNoEvict(r.args)
	case "client|capa":
		attributes.AddCapabilities(r.args)
	case "readonly", "readwrite":
		attributes.SetReadOnly(r.command.Name == "readonly")
	case "client|tracking":
		s.Tracking, _ = s.parseTracking(r.args)
	case "client|caching":
		s.cachingFrame = r.frame
	case "quit":
		c.client.CloseAfterReplies()
	case "reset":
		*s = SessionState{
			IsAuthenticated: s.IsAuthenticated, // until the handshake says otherwise
			HasCopiedWrites: s.HasCopiedWrites, HasUnpersistedWrites: s.HasUnpersistedWrites,
			hasUnconfirmedWrites: s.hasUnconfirmedWrites, mayHaveLostWrites: s.mayHaveLostWrites,
		}
		c.sendHandshake()
		c.client.HandleReset()
	}
}

// recordSubscription applies the subscription command with the given name and arguments.
func (s *SessionState) recordSubscription(command string, names [][]byte) {
	kind, isSubscribe, _ := pubsub.ParseCommand(command)
	if len(names) == 0 {
		s.Subscriptions[kind] = nil
	}
	for _, name := range names {
		s.Subscriptions.Update(kind, string(name), isSubscribe)
	}
	s.mayReceiveMessages = !s.Subscriptions.IsEmpty()
}

// FormatTracking returns the arguments of a CLIENT TRACKING that turns tracking on with settings.
func FormatTracking(settings tracking.Settings) [][]byte {
	args := []string{"CLIENT", "TRACKING", "ON"}
	for option, isSet := range map[string]bool{"BCAST": settings.IsBroadcast, "OPTIN": settings.IsOptIn, "OPTOUT": settings.IsOptOut, "NOLOOP": settings.IsNoLoop} {
		if isSet {
			args = append(args, option)
		}
	}
	if settings.RedirectID != 0 {
		args = append(args, "REDIRECT", strconv.FormatInt(settings.RedirectID, 10))
	}
	if !slices.Contains(settings.Prefixes, "") { // that one covers the others, and would be rejected beside them
		for _, prefix := range settings.Prefixes {
			args = append(args, "PREFIX", prefix)
		}
	}
	var request resp.Request
	request.Index(resp.Command(args...))
	return request.Args
}
