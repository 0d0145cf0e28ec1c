package acceptance

// Where a pipeline is cut, and what its plan says. Nothing here runs.

import (
	"fmt"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// stack is linear layers between some widths.
func stack(widths ...int) job {
	return job{Job: dscc.Job{Loss: passes.MSE}, define: func(b *nn.Builder, batch int) {
		x := b.Input("x", ir.F32, batch, widths[0])
		for i, width := range widths[1:] {
			x = b.Op(ir.OpTanh, b.Linear(fmt.Sprint("layers.", i), x, width, nn.NoBias()))
		}
		b.Output("y", x)
	}}
}

// lookup has most of its parameters in the layer that does the least work.
var lookup = job{Job: dscc.Job{Loss: passes.MSE}, define: func(b *nn.Builder, batch int) {
	x := b.Embedding("embed", b.Input("tokens", ir.I64, batch), 1000, 64)
	x = b.Linear("b", b.Linear("a", b.LayerNorm("linear_norm", x), 64), 64)
	b.Output("y", b.Linear("d", b.Linear("c", x, 64), 64))
}}

func cutsOf(p *dscc.Program) string {
	var stages []string
	for _, stage := range must(p.Plan()).Stages {
		stages = append(stages, strings.Join(stage.Modules, " "))
	}
	return strings.NewReplacer("layers.", "", "transformer.", "").Replace(strings.Join(stages, " | "))
}

func TestPartitions(t *testing.T) {
	t.Parallel()
	uneven := stack(8, 8, 2, 2, 2, 2) // 64, 16, 4, 4 and 4 elements
	for _, c := range []struct {
		job
		partition, want string
	}{
		{uneven.inStages(2), "uniform", "0 1 2 | 3 4"},
		{uneven.inStages(3), "uniform", "0 1 | 2 3 | 4"},
		{uneven.inStages(5), "uniform", "0 | 1 | 2 | 3 | 4"},
		{uneven.inStages(2), "parameters", "0 | 1 2 3 4"},
		{uneven.inStages(3), "parameters", "0 | 1 | 2 3 4"},
		{stack(2, 2, 2, 2).inStages(2), "parameters", "0 1 | 2"}, // a tie goes to the later cut
		{uneven.inStages(2), "type:[34]$", "0 1 2 3 | 4"},        // no class matches, so paths do
		{lookup.inStages(2), "parameters", "embed | linear_norm a b c d"},
		{lookup.inStages(2), "type:LINEAR", "embed linear_norm a b | c d"},
		{lookup.inStages(3), "type:linear", "embed linear_norm a b | c | d"},
		{lookup.inStages(2), "type:embed|norm", "embed | linear_norm a b c d"},
		// A linear layer costs 64·64 + 16·64, the embedding nothing, and the norm and the loss about as much as one.
		{lookup.inStages(2), "cost", "embed linear_norm a b | c d"},
	} {
		wantSame(t, fmt.Sprintf("%s with %q", c.partition, c.Set), cutsOf(c.with("pipeline.partition="+c.partition).compile(t)), c.want)
	}
}

func TestAPatternThatLeavesAStageNoMatchIsNoted(t *testing.T) {
	t.Parallel()
	for pattern, want := range map[string]bool{"embed": true, "embed|norm": false} {
		j, notes := lookup.inStages(2).with("pipeline.partition=type:"+pattern), ""
		j.Warn = func(note string) { notes += note }
		j.compile(t)
		wantSame(t, fmt.Sprintf("a note on type:%s among %q", pattern, notes), strings.Contains(notes, `only "embed", too few to balance 2 stages`), want)
	}
}

func TestBlocksOpenOnlyForMoreStagesThanLayers(t *testing.T) {
	t.Parallel()
	one := nn.GPTConfig{Batch: 1, Context: 4, Vocab: 5, Width: 8, Heads: 2, Layers: 1}
	for stages, want := range map[int]string{
		4: "wte | h.0 | ln_f | lm_head",
		5: "wte h.0.ln_1 | h.0.attn h.0.ln_2 | h.0.mlp | ln_f | lm_head",
	} {
		wantSame(t, "the cuts", cutsOf(compileGPT(t, one, stages, fmt.Sprint("pipeline.partition=uniform pipeline.stages=", stages))), want)
	}
}

func TestLiveActivationsAreBoundedByTheStages(t *testing.T) {
	t.Parallel()
	stages := func(accumulation int) (slots, bytes []int) {
		for _, stage := range must(stack(8, 8, 8, 8, 8).on(1, accumulation, 64).inStages(4).compile(t).Plan()).Stages {
			slots, bytes = append(slots, stage.Slots), append(bytes, stage.PeakBytes)
		}
		return slots, bytes
	}
	fewSlots, few := stages(2)
	_, enough := stages(4)
	manySlots, many := stages(1000)
	wantSame(t, "live micro-batches, of 2 and of 1000", [][]int{fewSlots, manySlots}, [][]int{{2, 2, 2, 1}, {4, 3, 2, 1}})
	wantSame(t, "the memory for 1000 micro-batches beside 4", many, enough)
	if few[0] >= enough[0] {
		t.Errorf("the first stage needs %d bytes for 2 micro-batches, and %d for 4", few[0], enough[0])
	}
}

func TestTheBubbleOfEqualStages(t *testing.T) {
	t.Parallel()
	const stages, accumulation, wide = 4, 5, 512
	plan := must(stack(wide, wide, wide, wide, wide).on(1, accumulation, wide).inStages(stages).compile(t).Plan())
	// The first stage needs no gradient of its input, so the rest set the pace: it is about (P-1)/(G+P-1).
	wantWithin(t, "a middle stage's bubble", plan.Stages[1].Bubble, 1-accumulation/(accumulation+stages-2+2.0/3), 0.02)
	wantWithin(t, "the first stage's", 1-plan.Stages[0].Bubble, (1-plan.Stages[1].Bubble)*2/3, 0.02)
}
