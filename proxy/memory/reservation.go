package memory

// A cross-slot command reads whole keys, and evicting its client would not free them. Large ones therefore reserve their
// estimated memory first, and together stay within what one request may take.

// TryReservation reserves size bytes, and reports whether they were available.
func (b *Budget) TryReservation(size int) bool {
	return addIfWithin(&b.reservedBytes, int64(size), b.getLevel(maxRequestLevel))
}

// AddReservation adds size, which may be negative, to a reservation, whether or not it is available.
func (b *Budget) AddReservation(size int) { b.reservedBytes.Add(int64(size)) }
