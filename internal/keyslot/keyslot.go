// Package keyslot implements "slotwise slot", which prints the hash slots of keys.
package keyslot

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/slotwise/slotwise/slots"
)

// ErrCrossSlot is returned when the given keys are in different slots.
var ErrCrossSlot = errors.New("the keys are in different slots, so they cannot share a script")

// WriteDatabaseReport writes the slot and quoted hash tag of each of keys to out. With a keyMapping or a database above 0, which
// is a namespace's or an emulated one, it uses and also writes the stored names. It returns ErrCrossSlot, with a suggested fix,
// if the slots differ.
func WriteDatabaseReport(out io.Writer, keys []string, keyMapping *slots.Naming, database int) error {
	if database < 0 || database > slots.MaxDatabase && keyMapping.Namespace() == "" {
		return fmt.Errorf("database %d is out of range: an emulated database is from 1 to %d", database, slots.MaxDatabase)
	}
	if database > 0 {
		keyMapping = keyMapping.WithEmulatedDatabases()
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprint(table, "SLOT\tTAG\tKEY")
	if keyMapping != nil {
		fmt.Fprint(table, "\tSTORED AS")
	}
	seen, anyRenamed := map[slots.Slot]bool{}, false
	for _, key := range keys {
		prefix, err := keyMapping.AppendPrefix(nil, []byte(key), database)
		if err != nil {
			return err
		}
		stored := slices.Concat(prefix, []byte(key))
		base, _ := slots.CutDatabasePrefix(stored)
		anyRenamed = anyRenamed || len(base) > len(key)
		slot, quotedTag := slots.Of(stored), "-"
		if tag, ok := slots.Tag(base); ok {
			quotedTag = fmt.Sprintf("%q", tag)
		}
		seen[slot] = true
		fmt.Fprintf(table, "\n%d\t%s\t%q", slot, quotedTag, key)
		if keyMapping != nil {
			fmt.Fprintf(table, "\t%q", stored)
		}
	}
	fmt.Fprintln(table)
	_ = table.Flush() // a strings.Builder cannot fail
	if len(keys) > 1 && len(seen) == 1 {
		text.WriteString("The keys are in one slot, so they can share a script.\n")
	}
	if _, err := io.WriteString(out, text.String()); err != nil {
		return err
	}
	if len(seen) > 1 {
		return fmt.Errorf("%w; %s", ErrCrossSlot, suggestFix(keys, anyRenamed))
	}
	return nil
}

// suggestFix describes how to put keys in one slot. anyRenamed is true if a current rule matches one of them.
func suggestFix(keys []string, anyRenamed bool) string {
	const manualFix = "give them the same hash tag, as in {order:1}:items and {order:1}:total"
	names := make([][]byte, len(keys))
	for i, key := range keys {
		names[i] = []byte(key)
	}
	rule := slots.SuggestRule(names)
	if rule == "" {
		return "use --namespace, or " + manualFix
	}
	flag := "--key-rule '" + strings.ReplaceAll(rule, "'", `'\''`) + "'"
	if anyRenamed {
		flag += " in place of the rules that match them"
	}
	return "use " + flag + ", or " + manualFix
}
