package runtime

import (
	"context"
	"math"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Tally is a loss before it is averaged.
type Tally struct {
	Sum   float64
	Count float64 // of its terms

	Correct, Graded float64 // the labels that a classifier predicted, and all that count
}

// Add returns the tally of two batches together.
func (t Tally) Add(u Tally) Tally {
	return Tally{t.Sum + u.Sum, t.Count + u.Count, t.Correct + u.Correct, t.Graded + u.Graded}
}

// Metrics is what people watch beside a loss.
type Metrics struct {
	Accuracy   float64 `json:"accuracy,omitempty"`   // the share of the labels that the model predicted, from 0 to 1
	Graded     int     `json:"graded,omitempty"`     // how many labels that covers; 0 unless the model is a classifier
	Perplexity float64 `json:"perplexity,omitempty"` // 0 unless it is a language model
}

// Metrics derives them from a tally.
func (e *Engine) Metrics(t Tally) (m Metrics) {
	if t.Graded > 0 {
		m.Accuracy, m.Graded = t.Correct/t.Graded, int(t.Graded)
	}
	if s := &e.program.Settings; s.Perplexity || s.Tokens > 0 {
		m.Perplexity = math.Exp(t.Sum / t.Count)
	}
	return m
}

// EvalTallies is [Engine.EvalBatch] without the averaging. It returns, on every rank, a tally for each
// micro-batch of the global batch, in order. Their sum has the same bits on any number of ranks.
func (e *Engine) EvalTallies(ctx context.Context, batches Batches) ([]Tally, error) {
	s := &e.program.Settings
	tallies := make([]Tally, s.Replicas()*s.Accumulation)
	const columns = 4
	table := ir.NewTensor(ir.TypeOf(ir.F64, len(tallies), columns))
	err := e.evaluateEach(ctx, batches, func(micro int) error {
		err := e.fetch(ctx, program.Count, program.Loss, program.Correct, program.Graded)
		if row, count := e.Replica()*s.Accumulation+micro, e.scalar(program.Count); count > 0 && e.leadsReplica() {
			for i, x := range [columns]float64{count * e.scalar(program.Loss), count, e.scalar(program.Correct), e.scalar(program.Graded)} {
				table.SetFloat(columns*row+i, x)
			}
		}
		return err
	})
	if err == nil { // only one rank fills each row, so nothing is rounded
		err = e.communicate(ctx, ir.World, &collective.Call{Kind: collective.AllReduce, DType: ir.F64, In: [][]byte{table.Data}})
	}
	if err != nil {
		return nil, err
	}
	for row := range tallies {
		at := func(i int) float64 { return table.Float(columns*row + i) }
		tallies[row] = Tally{at(0), at(1), at(2), at(3)}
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
			if out.Stage == e.Stage() && e.leadsReplica() {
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
			call := &collective.Call{Kind: collective.Broadcast, DType: out.DType, In: [][]byte{rows[i].Data}, Root: s.FirstRank(out.Stage, replica)}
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
	if err := e.gather(ctx, program.EmbedEval, program.HeadEval, batches); err != nil {
		return err
	}
	if e.pipelined() {
		micro := -1
		return e.follow(ctx, program.EvalBatch, batches, func() error { micro++; return done(micro) })
	}
	for micro := range e.program.Settings.Accumulation {
		if err := e.forwardAhead(ctx, program.Evaluate, batches(micro), micro); err != nil {
			return err
		}
		if err := done(micro); err != nil {
			return err
		}
	}
	return nil
}
