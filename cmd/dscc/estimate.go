package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/plan"
)

func addClusterFlags(command *cobra.Command) *plan.Cluster {
	c, flags := new(plan.Cluster), command.Flags()
	flags.Var(rate(&c.FLOPS, "150T", map[string]float64{"flop": 1, "flops": 1}), "flops",
		"for the estimate: operations that a rank sustains in a second, such as 150T")
	flags.Var(bandwidth(&c.Bandwidth), "bandwidth", "for the estimate: what a rank can send to another node in a second, such as 25GB/s or 200Gb/s")
	flags.Var(latency(&c.Latency), "latency", "for the estimate: the time of the smallest message to another node, such as 10us")
	flags.Var(positive(&c.NodeRanks), "node-ranks", "for the estimate: the consecutive ranks that form a node")
	flags.Var(bandwidth(&c.NodeBandwidth), "node-bandwidth", "for the estimate: --bandwidth within a node")
	flags.Var(latency(&c.NodeLatency), "node-latency", "for the estimate: --latency within a node")
	return c
}

func bandwidth(value *float64) parsed {
	return rate(value, "25GB/s or 200Gb/s", map[string]float64{"B": 1, "b": 0.125, "bit": 0.125, "bps": 0.125})
}

func latency(value *float64) parsed {
	return parsed{"TIME", func(text string) error {
		latency, err := time.ParseDuration(text)
		if *value = latency.Seconds(); err != nil || latency <= 0 {
			return errors.New("give a positive time with its unit, such as 10us")
		}
		return nil
	}}
}

const prefixes = "kMGTP"

// rate is a flag that takes a number, with or without a prefix, one of some units, and "/s".
func rate(value *float64, example string, units map[string]float64) parsed {
	return parsed{"RATE", func(text string) error {
		text = strings.TrimSuffix(text, "/s")
		digits := strings.TrimRightFunc(text, func(r rune) bool { return r < '0' || r > '9' })
		n, err := strconv.ParseFloat(digits, 64)
		unit := strings.TrimSpace(text[len(digits):])
		if unit != "" {
			if power := 1 + strings.Index(strings.ToLower(prefixes), strings.ToLower(unit[:1])); power > 0 {
				n, unit = n*math.Pow(1000, float64(power)), unit[1:]
			}
		}
		if unit != "" {
			n *= max(units[unit], units[strings.ToLower(unit)]) // B is a byte, and b a bit
		}
		if *value = n; err != nil || !(1 <= n && n < math.Inf(1)) {
			return fmt.Errorf("give a positive rate, such as %s", example)
		}
		return nil
	}}
}

// assumptions gives a cluster as the flags that describe it.
func assumptions(c plan.Cluster) string {
	duration := func(seconds float64) time.Duration { return time.Duration(math.Round(seconds * 1e9)) }
	text := fmt.Sprintf("at --flops %s, --bandwidth %sB/s and --latency %v for each rank", withPrefix(c.FLOPS), withPrefix(c.Bandwidth), duration(c.Latency))
	if c.NodeRanks > 1 {
		text += fmt.Sprintf(",\nwith --node-ranks %d, --node-bandwidth %sB/s and --node-latency %v", c.NodeRanks, withPrefix(c.NodeBandwidth), duration(c.NodeLatency))
	}
	return text
}

func writeEstimate(out io.Writer, e *plan.Estimate) error {
	fmt.Fprintf(out, "\nEstimate, not a measurement: %s\n", assumptions(e.Assumed))
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(w, "ranks\tstep\twaiting\tsamples/s\tefficiency\t")
	for _, t := range append([]plan.StepTime{e.StepTime}, e.Scaling...) {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%.0f%%\t\n",
			grouped(t.Ranks), seconds(t.Seconds), seconds(t.Seconds-t.ComputeSeconds), withPrefix(t.SamplesPerSecond), 100*t.Efficiency())
	}
	return w.Flush()
}

// withPrefix writes three digits of a rate.
func withPrefix(x float64) string {
	prefix := ""
	for i := 0; x >= 999.5 && i < len(prefixes); i++ {
		x, prefix = x/1000, prefixes[i:i+1]
	}
	return fmt.Sprintf("%.3g%s", x, prefix)
}

func seconds(s float64) string {
	if s < 0.9995 {
		return fmt.Sprintf("%.3g ms", math.Round(s*1e6)/1e3)
	}
	return fmt.Sprintf("%.2f s", s)
}
