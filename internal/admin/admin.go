// Package admin serves /healthz, /readyz and /metrics.
package admin

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"

	"github.com/slotwise/slotwise/internal/metrics"
)

const (
	// workerTimeout is how long the workers have to respond before they count as unresponsive.
	workerTimeout  = 3 * time.Second
	readTimeout    = 5 * time.Second
	writeTimeout   = 15 * time.Second
	idleTimeout    = 2 * time.Minute
	maxHeaderBytes = 16 << 10
)

// Source provides the state of the proxy that the endpoints report.
type Source interface {
	// Ready returns why the proxy should get no new clients, or nil.
	Ready() error
	// Snapshot collects the counters of every worker, and fails if ctx ends first.
	Snapshot(ctx context.Context) (*metrics.Snapshot, error)
}

// New returns a server for the endpoints, ready to be given a listener.
func New(source Source, log *zap.Logger) *http.Server {
	routes := http.NewServeMux()
	// Health ignores the cluster: restarting the proxy would not fix the cluster.
	routes.HandleFunc("GET /healthz", func(w http.ResponseWriter, r *http.Request) {
		if fetchSnapshot(source, w, r) != nil {
			_, _ = io.WriteString(w, "ok\n")
		}
	})
	routes.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := source.Ready(); err != nil {
			http.Error(w, "not ready: "+err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ready\n")
	})
	routes.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		if current := fetchSnapshot(source, w, r); current != nil {
			promhttp.HandlerFor(current.Gatherer(), promhttp.HandlerOpts{}).ServeHTTP(w, r)
		}
	})
	return &http.Server{
		Handler:        routes,
		ReadTimeout:    readTimeout, // also applies to the headers
		WriteTimeout:   writeTimeout,
		IdleTimeout:    idleTimeout,
		MaxHeaderBytes: maxHeaderBytes,
		ErrorLog:       zap.NewStdLog(log.Named("admin")),
	}
}

// fetchSnapshot returns the snapshot of source. If the workers do not respond within workerTimeout, it writes a 503
// response to w and returns nil.
func fetchSnapshot(source Source, w http.ResponseWriter, r *http.Request) *metrics.Snapshot {
	ctx, cancel := context.WithTimeout(r.Context(), workerTimeout)
	defer cancel()
	current, err := source.Snapshot(ctx)
	if err != nil {
		http.Error(w, "the workers do not respond: "+err.Error(), http.StatusServiceUnavailable)
		return nil
	}
	return current
}
