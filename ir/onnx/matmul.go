package onnx

import (
	"regexp"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

func matMul(c *call) *ir.Value { return c.MatMul(c.in(0), c.in(1)) }

func gemm(c *call) *ir.Value {
	matrix := func(i int, transposed string) *ir.Value {
		x := c.in(i)
		if i == 1 && x.Rank() != 2 {
			ir.Fail("operand %d is %v, not a matrix", i, x.Type)
		}
		if c.flag(transposed) && x.Rank() > 1 {
			return c.SwapAxes(x, -1, -2)
		}
		return x
	}
	y := c.times(c.MatMul(matrix(0, "transA"), matrix(1, "transB")), c.floatAttr("alpha", 1))
	if bias, beta := c.optional(2), c.floatAttr("beta", 1); bias != nil && beta != 0 {
		return c.Broadcast(c.Add(y, c.times(bias, beta)), y.Shape)
	}
	return y
}

// term is a tensor whose axes have Einsum's labels. Those that "..." covers are numbered -1, -2, ... from its end.
type term struct {
	*ir.Value
	labels []rune
}

func (t term) has(label rune) bool { return slices.Contains(t.labels, label) }

// axes finds each label's axis.
func (t term) axes(labels []rune) []int {
	axes := make([]int, len(labels))
	for i, label := range labels {
		axes[i] = slices.Index(t.labels, label)
	}
	return axes
}

// einsum multiplies its operands from left to right, each pair in one batched matmul.
func einsum(c *call) *ir.Value {
	terms, output := parseEinsum(c.required("equation", kindString).text, c.all())
	result := c.withoutRepeats(terms[0])
	for i, next := range terms[1:] {
		needed := slices.Clone(output)
		for _, later := range terms[i+2:] {
			needed = append(needed, later.labels...)
		}
		next = c.withoutRepeats(next)
		result = c.contract(c.sumOut(result, slices.Concat(needed, next.labels)), c.sumOut(next, slices.Concat(needed, result.labels)), needed)
	}
	result = c.sumOut(result, output)
	return c.Transpose(result.Value, result.axes(output)...)
}

// maxTerms is the most operands of one Einsum.
const maxTerms = 64

var einsumTerm = regexp.MustCompile(`^[a-zA-Z]*(\.\.\.)?[a-zA-Z]*$`)

func parseEinsum(equation string, operands []*ir.Value) (terms []term, output []rune) {
	// labelsOf spells out one term, in which "..." covers this many axes.
	labelsOf := func(text string, covered int) []rune {
		if !einsumTerm.MatchString(text) {
			ir.Fail("equation %q is malformed", equation)
		}
		before, after, dots := strings.Cut(text, "...")
		labels := []rune(before)
		for i := covered; dots && i > 0; i-- {
			labels = append(labels, rune(-i))
		}
		return append(labels, []rune(after)...)
	}
	left, right, explicit := strings.Cut(strings.ReplaceAll(equation, " ", ""), "->")
	texts, widest := strings.Split(left, ","), 0
	if len(texts) != len(operands) || len(texts) > maxTerms {
		ir.Fail("equation %q does not suit %d operands; the limit is %d", equation, len(operands), maxTerms)
	}
	for i, x := range operands {
		covered := x.Rank() - len(labelsOf(texts[i], 0))
		terms, widest = append(terms, term{x, labelsOf(texts[i], covered)}), max(widest, covered)
		if len(terms[i].labels) != x.Rank() {
			ir.Fail("%q in equation %q does not suit %v", texts[i], equation, x.Type)
		}
	}
	if !explicit { // the labels that appear once, in order
		once := slices.DeleteFunc([]rune(left), func(r rune) bool { return r == ',' || r == '.' || strings.Count(left, string(r)) > 1 })
		slices.Sort(once)
		right = "..." + string(once)
	}
	output = labelsOf(right, widest)
	for i, label := range output {
		if slices.Index(output, label) != i || !slices.ContainsFunc(terms, func(t term) bool { return t.has(label) }) {
			ir.Fail("equation %q has an output label that is repeated or in no operand", equation)
		}
	}
	return terms, output
}

// withoutRepeats takes the diagonal wherever two axes have one label.
func (c *call) withoutRepeats(t term) term {
	for axis := len(t.labels) - 1; axis > 0; axis-- {
		if first := slices.Index(t.labels, t.labels[axis]); first != axis {
			if t.Shape[first] != t.Shape[axis] {
				ir.Fail("axes %d and %d of %v share a label but not an extent", first, axis, t.Type)
			}
			positions := ir.TypeOf(ir.I64, t.Shape...)
			diagonal := c.Where(c.Op(ir.OpEq, c.Iota(positions, first), c.Iota(positions, axis)), t.Value)
			t = term{c.dropAxes(c.Sum(diagonal, axis), axis), slices.Concat(t.labels[:axis], t.labels[axis+1:])}
		}
	}
	return t
}

// sumOut sums over the axes whose labels are not needed.
func (c *call) sumOut(t term, needed []rune) term {
	kept := slices.DeleteFunc(slices.Clone(t.labels), func(label rune) bool { return !slices.Contains(needed, label) })
	summed := otherAxes(t.Rank(), t.axes(kept)...)
	return term{c.dropAxes(c.Sum(t.Value, summed...), summed...), kept}
}

// contract multiplies two terms, and sums over the labels they share that are not needed.
func (c *call) contract(x, y term, needed []rune) term {
	var batch, rows, inner []rune
	for axis, label := range x.labels {
		other := slices.Index(y.labels, label)
		switch {
		case other < 0:
			rows = append(rows, label)
			continue
		case slices.Contains(needed, label):
			batch = append(batch, label)
		default:
			inner = append(inner, label)
		}
		if x.Shape[axis] == 1 {
			x.Value = c.Broadcast(x.Value, x.Shape.With(axis, y.Shape[other]))
		} else {
			y.Value = c.Broadcast(y.Value, y.Shape.With(other, x.Shape[axis]))
		}
	}
	columns := slices.DeleteFunc(slices.Clone(y.labels), x.has)
	shape := func(t term, labels []rune) ir.Shape { return extents(t.Value, t.axes(labels)) }
	matrices := func(t term, down, across []rune) *ir.Value {
		ordered := c.Transpose(t.Value, t.axes(slices.Concat(batch, down, across))...)
		return c.Reshape(ordered, append(shape(t, batch), shape(t, down).Size(), shape(t, across).Size())...)
	}
	left, right := matrices(x, rows, inner), matrices(y, inner, columns)
	var product *ir.Value
	if len(inner) == 0 {
		product = c.Mul(left, right)
	} else {
		product = c.MatMul(left, right)
	}
	return term{c.Reshape(product, slices.Concat(shape(x, batch), shape(x, rows), shape(y, columns))...), slices.Concat(batch, rows, columns)}
}
