package resp

import (
	"math/bits"
	"sync"
)

// InputBuffer holds the input that could not be consumed directly from a socket's read buffer.
// Its storage is pooled, so an idle connection holds no memory. Its zero value is empty.
type InputBuffer struct {
	storage *[]byte
	// start is the offset of the first unconsumed byte in storage.
	start int
}

// Storage is pooled by size class, so that a few bytes never occupy a large buffer. Each class is twice as
// large as the one before, from minStorage to maxPooledStorage.
const (
	minStorageBits, maxPooledStorageBits = 9, 21
	minStorage, maxPooledStorage         = 1 << minStorageBits, 1 << maxPooledStorageBits
	// maxOversizeFactor is how many times larger than its content a storage above minShrunkStorage may stay.
	maxOversizeFactor, minShrunkStorage = 8, 64 << 10
)

var storagePools [maxPooledStorageBits + 1]sync.Pool

// GetStorageSize returns the capacity that an InputBuffer allocates for size bytes.
func GetStorageSize(size int) int {
	if size > maxPooledStorage {
		return size
	}
	return 1 << bits.Len(uint(max(size, minStorage)-1))
}

// newStorage returns empty storage for at least size bytes.
func newStorage(size int) *[]byte {
	if size = GetStorageSize(size); size <= maxPooledStorage {
		if storage, ok := storagePools[bits.Len(uint(size-1))].Get().(*[]byte); ok {
			return storage
		}
	}
	return new(make([]byte, 0, size))
}

// RecycleStorage returns the result of DetachStorage to the pool.
func RecycleStorage(storage *[]byte) {
	if *storage = (*storage)[:0]; cap(*storage) <= maxPooledStorage {
		storagePools[bits.Len(uint(cap(*storage)-1))].Put(storage)
	}
}

// Len returns the number of unconsumed bytes.
func (b *InputBuffer) Len() int {
	if b.storage == nil {
		return 0
	}
	return len(*b.storage) - b.start
}

// Cap returns the size of the buffer's memory.
func (b *InputBuffer) Cap() int {
	if b.storage == nil {
		return 0
	}
	return cap(*b.storage)
}

// Join returns the unconsumed input followed by data. The caller passes the part of the
// result that it does not consume to Retain.
func (b *InputBuffer) Join(data []byte) []byte {
	if b.storage == nil {
		return data
	}
	b.Reserve(b.Len() + len(data))
	*b.storage = append(*b.storage, data...)
	return (*b.storage)[b.start:]
}

// Retain stores rest, which is the unconsumed end of the latest result of Join.
func (b *InputBuffer) Retain(rest []byte) {
	switch {
	case len(rest) == b.Len():
	case len(rest) == 0:
		RecycleStorage(b.storage)
		*b = InputBuffer{}
	case b.storage == nil || b.Cap() > max(minShrunkStorage, maxOversizeFactor*len(rest)):
		b.replaceStorage(rest, len(rest))
	default:
		b.start = len(*b.storage) - len(rest)
	}
}

// DetachStorage transfers the storage to the caller if frame is a slice of it that fills a good part of it, so that
// frame need not be copied. isShared says that unconsumed input follows frame, so the storage must not be recycled.
func (b *InputBuffer) DetachStorage(frame []byte) (storage *[]byte, isShared bool) {
	offset := b.Cap() - cap(frame)
	if b.storage == nil || offset < 0 || offset >= len(*b.storage) || &(*b.storage)[offset] != &frame[0] || len(frame) < b.Cap()/maxOversizeFactor {
		return nil, false
	}
	storage, *b = b.storage, InputBuffer{}
	return storage, offset+len(frame) < len(*storage)
}

// HasRoom reports whether Reserve(size) keeps the present storage.
func (b *InputBuffer) HasRoom(size int) bool {
	return b.start+size <= b.Cap() || size <= b.Cap() && b.start >= b.Len()
}

// Reserve makes room for size unconsumed bytes in total, unless the buffer is empty. Copying stays linear: bytes are
// moved only after as many have been consumed, or into storage of twice their size.
func (b *InputBuffer) Reserve(size int) {
	switch {
	case b.storage == nil || b.start+size <= b.Cap():
	case b.HasRoom(size):
		*b.storage, b.start = append((*b.storage)[:0], (*b.storage)[b.start:]...), 0
	default:
		b.Resize(max(size, 2*b.Len()))
	}
}

// Resize moves the unconsumed bytes, of which there must be some, to new storage for size bytes.
func (b *InputBuffer) Resize(size int) { b.replaceStorage((*b.storage)[b.start:], size) }

func (b *InputBuffer) replaceStorage(content []byte, size int) {
	storage := newStorage(size)
	if *storage = append(*storage, content...); b.storage != nil {
		RecycleStorage(b.storage)
	}
	*b = InputBuffer{storage: storage}
}
