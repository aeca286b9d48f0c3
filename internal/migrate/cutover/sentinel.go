package cutover

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// This file extends the ACL fence to the replicas of a source behind Sentinel. ACL changes do not replicate, and any replica
// can be promoted. A replica has only markerUser as its marker, because markerKey is the primary's to write.

const (
	// HelloChannel is where Sentinels exchange their configurations. One that cannot subscribe to it keeps resetting its link,
	// and may then declare the server down. A Sentinel's other commands are not fenced, except for the MULTI and EXEC around
	// a reconfiguration, which works without them.
	HelloChannel = "__sentinel__:hello"
	// replicaLiftTimeout bounds how long unresponsive replicas delay the lifting of the primary's fence.
	replicaLiftTimeout = 500 * time.Millisecond
	// replicaCheckInterval is how often a proxy looks for servers that were down at the cutover.
	replicaCheckInterval = 5 * time.Second
)

// buildHelloCommands returns the commands that let each of users keep its access to HelloChannel under the fence. It must
// precede the fence, and returns none for a source without Sentinels.
func (s *adminSession) buildHelloCommands(ctx context.Context, users map[string][]string, hasSelectors bool) (commands [][]string, err error) {
	if s.endpoint.Sentinels == nil {
		return nil, nil
	}
	if !hasSelectors { // Redis 6 lacks ACL DRYRUN too, so only the users of connected Sentinels qualify
		clients, err := s.conn.ListClients(ctx)
		for _, client := range clients {
			if strings.HasPrefix(client["name"], "sentinel-") && users[client["user"]] != nil {
				commands = append(commands, []string{"ACL", "SETUSER", client["user"], "+publish|" + HelloChannel, "+subscribe|" + HelloChannel})
			}
		}
		return commands, err
	}
	var batch redisclient.Batch
	names := slices.Collect(maps.Keys(users))
	for _, name := range names {
		batch.AddCommand("", "ACL", "DRYRUN", name, "PUBLISH", HelloChannel, "")
		batch.AddCommand("", "ACL", "DRYRUN", name, "SUBSCRIBE", HelloChannel)
	}
	err = s.conn.Run(ctx, &batch, func(index int, reply []byte) error {
		if string(resp.Text(reply)) == "OK" {
			selector := "(" + []string{"+publish", "+subscribe"}[index%2] + " &" + HelloChannel + ")"
			commands = append(commands, []string{"ACL", "SETUSER", names[index/2], selector})
		}
		return redisclient.ParseError(reply)
	})
	return commands, err
}

// forEachReplica calls visit concurrently for each of replicas, and returns the joined errors.
func forEachReplica(replicas []redisclient.Replica, visit func(index int, replica redisclient.Endpoint) error) error {
	errs := make([]error, len(replicas))
	var tasks sync.WaitGroup
	for i, replica := range replicas {
		tasks.Go(func() {
			if err := visit(i, replica.Endpoint); err != nil {
				errs[i] = fmt.Errorf("the source's replica %s: %w", replica.Address, err)
			}
		})
	}
	tasks.Wait()
	return errors.Join(errs...)
}

// listLiveReplicas returns the replicas of source that its Sentinels reach.
func listLiveReplicas(ctx context.Context, source redisclient.Endpoint) ([]redisclient.Replica, error) {
	source, err := source.PinPrimary(ctx)
	if err != nil {
		return nil, err
	}
	replicas, err := source.ListReplicas(ctx)
	return slices.DeleteFunc(replicas, func(replica redisclient.Replica) bool { return replica.IsDown }), err
}

// UnfencedReplica is a replica to which the ACL fence cannot be applied, because of Err.
type UnfencedReplica struct {
	redisclient.Replica

	Err error
}

// ClassifyReplicas divides the replicas of source, which must be pinned, by whether the ACL fence can be applied to them.
// It changes nothing.
func ClassifyReplicas(ctx context.Context, source redisclient.Endpoint) (fenceable []redisclient.Replica, unfenced []UnfencedReplica, err error) {
	replicas, err := source.ListReplicas(ctx)
	errs := make([]error, len(replicas))
	_ = forEachReplica(replicas, func(index int, replica redisclient.Endpoint) error {
		ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
		defer cancel()
		var kind FenceKind
		if kind, errs[index] = ChooseFenceKind(ctx, replica); errs[index] == nil && kind != FenceACL {
			errs[index] = errors.New("its version or the permissions of the source's user rule out the ACL fence")
		}
		return nil
	})
	for i, replica := range replicas {
		if errs[i] == nil {
			fenceable = append(fenceable, replica)
		} else {
			unfenced = append(unfenced, UnfencedReplica{replica, errs[i]})
		}
	}
	return fenceable, unfenced, err
}

// storeReplicaFence fences the session's server, unless it is fenced, and makes marker its marker. It uses no key.
func (s *adminSession) storeReplicaFence(ctx context.Context, marker fenceMarker) error {
	existing, err := readMarkerFromUser(ctx, s.conn)
	if err != nil {
		return err
	}
	if existing == nil {
		return s.denyUsers(ctx, marker, fenceMarker.appendUserCommand)
	}
	marker.Users = existing.Users
	_, err = s.runTransaction(ctx, marker.appendUserCommand(nil))
	return err
}

