package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// This file has the checks that compare each element of a model's outputs with the CPU's.

// evaluation runs some forward passes, and gives the outputs to compare.
type evaluation func(ctx context.Context, e *runtime.Engine) ([]*ir.Tensor, error)

// outputs allows each element to be off by a share of the largest.
func (s *suite) outputs(about string, b subject, tolerance float64, evaluate evaluation) check {
	b.loss = passes.NoLoss
	results := func(ctx context.Context, p *driver.Program) (all []*ir.Tensor, err error) {
		err = s.runEngine(ctx, p, func(ctx context.Context, e *runtime.Engine) (err error) {
			protocol.Doing.Send("the forward pass")
			e.Eval()
			all, err = evaluate(ctx, e)
			return err
		})
		return all, err
	}
	return check{
		Check: protocol.Check{Name: b.name, About: "each output against the CPU's: " + about},
		parts: []part{s.compiled(b, s.target), s.compiled(b, cpuTarget())},
		run: func(ctx context.Context) error {
			onGPU, onCPU, err := s.pair(b)
			if err != nil {
				return err
			}
			want, err := results(ctx, onCPU)
			if err != nil {
				return err
			}
			var got []*ir.Tensor
			if err := s.turnFor(onGPU).InTurn(func() (err error) { got, err = results(ctx, onGPU); return err }); err != nil {
				return err
			}
			for i := range want {
				if err := compareElements(got[i], want[i], tolerance); err != nil {
					return errors.Join(fmt.Errorf("output %d: %w", i, err), s.compareKernels(ctx, b, onGPU))
				}
			}
			return nil
		},
	}
}

// stored is a weight in the type that it is stored in, which kernels then read as it lies.
func stored(b *nn.Builder, name string, dtype ir.DType, shape ...int) *ir.Value {
	return b.Cast(b.FrozenParam(name, dtype, nn.Constant(0), shape...), dtype)
}

// onePass is for a model that has only weights.
func onePass(outputs ...string) evaluation {
	return func(ctx context.Context, e *runtime.Engine) (all []*ir.Tensor, err error) {
		_, err = e.Forward(ctx, runtime.Tensors{})
		all = make([]*ir.Tensor, len(outputs))
		for i := 0; i < len(all) && err == nil; i++ {
			all[i], err = e.Output(outputs[i])
		}
		return all, err
	}
}

// product is a batch of matmuls. An operand whose letter in the layout is t lies transposed.
func (s *suite) product(name string, operands, result ir.DType, layout string, batch, m, n, k int) check {
	b := subject{name: name, integers: true, must: tma, model: built(func(b *nn.Builder) {
		matrix := func(name string, letter byte, rows, columns int) *ir.Value {
			if letter == 't' {
				return b.SwapAxes(stored(b, name, operands, batch, columns, rows), 1, 2)
			}
			return stored(b, name, operands, batch, rows, columns)
		}
		b.Output("y", b.Cast(b.MatMul(matrix("a", layout[0], m, k), matrix("b", layout[1], k, n)), result))
	})}
	return s.outputs(fmt.Sprintf("%d × %d × %d in %v, %s, exactly", m, n, k, operands, layout), b, 0, onePass("y"))
}

// huge has a matmul write a tensor of over 2³¹ elements, and another matmul and a reduction read it.
func (s *suite) huge() check {
	rows, columns, depth := s.size(72<<10, 16), s.size(32<<10, 16), 16
	b := subject{name: "huge-tensor", integers: true, must: wideIndex, model: built(func(b *nn.Builder) {
		wide := b.Cast(b.MatMul(stored(b, "x", ir.BF16, 1, rows, depth), stored(b, "up", ir.BF16, 1, depth, columns)), ir.BF16)
		b.Output("product", b.MatMul(wide, stored(b, "down", ir.BF16, 1, columns, depth)))
		b.Output("sums", b.Sum(b.Cast(wide, ir.F32), 2))
	})}
	return s.outputs("a tensor of over 2³¹ elements, exactly", b, 0, onePass("product", "sums"))
}

// decoding fills a KV cache from a prompt, and then adds one token at a time.
func (s *suite) decoding() check {
	prefill := hf.Step{Tokens: s.size(64, 4), Span: s.size(512, 16)}
	decode := hf.Step{Entry: "decode", Tokens: 1, Span: prefill.Span}
	b := subject{name: "decoding", settings: bf16, model: s.pretrained(nil, func(m *hf.Model) (*ir.Module, error) {
		return m.BuildSteps([]hf.Step{prefill, decode}, nil)
	})}
	return s.outputs("the logits of a prompt, and of each token after it", b, inBF16, func(ctx context.Context, e *runtime.Engine) (all []*ir.Tensor, err error) {
		for step, cached := prefill, 0; len(all) < s.size(8, 2); step, cached = decode, cached+step.Tokens {
			if err := e.SetEntry(step.Entry); err != nil {
				return nil, err
			}
			batch := noise(e.Inputs())
			for i := range step.Tokens {
				batch[positionIDs].SetInt(i, int64(cached+i))
			}
			if _, err := e.Forward(ctx, batch); err != nil {
				return nil, err
			}
			logits, err := e.Output(hf.Logits)
			if err != nil {
				return nil, err
			}
			all = append(all, logits)
		}
		return all, nil
	})
}

// compareElements says where in a tile the wrong elements are, which tells a wrong swizzle from a wrong edge or a lost tile.
func compareElements(got, want *ir.Tensor, tolerance float64) error {
	const tileRows, tileColumns = 128, 256
	largest := 0.0
	for i := range want.Size() {
		largest = max(largest, math.Abs(want.Float(i)))
	}
	if !(largest > 0) {
		return errors.New("the CPU's is zeros, or not a number")
	}
	var rows [tileRows]bool
	var columns [tileColumns]bool
	tiles := map[[3]int]bool{}
	var wrong, zeros, notFinite int
	var first string
	height, width := want.Shape[want.Rank()-2], want.Shape[want.Rank()-1]
	for i := range want.Size() {
		x := got.Float(i)
		if math.Abs(x-want.Float(i)) <= tolerance*largest {
			continue
		}
		matrix, row, column := i/width/height, i/width%height, i%width
		if wrong++; wrong == 1 {
			first = fmt.Sprintf("[%d %d %d] is %g and not %g", matrix, row, column, x, want.Float(i))
		}
		if x == 0 {
			zeros++
		} else if math.IsNaN(x - x) {
			notFinite++
		}
		rows[row%tileRows], columns[column%tileColumns], tiles[[3]int{matrix, row / tileRows, column / tileColumns}] = true, true, true
	}
	if wrong == 0 {
		return nil
	}
	protocol.Detail.Send("%d of them are zero, and %d not finite. They are in %d tiles of %d × %d, at rows %s and columns %s",
		zeros, notFinite, len(tiles), tileRows, tileColumns, ranges(rows[:]), ranges(columns[:]))
	return fmt.Errorf("%d of %d elements are wrong, and %s", wrong, want.Size(), first)
}

// ranges lists the positions that are set, as in 0-7,16-23.
func ranges(set []bool) string {
	var runs []string
	for i := 0; i < len(set); i++ {
		if from := i; set[i] {
			for i+1 < len(set) && set[i+1] {
				i++
			}
			runs = append(runs, fmt.Sprint(from, "-", i))
		}
	}
	return strings.Join(runs, ",")
}
