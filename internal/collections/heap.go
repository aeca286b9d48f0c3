package collections

import "container/heap"

// MinHeap is a priority queue of values, by ascending key. Its zero value is empty.
type MinHeap[T any] struct{ entries heapEntries[T] }

// Len returns the number of values.
func (h *MinHeap[T]) Len() int { return len(h.entries) }

// Push adds value with the given key.
func (h *MinHeap[T]) Push(key uint64, value T) {
	h.entries = append(h.entries, heapEntry[T]{key, value})
	heap.Fix(&h.entries, len(h.entries)-1)
}

// Pop removes and returns the value with the lowest key. The heap must not be empty.
func (h *MinHeap[T]) Pop() (key uint64, value T) {
	first := h.entries[0]
	heap.Pop(&h.entries)
	return first.key, first.value
}

type heapEntry[T any] struct {
	key   uint64
	value T
}

// heapEntries implements heap.Interface. No entry passes through its Push or Pop, which would allocate.
type heapEntries[T any] []heapEntry[T]

func (e heapEntries[T]) Len() int           { return len(e) }
func (e heapEntries[T]) Less(i, j int) bool { return e[i].key < e[j].key }
func (e heapEntries[T]) Swap(i, j int)      { e[i], e[j] = e[j], e[i] }
func (e *heapEntries[T]) Push(any)          {}

func (e *heapEntries[T]) Pop() any {
	*e = (*e)[:len(*e)-1]
	return nil
}
