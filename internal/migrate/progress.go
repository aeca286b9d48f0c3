package migrate

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

	"github.com/slotwise/slotwise/internal/printable"
)

// lineInterval is the time between progress lines when the output is not a terminal.
const lineInterval = 5 * time.Second

// progress reports the progress of a pass: as a bar on a terminal, and otherwise as lines.
type progress struct {
	out                  io.Writer
	title                string
	count, total         int64
	startedAt, printedAt time.Time

	container *mpb.Progress
	bar       *mpb.Bar
}

func newProgress(out io.Writer, title string, total int64) *progress {
	p := &progress{out: out, title: title, total: total, startedAt: time.Now(), printedAt: time.Now()}
	if escaped, ok := out.(printable.Writer); ok {
		out = escaped.Output // a bar consists of escape sequences
	}
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		p.container = mpb.New(mpb.WithOutput(out))
		p.bar = p.container.AddBar(total+1, // never complete before stopBar, since the source may grow
			mpb.PrependDecorators(decor.Name(title+" ")),
			mpb.AppendDecorators(decor.Any(func(s decor.Statistics) string { return p.formatStatus(s.Current) })))
	}
	return p
}

// formatStatus describes the rate and the remaining time after count keys.
func (p *progress) formatStatus(count int64) string {
	rate := float64(count) / time.Since(p.startedAt).Seconds()
	text := fmt.Sprintf("%d of %d keys, %.0f keys/s", count, max(count, p.total), rate)
	if count == 0 {
		return text
	}
	return fmt.Sprintf("%s, %s left", text, time.Duration(float64(max(p.total-count, 0))/rate)*time.Second)
}

func (p *progress) addKeys(keyCount int) {
	p.count += int64(keyCount)
	if p.bar != nil {
		p.bar.SetCurrent(min(p.count, p.total))
	} else if time.Since(p.printedAt) >= lineInterval {
		p.printedAt = time.Now()
		fmt.Fprintf(p.out, "%s: %s\n", p.title, p.formatStatus(p.count))
	}
}

func (p *progress) stopBar() {
	if p.bar != nil {
		p.bar.Abort(true)
		p.container.Wait()
	}
}
