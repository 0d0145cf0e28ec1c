package driver

import (
	"maps"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// loadShorter imports an ONNX model again for each of the job's lengths. The job's Dims are resolved.
func loadShorter(path string, inputs []onnx.Input, microBatch int, job Job) (models []*ir.Module, err error) {
	if len(job.Lengths) == 0 || job.Inference {
		return nil, nil
	}
	i := slices.IndexFunc(inputs, func(in onnx.Input) bool { return len(in.Dims) > 1 && in.Dims[1].Size == 0 })
	if i < 0 {
		return nil, badinput.Errorf("%s has a fixed sequence length; export it with a dynamic second axis, or leave out --lengths", path)
	}
	name, dims := inputs[i].Dims[1].Name, maps.Clone(job.Dims)
	for _, dims[name] = range slices.Compact(slices.Sorted(slices.Values(job.Lengths))) {
		if dims[name] > job.Dims[name] {
			return nil, badinput.Errorf("--lengths has %d, and the full length is %d; give only shorter ones", dims[name], job.Dims[name])
		} else if dims[name] < job.Dims[name] {
			o := job.onnxOptions(microBatch)
			o.Dims, o.InputShapes, o.Warn = dims, nil, nil
			m, err := onnx.Load(path, o)
			if err != nil {
				return nil, err
			}
			models = append(models, m)
		}
	}
	return models, nil
}

// Lengths lists the sequence lengths that p has beside its full one.
func (p *Program) Lengths() (lengths []int) {
	for _, l := range p.layout.Lengths {
		lengths = append(lengths, l.Positions)
	}
	return lengths
}

func (p *Program) hasLength(n int) bool {
	return slices.Contains(p.Lengths(), n) || slices.ContainsFunc(p.Inputs(), func(in program.Tensor) bool { return in.Rank() > 1 && in.Shape[1] == n })
}

// shrinking lists the inputs that are shorter at another length.
func (p *Program) shrinking() []program.Tensor {
	return slices.DeleteFunc(p.Inputs(), func(in program.Tensor) bool {
		return len(p.layout.Lengths) == 0 || slices.ContainsFunc(p.layout.Lengths[0].Tensors, func(t program.Tensor) bool {
			return t.Role == ir.Input && t.Name == in.Name && t.Type.Equal(in.Type)
		})
	})
}

// checkLengths refuses a model for which training cannot tell padding from data.
func (p *Program) checkLengths() error {
	if inputs := p.shrinking(); len(inputs) > 0 && !data.CanTrim(inputs, p.Settings().Tokens > 0) {
		return badinput.Errorf("%s would see its padding, so it cannot be cut short; --lengths needs --loss causal_lm, or an attention_mask and labels that are classes", p.source)
	}
	return nil
}

// fitLength gives an engine the shortest length that holds every sample of a step.
func fitLength(engine *runtime.Engine, loader *data.Loader, step int) int {
	full := engine.SetLength(math.MaxInt)
	if full == 0 {
		return 0
	}
	return engine.SetLength(loader.Longest(step, full))
}
