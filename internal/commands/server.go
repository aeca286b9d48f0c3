package commands

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/slotwise/slotwise/internal/redisclient"
	"github.com/slotwise/slotwise/internal/resp"
)

// probeName is not a command. Sending it reveals the server's wording of the unknown-command error.
const probeName = "slotwise-probe"

// FromServer returns exactly the commands that a server reports, those of its modules included. The client may speak
// either protocol, and its user needs permission to run COMMAND.
func FromServer(ctx context.Context, client *redis.Client) (*Table, error) {
	reported, err := fetchCommands(ctx, client)
	if err != nil {
		return nil, fmt.Errorf("read the commands of %s: %w", client.Options().Addr, err)
	}
	var errorReply redis.Error
	if err := client.Do(ctx, probeName).Err(); err != nil && !errors.As(err, &errorReply) {
		return nil, fmt.Errorf("read the error wording of %s: %w", client.Options().Addr, err)
	}
	t := newTable(reported)
	t.omitsEmptyArgList = errorReply != nil && strings.HasSuffix(errorReply.Error(), probeName+"'")
	return t, nil
}

// fetchCommands runs COMMAND and returns the commands and subcommands in its reply.
func fetchCommands(ctx context.Context, client *redis.Client) ([]Command, error) {
	reply, err := client.DoRaw(ctx, "command").Result()
	if err != nil {
		return nil, err
	}
	// The readers of package resp accept only frames that its scanner has validated.
	if size, _ := new(resp.ReplyScanner).Scan(reply); size == 0 {
		return nil, errors.New("the reply to COMMAND is malformed")
	}
	if count, _ := resp.Contents(reply); count == 0 {
		return nil, cmp.Or(redisclient.ParseError(reply), errors.New("COMMAND listed nothing"))
	}
	return appendEntries(nil, reply)
}

// The fields of an entry in COMMAND's reply.
const (
	fieldName = iota
	fieldArity
	fieldFlags
	fieldFirstKey
	fieldLastKey
	fieldKeyStep
	_ // ACL categories
	_ // tips
	fieldKeySpecs
	fieldSubcommands
	fieldCount
)

// appendEntries appends to all the command of each element of entries, followed by its subcommands.
func appendEntries(all []Command, entries []byte) (_ []Command, err error) {
	for _, entry := range resp.Elements(entries) {
		fields := resp.Elements(entry)
		if len(fields) < fieldCount || len(resp.Text(fields[fieldName])) == 0 {
			return nil, errors.New("COMMAND gave no key specs: Slotwise needs Redis 7.0 or later, or Valkey")
		}
		if all, err = appendEntries(append(all, parseCommandEntry(fields)), fields[fieldSubcommands]); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// parseCommandEntry reads the name, arity, flags and key specs from the fields of one COMMAND entry.
func parseCommandEntry(fields [][]byte) Command {
	c := Command{Name: readText(fields[fieldName]), Arity: readInt(fields[fieldArity])}
	flags := redisclient.ParseStrings(fields[fieldFlags])
	for _, flag := range flags {
		c.Flags |= flagNames[flag]
	}
	for _, reported := range resp.Elements(fields[fieldKeySpecs]) {
		spec, specFlags := parseReportedSpec(reported), redisclient.ParseStrings(resp.Field(reported, "flags"))
		if spec.isValid() {
			c.specs = append(c.specs, spec)
		}
		if !spec.isValid() || slices.Contains(specFlags, "incomplete") {
			c.Flags |= PartialKeys
		}
		if slices.Contains(specFlags, "not_key") {
			c.Flags |= Channels
		}
	}
	// With movablekeys but only fixed-position specs, the module's own code finds the keys.
	movable := slices.ContainsFunc(c.specs, func(s KeySpec) bool { return s.Counted || s.Keyword != "" })
	if c.Has(Module) && slices.Contains(flags, "movablekeys") && !movable {
		c.Flags |= PartialKeys
	}
	if len(c.specs) == 0 || c.Has(PartialKeys) {
		if spec := parseLegacySpec(fields); spec.isValid() && !slices.Contains(c.specs, spec) {
			c.specs = append(c.specs, spec)
		}
	}
	return c
}

// parseLegacySpec reads the first key, last key and step that predate key specs.
func parseLegacySpec(fields [][]byte) KeySpec {
	spec := KeySpec{Start: readInt(fields[fieldFirstKey]), Last: readInt(fields[fieldLastKey]), Step: readInt(fields[fieldKeyStep])}
	if spec.Last >= 0 {
		spec.Last = max(spec.Last-spec.Start, 0)
	}
	return spec
}

// parseReportedSpec converts one key spec from COMMAND's reply. The result may not be valid.
func parseReportedSpec(reported []byte) (spec KeySpec) {
	begin, find := resp.Field(reported, "begin_search"), resp.Field(reported, "find_keys")
	switch details := resp.Field(begin, "spec"); resp.FieldText(begin, "type") {
	case "index":
		spec.Start = readInt(resp.Field(details, "index"))
	case "keyword":
		spec.Keyword = strings.ToLower(resp.FieldText(details, "keyword"))
		spec.Start = readInt(resp.Field(details, "startfrom"))
	}
	switch details := resp.Field(find, "spec"); resp.FieldText(find, "type") {
	case "range":
		spec.Last = readInt(resp.Field(details, "lastkey"))
		spec.Step = readInt(resp.Field(details, "keystep"))
		spec.Limit = readInt(resp.Field(details, "limit"))
	case "keynum":
		spec.Counted = true
		spec.CountAt = readInt(resp.Field(details, "keynumidx"))
		spec.First = readInt(resp.Field(details, "firstkey"))
		spec.Step = readInt(resp.Field(details, "keystep"))
	}
	return spec
}

// isValid reports whether the spec can locate keys. One of an unknown type has no Start or no Step.
func (s *KeySpec) isValid() bool {
	return (s.Start > 0 || s.Start < 0 && s.Keyword != "") && s.Step > 0 && s.CountAt >= 0 && s.First >= 0
}

func readText(reply []byte) string { return string(resp.Text(reply)) }

// readInt returns the integer in reply, clamped so that sums of positions cannot overflow.
func readInt(reply []byte) int { return int(min(max(resp.Int(reply), math.MinInt16), math.MaxInt16)) }
