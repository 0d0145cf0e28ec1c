package runtime

import (
	"context"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Tally is a loss before it is averaged.
type Tally struct {
	Sum   float64
	Count float64 // of its terms
}

// EvalTallies is [Engine.EvalBatch] without the averaging. It returns, on every rank, a tally for each
// micro-batch of the global batch, in order. Their sum has the same bits on any number of ranks.
func (e *Engine) EvalTallies(ctx context.Context, batches Batches) ([]Tally, error) {
	s := &e.program.Settings
	tallies := make([]Tally, s.Replicas()*s.Accumulation)
	table := ir.NewTensor(ir.TypeOf(ir.F64, len(tallies), 2))
	err := e.evaluateEach(ctx, batches, func(micro int) error {
		err := e.fetch(ctx, program.Count, program.Loss)
		if row, count := e.Replica()*s.Accumulation+micro, e.scalar(program.Count); count > 0 {
			table.SetFloat(2*row, count*e.scalar(program.Loss))
			table.SetFloat(2*row+1, count)
		}
		return err
	})
	if err == nil { // only one rank fills each row, so nothing is rounded
		err = e.communicate(ctx, ir.World, &collective.Call{Kind: collective.AllReduce, DType: ir.F64, In: [][]byte{table.Data}})
	}
	if err != nil {
		return nil, err
	}
	for i := range tallies {
		tallies[i] = Tally{table.Float(2 * i), table.Float(2*i + 1)}
	}
	return tallies, nil
}

// Output is one of a model's outputs.
type Output struct {
	Name    string
	ir.Type     // for one micro-batch
	Stage   int // that computes it
}

// Outputs lists a program's outputs, in the model's order within each stage.
func Outputs(p *program.Program) (outputs []Output) {
	for stage, part := range p.Parts() {
		for _, t := range part.Tensors {
			if t.Role == ir.Output {
				outputs = append(outputs, Output{t.Name, t.Type, stage})
			}
		}
	}
	return outputs
}

// PredictBatch runs a step's micro-batches in evaluation mode. Then, on every rank, it calls each once
// for every replica in turn, with that replica's rows of the outputs. The tensors are reused after it returns.
func (e *Engine) PredictBatch(ctx context.Context, batches Batches, outputs []Output, each func(replica int, rows []*ir.Tensor) error) error {
	s := &e.program.Settings
	own, rows := make([][]byte, len(outputs)), make([]*ir.Tensor, len(outputs))
	err := e.evaluateEach(ctx, batches, func(int) error {
		for i, out := range outputs {
			if out.Stage == e.Stage() {
				t, err := e.Output(out.Name)
				if err != nil {
					return e.fail(err)
				}
				own[i] = append(own[i], t.Data...)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	for i, out := range outputs {
		rows[i] = ir.NewTensor(ir.Type{DType: out.DType, Shape: out.Shape.With(0, s.Accumulation*s.MicroBatch)})
	}
	for replica := range s.Replicas() {
		for i, out := range outputs {
			call := &collective.Call{Kind: collective.Broadcast, DType: out.DType, In: [][]byte{rows[i].Data}, Root: out.Stage*s.Replicas() + replica}
			if call.Root == e.Rank() {
				copy(rows[i].Data, own[i])
			}
			if err := e.communicate(ctx, ir.World, call); err != nil {
				return err
			}
		}
		if err := each(replica, rows); err != nil {
			return err
		}
	}
	return nil
}

// evaluateEach calls done while each micro-batch's loss and outputs are in the arena.
func (e *Engine) evaluateEach(ctx context.Context, batches Batches, done func(micro int) error) error {
	traffic := e.traffic // what evaluation sends is no part of a step
	e.traffic = Traffic{}
	defer func() { e.traffic = traffic }()
	if e.pipelined() {
		micro := -1
		return e.follow(ctx, program.EvalBatch, batches, func() error { micro++; return done(micro) })
	}
	for micro := range e.program.Settings.Accumulation {
		if err := e.forward(ctx, program.Evaluate, batches(micro)); err != nil {
			return err
		}
		if err := done(micro); err != nil {
			return err
		}
	}
	return nil
}
