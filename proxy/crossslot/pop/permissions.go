package pop

import (
	"bytes"
	"crypto/sha256"
	"slices"
	"time"

	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/proxy/acl"
	"github.com/slotwise/slotwise/proxy/crossslot"
	"github.com/slotwise/slotwise/proxy/task"
)

// maxCacheEntries bounds each of a Service's maps.
const maxCacheEntries = 4096

// grant stands for a node's permission to run one command on one set of keys.
type grant struct {
	session       task.Session
	aclGeneration uint64
	commandID     int
	keysDigest    [sha256.Size]byte
}

// newGrant returns the grant that the command in e needs for keys. It ignores their order, which job queues shuffle.
func newGrant(e *crossslot.Executor, keys [][]byte) grant {
	sortedKeys := slices.SortedFunc(slices.Values(keys), bytes.Compare)
	return grant{e.Session, getClient(e).GetSessionInfo(e.Session).ACLGeneration, e.Command.ID, sha256.Sum256(resp.AppendArgs(nil, sortedKeys))}
}

// isGranted reports whether a node has allowed required within acl.MaxAge.
func (s *Service) isGranted(e *crossslot.Executor, required grant) bool {
	grantedAt, isKnown := s.grantedAt[required]
	return isKnown && e.Now()-grantedAt <= acl.MaxAge
}

// authorizeCommand is Executor.Authorize, except that a recent grant saves its round trip. The nodes still check each step.
func (s *Service) authorizeCommand(e *crossslot.Executor, required grant) (denial []byte) {
	if s.isGranted(e, required) {
		return nil
	}
	if denial = e.Authorize(); denial == nil {
		storeBounded(s.grantedAt, required, e.ArrivedAt)
	}
	return denial
}

// authorizeDuring runs steps, which change nothing, in the round trip that authorizes a command on keys. It returns the
// denial, or else their result.
func (s *Service) authorizeDuring(e *crossslot.Executor, keys [][]byte, steps func() []byte) []byte {
	required := newGrant(e, keys)
	if s.isGranted(e, required) {
		return steps()
	}
	e.StartAuthorization()
	result := steps()
	return chooseReply(s.authorizeCommand(e, required), result)
}

// storeBounded sets times[key], and first empties times if it has maxCacheEntries.
func storeBounded[K comparable](times map[K]time.Duration, key K, at time.Duration) {
	if len(times) >= maxCacheEntries {
		clear(times)
	}
	times[key] = at
}