// fenceReplicas applies the fence of marker to replicas, after the primary has got it over primary. It returns ErrFailover if one
// of them has been promoted, and so may have taken writes.
func fenceReplicas(ctx context.Context, primary *redisclient.Conn, replicas []redisclient.Replica, marker fenceMarker) error {
	if len(replicas) == 0 {
		return nil
	}
	primaryInfo, err := primary.ReadInfo(ctx, "replication")
	if err != nil {
		return err
	}
	return forEachReplica(replicas, func(_ int, replica redisclient.Endpoint) error {
		return withAdminSession(ctx, replica, func(session *adminSession) error {
			if err := session.storeReplicaFence(ctx, marker); err != nil {
				return err
			}
			// A former primary also has that role until the Sentinels demote it, but not this replication ID.
			info, err := session.conn.ReadInfo(ctx, "replication")
			if info.Get("role") == "master" && info.Get("master_replid2") == primaryInfo.Get("master_replid") {
				return redisclient.ErrFailover
			}
			return err
		})
	})
}

// persistReplicaFences gives each live replica of source the committed marker of the primary, with its fence, and saves that.
func persistReplicaFences(ctx context.Context, source redisclient.Endpoint, identity Identity) error {
	replicas, err := listLiveReplicas(ctx, source)
	return errors.Join(err, forEachReplica(replicas, func(_ int, replica redisclient.Endpoint) error {
		return copyCommittedFence(ctx, source, replica, identity)
	}))
}

// copyCommittedFence applies the committed ACL fence of identity, if source has one, to server, and saves it.
func copyCommittedFence(ctx context.Context, source, server redisclient.Endpoint, identity Identity) error {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	isFenced := false
	err := withAdminSession(ctx, server, func(session *adminSession) error {
		// This follows the creation of the session's user, so a rollback that starts later deletes that user.
		status, err := pollSourceOnce(ctx, source, identity)
		marker := status.marker
		if isFenced = marker != nil && marker.Committed && marker.Identity == identity && marker.Fence == FenceACL; !isFenced {
			return err
		}
		return session.storeReplicaFence(ctx, *marker)
	})
	if err != nil || !isFenced {
		return err
	}
	return saveSource(ctx, server, FenceACL)
}

// liftReplicaFences lifts the fence of each live replica of source whose marker isObsolete accepts.
func liftReplicaFences(ctx context.Context, source redisclient.Endpoint, isObsolete func(*fenceMarker) bool) error {
	replicas, err := listLiveReplicas(ctx, source)
	return errors.Join(err, forEachReplica(replicas, func(_ int, replica redisclient.Endpoint) error {
		isLifted := false
		err := withAdminSession(ctx, replica, func(session *adminSession) error {
			marker, err := readMarkerFromUser(ctx, session.conn)
			if isLifted = marker != nil && isObsolete(marker); !isLifted {
				return err
			}
			commands, err := session.buildRestoreCommands(ctx, marker)
			if err == nil {
				_, err = session.runTransaction(ctx, commands)
			}
			return err
		})
		if err == nil && isLifted {
			_ = saveSource(ctx, replica, FenceACL) // a Sentinel's CONFIG REWRITE may have saved the fence
		}
		return err
	}))
}

// liftGroupFence is liftACLFence for source and its replicas. The replicas come first, because only the primary's marker makes
// another process finish the job. A replica that keeps its fence is no error: if it is promoted, that fence is lifted.
func liftGroupFence(ctx context.Context, source redisclient.Endpoint, attempt string, epoch uint64) error {
	isObsolete := func(marker *fenceMarker) bool {
		return marker.Attempt == attempt && (!marker.Committed || marker.Epoch < epoch)
	}
	replicaContext, cancel := context.WithTimeout(ctx, replicaLiftTimeout)
	defer cancel()
	replicaErr := liftReplicaFences(replicaContext, source, isObsolete)
	err := liftACLFence(ctx, source, attempt, epoch)
	if err == nil && replicaErr != nil {
		replicaContext, cancel := context.WithTimeout(ctx, resolveTimeout/2)
		defer cancel()
		_ = liftReplicaFences(replicaContext, source, isObsolete)
	}
	return err
}

// maintainGroupFence runs until ctx ends. While the cutover is committed, it fences the servers that were down at the time.
func (w *Watcher) maintainGroupFence(ctx context.Context) {
	for w.source.Sentinels != nil && redisclient.Sleep(ctx, replicaCheckInterval) == nil {
		if record := w.GetRecord(); record.State == StateCommitted && record.Fence == FenceACL {
			_ = fenceReturnedServers(ctx, w.source, w.store.Identity) // the source may have been shut down
		}
	}
}

// fenceReturnedServers copies the committed fence to each live server of source that has none.
func fenceReturnedServers(ctx context.Context, source redisclient.Endpoint, identity Identity) error {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	source, err := source.PinPrimary(ctx)
	if err != nil {
		return err
	}
	servers, err := listLiveReplicas(ctx, source)
	// An unfenced replica that has been promoted has the marker in markerKey.
	return errors.Join(err, forEachReplica(append(servers, redisclient.Replica{Endpoint: source}), func(_ int, server redisclient.Endpoint) error {
		return withSource(ctx, server, func(conn *redisclient.Conn) error {
			if marker, err := readMarkerFromUser(ctx, conn); marker != nil || err != nil {
				return err
			}
			return copyCommittedFence(ctx, source, server, identity)
		})
	}))
}
