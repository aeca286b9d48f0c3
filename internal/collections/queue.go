package collections

// Queue is a FIFO work list. Its zero value is empty.
type Queue[T any] struct{ items, spare []T }

// Push appends item.
func (q *Queue[T]) Push(item T) { q.items = append(q.items, item) }

// Len returns the number of items.
func (q *Queue[T]) Len() int { return len(q.items) }

// Drain removes all items and calls visit for each. Items that visit pushes stay for the next Drain.
func (q *Queue[T]) Drain(visit func(T)) {
	if len(q.items) == 0 {
		return
	}
	items := q.items
	q.items = q.spare[:0]
	for i, item := range items {
		items[i] = *new(T)
		visit(item)
	}
	q.spare = items
}
