//go:build linux

package main

import (
	"bytes"
	"fmt"
	"html"
	"os"
	"slices"
)

// The chart's layout, in pixels.
const (
	chartWidth = 820
	barsLeft   = 330.0
	barsWidth  = 420.0
	barsTop    = 66
	rowHeight  = 26
)

// writeChart writes an SVG to path with a bar for each row that the peer could run. The chart has an opaque background,
// so that it is legible on light and dark pages.
func writeChart(path string, rows []workloadRow, peer string) error {
	rows = slices.DeleteFunc(slices.Clone(rows), func(r workloadRow) bool { return !r.hasPeer() })
	if len(rows) == 0 {
		return fmt.Errorf("no chart: %s ran no workload", peer)
	}
	maxRatio := 1.0
	for _, r := range rows {
		maxRatio = max(maxRatio, r.ratioToPeer(getProxyEfficiency))
	}
	unit, bottom := barsWidth/maxRatio, barsTop+len(rows)*rowHeight
	peer = html.EscapeString(peer)
	title := fmt.Sprintf("Slotwise's requests per proxy CPU-second over %s's", peer)

	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" role="img" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" `+
		`font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328">`+"\n", chartWidth, bottom+16)
	fmt.Fprintf(&svg, `<title>%s</title>`+"\n", title)
	fmt.Fprintf(&svg, `<rect width="100%%" height="100%%" rx="8" fill="#f6f8fa"/>`+"\n")
	fmt.Fprintf(&svg, `<text x="%d" y="28" text-anchor="middle" font-size="16" font-weight="bold">%s</text>`+"\n", chartWidth/2, title)
	fmt.Fprintf(&svg, `<text x="%.1f" y="%d" text-anchor="middle" fill="#59636e">%s = 1x</text>`+"\n", barsLeft+unit, barsTop-10, peer)
	for i, r := range rows {
		ratio, top, colour := r.ratioToPeer(getProxyEfficiency), barsTop+i*rowHeight, "#4a90e2"
		if ratio < 1 {
			colour = "#e08a1e"
		}
		fmt.Fprintf(&svg, `<text x="%.1f" y="%d" text-anchor="end">%s</text>`+"\n", barsLeft-10, top+17, html.EscapeString(r.workload))
		fmt.Fprintf(&svg, `<rect x="%.1f" y="%d" width="%.1f" height="18" rx="2" fill="%s"/>`+"\n", barsLeft, top+4, ratio*unit, colour)
		// The label of a bar below 1x goes to the right of the 1x line, so that the two do not overlap.
		fmt.Fprintf(&svg, `<text x="%.1f" y="%d" font-weight="bold">%.2fx</text>`+"\n", barsLeft+max(1, ratio)*unit+6, top+17, ratio)
	}
	fmt.Fprintf(&svg, `<path d="M%.1f %dV%d" stroke="#1f2328" stroke-dasharray="4 3"/>`+"\n", barsLeft+unit, barsTop-4, bottom+4)
	fmt.Fprintf(&svg, `</svg>`+"\n")
	return os.WriteFile(path, svg.Bytes(), 0o644)
}
