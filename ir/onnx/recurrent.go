package onnx

import (
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// A recurrent layer is unrolled. The products with its inputs are made for all steps at once.

// cell is one step: from the inputs' part of the gates, which is [batch, gates·hidden], and the state, to the next state.
// The first tensor of the state is the output.
type cell func(fed *ir.Value, state []*ir.Value) []*ir.Value

// direction has the weights with which a layer runs forward, or backward.
type direction struct {
	*call
	index, hidden int
	weights, bias *ir.Value // that the state meets: [hidden, gates·hidden] and [gates·hidden]
}

// own is this direction's part of an operand, or nil if that was left out.
func (d direction) own(operand int) *ir.Value {
	if x := d.optional(operand); x != nil {
		return d.dropAxes(d.Narrow(x, 0, d.index, 1), 0)
	}
	return nil
}

func (d direction) gate(x *ir.Value, i int) *ir.Value { return d.Narrow(x, -1, i*d.hidden, d.hidden) }
func (d direction) sigmoid(x *ir.Value) *ir.Value     { return d.Op(ir.OpLogistic, x) }
func (d direction) recur(h *ir.Value) *ir.Value       { return d.Add(d.MatMul(h, d.weights), d.bias) }

func rnn(c *call) *ir.Value {
	activation := c.activations("Tanh", "Relu")
	return c.unroll(1, 1, func(d direction) cell {
		return func(fed *ir.Value, state []*ir.Value) []*ir.Value {
			z := c.Add(fed, d.recur(state[0]))
			if activation == "Relu" {
				return []*ir.Value{c.zeroWhere(c.atMost(z, 0), z)}
			}
			return []*ir.Value{c.Op(ir.OpTanh, z)}
		}
	})
}

// lstm has its gates in the order input, output, forget, cell.
func lstm(c *call) *ir.Value {
	c.activations("Sigmoid Tanh Tanh")
	c.intChoice("input_forget", 0)
	return c.unroll(4, 2, func(d direction) cell {
		peepholes := d.own(7)
		return func(fed *ir.Value, state []*ir.Value) []*ir.Value {
			z := c.Add(fed, d.recur(state[0]))
			open := func(i int, memory *ir.Value) *ir.Value {
				if peepholes == nil {
					return d.sigmoid(d.gate(z, i))
				}
				return d.sigmoid(c.Add(d.gate(z, i), c.Mul(d.gate(peepholes, i), memory)))
			}
			memory := c.Add(c.Mul(open(2, state[1]), state[1]), c.Mul(open(0, state[1]), c.Op(ir.OpTanh, d.gate(z, 3))))
			return []*ir.Value{c.Mul(open(1, memory), c.Op(ir.OpTanh, memory)), memory}
		}
	})
}

// gru has its gates in the order update, reset, candidate. PyTorch resets after the product.
func gru(c *call) *ir.Value {
	c.activations("Sigmoid Tanh")
	resetsProduct := c.flag("linear_before_reset")
	return c.unroll(3, 1, func(d direction) cell {
		return func(fed *ir.Value, state []*ir.Value) []*ir.Value {
			h := state[0]
			z := d.recur(h)
			update, reset := d.sigmoid(c.Add(d.gate(fed, 0), d.gate(z, 0))), d.sigmoid(c.Add(d.gate(fed, 1), d.gate(z, 1)))
			carried := c.Mul(reset, d.gate(z, 2))
			if !resetsProduct {
				carried = c.Add(c.MatMul(c.Mul(reset, h), d.gate(d.weights, 2)), d.gate(d.bias, 2))
			}
			candidate := c.Op(ir.OpTanh, c.Add(d.gate(fed, 2), carried))
			return []*ir.Value{c.Add(candidate, c.Mul(update, c.Sub(h, candidate)))}
		}
	})
}

// activations reads the functions of a layer, which must be one of the choices, and the same in both directions.
func (c *call) activations(choices ...string) string {
	a := c.attribute("activations", kindStrings)
	if a == nil {
		return choices[0]
	}
	given := strings.Join(a.texts, " ")
	i := slices.IndexFunc(choices, func(choice string) bool { return given == choice || given == choice+" "+choice })
	if i < 0 {
		ir.Fail("the activations %q are not supported; they must be one of %s", given, show.Names(choices))
	}
	return choices[i]
}

// unroll converts a layer with so many gates, and so many tensors of state.
func (c *call) unroll(gates, states int, newCell func(direction) cell) *ir.Value {
	batchFirst, heading := c.intChoice("layout", 0, 1) == 1, c.choice("direction", "forward", "reverse", "bidirectional")
	inOrder := func(x *ir.Value) *ir.Value { // between the layout and [time or directions, batch, features]
		if batchFirst {
			return c.SwapAxes(x, 0, 1)
		}
		return x
	}
	x, hidden := c.dropBetweenLayers(inOrder(c.in(0))), c.in(2).Dim(-1)
	directions := 1 + strings.Count(heading, "bi")
	if x.Rank() != 3 || x.Dim(0) == 0 || c.intAttr("hidden_size", hidden) != hidden || !c.in(2).Shape.Equal(ir.Shape{directions, gates * hidden, hidden}) {
		ir.Fail("inputs of %v and recurrent weights of %v do not suit the layer's attributes", x.Type, c.in(2).Type)
	}
	c.reserve(x.Dim(0) * directions * gates)
	var outputs []*ir.Value
	finals := make([][]*ir.Value, states)
	for i := range directions {
		d := direction{call: c, index: i, hidden: hidden, bias: c.Full(ir.TypeOf(x.DType, gates*hidden), 0)}
		d.weights = c.SwapAxes(c.Op(ir.OpCopy, d.own(2)), 0, 1) // so that PyTorch's gates are reordered once
		fed := c.MatMul(x, c.SwapAxes(d.own(1), 0, 1))
		if biases := d.own(3); biases != nil {
			fed, d.bias = c.Add(fed, c.Narrow(biases, 0, 0, gates*hidden)), c.Narrow(biases, 0, gates*hidden, gates*hidden)
		}
		state := make([]*ir.Value, states)
		for s := range state {
			if state[s] = c.Full(ir.TypeOf(x.DType, x.Dim(1), hidden), 0); c.optional(5+s) != nil {
				state[s] = c.dropAxes(c.Narrow(inOrder(c.in(5+s)), 0, i, 1), 0)
			}
		}
		outputs = append(outputs, c.addAxes(c.scan(newCell(d), fed, 0, state, i == 1 || heading == "reverse"), 1))
		for s := range state {
			finals[s] = append(finals[s], c.addAxes(state[s], 0))
		}
	}
	for s, final := range finals {
		c.set(1+s, inOrder(c.join(0, final)))
	}
	if batchFirst {
		return c.moveAxis(c.join(1, outputs), 2, 0)
	}
	return c.join(1, outputs)
}

// dropBetweenLayers applies the dropout of a PyTorch layer of several, which some exporters leave out.
func (c *call) dropBetweenLayers(x *ir.Value) *ir.Value {
	if c.traced.op != "lstm" && c.traced.op != "gru" {
		return x
	}
	if c.layers[c.traced.name]++; c.layers[c.traced.name] == 1 || !c.traced.flag(6, "train") || c.dropouts[c.traced.name] {
		return x
	}
	return c.drop(x, c.traced.number(5, "dropout", 0))
}

// scan runs a cell over fed, whose first step is number first, and updates the state in place. It cuts time in
// halves: a step's own slice of the whole would have a gradient as large as the whole, which is quadratic work.
func (c *call) scan(step cell, fed *ir.Value, first int, state []*ir.Value, reverse bool) *ir.Value {
	if n := fed.Dim(0); n > 1 {
		halves, starts := make([]*ir.Value, 2), []int{0, n / 2, n}
		for i := range halves {
			if reverse {
				i = 1 - i
			}
			halves[i] = c.scan(step, c.Op(ir.OpCopy, c.Narrow(fed, 0, starts[i], starts[i+1]-starts[i])), first+starts[i], state, reverse)
		}
		return c.Op(ir.OpCopy, c.Concat(0, halves...))
	}
	c.reserve(0)
	next := step(c.dropAxes(fed, 0), state)
	output := next[0]
	if lengths := c.optional(4); lengths != nil {
		running := c.addAxes(c.above(lengths, float64(first)), -1)
		for s := range next {
			next[s] = c.Select(running, next[s], state[s])
		}
		output = c.Where(running, output)
	}
	copy(state, next)
	return c.addAxes(output, 0)
}
