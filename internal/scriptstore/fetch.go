package scriptstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/scripts"
)

// errRestoring makes a lookup repeat while other proxies may be restoring the store.
var errRestoring = errors.New("it has been lost, and is being restored")

// Fetch looks up shas, which are results of NormalizeSHA, in the store as it is after the call has begun. It registers
// the scripts that it finds, and returns the first of shas' script or nil, and the SHAs that the store lacks. It blocks
// for at most timeout, plus the time of the analyses. While the store is not enabled, it finds only registered scripts.
func (s *Store) Fetch(timeout time.Duration, shas []string) (first *scripts.Script, missing map[string]bool, err error) {
	err = retryAttempts(timeout, func(ctx context.Context) error {
		first, missing = nil, make(map[string]bool, len(shas))
		result := s.lookUpSHAs(ctx, shas)
		for index, sha := range shas {
			script, err := s.registry.FindBySHA([]byte(sha)), result.err
			if script == nil && err == nil && result.found[index].tier != scripts.NoTier {
				script, err = s.fetchScript(ctx, sha, result.found[index], result)
			}
			switch {
			case script != nil && index == 0:
				first = script
			case script != nil:
			case err != nil && !errors.Is(err, errDenied):
				return err
			case result.mayBeRestoring:
				return errRestoring
			default:
				missing[sha] = true
			}
		}
		return nil
	})
	s.missCount.Add(uint64(len(missing)))
	return first, missing, err
}

// fetchScript reads, analyses and registers the script with sha, for which lookup has found stored. It returns nil if
// the script has been removed since. Concurrent calls for one SHA share the work.
func (s *Store) fetchScript(ctx context.Context, sha string, stored metadata, lookup jobResult) (*scripts.Script, error) {
	if maxSize := s.memory.GetMaxScriptSize(); stored.size > maxSize {
		return nil, redisclient.ServerError(fmt.Sprintf("ERR the script %s has %d bytes, and the proxy's --max-memory allows %d", sha, stored.size, maxSize))
	}
	value, err, _ := s.fetches.Do(sha, func() (_ any, err error) {
		var script *scripts.Script
		s.memory.RunAnalysis(stored.size, func() {
			if script = s.registry.FindBySHA([]byte(sha)); script != nil {
				return
			}
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), recordstore.Timeout)
			defer cancel()
			var body []byte
			if body, err = cmp.Or(lookup.replica, &s.bodies).readBody(ctx, sha); err == nil {
				s.fetchCount.Add(1)
				script = s.registry.Prepare(body)
				s.registry.RegisterFetched(script, stored.tier, lookup.foundAt, lookup.flushStamp)
			}
		})
		return script, err
	})
	if errors.Is(err, errCorrupt) { // the next attempt finds that the script is absent, or being restored
		discard := func(ctx context.Context) error {
			return s.applyUpdate(ctx, update{operation: "discard", arguments: []string{sha}})
		}
		err = cmp.Or(s.runJob(ctx, &job{action: discard}).err, err)
	}
	script, _ := value.(*scripts.Script)
	return script, err
}

// FormatFetchError returns the error text for a client's command whose Fetch has failed with err.
func FormatFetchError(err error) string {
	code := "CLUSTERDOWN"
	if redisclient.HasCode(err, "BUSY") {
		code = "BUSY"
	} else if redisclient.IsRejected(err) {
		code = "ERR"
	}
	return fmt.Sprintf("%s not run: this proxy does not know the script, and cannot read it from the script store: %v", code, err)
}
