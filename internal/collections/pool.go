// Package collections has the allocation-free containers of an event loop. None is safe for concurrent use.
package collections

// Pool recycles values. Unlike sync.Pool, it needs no atomic operations and shrinks only in Trim.
type Pool[T any] struct {
	free []*T
	// unusedCount is the minimum of len(free) since the last Trim.
	unusedCount int
}

// Get returns a recycled value, as it was passed to Put, or else a new zero value.
func (p *Pool[T]) Get() *T {
	last := len(p.free) - 1
	if last < 0 {
		return new(T)
	}
	value := p.free[last]
	p.free, p.unusedCount = p.free[:last], min(p.unusedCount, last)
	return value
}

// Put makes value available to Get. The caller must not use it afterwards.
func (p *Pool[T]) Put(value *T) { p.free = append(p.free, value) }

// Len returns the number of free values.
func (p *Pool[T]) Len() int { return len(p.free) }

// Clear releases all free values.
func (p *Pool[T]) Clear() { *p = Pool[T]{} }

// Trim releases half of the values that were not needed since the last Trim.
func (p *Pool[T]) Trim() {
	keptCount := len(p.free) - p.unusedCount/2
	clear(p.free[keptCount:cap(p.free)])
	p.free, p.unusedCount = p.free[:keptCount], keptCount
}
