package keylease

// Batch is a Lease that consecutive commands of one client share, so that a pipeline is acquired in one round trip.
// The client's own order keeps those commands apart.
type Batch struct {
	*Lease
	commandCount int
}

// JoinBatch adds a command to newest, which is its client's latest batch or nil, or else to a new batch whose options
// come from newOptions. A client's batches are held one at a time, so that none waits for another while it is held.
func (m *Manager) JoinBatch(newest *Batch, newOptions func() Options) *Batch {
	if newest == nil || !newest.isOpen() {
		options := newOptions()
		if newest != nil {
			options.predecessor = newest.Lease
		}
		newest = &Batch{Lease: m.startLease(options)}
	}
	newest.commandCount++
	return newest
}

// RemoveCommand undoes JoinBatch for a command that has finished, and reports whether that has released the lease.
func (b *Batch) RemoveCommand() (isReleased bool) {
	if b.commandCount--; b.commandCount == 0 {
		b.Release()
	}
	return b.commandCount == 0
}
