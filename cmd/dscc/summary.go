package main

import (
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/dscc-dev/dscc/internal/train"
	"github.com/dscc-dev/dscc/runtime"
)

// This file puts losses, their metrics and the outcome of a run into words.

// describeMetrics gives each that the model has, such as "accuracy 91.20%".
func describeMetrics(m runtime.Metrics) (words []string) {
	if m.Graded > 0 {
		words = append(words, fmt.Sprintf("accuracy %.2f%%", 100*m.Accuracy))
	}
	if m.Perplexity >= 1e6 {
		words = append(words, fmt.Sprintf("perplexity %.3g", m.Perplexity))
	} else if m.Perplexity > 0 {
		words = append(words, fmt.Sprintf("perplexity %.2f", m.Perplexity))
	}
	return words
}

func describeEvaluation(e train.Evaluation) string {
	text := fmt.Sprintf("loss %.4f", e.Loss)
	if metrics := describeMetrics(e.Metrics); metrics != nil {
		text += " (" + strings.Join(metrics, ", ") + ")"
	}
	return text + " on " + count(e.Samples, "sample", "samples")
}

func when(s train.Score) string {
	if s.Step == 0 {
		return "before training"
	}
	return fmt.Sprint("step ", s.Step)
}

// tabulateLosses has a line for each point of a run that its summary has a loss for.
func tabulateLosses(s *train.Summary) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	row := func(e train.Evaluation, format string, args ...any) {
		cells := append([]string{fmt.Sprintf(format, args...), fmt.Sprintf("loss %.4f", e.Loss)}, describeMetrics(e.Metrics)...)
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	if c := s.Course; c.Window > 0 && c.Steps > 1 {
		steps := strings.TrimPrefix(count(c.Window, "step", "steps"), "1 ")
		row(c.Start, "training, first %s", steps)
		row(c.End, "training, last %s", steps)
	}
	if h := s.HeldOut; h != nil {
		if h.Before != nil {
			row(h.Before.Evaluation, "held out, %s", when(*h.Before))
		}
		if h.Best != nil {
			row(h.Best.Evaluation, "held out, best (%s)", when(*h.Best))
		}
		if h.Last != nil {
			row(h.Last.Evaluation, "held out, last (%s)", when(*h.Last))
		}
	}
	_ = table.Flush() // a builder takes everything
	return text.String()
}

// describeOutcome is one line that says how far a run went, and where its weights are.
func describeOutcome(s *train.Summary) string {
	c, h := s.Course, s.HeldOut
	clauses := []string{fmt.Sprintf("trained no further: the checkpoint is already at step %d", s.Steps)}
	add := func(format string, args ...any) { clauses = append(clauses, fmt.Sprintf(format, args...)) }
	if c.Steps > 0 {
		items, unit := c.Samples, "samples"
		if c.Tokens > 0 {
			items, unit = c.Tokens, "tokens"
		}
		clauses[0] = fmt.Sprintf("trained %s in %.1f s (%s %s/s)", count(c.Steps, "step", "steps"), c.Duration.Seconds(), describeRate(float64(items)/c.Duration.Seconds()), unit)
		if c.Window > 0 {
			clauses[0] += fmt.Sprintf(", to a loss of %.4f", c.End.Loss)
		}
		if c.Steps < s.Steps {
			clauses[0] += fmt.Sprintf(" at step %d", s.Steps)
		}
	}
	if s.Skipped > 0 {
		add("%d skipped", s.Skipped)
	}
	if h != nil && h.EndedEarly {
		add("stopped early, as the held-out loss no longer fell")
	}
	if s.Checkpoint != "" && c.Steps > 0 {
		add("the checkpoint is %s", s.Checkpoint)
	}
	if h != nil && h.Checkpoint != "" {
		add("the best checkpoint is %s", h.Checkpoint)
	}
	switch {
	case s.Saved == "":
	case s.WeightsStep != s.Steps:
		add("the best weights, those of step %d, are in %s", s.WeightsStep, s.Saved)
	case h != nil && h.Best != nil && h.Last != nil && h.Last.Step != h.Best.Step:
		add("the last weights are in %s (--patience would save the best)", s.Saved)
	default:
		add("the weights are in %s", s.Saved)
	}
	return strings.Join(clauses, "; ")
}

func describeRate(perSecond float64) string {
	if perSecond >= 100 {
		return fmt.Sprintf("%.0f", perSecond)
	}
	return fmt.Sprintf("%.3g", perSecond)
}
