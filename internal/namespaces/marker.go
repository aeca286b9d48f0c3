package namespaces

import (
	"context"
	"fmt"

	"github.com/slotwise/slotwise/internal/markers"
	"github.com/slotwise/slotwise/internal/recordstore"
	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// A user who may not write the record registers a namespace with a marker.

// markerRetention is how long a proxy honours a marker that has disappeared. FUNCTION FLUSH deletes markers, and they
// are loaded again within this time.
const markerRetention = recordstore.PropagationDelay

// listMarkers returns the reply of the record's node to markers.ListCommand, or an empty list if the user may not send that.
func listMarkers(ctx context.Context, router *redisclient.Router) ([]byte, error) {
	reply, err := router.DoIdempotent(ctx, recordstore.NamespacesKey, markers.ListCommand...)
	if redisclient.IsDenied(err) {
		return resp.Array(), nil
	} else if err != nil {
		return nil, fmt.Errorf("list the markers of namespaces: %w", err)
	}
	return reply, nil
}

// deleteMarker deletes the marker of the namespace name from every primary.
func deleteMarker(ctx context.Context, router *redisclient.Router, name string) error {
	return router.ForEachPrimary(ctx, func(conn *redisclient.Conn) error {
		if _, err := conn.Do(ctx, "FUNCTION", "DELETE", markers.Namespace.FormatName(name)); !redisclient.HasCode(err, "ERR Library not found") {
			return err
		}
		return nil
	})
}
