package relay

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	readBufferSize = 64 << 10
	// maxQueuedBytes is where a stream applies backpressure to its source. At a one-way delay of 10 ms it allows over
	// 6 GB/s. A bound on the number of chunks would limit the rate of small writes.
	maxQueuedBytes = 64 << 20
)

// chunk is the result of one read from a stream's source.
type chunk struct {
	dueTime time.Time
	data    []byte
	// readError is set on the last chunk of a stream only.
	readError error
	// next receives the following chunk, so the chunks form a linked queue of any length.
	next chan chunk
}

// stream is one direction of a connection. Its reader timestamps data on arrival and its writer waits for those
// timestamps, so delays overlap and do not add up.
type stream struct {
	source, destination *net.TCPConn
	queuedBytes         *semaphore.Weighted
	isSilenced          func() bool
}

// forwardStream copies source to destination with oneWayDelay added, until either fails, source ends or ctx is cancelled.
// After that, its reader goroutine discards input until source ends or is closed.
func (r *Relay) forwardStream(ctx context.Context, source, destination *net.TCPConn) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	silenceCount := r.silenceCount.Load()
	isSilenced := func() bool { return r.silenceCount.Load() > silenceCount }
	s, head := stream{source, destination, semaphore.NewWeighted(maxQueuedBytes), isSilenced}, make(chan chunk, 1)
	r.goroutines.Go(func() { s.readSource(ctx, head, r.oneWayDelay) })
	if err := s.writeDestination(ctx, head); errors.Is(err, io.EOF) {
		_ = destination.CloseWrite()
	} else if err != nil {
		_ = destination.Close()
	}
}

// readSource queues each read at tail, due after delay, up to and including the first error. Once ctx is cancelled it
// discards the reads instead.
func (s stream) readSource(ctx context.Context, tail chan chunk, delay time.Duration) {
	buffer := make([]byte, readBufferSize)
	for {
		length, err := s.source.Read(buffer)
		latest := chunk{time.Now().Add(delay), bytes.Clone(buffer[:length]), err, make(chan chunk, 1)}
		if s.queuedBytes.Acquire(ctx, int64(length)) == nil {
			tail <- latest
			tail = latest.next
		}
		if err != nil {
			return
		}
	}
}

// writeDestination writes each chunk from head at its due time, and returns the error that ended the source or the
// wait. It returns nil after a failed write, so that the destination stays open for the opposite stream to deliver the
// data already received from it.
func (s stream) writeDestination(ctx context.Context, head chan chunk) error {
	timer, err := newTimer()
	if err != nil {
		return err
	}
	defer timer.Close()
	current := chunk{next: head}
	for current.readError == nil {
		select {
		case current = <-current.next:
		case <-ctx.Done():
			return ctx.Err()
		}
		s.queuedBytes.Release(int64(len(current.data)))
		if err := timer.waitUntil(ctx, current.dueTime); err != nil {
			return err
		}
		if s.isSilenced() {
			continue
		}
		if _, err := s.destination.Write(current.data); err != nil {
			return nil
		}
	}
	return current.readError
}
