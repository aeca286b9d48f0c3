package cluster

import (
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/slotwise/slotwise/internal/redisclient"
)

func TestViewSearch(t *testing.T) {
	known := buildView(t, "a slave b 5", "b myself,master - 5 0-99", "c master - 2 100-16383")
	views := map[string]*redisclient.View{
		"a":          buildView(t, "a myself,master - 1 0-99", "b slave a 1", "c master - 2 100-16383"),
		"b":          known,
		"c":          buildView(t, "b master - 5 0-99", "c myself,master - 2 100-16383"),
		"suspicious": buildView(t, "suspicious myself,master - 0", "b master,fail? - 5 0-99", "c master - 2 100-16383"),
		"foreign":    buildView(t, "foreign myself,master - 9 0-16383"),
	}
	for _, c := range []struct {
		name     string
		queue    []string
		expected *redisclient.View
	}{
		{"the first conclusive view ends the search", []string{"c", "frozen"}, views["c"]},
		{"a dead node is skipped", []string{"dead", "c"}, views["c"]},
		{"frozen nodes are skipped", []string{"frozen", "frozen2", "c"}, views["c"]},
		{"a conflicting view causes a query to the slot owner", []string{"a"}, known},
		{"an inconclusive view causes another query", []string{"suspicious", "c"}, views["c"]},
		{"an inconclusive view is used when there is no other", []string{"suspicious", "frozen"}, views["suspicious"]},
		{"a member's address has been reused", []string{"foreign"}, nil},
	} {
		synctest.Test(t, func(t *testing.T) {
			started := time.Now()
			s := viewSearch{known: known}
			for _, id := range c.queue {
				s.queue = append(s.queue, candidate{id: id})
			}
			var tasks sync.WaitGroup
			unfreeze := make(chan struct{})
			s.queryCandidates(t.Context(), &tasks, func(sender candidate) queryResult {
				if v := views[sender.id]; v != nil {
					return queryResult{view: v}
				}
				if sender.id != "dead" {
					<-unfreeze
				}
				return queryResult{err: errors.New("no reply")}
			})
			close(unfreeze)
			tasks.Wait()
			assert.Same(t, c.expected, s.consistent, c.name)
			assert.Nil(t, s.foreign, c.name)
			assert.LessOrEqual(t, time.Since(started), optionalReplyTimeout, c.name)
		})
	}
}

func TestViewSearchLimitsItsConcurrency(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s viewSearch
		for index := range 3 * maxConcurrency {
			s.queue = append(s.queue, candidate{id: strconv.Itoa(index)})
		}
		var tasks sync.WaitGroup
		var queryCount atomic.Int64
		tasks.Go(func() {
			s.queryCandidates(t.Context(), &tasks, func(candidate) queryResult {
				queryCount.Add(1)
				time.Sleep(requestTimeout)
				return queryResult{err: errors.New("no reply")}
			})
		})
		time.Sleep(requestTimeout - time.Millisecond)
		assert.EqualValues(t, maxConcurrency, queryCount.Load())
		tasks.Wait()
		assert.EqualValues(t, 3*maxConcurrency, queryCount.Load())
	})
}
