package shadow

import (
	"context"
	"errors"
	"hash/maphash"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/commands"
	"github.com/slotwise/slotwise/internal/migrate/aclusers"
	"github.com/slotwise/slotwise/internal/migrate/gate"
	"github.com/slotwise/slotwise/internal/redisclient"
)

const (
	// maxLoginCount limits the distinct pairs of a user and a password.
	maxLoginCount = 128
	// loginRetention is how long a login stays in use after its last connection has closed.
	loginRetention    = 10 * time.Minute
	userCheckInterval = 500 * time.Millisecond
	userCheckTimeout  = 3 * time.Second
	// nodeGroupCount is the number of comparisons in which each node is read once, while nothing changes and nothing is wrong.
	nodeGroupCount = 10
	// maxUserProblemCount limits the problems in a report.
	maxUserProblemCount = 16
)

var errTooManyLogins = errors.New("clients use more distinct logins than the proxy records")

// userEntry is an ACL user in use. userTable.mutex guards usage and logins.
type userEntry struct {
	nameHash uint64
	usage    aclusers.Usage
	// logins has each login by its password hash, which is empty for a client that sends no password.
	logins map[string]*login
}

type login struct {
	user            *userEntry
	connectionCount int
	releasedAt      time.Time
}

// userTable has the users in use, and the result of their latest comparison with the nodes.
type userTable struct {
	wake chan struct{}

	mutex        sync.Mutex
	byName       map[string]*userEntry
	loginCount   int
	overflowedAt time.Time
	// changeCount increases whenever a login, command or key is added. The latest comparison covers checkedChangeCount of them.
	changeCount, checkedChangeCount, checkCount uint64
	problems                                    []gate.UserProblem
	checkErr                                    error
}

func newUserTable() *userTable {
	return &userTable{wake: make(chan struct{}, 1), byName: map[string]*userEntry{}}
}

// acquireLogin counts a connection with credentials, the arguments of its AUTH or nil. It returns nil if t is full.
func (t *userTable) acquireLogin(credentials [][]byte) *login {
	name, passwordHash := aclusers.DefaultUser, ""
	if len(credentials) > 0 {
		passwordHash = aclusers.HashPassword(credentials[len(credentials)-1])
	}
	if len(credentials) > 1 {
		name = string(credentials[0])
	}
	t.mutex.Lock()
	defer t.mutex.Unlock()
	user := t.byName[name]
	if user == nil || user.logins[passwordHash] == nil {
		if t.loginCount == maxLoginCount {
			t.overflowedAt = time.Now()
			return nil
		}
		if user == nil {
			user = &userEntry{nameHash: maphash.String(shapeSeed, name), logins: map[string]*login{}}
			t.byName[name] = user
		}
		user.logins[passwordHash] = &login{user: user}
		t.loginCount++
		t.recordChange()
	}
	if len(credentials) == 1 && !user.usage.HasAuthWithoutUser {
		user.usage.HasAuthWithoutUser = true
		t.recordChange()
	}
	user.logins[passwordHash].connectionCount++
	return user.logins[passwordHash]
}

// releaseLogin undoes acquireLogin. l may be nil.
func (t *userTable) releaseLogin(l *login) {
	if l != nil {
		t.mutex.Lock()
		defer t.mutex.Unlock()
		l.connectionCount, l.releasedAt = l.connectionCount-1, time.Now()
	}
}

// addCommand records a command of user, which may be nil.
func (t *userTable) addCommand(user *userEntry, command *commands.Command, database int, keys []string) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if user != nil && user.usage.AddCommand(command, database, keys) {
		t.recordChange()
	}
}

func (t *userTable) recordChange() {
	t.changeCount++
	redisclient.SendSignal(t.wake)
}

func (t *userTable) fillReport(report *gate.ProxyReport) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	report.Users, report.UserProblems = slices.Sorted(maps.Keys(t.byName)), t.problems
	report.UserCheckSequence, report.IsUserCheckPending = t.checkCount, t.changeCount != t.checkedChangeCount
	if t.checkErr != nil {
		report.UserCheckError = t.checkErr.Error()
	}
}

// userSnapshot is a copy of a userEntry.
type userSnapshot struct {
	name           string
	passwordHashes []string
	usage          *aclusers.Usage
}

