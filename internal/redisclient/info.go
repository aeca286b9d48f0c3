package redisclient

import (
	"iter"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/internal/resp"
)

// ServerInfoFrame is INFO for the section "server". It must not be modified.
var ServerInfoFrame = resp.Command("INFO", "server")

// Info is a reply to INFO, with sections and fields in the server's order.
type Info []*InfoSection

// InfoSection is one "# Name" section. Fields that precede any header, as in CLUSTER INFO, have an unnamed section.
type InfoSection struct {
	Name   string
	Fields []InfoField
}

// InfoField is one "name:value" line.
type InfoField struct{ Name, Value string }

// ParseInfo parses the text of a reply to INFO or CLUSTER INFO.
func ParseInfo(text string) (info Info) {
	fields := make([]InfoField, 0, strings.Count(text, "\n")+1) // one array for all sections
	for line := range strings.Lines(text) {
		line = strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r")
		if name, ok := strings.CutPrefix(line, "# "); ok {
			info, fields = append(info, &InfoSection{Name: name}), fields[len(fields):]
		} else if name, value, ok := strings.Cut(line, ":"); ok {
			if len(info) == 0 {
				info = Info{{}}
			}
			fields = append(fields, InfoField{name, value})
			info[len(info)-1].Fields = slices.Clip(fields)
		}
	}
	return info
}

// All iterates over the name and value of every field.
func (i Info) All() iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for _, section := range i {
			for _, field := range section.Fields {
				if !yield(field.Name, field.Value) {
					return
				}
			}
		}
	}
}

// Get returns the value of the field called name, or "".
func (i Info) Get(name string) string {
	for fieldName, value := range i.All() {
		if fieldName == name {
			return value
		}
	}
	return ""
}

// Int returns the integer in the field called name, or 0. Of a list such as "keys=5,expires=0" it returns the first
// value, and of a version such as "7.2.4" the major version.
func (i Info) Int(name string) int64 {
	first, _, _ := strings.Cut(i.Get(name), ",")
	digits, _, _ := strings.Cut(first[strings.IndexByte(first, '=')+1:], ".")
	number, _ := strconv.ParseInt(digits, 10, 64)
	return number
}

// KeyCounts returns the number of keys in each non-empty database, from the Keyspace section.
func (i Info) KeyCounts() map[int]int64 {
	counts := map[int]int64{}
	for name := range i.All() {
		if digits, ok := strings.CutPrefix(name, "db"); ok {
			if database, err := strconv.Atoi(digits); err == nil {
				counts[database] = i.Int(name)
			}
		}
	}
	return counts
}
