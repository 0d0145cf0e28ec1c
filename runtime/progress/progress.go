// Package progress shows people how training is going: a bar on a terminal, and plain lines elsewhere.
package progress

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/dscc-dev/dscc/internal/show"
)

const (
	milestones     = 10 // lines that a run leaves behind, at even distances
	redrawInterval = 100 * time.Millisecond
	quietInterval  = 30 * time.Second // the longest silence where there is no bar
	smoothing      = 0.9              // the share of the past that each step keeps in the rate
	eraseLine      = "\r\x1b[K"
)

// Display writes progress and messages to one stream. It is safe for concurrent use.
//
// It draws its own bar because schollz/progressbar lets a long status wrap in a narrow terminal, where it cannot be
// erased, and vbauerster/mpb holds a message back until its goroutine next redraws, so an exit or a crash loses it.
type Display struct {
	out   io.Writer
	width func() int // in columns; nil unless out is a terminal

	mu     sync.Mutex
	total  int
	unit   string
	bar    string // what the last line shows, if a bar
	shown  time.Time
	recent struct{ steps, items, seconds float64 } // decaying sums
}

// New returns a display on out, which is usually standard error.
func New(out io.Writer) *Display {
	d := &Display{out: out}
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb" {
		d.width = func() int {
			if columns, _, err := term.GetSize(int(file.Fd())); err == nil && columns > 0 {
				return columns
			}
			return 80
		}
	}
	return d
}

// Start announces the number of steps, and what they get through, such as "tokens".
func (d *Display) Start(steps int, unit string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.total, d.unit = max(steps, 1), unit
}

// Step records that a step, counted from 1, has ended. Any metrics, such as "accuracy 91.20%", are shown beside its loss.
func (d *Display) Step(step int, loss float64, items int, took time.Duration, metrics ...string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	r := &d.recent
	if step == 2 { // the first step pays for cold caches
		r.steps, r.items, r.seconds = 0, 0, 0
	}
	r.steps, r.items, r.seconds = r.steps*smoothing+1, r.items*smoothing+float64(items), r.seconds*smoothing+took.Seconds()

	silence, stride := time.Since(d.shown), (d.total-1)/milestones+1
	switch milestone := step == 1 || step == d.total || step%stride == 0; {
	case milestone, d.width == nil && silence >= quietInterval:
		d.print(d.status(step, loss, metrics))
	case d.width == nil || silence < redrawInterval:
		return
	}
	d.shown = time.Now()
	if d.width != nil {
		d.draw(d.withBar(step, d.status(step, loss, metrics)))
	}
}

func (d *Display) status(step int, loss float64, metrics []string) string {
	r := &d.recent
	text := fmt.Sprintf("step %*d/%d  loss %.4f", len(strconv.Itoa(d.total)), step, d.total, loss)
	for _, metric := range metrics {
		text += "  " + metric
	}
	text += fmt.Sprintf("  %s %s/s", rate(r.items/r.seconds), d.unit)
	if step < d.total {
		text += "  " + clock(float64(d.total-step)*r.seconds/r.steps) + " left"
	}
	return text
}

// withBar fills the line but for its last column: a line that wraps could not be erased.
func (d *Display) withBar(step int, status string) string {
	const longest, shortest = 40, 5
	columns := d.width() - 1
	cells := min(columns-len(status)-2, longest)
	if cells < shortest {
		return status[:min(len(status), columns)]
	}
	done := int(float64(cells) * float64(step) / float64(d.total))
	return status + "  " + strings.Repeat("█", done) + strings.Repeat("░", max(cells-done, 0))
}

func (d *Display) draw(bar string) {
	if bar != "" || d.bar != "" {
		fmt.Fprint(d.out, eraseLine+bar)
	}
	d.bar = bar
}

// Print writes a message, above the bar if there is one. Control characters in it are spelt out.
func (d *Display) Print(message string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.print(show.Printable(message))
}

func (d *Display) print(line string) {
	bar := d.bar
	d.draw("")
	fmt.Fprintln(d.out, line)
	d.draw(bar)
}

// Finish removes the bar.
func (d *Display) Finish() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.draw("")
}
