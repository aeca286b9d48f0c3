package harness

import (
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Admin is a client of a proxy's HTTP endpoints.
type Admin struct {
	// Address is the value for the proxy's --admin flag.
	Address string
	t       testing.TB
}

// NewAdmin reserves an address for the admin endpoints, and returns their client.
func NewAdmin(t testing.TB) *Admin { return &Admin{Address: ReserveAddress(t), t: t} }

// Get returns the HTTP status code and the response body for path.
func (a *Admin) Get(path string) (status int, body string) {
	a.t.Helper()
	client := http.Client{Timeout: Timeout, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + a.Address + path)
	require.NoError(a.t, err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	require.NoError(a.t, err)
	return response.StatusCode, string(content)
}

// WaitForStatus polls path until it returns the expected HTTP status code, and returns that response's body.
func (a *Admin) WaitForStatus(path string, expected int) (body string) {
	a.t.Helper()
	WaitUntil(a.t, path+" to return "+strconv.Itoa(expected), func() bool {
		var status int
		status, body = a.Get(path)
		return status == expected
	})
	return body
}

// ScrapeMetrics returns the samples of /metrics, keyed by name and labels as the text format writes them.
func (a *Admin) ScrapeMetrics() map[string]float64 {
	a.t.Helper()
	status, body := a.Get("/metrics")
	require.Equal(a.t, http.StatusOK, status, body)
	samples := map[string]float64{}
	for line := range strings.Lines(body) {
		if !strings.HasPrefix(line, "#") {
			valueIndex := strings.LastIndexByte(line, ' ')
			value, err := strconv.ParseFloat(strings.TrimSpace(line[valueIndex:]), 64)
			require.NoError(a.t, err)
			samples[line[:valueIndex]] = value
		}
	}
	return samples
}

// WaitForMetric waits until a sample exists and has the given value.
func (a *Admin) WaitForMetric(sample string, expected int) {
	a.t.Helper()
	WaitUntil(a.t, sample+" to be "+strconv.Itoa(expected), func() bool {
		value, exists := a.ScrapeMetrics()[sample]
		return exists && value == float64(expected)
	})
}
