package meshes

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math"
	"os"
	"reflect"
	"regexp"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

var (
	seeds     = flag.Int("seeds", 50, "how many random models and meshes to compare with one rank")
	firstSeed = flag.Int("first", 1, "the first seed")
	choices   = flag.String("choices", "", "the one draw to try, as a failure prints it")
	compiled  = flag.Bool("compiled", false, "run generated code, and not the interpreter")
)

func TestMain(m *testing.M) {
	if flag.Parse(); !*compiled { // LLVM would take most of the time
		check(errors.Join(os.Setenv("PATH", ""), os.Unsetenv("DSCC_LLC")))
	}
	m.Run()
}

// check abandons a draw, which [ir.Try] then reports.
func check(err error) {
	if err != nil {
		ir.Fail("%w", err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func TestAnyMeshMatchesOneRank(t *testing.T) {
	t.Parallel()
	test := func(name string, d *draw) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			try := func(d *draw) error { return ir.Try(func() { d.compare(t) }) }
			if err := try(d); err != nil {
				t.Logf("%v\nin the draw %v", err, d)
				d, err = shrink(d, err, try)
				t.Errorf("-choices '%v': %v", d, err)
			}
		})
	}
	if *choices != "" {
		test("chosen", parseDraw(*choices))
		return
	}
	for i := range *seeds {
		test(fmt.Sprint("seed ", *firstSeed+i), randomDraw(*firstSeed+i))
	}
}

// tolerances are shares of a loss or a norm, and of each parameter's own update. A narrow type
// is also allowed twice the distance by which it moves one rank's results from those of float32.
var tolerances = map[string]struct{ scalar, update float64 }{"f32": {1e-4, 1e-3}, "bf16": {0.01, 0.05}, "fp8": {0.1, 0.2}}

func (d *draw) compare(t *testing.T) {
	m, loss := d.model(t.TempDir())
	job := d.onMesh(loss)
	var final *ir.Module
	job.AfterPass = func(_ string, m *ir.Module) { final = m } // which also has each pass verified
	got, want := d.train(t.Context(), m, job), d.train(t.Context(), m, d.onOneRank(loss, d.precision()))
	d.checkSplits(final)
	exact, tolerance := want, tolerances[d.precision()]
	if d.precision() != "f32" {
		exact = d.train(t.Context(), m, d.onOneRank(loss, "f32"))
	}

	if got.padding != want.padding || !reflect.DeepEqual(got.before, want.before) {
		ir.Fail("the first weights differ, or only one of the two programs takes a short batch")
	}
	for _, name := range slices.Sorted(maps.Keys(want.scalars)) {
		if x, y := got.scalars[name], want.scalars[name]; !(math.Abs(x-y) <= tolerance.scalar*y+2*math.Abs(y-exact.scalars[name])) {
			ir.Fail("%s is %v, and on one rank %v", name, x, y)
		}
	}
	var largest float64
	for name, w := range want.after {
		largest = max(largest, distance(w, want.before[name]))
	}
	for _, name := range slices.Sorted(maps.Keys(want.after)) {
		w := want.after[name]
		update := max(distance(w, want.before[name]), largest/50) // some gradients, as of the keys' bias, are nothing but rounding
		if miss := distance(got.after[name], w); !(miss <= tolerance.update*update+2*distance(w, exact.after[name])) {
			ir.Fail("%s is off by %.2g of its update", name, miss/update)
		}
	}
}

// distance is the root mean square of a difference.
func distance(x, y *ir.Tensor) (sum float64) {
	for i := range y.Size() {
		sum += math.Pow(x.Float(i)-y.Float(i), 2)
	}
	return math.Sqrt(sum / float64(y.Size()))
}

// history is what a rank saw of a run.
type history struct {
	padding       bool
	scalars       map[string]float64
	before, after dscc.Weights
}

