// Package logins finds the clients of the cluster that a rollback would disconnect, because the source rejects their credentials.
//
// Only the proxies have those credentials. A run of migrate stores a request in the cluster, and each proxy tries the logins of
// its clients on the source and responds in its roster entry.
package logins

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/slotwise/slotwise/internal/migrate/aclusers"
	"github.com/slotwise/slotwise/internal/migrate/cutover"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

const (
	// partName is the name of the response in a roster entry.
	partName = "logins-v1"
	// requestSuffix ends the name of the request's key.
	requestSuffix = ":" + partName

	// checkTimeout bounds the logins of one proxy. responseTimeout also exceeds cutover.MemberTimeout, so that a dead proxy is skipped.
	checkTimeout    = 10 * time.Second
	responseTimeout = checkTimeout + cutover.MemberTimeout

	rosterPollInterval = 20 * time.Millisecond
	maxRejectedUsers   = 16
)

// requestScript stores and returns a number that exceeds those of earlier requests. The key expires after ARGV[1] milliseconds.
const requestScript = recordstore.IgnoreMaxMemory + `local time = redis.call('TIME')
local number = math.max(time[1] * 1000 + math.floor(time[2] / 1000), (tonumber(redis.call('GET', KEYS[1])) or 0) + 1)
redis.call('SET', KEYS[1], string.format('%.0f', number), 'PX', ARGV[1])
return number`

// response is the result of one request on one proxy. Its JSON form is a storage format.
type response struct {
	Request int64 `json:"request"`
	// RejectedUsers are those of the logins that the source has rejected. Error says why other logins were not tried.
	RejectedUsers []string `json:"rejected,omitempty"`
	Error         string   `json:"error,omitempty"`
}

// Responder serves the requests for one proxy.
type Responder struct {
	Watcher *cutover.Watcher
	Source  redisclient.Endpoint
	// ListLogins returns the distinct credentials of the proxy's clients. The zero value stands for clients that send none.
	ListLogins func(context.Context) ([]redisclient.Credentials, error)

	// latestRequest is the number of the latest request, or 0.
	latestRequest  atomic.Int64
	latestResponse atomic.Pointer[response]
}

// getPart returns the JSON of the latest response, or nil.
func (r *Responder) getPart() (text json.RawMessage) {
	if latest := r.latestResponse.Load(); latest != nil {
		text, _ = json.Marshal(latest) // it has only numbers and strings
	}
	return text
}

// Attach has the watcher read the requests and publish the responses, and poller serve the requests. It must precede their Run.
func (r *Responder) Attach(poller *recordstore.Poller) {
	watch := poller.AddWatch(r.serveRequest)
	r.Watcher.AddPart(partName, r.getPart)
	r.Watcher.AddKeyRead(cutover.KeyRead{
		Command:  []string{"GET", r.Watcher.GetIdentity().Key() + requestSuffix},
		IsNeeded: func() bool { return r.Watcher.GetStatus().Phase == cutover.OnCluster },
		HandleReply: func(reply []byte) {
			if reply == nil {
				return
			}
			if request, isPresent := resp.ParseInt(resp.Text(reply)); isPresent && r.latestRequest.Swap(request) != request {
				watch.RequestPoll()
			}
		},
	})
}

// serveRequest is a recordstore.PollFunc that serves latestRequest once. It runs only on request.
func (r *Responder) serveRequest(ctx context.Context) (interval time.Duration, isComplete bool) {
	result := &response{Request: r.latestRequest.Load()}
	if result.Request != cmp.Or(r.latestResponse.Load(), &response{}).Request {
		ctx, cancel := context.WithTimeout(ctx, checkTimeout)
		defer cancel()
		var err error
		if result.RejectedUsers, err = r.findRejectedUsers(ctx); err != nil {
			result.Error = err.Error()
		}
		r.latestResponse.Store(result)
		r.Watcher.SendHeartbeat()
	}
	return time.Hour, true
}

func (r *Responder) findRejectedUsers(ctx context.Context) (users []string, err error) {
	logins, err := r.ListLogins(ctx)
	for i := 0; err == nil && i < len(logins) && len(users) < maxRejectedUsers; i++ {
		if err = r.tryLogin(ctx, logins[i]); redisclient.HasCode(err, "WRONGPASS", "NOAUTH") || redisclient.IsRejected(err) {
			users, err = append(users, cmp.Or(logins[i].User, aclusers.DefaultUser)), nil
		}
	}
	return users, err
}

// tryLogin authenticates on a new connection to the source, in the way in which a rollback restores a client.
func (r *Responder) tryLogin(ctx context.Context, login redisclient.Credentials) error {
	source := r.Source
	source.Credentials = nil
	conn, err := source.Dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if login.User == aclusers.DefaultUser { // this form works on every version, and fails if no password is needed
		_, _ = conn.Do(ctx, "AUTH", login.Password)
	} else if login.User != "" {
		_, err = conn.Do(ctx, "AUTH", login.User, login.Password)
		return err
	}
	if _, err = conn.Do(ctx, "PING"); redisclient.IsDenied(err) {
		return nil
	}
	return err
}

// FindCauses has every live proxy try its clients' logins. sourceUsers has the names of the source's users, or nil if they are unknown.
func FindCauses(ctx context.Context, store *cutover.Store, cluster *redisclient.Router, sourceUsers []string) ([]gate.Finding, error) {
	key := store.Identity.Key() + requestSuffix
	if err := store.AddToIndex(ctx, key); err != nil {
		return nil, err
	}
	reply, err := cluster.DoIdempotent(ctx, key, "EVAL", requestScript, "1", key, strconv.FormatInt(responseTimeout.Milliseconds(), 10))
	request := resp.Int(reply)
	for deadline := time.Now().Add(responseTimeout); err == nil; err = redisclient.Sleep(ctx, rosterPollInterval) {
		members, err := store.ReadLiveMembers(ctx)
		if err != nil {
			return nil, err
		}
		var findings []gate.Finding
		isComplete := true
		for _, member := range members {
			var result response
			if _, err := member.DecodePart(partName, &result); err != nil || result.Request < request {
				isComplete, result = false, response{Error: fmt.Sprint("no response within ", responseTimeout)}
			}
			findings = append(findings, result.listFindings(member, sourceUsers)...)
		}
		if isComplete || time.Now().After(deadline) {
			return findings, nil
		}
	}
	return nil, err
}

func (r response) listFindings(proxy cutover.Member, sourceUsers []string) (findings []gate.Finding) {
	for _, user := range r.RejectedUsers {
		finding := gate.UserPassword.NewFinding("the source rejects the login of user %q, which clients of proxy %s use", user, proxy)
		finding.Remedy = "Enable the user on the source, and give it the password that it has on the cluster."
		if sourceUsers != nil && !slices.Contains(sourceUsers, user) {
			finding.Cause, finding.Remedy = gate.UserMissing, "Create the user on the source, with the password that it has on the cluster."
		}
		findings = append(findings, finding)
	}
	if r.Error != "" {
		findings = append(findings, gate.Unchecked.NewFinding("proxy %s has not tried its clients' logins on the source: %s", proxy, r.Error))
	}
	return findings
}
