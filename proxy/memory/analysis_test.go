package memory

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

func TestConcurrentAnalysesFitIntoTheBudget(t *testing.T) {
	for sourceSize, expectedCount := range map[int]int{1 << 10: maxConcurrentAnalyses, 150 << 10: 2, 4 << 20: 1} {
		synctest.Test(t, func(t *testing.T) {
			var (
				callers      sync.WaitGroup
				startedCount atomic.Int32
			)
			budget, release := NewBudget(256<<20), make(chan struct{})
			for range 10 {
				callers.Go(func() { budget.RunAnalysis(sourceSize, func() { startedCount.Add(1); <-release }) })
			}
			synctest.Wait()
			require.EqualValues(t, expectedCount, startedCount.Load(), "sourceSize %d", sourceSize)
			close(release)
			callers.Wait()
			require.EqualValues(t, 10, startedCount.Load())
		})
	}
}
