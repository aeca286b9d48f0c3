package proxy

import "github.com/slotwise/slotwise/slots"

// slotQueueTable finds a client's slot queues by slot. It is a hash table with chaining,
// because a Go map costs more than the rest of routing together.
type slotQueueTable struct {
	buckets []*slotQueue
	count   int
}

func (t *slotQueueTable) getBucket(slot slots.Slot) **slotQueue {
	return &t.buckets[int(slot)&(len(t.buckets)-1)]
}

func (t *slotQueueTable) findQueue(slot slots.Slot) *slotQueue {
	if t.count == 0 {
		return nil
	}
	q := *t.getBucket(slot)
	for q != nil && q.slot != slot {
		q = q.next
	}
	return q
}

func (t *slotQueueTable) insertQueue(q *slotQueue) {
	if 2*t.count >= len(t.buckets) {
		old := *t
		*t = slotQueueTable{buckets: make([]*slotQueue, max(2, 4*len(old.buckets)))}
		old.forEach(t.insertQueue)
	}
	bucket := t.getBucket(q.slot)
	q.next, *bucket = *bucket, q
	t.count++
}

func (t *slotQueueTable) deleteQueue(q *slotQueue) {
	pointer := t.getBucket(q.slot)
	for *pointer != q {
		pointer = &(*pointer).next
	}
	*pointer = q.next
	t.count--
}

func (t *slotQueueTable) forEach(visit func(*slotQueue)) {
	for _, q := range t.buckets {
		for q != nil {
			next := q.next
			visit(q)
			q = next
		}
	}
}

// shrinkIfEmpty frees a table that a deep pipeline has made large.
func (t *slotQueueTable) shrinkIfEmpty() {
	if t.count == 0 && len(t.buckets) > 8*maxWindow {
		t.buckets = nil
	}
}
