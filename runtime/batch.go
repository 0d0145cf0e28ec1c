package runtime

import (
	"slices"
	"strconv"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Input describes one input of a program. A [Batch] needs its Name, and its DType and Shape, whose first axis is the micro-batch.
type Input = program.Tensor

// Batch is one replica's micro-batch, which each of its ranks is given.
type Batch interface {
	// Fill writes all of each input to the matching slice of dst, and returns how many rows are real
	// samples. The rows after those must hold valid data too.
	Fill(inputs []Input, dst [][]byte) (samples int, err error)
}

// Inputs lists a program's inputs, in the order that a [Batch] fills them.
func Inputs(p *program.Program) []Input {
	return slices.DeleteFunc(slices.Clone(p.Tensors), func(t program.Tensor) bool { return t.Role != ir.Input })
}

// Tensors is a [Batch] that holds a tensor for each input, by name. It may have fewer rows than
// the micro-batch, or none, if the program allows padding.
type Tensors map[string]*ir.Tensor

// Fill implements [Batch].
func (b Tensors) Fill(inputs []Input, dst [][]byte) (samples int, err error) {
	samples = -1
	for i, in := range inputs {
		t := b[in.Name]
		if t == nil && in.Default != "" {
			t = b[in.Default]
		}
		switch {
		case t == nil:
			return 0, badinput.Errorf("the batch has no tensor for input %q, which is %v", in.Name, in.Type)
		case !fits(t, in.Type):
			return 0, badinput.Errorf("input %q is %v, and the batch has %v", in.Name, in.Type, t.Type)
		case in.Rank() > 0 && samples >= 0 && t.Shape[0] != samples:
			return 0, badinput.Errorf("the batch has %d rows of %q, and %d of the inputs before it", t.Shape[0], in.Name, samples)
		case in.Rank() > 0:
			samples = t.Shape[0]
		}
		repeat(dst[i], t.Data)
	}
	return max(samples, 0), nil
}

// repeat fills dst with copies of rows, or with zeros if there are none.
func repeat(dst, rows []byte) {
	if len(rows) == 0 {
		clear(dst)
		return
	}
	for len(dst) > 0 {
		dst = dst[copy(dst, rows):]
	}
}

// fits reports whether t has the given type, but for rows missing at the end.
func fits(t *ir.Tensor, want ir.Type) bool {
	if t.DType != want.DType || t.Rank() != want.Rank() || len(t.Data) != t.Bytes() {
		return false
	}
	return t.Rank() == 0 || t.Shape[0] <= want.Shape[0] && t.Shape[1:].Equal(want.Shape[1:])
}

// feed writes a micro-batch to the arena and checks it.
func (e *Engine) feed(batch Batch) (samples int, err error) {
	if samples, err = batch.Fill(e.inputs, e.batch); err != nil {
		return 0, err
	}
	switch s := &e.program.Settings; {
	case samples < 0 || samples > s.MicroBatch:
		return 0, badinput.Errorf("the batch has %d samples, and a micro-batch holds %d", samples, s.MicroBatch)
	case samples < s.MicroBatch && !s.Padding:
		return 0, badinput.Errorf("the batch has %d samples; this model cannot ignore padding, so it needs all %d", samples, s.MicroBatch)
	}
	for i := range e.inputs {
		if err := checkIndices(&e.inputs[i], e.batch[i]); err != nil {
			return 0, err
		}
		e.writeDevice(e.inputs[i].Offset, e.batch[i])
	}
	e.noteBatch()
	return samples, nil
}

// checkIndices refuses what kernels would survive but not notice: a token id or label out of range.
func checkIndices(in *Input, data []byte) error {
	if in.Limit <= 0 {
		return nil
	}
	t, n := ir.Tensor{Type: in.Type, Data: data}, in.Size()
	for i := range n {
		index := t.Float(i)
		if 0 <= index && index <= float64(in.Limit-1) || in.Labels && index == ir.IgnoreLabel {
			continue
		}
		row := 0
		if in.Rank() > 0 {
			row = i / (n / in.Shape[0])
		}
		return badinput.Errorf("row %d of input %q holds %s; the model takes 0 to %d there", row, in.Name, strconv.FormatFloat(index, 'f', -1, 64), in.Limit-1)
	}
	return nil
}
