package commands

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Table is a set of commands. It is immutable, so goroutines may share it.
type Table struct {
	topLevel *nameIndex
	byName   map[string]*Command
	// omitsEmptyArgList is set for a server, such as Redis 8, that omits "with args beginning with" from the error for
	// an unknown command without arguments.
	omitsEmptyArgList bool
}

// newTable indexes and classifies the reported commands, which need only Name (in the server's case), Arity, Flags and
// specs.
func newTable(reported []Command) *Table {
	t := &Table{byName: make(map[string]*Command, len(reported))}
	byContainer := map[string]map[string]*Command{} // by container, "" for the top level
	for _, c := range reported {
		c.reportedName, c.Name = c.Name, strings.ToLower(c.Name)
		t.byName[c.Name] = &c
		container, name, isSubcommand := strings.Cut(c.Name, "|")
		if !isSubcommand {
			container, name = "", c.Name
		}
		if byContainer[container] == nil {
			byContainer[container] = map[string]*Command{}
		}
		byContainer[container][name] = &c
	}
	t.topLevel = newNameIndex(byContainer[""])
	for _, c := range t.All() {
		if subcommands := byContainer[c.Name]; subcommands != nil {
			c.subcommands = newNameIndex(subcommands)
		}
		c.ID = getOrAssignID(c.Name)
		if c.finder = finders[c.Name]; c.finder != BySpecs {
			c.Flags &^= PartialKeys
		}
		applyCorrection(c)
		if t.isSingleShardBuild(c) {
			c.Flags |= SingleShard
		}
		c.singleKey = findSingleKey(c)
		c.Class, c.Reason = classifyCommand(c)
		c.Notification = notifications[c.Name]
	}
	return t
}

// Lookup returns the command or subcommand that args calls, in any case, or nil. It does not check the arity, and
// allocates nothing.
func (t *Table) Lookup(args [][]byte) *Command {
	if len(args) == 0 {
		return nil
	}
	c := t.topLevel.findCommand(args[0])
	if c != nil && c.subcommands != nil && len(args) > 1 {
		return c.subcommands.findCommand(args[1])
	}
	return c
}

// LookupName returns the command with exactly that Name, or nil.
func (t *Table) LookupName(name string) *Command { return t.byName[name] }

// All returns the commands and subcommands, sorted by name. A bare container such as SCRIPT is among them, as Refused;
// no call of it has a valid arity.
func (t *Table) All() []*Command {
	return slices.SortedFunc(maps.Values(t.byName), func(a, b *Command) int { return strings.Compare(a.Name, b.Name) })
}

// maxQuotedBytes is how much of a name, and of the arguments, servers quote in an error.
const maxQuotedBytes = 128

// FormatCallError returns the text of a server's error reply to a call of an unknown command or with the wrong arity, and ""
// for any other. args must not be empty. The text holds no line break.
func (t *Table) FormatCallError(args [][]byte) string {
	if c := t.Lookup(args); c != nil {
		if c.AcceptsCount(len(args)) {
			return ""
		}
		prefix := "ERR"
		if c.Name == "exec" {
			// A rejected EXEC ends the transaction, and says so even outside one.
			prefix = "EXECABORT Transaction discarded because of:"
		}
		return fmt.Sprintf("%s wrong number of arguments for '%s' command", prefix, c.reportedName)
	}
	if container := t.topLevel.findCommand(args[0]); container != nil {
		return fmt.Sprintf("ERR unknown subcommand %s. Try %s HELP.",
			quoteArgument(args[1], maxQuotedBytes), strings.ToUpper(container.Name))
	}
	message := "ERR unknown command " + quoteArgument(args[0], maxQuotedBytes)
	if t.omitsEmptyArgList && len(args) == 1 {
		return message
	}
	var quotedArgs strings.Builder
	for _, arg := range args[1:] {
		if quotedArgs.Len() >= maxQuotedBytes {
			break
		}
		quotedArgs.WriteString(quoteArgument(arg, maxQuotedBytes-quotedArgs.Len()) + " ")
	}
	return message + ", with args beginning with: " + quotedArgs.String()
}

var lineBreaks = strings.NewReplacer("\r", " ", "\n", " ")

// quoteArgument quotes text as servers do in errors: up to limit bytes or a NUL, on one line.
func quoteArgument(text []byte, limit int) string {
	text, _, _ = bytes.Cut(text[:min(len(text), limit)], []byte{0})
	return "'" + lineBreaks.Replace(string(text)) + "'"
}
