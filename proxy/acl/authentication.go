package acl

import (
	"crypto/sha256"
	"crypto/subtle"
	"time"

	"github.com/slotwise/slotwise/internal/metrics"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/task"
)

const (
	// DefaultUser is the user of a connection that names none.
	DefaultUser = "default"
	// maxCredentialSize is the largest argument that a node accepts before authentication.
	maxCredentialSize = 16 << 10

	// In a storm of connections, a node's reply that no password is needed is reused for
	// anonymousMaxAge. A storm is stormProbeCount such replies in close succession.
	anonymousMaxAge = 5 * time.Millisecond
	stormProbeCount = 32
)

var (
	resetFrame     = resp.Command("RESET")
	wrongPassReply = resp.Error("WRONGPASS invalid username-password pair or user is disabled.")
)

// UserKind says whose credentials an Identity has.
type UserKind uint8

// The kinds of user.
const (
	AnonymousUser UserKind = iota // does not authenticate
	ClientUser                    // has a client's credentials
	ControlUser                   // has the proxy's own credentials
	AuthChecker                   // belongs to an Authenticator, and never runs a client's commands
)

// Identity is the user that a backend connection authenticates as. It includes the password, so that
// a client never uses a connection that another password has opened.
type Identity struct {
	Kind UserKind
	// Name and Password are set only for ClientUser.
	Name, Password string
}

// Authenticator checks credentials on the nodes, for one event loop. A majority of the primaries decides, so that a
// node with an old ACL neither admits a deleted user nor locks out a new one.
type Authenticator struct {
	scheduler *task.Scheduler
	// getSession returns a session whose connections carry only these checks.
	getSession        func() task.Session
	getClientPassword func() string
	counters          *metrics.Counters

	// waiters need the next probe of anonymous access. The oldest arrived at firstArrivedAt.
	waiters        []AnonymousCallback
	firstArrivedAt time.Duration
	isProbing      bool
	probedAt       time.Duration
	// allowedCount counts the latest probes that were close together and needed no password.
	allowedCount int
}

// AnonymousCallback receives whether clients may skip AUTH, or else the error reply that says why that is unknown.
type AnonymousCallback func(isAllowed bool, failure []byte)

// NewAuthenticator returns an authenticator that changes the user of getSession's connections.
// getClientPassword, if not nil, returns the password with which the default user becomes ControlUser.
func NewAuthenticator(scheduler *task.Scheduler, getSession func() task.Session, getClientPassword func() string, counters *metrics.Counters) *Authenticator {
	return &Authenticator{scheduler: scheduler, getSession: getSession, getClientPassword: getClientPassword, counters: counters}
}

// Verify checks the arguments of an AUTH command, and returns the identity that they prove or an error reply.
func (a *Authenticator) Verify(t *task.Task, credentials [][]byte) (user Identity, errorReply []byte) {
	user = Identity{Kind: ClientUser, Name: DefaultUser, Password: string(credentials[len(credentials)-1])}
	if len(credentials) == 2 {
		user.Name = string(credentials[0])
	}
	errorReply, isRejected := wrongPassReply, true
	if a.getClientPassword == nil || user.Name != DefaultUser {
		errorReply, isRejected = a.verifyOnNodes(t, credentials)
	} else if given, expected := sha256.Sum256([]byte(user.Password)), sha256.Sum256([]byte(a.getClientPassword())); subtle.ConstantTimeCompare(given[:], expected[:]) == 1 {
		return Identity{Kind: ControlUser}, nil
	}
	if isRejected {
		a.counters.AuthFailures++
	}
	return user, errorReply
}

// verifyOnNodes sends AUTH with credentials on AuthChecker connections, unless they exceed maxCredentialSize. It
// returns nil or an error reply, which is a rejection of the credentials unless the cluster could not be reached.
func (a *Authenticator) verifyOnNodes(t *task.Task, credentials [][]byte) (errorReply []byte, isRejected bool) {
	if len(credentials[0]) > maxCredentialSize || len(credentials[len(credentials)-1]) > maxCredentialSize {
		return wrongPassReply, true
	}
	// Servers since 7.2 do not answer a failed AUTH while they have other replies to write.
	auth := resp.AppendArgs(nil, append([][]byte{[]byte("AUTH")}, credentials...))
	switch replies, wasAnswered := t.SendToMajority(a.getSession(), isLoginAccepted, auth, task.FenceFrame); {
	case !wasAnswered:
		return replies[0], false
	case len(replies) == 1:
		return wrongPassReply, true
	case !isLoginAccepted(replies):
		return replies[0], true
	}
	return nil, false
}

// isLoginAccepted classifies a node's replies to AUTH and task.FenceFrame.
func isLoginAccepted(replies [][]byte) bool { return string(replies[0]) == string(resp.OKReply) }

// isAnonymousAccepted classifies a node's replies to RESET and PING.
func isAnonymousAccepted(replies [][]byte) bool { return !resp.HasCode(replies[1], "NOAUTH") }

// IsAnonymousCached reports whether a client may skip AUTH without a call of ProbeAnonymous.
func (a *Authenticator) IsAnonymousCached() bool {
	return a.allowedCount >= stormProbeCount && a.scheduler.Now()-a.probedAt < anonymousMaxAge
}

// ProbeAnonymous asks the nodes whether clients may skip AUTH. Open connections prove nothing, since
// they outlive a new password. Concurrent callers share a probe, whose timeout counts from the first arrivedAt.
func (a *Authenticator) ProbeAnonymous(arrivedAt time.Duration, callback AnonymousCallback) {
	if a.waiters = append(a.waiters, callback); len(a.waiters) == 1 {
		a.firstArrivedAt = arrivedAt
	}
	if !a.isProbing {
		a.isProbing = true
		a.scheduler.Spawn(a.runAnonymousProbes)
	}
}

// runAnonymousProbes probes until there are no waiters. Each gets the result of a probe that was sent after it arrived.
func (a *Authenticator) runAnonymousProbes(t *task.Task) {
	for len(a.waiters) > 0 {
		waiters, startedAt := a.waiters, t.Now()
		a.waiters = nil
		if t.RestartTimeout(a.firstArrivedAt); t.IsExpired() {
			t.RestartTimeout(startedAt) // the client has been idle, and has not waited for the cluster
		}
		var failure []byte
		replies, wasAnswered := t.SendToMajority(a.getSession(), isAnonymousAccepted, resetFrame, resp.PingFrame)
		if !wasAnswered {
			failure = replies[0]
		}
		isAllowed := wasAnswered && isAnonymousAccepted(replies)
		if !isAllowed {
			a.allowedCount = 0
		} else if a.allowedCount++; startedAt-a.probedAt > 2*anonymousMaxAge {
			a.allowedCount = 1
		}
		a.probedAt = startedAt
		for _, callback := range waiters {
			callback(isAllowed, failure)
		}
	}
	a.isProbing = false
}
