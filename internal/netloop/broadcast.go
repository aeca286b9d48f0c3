package netloop

import "bytes"

// Broadcast is output for any number of one loop's connections. If it is large, their output queues share one copy.
type Broadcast struct {
	// Data is borrowed by each call of Conn.WriteBroadcast.
	Data   []byte
	shared *sharedData
}

// sharedData is the content of referenceCount chunks.
type sharedData struct {
	data           []byte
	referenceCount int
}

// appendBroadcast queues the data of b.
func (q *byteQueue) appendBroadcast(b *Broadcast) {
	if len(b.Data) < largeChunkSize {
		q.appendCopy(b.Data)
		return
	}
	if b.shared == nil {
		b.shared = &sharedData{data: bytes.Clone(b.Data)}
	}
	q.appendOwned(b.shared.data)
	q.tail.shared = b.shared
	b.shared.referenceCount++
	q.sharedCount++
}

// measureMemory returns the memory that the queue holds. Shared data counts in equal parts for the queues that hold it.
func (q *byteQueue) measureMemory() int {
	if q.head == nil {
		return 0
	}
	size := q.size + q.head.start // a chunk is freed only as a whole
	for next, remainingCount := q.head, q.sharedCount; remainingCount > 0; next = next.next {
		if next.shared != nil {
			size -= len(next.data) - len(next.data)/next.shared.referenceCount
			remainingCount--
		}
	}
	return size
}