// train takes two steps, of which the second may be short, and evaluates. All ranks must see the same bits.
func (d *draw) train(ctx context.Context, m *ir.Module, job dscc.Job) history {
	p := must(dscc.Compile(m, job))
	defer p.Close()
	s, ragged := p.Settings(), d.flip("ragged")
	end := 2 * s.GlobalBatch()
	if s.Padding && d.seldom("short") {
		end -= s.GlobalBatch() / 2
	}
	seen := make([]history, s.Ranks)
	check(p.Run(ctx, dscc.RunOptions{Threads: 1, Seed: 7}, func(ctx context.Context, e *runtime.Engine) error {
		batches := func(step int) runtime.Batches {
			return func(micro int) runtime.Batch {
				first := step*s.GlobalBatch() + (e.Replica()*s.Accumulation+micro)*s.MicroBatch
				return samples(p.Inputs(), first, max(min(s.MicroBatch, end-first), 0), ragged)
			}
		}
		return ir.Try(func() {
			h := history{padding: s.Padding, scalars: map[string]float64{}, before: must(e.Weights(ctx))}
			for step := range 2 {
				result := must(e.TrainBatch(ctx, batches(step)))
				h.scalars[fmt.Sprint("step ", step+1, "'s loss")], h.scalars[fmt.Sprint("step ", step+1, "'s norm")] = result.Loss, result.GradNorm
			}
			h.scalars["the loss in evaluation"], h.after = must(e.EvalBatch(ctx, batches(0))), must(e.Weights(ctx))
			seen[e.Rank()] = h
		})
	}))
	for rank, h := range seen {
		if !reflect.DeepEqual(h, seen[0]) {
			ir.Fail("rank %d differs from rank 0: %v beside %v", rank, h.scalars, seen[0].scalars)
		}
	}
	return seen[0]
}

// checkSplits shows that the ranks share the work out, and do not each do it all.
func (d *draw) checkSplits(m *ir.Module) {
	along := func(axis string) func(group string) bool {
		return func(group string) bool {
			g, _ := m.Mesh.Group(group)
			return slices.Contains(g.Axes, axis)
		}
	}
	if len(m.Parts()) != d.stages() {
		ir.Fail("there are %d stages", len(m.Parts()))
	}
	for _, part := range m.Parts() {
		for _, p := range part.WithRole(ir.Param) {
			if p.Members != nil && d.experts() > 1 && !slices.ContainsFunc(p.Split, along(ir.ExpertAxis)) {
				ir.Fail("every rank has all the experts of %v", p)
			}
			if d.tensor() > 1 && d.mustSplit(p) && !slices.ContainsFunc(p.Split, along(ir.TensorAxis)) {
				ir.Fail("tensor parallelism leaves %v whole", p)
			}
			if d.zero() > 0 && d.replicas() > d.experts() && !p.Frozen && p.Group == "" {
				ir.Fail("ZeRO leaves %v whole", p)
			}
		}
	}
	exchanges := func(part *ir.Module) bool {
		return slices.ContainsFunc(part.Funcs, func(f *ir.Func) bool {
			return f.Phase == ir.Forward && slices.ContainsFunc(f.Values, func(v *ir.Value) bool {
				return v.Purpose == ir.ForActivations && v.Op != ir.OpAllReduce && along(ir.SequenceAxis)(v.Group)
			})
		})
	}
	if d.sequence() > 1 && !slices.ContainsFunc(m.Parts(), exchanges) {
		ir.Fail("no tokens move between the ranks of the sequence axis")
	}
}

// mustSplit reports whether p is a matrix of a layer's MLP, or of an attention whose heads go evenly to the ranks.
func (d *draw) mustSplit(p *ir.Global) bool {
	const lowRank = 8 // an MLP so much narrower than the model is left whole, as an adapter is
	whole := p.WholeType()
	wide := whole.Rank() >= 2 && whole.Shape[whole.Rank()-2:].Size() < lowRank*d.inner()*d.inner()
	return mlpWeight.MatchString(p.Name) && wide || attentionWeight.MatchString(p.Name) && d.keyHeads()%d.tensor() == 0
}

var (
	mlpWeight       = regexp.MustCompile(`\.\d+\..*(up|down|up_proj|down_proj|c_fc|mlp\.c_proj|dense_.*h|intermediate\.dense|w[123])\.weight$`)
	attentionWeight = regexp.MustCompile(`\.\d+\..*(\.[qkv]|[qkvo]_proj|c_attn|query|key|value|in_proj|out_proj|\.out)[._]weight$`)
)
