package check

import (
	"bufio"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/slotwise/slotwise/internal/check/monitor"
	"github.com/slotwise/slotwise/internal/check/traffic"
	"github.com/slotwise/slotwise/internal/commands"
)

// formatMonitorOutput formats count repetitions of lines as MONITOR output. Each line is a client and its command, in
// which @ is replaced by the index of the repetition.
func formatMonitorOutput(count int, lines []string) string {
	var round, text strings.Builder
	for _, line := range lines {
		client, command, _ := strings.Cut(line, " ")
		fmt.Fprintf(&round, "+1700000000.123456 [0 %s] \"%s\"\r\n", client, strings.ReplaceAll(command, " ", `" "`))
	}
	for n := range count {
		text.WriteString(strings.ReplaceAll(round.String(), "@", fmt.Sprintf("%012d", n)))
	}
	return text.String() + "+OK\r\n"
}

// BenchmarkTraffic measures the processing of MONITOR output, from parsing to the proposal.
func BenchmarkTraffic(b *testing.B) {
	const client = "127.0.0.1:50000 "
	for name, lines := range map[string][]string{
		"GET":          {client + "get user:@"},
		"SET of 1 KiB": {client + "set user:@ " + strings.Repeat("x", 1024)},
		"pairs":        {client + "sinter stock:@ sold:@"},
		"scripts": {
			client + "evalsha " + strings.Repeat("5a", 20) + " 2 shop:@:a shop:@:b",
			"lua get shop:@:a", "lua get shop:@:b", "lua get shop:@:a:log",
		},
		"bodies":       {client + "eval return(@) 2 q:mail:wait q:mail:@"},
		"transactions": {client + "multi", client + "incr a.b-@/x", client + "incr a.b-@/y", client + "exec"},
	} {
		for _, count := range []int{20_000, 200_000} {
			b.Run(fmt.Sprintf("%s/%d", name, count), func(b *testing.B) {
				text, table := formatMonitorOutput(count, lines), commands.Builtin()
				b.ReportAllocs()
				for b.Loop() {
					observer, reader := traffic.NewObserver(table), monitor.NewReader(bufio.NewReader(strings.NewReader(text)))
					line, err := reader.Next()
					for ; err == nil; line, err = reader.Next() {
						observer.ObserveLine(line)
					}
					require.ErrorIs(b, err, io.EOF)
					report := (&observation{table: table, record: observer.Finish()}).buildReport(nil, &Options{Shards: 3})
					require.Len(b, report.Shards, 3)
				}
			})
		}
	}
}
