package cutover

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const temporaryUserPrefix = "slotwise-temporary-"

// IsFenceUser reports whether name is that of a user that the ACL fence creates on the source.
func IsFenceUser(name string) bool {
	return name == markerUser || strings.HasPrefix(name, temporaryUserPrefix)
}

// adminSession is a connection to the source as a temporary ACL user who is exempt from the fence.
type adminSession struct {
	user     string
	endpoint redisclient.Endpoint // the source, with this user's credentials
	conn     *redisclient.Conn
}

// openAdminSession creates a user with a random name and all permissions on source, and logs in as that user.
func openAdminSession(ctx context.Context, source redisclient.Endpoint) (*adminSession, error) {
	credentials := redisclient.Credentials{User: temporaryUserPrefix + rand.Text(), Password: rand.Text()}
	conn, err := dialSource(ctx, source, fenceClientName)
	if err != nil {
		return nil, err
	}
	command := []string{"ACL", "SETUSER", credentials.User, "on", ">" + credentials.Password, "~*", "+@all"}
	if _, err = conn.Do(ctx, append(command, "&*")...); redisclient.HasCode(err, "ERR") { // Redis 6.0 has no channel rules
		_, err = conn.Do(ctx, command...)
	}
	if err == nil {
		_, err = conn.Do(ctx, "AUTH", credentials.User, credentials.Password)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	source.Credentials = func() redisclient.Credentials { return credentials }
	return &adminSession{credentials.User, source, conn}, nil
}

// withAdminSession calls use with a new session on server.
func withAdminSession(ctx context.Context, server redisclient.Endpoint, use func(*adminSession) error) error {
	session, err := openAdminSession(ctx, server)
	if err != nil {
		return err
	}
	defer session.deleteUser(ctx)
	return use(session)
}

// probeACLRule reports whether conn's user may run ACL SETUSER, and its server knows rule. It changes nothing, because an
// invalid rule follows, and the error names the first invalid one.
func probeACLRule(ctx context.Context, conn *redisclient.Conn, rule string) (isAccepted bool, err error) {
	const invalidRule = "slotwise-invalid-rule"
	if _, err = conn.Do(ctx, "ACL", "SETUSER", temporaryUserPrefix+"probe", rule, invalidRule); !redisclient.IsRejected(err) {
		return false, err
	}
	return strings.Contains(err.Error(), invalidRule), nil
}

// deleteUser closes the session and deletes its user, even if ctx has ended. If that fails, the next runTransaction of
// any session deletes the user.
func (s *adminSession) deleteUser(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), pollTimeout)
	defer cancel()
	s.conn.Close()
	if conn, err := s.endpoint.Dial(ctx); err == nil {
		_, _ = conn.Do(ctx, "ACL", "DELUSER", s.user)
		conn.Close()
	}
}

// watchMarker returns the fence marker or nil, and makes the next transaction fail if the marker changes.
func (s *adminSession) watchMarker(ctx context.Context) (*fenceMarker, error) {
	if _, err := s.conn.Do(ctx, "WATCH", markerKey); err != nil {
		return nil, err
	}
	if marker, err := readMarkerFromUser(ctx, s.conn); marker != nil || err != nil {
		return marker, err
	}
	return readMarkerFromKey(ctx, s.conn)
}

// runTransaction runs commands in MULTI/EXEC. The same transaction deletes the users of all other sessions, so that a
// suspended process cannot change the fence when it resumes.
func (s *adminSession) runTransaction(ctx context.Context, commands [][]string) (replies [][]byte, err error) {
	users, err := s.conn.Do(ctx, "ACL", "USERS")
	if err != nil {
		return nil, err
	}
	for _, name := range redisclient.ParseStrings(users) {
		if strings.HasPrefix(name, temporaryUserPrefix) && name != s.user {
			commands = append(commands, []string{"ACL", "DELUSER", name})
		}
	}
	var batch redisclient.Batch
	batch.AddCommand("", "MULTI")
	for _, command := range commands {
		batch.AddCommand("", command...)
	}
	if err := s.conn.Run(ctx, &batch, redisclient.FailOnError); err != nil {
		return nil, err
	}
	reply, err := s.conn.Do(ctx, "EXEC")
	if err == nil && resp.IsNull(reply) {
		err = errors.New("another process changed the fence meanwhile")
	}
	replies = resp.Elements(reply)
	for _, commandReply := range replies {
		err = errors.Join(err, redisclient.ParseError(commandReply))
	}
	return replies, err
}
