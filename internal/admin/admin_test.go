package admin

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/metrics"
)

type fakeSource struct{ readyErr, snapshotErr error }

func (s fakeSource) Ready() error { return s.readyErr }

func (s fakeSource) Snapshot(context.Context) (*metrics.Snapshot, error) {
	return &metrics.Snapshot{Counters: &metrics.Counters{Clients: 3}}, s.snapshotErr
}

func TestEndpoints(t *testing.T) {
	unready, unresponsive := fakeSource{readyErr: errors.New("no seed replies")}, fakeSource{snapshotErr: context.DeadlineExceeded}
	for _, c := range []struct {
		source fakeSource
		path   string
		status int
		body   string
	}{
		{fakeSource{}, "/readyz", 200, "ready"},
		{unready, "/readyz", 503, "no seed replies"},
		{unready, "/healthz", 200, "ok"},
		{unready, "/metrics", 200, "slotwise_clients 3"},
		{unresponsive, "/healthz", 503, "do not respond"},
		{unresponsive, "/metrics", 503, "do not respond"},
		{fakeSource{}, "/debug/pprof/", 404, "not found"},
	} {
		response := httptest.NewRecorder()
		New(c.source, zap.NewNop()).Handler.ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, c.path, nil))
		require.Equal(t, c.status, response.Code, c)
		require.Contains(t, response.Body.String(), c.body)
	}
}
