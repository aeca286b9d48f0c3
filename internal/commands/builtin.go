package commands

import (
	"cmp"
	_ "embed"
	"fmt"
	"strconv"
	"strings"
	"sync"
)

// This merges the commands of the server named by REDIS_SERVER into builtin.txt, then rewrites docs/commands.md. Run it
// once for each supported server.
//go:generate go test -count=1 -run ^TestBuiltinCoversTheServer$ . -update
//go:generate go test -count=1 -run ^TestManualIsCurrent$ . -update

//go:embed builtin.txt
var builtinText string

// Builtin returns the union of the commands of Redis 7.0, Redis 8 and Valkey 9. Where they differ in arity or in where
// a command is allowed, it has the most permissive.
func Builtin() *Table { return loadBuiltinTable() }

var loadBuiltinTable = sync.OnceValue(func() *Table { return newTable(parseBuiltinCommands()) })

func parseBuiltinCommands() []Command {
	var all []Command
	for line := range strings.Lines(builtinText) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		c, err := parseBuiltinLine(strings.Fields(line))
		if err != nil {
			panic(fmt.Sprintf("builtin.txt: %q: %v", line, err))
		}
		all = append(all, c)
	}
	return all
}

// The two forms of a key spec in builtin.txt. Either may follow "keyword:".
const (
	rangeFormat   = "range(%d,%d,%d,%d)"   // Start, Last, Step, Limit
	countedFormat = "counted(%d,%d,%d,%d)" // Start, CountAt, First, Step
)

// parseBuiltinLine reads a name, an arity, and any number of flags and key specs.
func parseBuiltinLine(fields []string) (c Command, err error) {
	c.Name = fields[0]
	c.Arity, err = strconv.Atoi(fields[1])
	for _, field := range fields[2:] {
		if flag, isFlag := flagNames[field]; isFlag {
			c.Flags |= flag
			continue
		}
		spec, specErr := parseKeySpec(field)
		c.specs, err = append(c.specs, spec), cmp.Or(err, specErr)
	}
	return c, err
}

func parseKeySpec(text string) (s KeySpec, err error) {
	if keyword, rest, found := strings.Cut(text, ":"); found {
		s.Keyword, text = keyword, rest
	}
	if s.Counted = strings.HasPrefix(text, "counted"); s.Counted {
		_, err = fmt.Sscanf(text, countedFormat, &s.Start, &s.CountAt, &s.First, &s.Step)
	} else {
		_, err = fmt.Sscanf(text, rangeFormat, &s.Start, &s.Last, &s.Step, &s.Limit)
	}
	return s, err
}
