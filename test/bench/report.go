//go:build linux

package main

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

const emptyCell = "-"

// metric extracts one number from a sample.
type metric func(sample) float64

func getThroughput(s sample) float64      { return s.throughput }
func getP50(s sample) float64             { return s.p50 }
func getP99(s sample) float64             { return s.p99 }
func getProxyCPU(s sample) float64        { return s.proxyCPU }
func getServerCPU(s sample) float64       { return s.serverCPU }
func getMemory(s sample) float64          { return s.anonymousMebibytes }
func getProxyEfficiency(s sample) float64 { return 1e6 / s.proxyCPU }
func getTotalEfficiency(s sample) float64 { return 1e6 / (s.proxyCPU + s.serverCPU) }

// listValues returns the metric of each sample.
func (r *targetResult) listValues(getValue metric) (values []float64) {
	for _, s := range r.samples {
		values = append(values, getValue(s))
	}
	return values
}

func (r *targetResult) computeMedian(getValue metric) float64 {
	return computeQuantile(r.listValues(getValue), 0.5)
}

func (r workloadRow) hasPeer() bool { return r.peer != nil && len(r.peer.samples) > 0 }

// ratioToPeer returns the median of the rounds' ratios. The two samples of a round have the same command, and are
// taken at nearly the same time.
func (r workloadRow) ratioToPeer(getValue metric) float64 {
	ratios := r.slotwise.listValues(getValue)
	for round, peerValue := range r.peer.listValues(getValue) {
		ratios[round] /= peerValue
	}
	return computeQuantile(ratios, 0.5)
}

func printResults(out io.Writer, rows []workloadRow) {
	printHeader(out, []string{"Workload", "Target"}, "Requests/s", "p50 ms", "p99 ms", "Server CPU µs/request",
		"Proxy CPU µs/request", "Requests per proxy CPU-second", "Anonymous RSS (RssAnon) MiB")
	printer := message.NewPrinter(language.English)
	for _, r := range rows {
		label := r.workload
		for _, result := range []*targetResult{r.slotwise, r.baseline, r.peer, r.direct} {
			if result == nil {
				continue
			}
			formatMedian := func(format string, getValue metric) string {
				return printer.Sprintf(format, result.computeMedian(getValue))
			}
			cells := []string{label, result.name}
			if len(result.samples) > 0 {
				cells = append(cells, formatMedian("%.0f", getThroughput), formatMedian("%.3f", getP50),
					formatMedian("%.3f", getP99), formatMedian("%.2f", getServerCPU))
			}
			if len(result.pids) > 0 {
				cells = append(cells, formatMedian("%.2f", getProxyCPU), formatMedian("%.0f", getProxyEfficiency),
					printer.Sprintf("%.1f", slices.Max(result.listValues(getMemory))))
			}
			printRow(out, 9, cells)
			label = ""
		}
	}
}

func printRatios(out io.Writer, rows []workloadRow, peer string) {
	fmt.Fprintf(out, "\nSlotwise over %s. Higher is better, except for latency.\n", peer)
	printHeader(out, []string{"Workload"}, "Requests per proxy CPU-second", "Counting the servers' CPU", "Requests/s", "p50", "p99")
	metrics := []metric{getProxyEfficiency, getTotalEfficiency, getThroughput, getP50, getP99}
	for _, r := range rows {
		cells := []string{r.workload}
		if r.hasPeer() {
			for _, getValue := range metrics {
				cells = append(cells, fmt.Sprintf("%.2fx", r.ratioToPeer(getValue)))
			}
		}
		printRow(out, 1+len(metrics), cells)
	}
}

func printHeader(out io.Writer, labels []string, numbers ...string) {
	fmt.Fprintf(out, "\n| %s | %s |\n", strings.Join(labels, " | "), strings.Join(numbers, " | "))
	fmt.Fprintf(out, "|%s%s\n", strings.Repeat("---|", len(labels)), strings.Repeat("--:|", len(numbers)))
}

// printRow prints a Markdown table row, and pads cells to the number of columns with emptyCell.
func printRow(out io.Writer, columns int, cells []string) {
	fmt.Fprintf(out, "| %s |%s\n", strings.Join(cells, " | "), strings.Repeat(" "+emptyCell+" |", columns-len(cells)))
}

// printLatencyTable prints the median times of the targets that s enables, and their ratios to the direct time.
func printLatencyTable(out io.Writer, rows []workloadRow, s settings) {
	var headings []string
	proxyNames := []string{"Slotwise"}
	if s.Peer != "" {
		proxyNames = append(proxyNames, s.PeerName)
	}
	if s.Direct {
		headings = append(headings, "Direct ms")
	}
	for _, name := range proxyNames {
		headings = append(headings, name+" ms")
		if s.Direct {
			headings = append(headings, name+"'s time over a direct connection")
		}
	}
	printHeader(out, []string{"Pipeline"}, headings...)
	for _, r := range rows {
		cells := []string{r.workload}
		if s.Direct {
			cells = append(cells, fmt.Sprintf("%.2f", r.direct.computeMedian(getP50)))
		}
		for _, result := range []*targetResult{r.slotwise, r.peer}[:len(proxyNames)] {
			if len(result.samples) == 0 {
				break
			}
			median := result.computeMedian(getP50)
			cells = append(cells, fmt.Sprintf("%.2f", median))
			if s.Direct {
				cells = append(cells, fmt.Sprintf("%.2fx", median/r.direct.computeMedian(getP50)))
			}
		}
		printRow(out, 1+len(headings), cells)
	}
}
