package config

import (
	"errors"
	"math"
	"strconv"
	"strings"
)

// Size is a number of bytes. Its text form is a whole number and an optional unit: KiB, MiB, GiB and TiB are powers of
// 1024, and KB, MB, GB and TB powers of 1000.
type Size int64

// The binary units.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

// sizeUnits is keyed by the lower-case name of each unit.
var sizeUnits = map[string]Size{
	"": 1, "b": 1,
	"kib": KiB, "mib": MiB, "gib": GiB, "tib": TiB,
	"ki": KiB, "mi": MiB, "gi": GiB, "ti": TiB,
	"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
}

// UnmarshalText implements encoding.TextUnmarshaler. Case does not matter.
func (s *Size) UnmarshalText(text []byte) error {
	trimmed := strings.TrimSpace(string(text))
	suffix := strings.TrimLeft(trimmed, "0123456789")
	digits := strings.TrimSuffix(trimmed, suffix)
	unit, isUnit := sizeUnits[strings.ToLower(strings.TrimSpace(suffix))]
	if digits == "" || !isUnit {
		return errors.New("expected a whole number and a unit, such as 64MiB or 1GB")
	}
	count, err := strconv.ParseInt(digits, 10, 64)
	if err != nil || Size(count) > math.MaxInt64/unit {
		return errors.New("the size is too large")
	}
	*s = Size(count) * unit
	return nil
}
