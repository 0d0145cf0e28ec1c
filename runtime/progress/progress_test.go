package progress

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"
)

func play(d *Display, steps int, each time.Duration) {
	d.Start(steps, "tokens")
	for step := 1; step <= steps; step++ {
		time.Sleep(each)
		d.Step(step, 1/float64(step), 5000, each)
		if step == 15 {
			d.Print("a notice")
		}
	}
	d.Finish()
}

func TestPlainLinesOffATerminal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		play(New(&out), 400, 250*time.Millisecond)
		lines := strings.Split(out.String(), "\n")
		if len(lines) != 13 || lines[1] != "a notice" ||
			lines[2] != "step  40/400  loss 0.0250  20.0k tokens/s  1:30 left" ||
			lines[11] != "step 400/400  loss 0.0025  20.0k tokens/s" {
			t.Errorf("got:\n%s", out.String())
		}
	})
}

func TestBarFitsTheTerminalAndIsErased(t *testing.T) {
	for _, columns := range []int{20, 70, 200} {
		synctest.Test(t, func(t *testing.T) {
			var out strings.Builder
			play(&Display{out: &out, width: func() int { return columns }}, 40, time.Second)
			for frame := range strings.SplitSeq(out.String(), eraseLine) {
				if bar := frame[strings.LastIndex(frame, "\n")+1:]; utf8.RuneCountInString(bar) >= columns {
					t.Errorf("%q wraps at %d columns", bar, columns)
				}
			}
			text := out.String()
			if !strings.Contains(text, eraseLine+"a notice\n") || !strings.HasSuffix(text, eraseLine) || strings.Contains(text, "█░") != (columns > 20) {
				t.Errorf("at %d columns, got %q", columns, text)
			}
		})
	}
}

func TestFormats(t *testing.T) {
	for _, c := range [][2]string{
		{clock(59.6), "1:00"}, {clock(3725), "1:02:05"}, {clock(1e6), "12 days"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}