// takeSnapshot deletes the logins that have expired, and returns the remaining users by ascending name.
func (t *userTable) takeSnapshot() (users []userSnapshot, changeCount uint64) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	for _, name := range slices.Sorted(maps.Keys(t.byName)) {
		user := t.byName[name]
		t.loginCount -= len(user.logins)
		maps.DeleteFunc(user.logins, func(_ string, l *login) bool {
			return l.connectionCount == 0 && time.Since(l.releasedAt) > loginRetention
		})
		if t.loginCount += len(user.logins); len(user.logins) == 0 {
			delete(t.byName, name)
		} else {
			users = append(users, userSnapshot{name, slices.Collect(maps.Keys(user.logins)), user.usage.Clone()})
		}
	}
	return users, t.changeCount
}

func (t *userTable) recordCheck(changeCount uint64, problems []gate.UserProblem, err error) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if err == nil && time.Since(t.overflowedAt) < loginRetention {
		err = errTooManyLogins
	}
	t.checkCount, t.checkedChangeCount = t.checkCount+1, changeCount
	t.problems, t.checkErr = problems[:min(len(problems), maxUserProblemCount)], err
}

// watchUsers compares the users in use with those of the nodes, periodically and after each change, until ctx ends.
func (e *Evaluator) watchUsers(ctx context.Context) {
	defer e.options.Cluster.CloseIdle()
	cluster := &aclusers.Cluster{KeyMapping: e.options.KeyMapping}
	var deniedErr error // after which no node is asked again for a while, since each denial adds to its ACL LOG
	var deniedAt time.Time
	var acceptedChangeCount uint64 // the changeCount of the latest comparison if that found nothing wrong, or 0
	for round := rand.N(1 << 16); redisclient.SleepUntilSignal(ctx, redisclient.ApplyJitter(userCheckInterval), e.users.wake) == nil; round++ {
		users, changeCount := e.users.takeSnapshot()
		nodes := aclusers.ListLiveNodes(e.options.Cluster.GetShards())
		var problems []gate.UserProblem
		var err error
		isAccepted := false
		switch {
		case len(users) == 0 || !e.isActive.Load():
		case time.Since(deniedAt) < loginRetention:
			err = deniedErr
		default:
			if changeCount == acceptedChangeCount {
				problems, err = e.compareUsers(ctx, cluster, selectNodeGroup(nodes, round), users)
			}
			if changeCount != acceptedChangeCount || len(problems) > 0 { // a problem names all nodes that have it
				problems, err = e.compareUsers(ctx, cluster, nodes, users)
			}
			if isAccepted = err == nil && len(problems) == 0; redisclient.IsDenied(err) {
				deniedErr, deniedAt = err, time.Now()
			}
		}
		if acceptedChangeCount = 0; isAccepted {
			acceptedChangeCount = changeCount
		}
		e.users.recordCheck(changeCount, problems, err)
		_ = redisclient.Sleep(ctx, evaluationInterval) // limits the rate of comparisons; the loop's condition sees the end of ctx
	}
}

// selectNodeGroup returns a part of nodes, such that any nodeGroupCount consecutive values of round cover all of them.
func selectNodeGroup(nodes []*redisclient.Node, round int) []*redisclient.Node {
	groupCount := max(min(len(nodes), nodeGroupCount), 1)
	index := round % groupCount
	return nodes[index*len(nodes)/groupCount : (index+1)*len(nodes)/groupCount]
}

// compareUsers reads the ACLs of nodes into cluster, and returns the problems that users have with them.
func (e *Evaluator) compareUsers(ctx context.Context, cluster *aclusers.Cluster, nodes []*redisclient.Node, users []userSnapshot) (problems []gate.UserProblem, err error) {
	ctx, cancel := context.WithTimeout(ctx, userCheckTimeout)
	defer cancel()
	if len(nodes) == 0 {
		return nil, errors.New("no node of the cluster is known")
	}
	if cluster.Categories == nil {
		reply, err := e.options.Cluster.DoOnNode(ctx, nodes[0], 0, "COMMAND")
		if err != nil {
			return nil, err
		}
		cluster.Categories = aclusers.ParseCategories(reply)
	}
	if err := cluster.ReadNodes(ctx, e.options.Cluster, nodes); err != nil {
		return nil, err
	}
	for _, user := range users {
		problems = append(problems, cluster.CheckUsage(user.name, user.passwordHashes, user.usage)...)
	}
	return problems, nil
}
