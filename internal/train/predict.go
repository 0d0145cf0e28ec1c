package train

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// Prediction is the model's outputs for some consecutive samples.
type Prediction struct {
	First   int                   // the position of the first sample in the data
	Outputs map[string]*ir.Tensor // by name, with a row for each sample
}

// Predict runs p's weights over a data set, without dropout, and calls each on rank 0 with all the
// samples' outputs, a few at a time and in order. The tensors are reused once each returns. The data
// needs no labels. An output that has no row for each sample, such as a loss, is left out.
func Predict(ctx context.Context, p *driver.Program, source *data.Source, o EvalOptions, each func(Prediction) error) error {
	r, err := newPredictor(p, source, o)
	if err != nil {
		return err
	}
	if err := parity.CheckEvaluation(ctx, p, o.Threads); err != nil {
		return err
	}
	return run(ctx, p, o.same(source), func(ctx context.Context, engine *runtime.Engine) error { return r.predict(ctx, engine, each) })
}

// SavePredictions is [Predict] to a safetensors file, which is written whole or not at all, and
// may be larger than memory. It returns the type of each output, or nil in a process that does not hold rank 0.
// An output with a NaN is [ErrNotFinite], and nothing is written. An infinity may be a masked score, and is kept.
func SavePredictions(ctx context.Context, p *driver.Program, source *data.Source, path string, o EvalOptions) (map[string]ir.Type, error) {
	r, err := newPredictor(p, source, o)
	if err != nil {
		return nil, err
	}
	types := map[string]ir.Type{}
	for _, out := range r.outputs {
		types[out.Name] = ir.Type{DType: out.DType, Shape: out.Shape.With(0, r.samples)}
	}
	wrote, err := r.save(ctx, p, path, o, func(w io.Writer, predict func(each func(Prediction) error) error) error {
		return safetensors.WriteRows(w, types, func(add func(map[string]*ir.Tensor) error) error {
			return predict(func(rows Prediction) error { return add(rows.Outputs) })
		})
	})
	if !wrote {
		return nil, err
	}
	return types, nil
}

// fileWriter writes a file of the predictions that it asks for.
type fileWriter func(w io.Writer, predict func(each func(Prediction) error) error) error

// save reports whether this process has written the file.
func (r *predictor) save(ctx context.Context, p *driver.Program, path string, o EvalOptions, write fileWriter) (wrote bool, err error) {
	if err := p.InputFiles(r.source).Write(option.Output.String(), path); err != nil && launch.Rank() == 0 {
		return false, err
	}
	if err := parity.CheckEvaluation(ctx, p, o.Threads); err != nil {
		return false, err
	}
	err = run(ctx, p, o.same(r.source), func(ctx context.Context, engine *runtime.Engine) error {
		if engine.Rank() != 0 {
			return r.predict(ctx, engine, nil)
		}
		wrote = true
		return atomicfile.Write(path, func(w io.Writer) error {
			return write(w, func(each func(Prediction) error) error {
				return r.predict(ctx, engine, func(rows Prediction) error {
					if err := checkPrediction(p, rows); err != nil {
						return err
					}
					return each(rows)
				})
			})
		})
	})
	return wrote && err == nil, err
}

type predictor struct {
	sweep
	outputs []runtime.Output
}

func newPredictor(p *driver.Program, source *data.Source, o EvalOptions) (*predictor, error) {
	r := &predictor{}
	var others []string
	for _, out := range runtime.Outputs(p.Layout()) {
		if out.Rank() > 0 && out.Shape[0] == p.Settings().MicroBatch {
			r.outputs = append(r.outputs, out)
		} else {
			others = append(others, out.Name)
		}
	}
	if len(r.outputs)+len(others) == 0 {
		return nil, badinput.Errorf("%s keeps no output; compile the model without %v", p.Name(), option.LossOnly)
	} else if len(r.outputs) == 0 {
		return nil, badinput.Errorf("%s has no output with a row for each sample, only %s; export the model with its predictions as an output", p.Name(), show.Names(others))
	} else if len(others) > 0 {
		p.Warn(fmt.Sprintf("the predictions leave out %s: the first axis must count samples", show.Names(others)))
	}
	set, err := bind(p, source, source.BindWithoutLabels)
	if err != nil {
		return nil, err
	}
	if unused := slices.DeleteFunc(slices.Clone(set.Unused()), func(name string) bool { return name == "labels" }); len(unused) > 0 {
		p.Warn(fmt.Sprintf("%s: no input of the model reads %s", source.Name(), show.Names(unused)))
	}
	r.sweep = sweep{source: source, set: set, samples: set.Len(), onProgress: o.OnProgress}
	if source.Lengths() != nil && source.Layout().Classes != nil { // only a classifier's outputs have one shape at every length
		r.fit = wholeBatch
	}
	return r, nil
}

func (r *predictor) predict(ctx context.Context, engine *runtime.Engine, each func(Prediction) error) error {
	share := engine.Settings().Accumulation * engine.Settings().MicroBatch
	return r.each(ctx, engine, func(first int, batches runtime.Batches) error {
		return engine.PredictBatch(ctx, batches, r.outputs, func(replica int, rows []*ir.Tensor) error {
			prediction := Prediction{first + replica*share, map[string]*ir.Tensor{}}
			samples := min(share, r.samples-prediction.First)
			if engine.Rank() != 0 || samples <= 0 {
				return nil
			}
			for i, t := range rows {
				real := ir.Type{DType: t.DType, Shape: t.Shape.With(0, samples)}
				prediction.Outputs[r.outputs[i].Name] = &ir.Tensor{Type: real, Data: t.Data[:real.Bytes()]}
			}
			return each(prediction)
		})
	})
}
