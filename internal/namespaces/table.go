package namespaces

import (
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
)

// FormatTable returns a blank line and a row for each database of reports, or "" if there are none.
func FormatTable(reports []Report) string {
	if len(reports) == 0 {
		return ""
	}
	var text strings.Builder
	rows := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(rows, "\nNAMESPACE\tDATABASE\tSHARD\tSLOT\tKEYS")
	var note string
	for _, report := range reports {
		if report.Keys == nil {
			note = "Some databases were not counted: the control user lacks the rules for namespaces, a slot is migrating, or a node is slow.\n"
		}
		for _, database := range report.Databases {
			keyCount := "?"
			if database.Keys != nil {
				keyCount = strconv.FormatInt(*database.Keys, 10)
			}
			fmt.Fprintf(rows, "%s\t%d\t%d\t%d\t%s\n", report.Name, database.Database, database.Shard, database.Slot, keyCount)
		}
	}
	rows.Flush()
	return text.String() + note
}
