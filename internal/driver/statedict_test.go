package driver

import (
	"context"
	"errors"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// compileText compiles the tiny model of testdata/formats, with some of its text replaced.
func compileText(t *testing.T, job Job, replacements ...string) *Program {
	t.Helper()
	text, err := os.ReadFile("../../testdata/formats/model.ir")
	check(t, err)
	m, err := ir.Parse(strings.NewReplacer(replacements...).Replace(string(text)))
	check(t, err)
	job.Config, job.Loss = "../../testdata/formats/config.json", passes.MSE
	p, err := Compile(m, job)
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return p
}

// withBuffer adds a buffer that the model reads, and perhaps updates.
func withBuffer(name string, updated bool) []string {
	store := ""
	if updated {
		store = "%next = mul %extra, %extra\n store buffer @" + name + " %next\n"
	}
	return []string{
		"func @model", "class @instance : \"InstanceNorm1d\"\nbuffer @" + name + " : f32[3] = [0.5, 0.5, 0.5]\nfunc @model",
		"%y = add %kept, %b", "%extra = load buffer @" + name + "\n" + store + "%sum = add %kept, %b\n %y = add %sum, %extra",
	}
}

func TestWhichBuffersWeightsMayLack(t *testing.T) {
	const release = "../../testdata/formats/checkpoint-1"
	bare := weightsOf(compileText(t, Job{}))
	for _, c := range []struct {
		buffer                      string
		updated                     bool
		fromElsewhere, fromARelease bool
	}{
		{"norm.running_mean", true, false, false},
		{"frozen.running_var", false, false, false},
		{"instance.running_mean", true, false, true},
		{"average", true, false, true},
		{"norm.num_batches_tracked", true, true, true},
		{"pos_weight", false, true, true},
	} {
		p := compileText(t, Job{}, withBuffer(c.buffer, c.updated)...)
		for i, err := range []error{p.SetWeights(bare), p.LoadWeights(release), p.LoadWeights(release + "/after-14.safetensors")} {
			refused := errors.Is(err, ErrBadInput) && strings.Contains(err.Error(), c.buffer) && strings.Contains(err.Error(), "Job.AllowMismatch")
			if accepts := i == 0 && c.fromElsewhere || i > 0 && c.fromARelease; accepts && err != nil || !accepts && !refused {
				t.Errorf("without %s, from source %d: %v", c.buffer, i, err)
			}
		}
		p.job.AllowMismatch = []string{c.buffer}
		if check(t, p.SetWeights(bare)); weightsOf(p)[c.buffer].Float(0) != 0.5 {
			t.Errorf("%s lost the model's value", c.buffer)
		}
	}
}

func TestWhichExtraTensorsAreHarmless(t *testing.T) {
	p, square := compileText(t, Job{}), ir.TypeOf(ir.F32, 2, 2)
	for _, c := range []struct {
		name     string
		tensor   *ir.Tensor
		harmless bool
	}{
		{"norm.num_batches_tracked", ir.TensorOf(ir.TypeOf(ir.I64), 7), true},
		{"embeddings.position_ids", ir.TensorOf(ir.TypeOf(ir.I64, 1, 3), 0, 1, 2), true},
		{"attn.bias", ir.TensorOf(square, 1, 0, 1, 1), true},
		{"attn.bias", ir.TensorOf(square, 1, 0, 2, 1), false},
		{"lora_A.weight", ir.NewTensor(square), false},
	} {
		w := maps.Clone(weightsOf(p))
		w[c.name] = c.tensor
		if err := p.SetWeights(w); (err == nil) != c.harmless {
			t.Errorf("%s = %v: %v", c.name, c.tensor.Floats(), err)
		}
	}
}

func TestTheFirstReleasesCheckpointFitsAModelWhoseRolesHaveChanged(t *testing.T) {
	const release = "../../testdata/formats/checkpoint-1"
	original := compileText(t, Job{})
	check(t, original.LoadWeights(release))
	want := weightsOf(original)
	for name, p := range map[string]*Program{
		"a parameter is now a buffer": compileText(t, Job{}, "param @b", "buffer @b"),
		"a parameter is now frozen":   compileText(t, Job{Freeze: []string{"b"}}),
		"a buffer is new":             compileText(t, Job{}, withBuffer("average", true)...),
	} {
		check(t, p.Run(t.Context(), RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
			if _, err := e.Resume(ctx, release); err != nil {
				return err
			}
			got, err := e.Weights(ctx)
			if err == nil && (!got["w"].Equal(want["w"]) || !got["b"].Equal(want["b"]) || got["average"] != nil && got["average"].Float(0) != 0.5) {
				t.Errorf("%s: the weights are %v", name, got)
			}
			return errors.Join(err, stepTiny(ctx, e))
		}))
	}
}

func stepTiny(ctx context.Context, e *runtime.Engine) error {
	ones := ir.TensorOf(ir.TypeOf(ir.F32, 2, 3), 1, 1, 1, 1, 1, 1)
	_, err := e.TrainBatch(ctx, func(int) runtime.Batch { return runtime.Tensors{"x": ones, "labels": ones} })
	return err
}

func weightsOf(p *Program) Weights {
	w := Weights{}
	for _, g := range p.WeightGlobals() {
		w[g.Name], _ = ir.ReadAll(g.Init) // nil if it cannot be read
	}
	return w
}
