package page

import (
	"compress/gzip"
	"encoding/base64"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/plan/simulate"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func pageOf(after func(string, *ir.Module), set ...string) *Page {
	m := must(nn.MLP(nn.MLPConfig{Batch: 64, Sizes: []int{32, 64, 64, 16}}))
	c, machine := must(config.Load("", config.Options{Ranks: 4, Set: set, DefaultMicroBatch: 64})), must(target.Parse("avx2"))
	if strings.Contains(strings.Join(set, " "), "offload") {
		machine = must(target.Parse("sm_80"))
	}
	layout := must(passes.Run(m, passes.Job{Strategy: c.Strategy(), Target: machine, Loss: passes.CrossEntropy, After: after}))
	layout.Kernels = must(codegen.Generate(m, machine)).Kernels
	return &Page{Program: layout, Final: m, Cluster: simulate.Model{FLOPS: 1e9, MemoryBandwidth: 1e9, NodeRanks: 4, Node: simulate.Link{Bandwidth: 1e9}, Scale: 1}}
}

func TestMemoryFitsTheArenaAndBucketsHoldEveryGradient(t *testing.T) {
	for _, set := range []string{
		"dscc.bucket_cap_mb=0.01", "pipeline.stages=2 gradient_accumulation_steps=3",
		"pipeline={stages:2,schedule:'zero_bubble'} gradient_accumulation_steps=3",
		"zero_optimization={stage:3,stage3_param_persistence_threshold:0} gradient_accumulation_steps=2",
		"zero_optimization={stage:2,offload_optimizer:{device:'cpu'}}",
	} {
		var reduced []string
		for i, s := range must(pageOf(nil, strings.Fields(set)...).stages()) {
			state, peak := 0, 0
			for _, bytes := range s.State {
				state += bytes
			}
			for _, run := range s.Runs {
				for _, in := range s.Routines[run.Routine].Instrs {
					peak = max(peak, state+run.Held+in.Live[activation]+in.Live[gathered]+in.Live[inFlight]+in.Live[temporary])
				}
			}
			if peak > s.Arena || 4*peak < 3*s.Arena || s.Runs[len(s.Runs)-1].Held != 0 {
				t.Errorf("%s: stage %d peaks at %d of %d bytes, or ends with activations held", set, i, peak, s.Arena)
			}
			for _, r := range s.Routines {
				for _, in := range r.Instrs {
					bytes := 0
					for _, m := range in.Members {
						if bytes += m.Bytes; in.Op != collective.AllGather {
							reduced = append(reduced, m.Name)
						}
					}
					if in.Members != nil && bytes != in.Bytes {
						t.Errorf("%s: %v carries %d bytes, and its members have %d", set, in.Op, in.Bytes, bytes)
					}
				}
			}
		}
		if slices.Sort(reduced); strings.Join(reduced, " ") != "0.bias 0.weight 2.bias 2.weight 4.bias 4.weight" {
			t.Errorf("%s: the buckets reduce %q", set, reduced)
		}
	}
}

func TestMarksGiveEachPassBack(t *testing.T) {
	var history History
	var texts [][]string
	pageOf(func(pass string, m *ir.Module) {
		history.Record(pass, m)
		texts = append(texts, linesOf(m.Outline()))
	})
	for i, p := range history.passes {
		if p.Marked == "" {
			if !slices.Equal(texts[i], texts[i-1]) {
				t.Errorf("%s changed the IR, and has no marks", p.Name)
			}
			continue
		}
		var after []string
		marked := must(io.ReadAll(must(gzip.NewReader(base64.NewDecoder(base64.StdEncoding, strings.NewReader(p.Marked))))))
		for line := range strings.SplitSeq(string(marked), "\n") {
			if line[0] != '-' {
				after = append(after, line[1:])
			}
		}
		if !slices.Equal(after, texts[i]) || i > 0 && len(texts[i-1])+p.Added-p.Removed != len(after) {
			t.Errorf("the marks of %s (+%d -%d) do not give its IR", p.Name, p.Added, p.Removed)
		}
		if p.Name == "loss" && p.Removed > 0 {
			t.Errorf("attaching a loss only adds, and %d lines are marked as removed", p.Removed)
		}
	}
}
