package harness

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// Scan is one iteration with SCAN, SSCAN, HSCAN or ZSCAN.
type Scan struct {
	// Command has the arguments before the cursor, and Options those after it.
	Command, Options []string
	// Cursor is the latest cursor, and MaxCursor the highest so far.
	Cursor, MaxCursor uint64
	// CallCount counts the pages, and ElementCount their keys or members, with repetitions.
	CallCount, ElementCount int

	elements map[string]struct{}
}

// IsDone reports whether the iteration has ended.
func (s *Scan) IsDone() bool { return s.CallCount > 0 && s.Cursor == 0 }

// FormatCall returns the command that reads the next page.
func (s *Scan) FormatCall() []string {
	return slices.Concat(s.Command, []string{strconv.FormatUint(s.Cursor, 10)}, s.Options)
}

// RecordPage advances the iteration by the reply to FormatCall's command. For any other reply it returns an error and changes nothing.
func (s *Scan) RecordPage(reply Reply) error {
	if len(reply.Elements) != 2 {
		return fmt.Errorf("%v returned %s", s.FormatCall(), reply)
	}
	cursor, err := strconv.ParseUint(reply.Elements[0].Text, 10, 64)
	if err != nil {
		return err
	}
	if s.elements == nil {
		s.elements = map[string]struct{}{}
	}
	entrySize := 1
	if s.Command[0] == "HSCAN" || s.Command[0] == "ZSCAN" {
		entrySize = 2
	}
	for entry := range slices.Chunk(reply.Elements[1].Elements, entrySize) {
		s.elements[entry[0].Text] = struct{}{}
		s.ElementCount++
	}
	s.Cursor, s.MaxCursor, s.CallCount = cursor, max(s.MaxCursor, cursor), s.CallCount+1
	return nil
}

// ListElements returns the distinct keys or members so far, sorted.
func (s *Scan) ListElements() []string { return slices.Sorted(maps.Keys(s.elements)) }

// CountMissing returns the number of elements of expected that the iteration has not returned.
func (s *Scan) CountMissing(expected []string) (count int) {
	for _, element := range expected {
		if _, isReturned := s.elements[element]; !isReturned {
			count++
		}
	}
	return count
}

// FormatNames returns count distinct names that begin with prefix.
func FormatNames(prefix string, count int) []string {
	names := make([]string, count)
	for index := range names {
		names[index] = prefix + strconv.Itoa(index)
	}
	return names
}

// CreateKeys sets each of keys to a string.
func (c *Conn) CreateKeys(keys []string) {
	c.t.Helper()
	for chunk := range slices.Chunk(keys, 1000) {
		command := []string{"MSET"}
		for _, key := range chunk {
			command = append(command, key, "1")
		}
		c.MustDo(command...)
	}
}

// CreateCollections stores members in a set, a hash and a sorted set whose keys begin with prefix. It returns the
// Scan.Command for each.
func (c *Conn) CreateCollections(prefix string, members []string) (commands [][]string) {
	c.t.Helper()
	for chunk := range slices.Chunk(members, 1000) {
		hset, zadd := []string{"HSET", prefix + "hash"}, []string{"ZADD", prefix + "zset"}
		for _, member := range chunk {
			hset, zadd = append(hset, member, "1"), append(zadd, "1", member)
		}
		c.MustDo(append([]string{"SADD", prefix + "set"}, chunk...)...)
		c.MustDo(hset...)
		c.MustDo(zadd...)
	}
	return [][]string{{"SSCAN", prefix + "set"}, {"HSCAN", prefix + "hash"}, {"ZSCAN", prefix + "zset"}}
}
