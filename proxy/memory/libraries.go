package memory

// payloadsPerLimit divides the limit into the size of GetMaxPayloadSize.
const payloadsPerLimit = 16

// GetMaxLibrarySize returns the size of the largest function library that may be analyzed.
func (b *Budget) GetMaxLibrarySize() int { return int(b.limit / librariesPerLimit) }

// GetMaxPayloadSize returns the size of the largest payload of FUNCTION RESTORE, and of the largest reply to FUNCTION LIST
// that the control plane may read.
func (b *Budget) GetMaxPayloadSize() int { return int(b.limit / payloadsPerLimit) }
