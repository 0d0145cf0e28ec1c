package onnx

import (
	"maps"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// Functions, branches, loops and sequences exist only while importing: the IR is straight-line code over tensors.

func (c *call) innerFrame() *frame {
	return &frame{objects: map[string]*object{}, scope: c.Scope, traced: c.traced, depth: c.frame.depth + 1}
}

// inline converts the body of a function that the model defines.
func inline(c *call) *ir.Value {
	fn, f := c.functions[c.node.op], c.innerFrame()
	c.reserve(c.inlinedSize(fn))
	f.attributes = map[string]*attribute{}
	for _, a := range fn.defaults {
		f.attributes[a.name] = a
	}
	maps.Copy(f.attributes, c.attributes)
	clear(c.attributes)
	for i, name := range fn.inputs {
		f.define(name, c.operand(i))
	}
	c.run(f, fn.nodes)
	for i, name := range fn.outputs {
		c.results[i] = f.find(name)
	}
	return nil
}

// inlinedSize counts the nodes that a call of fn becomes, apart from branches, up to the limit.
// A few functions that each call the next twice can stand for billions.
func (im *importer) inlinedSize(fn *function) int {
	size, known := im.sizes[fn]
	if fn == nil || known {
		return size
	}
	im.sizes[fn] = 0 // recursion is left for the limit on nesting to refuse
	for _, n := range fn.nodes {
		size = min(size+1+im.inlinedSize(im.functions[n.op]), maxOps)
	}
	im.sizes[fn] = size
	return size
}

// branch converts the side of an If that its constant condition picks.
func branch(c *call) *ir.Value {
	taken, other := c.required("then_branch", kindGraph).graph, c.required("else_branch", kindGraph).graph
	if c.scalar(0).Int(0) == 0 {
		taken = other
	}
	for i, result := range c.runSubgraph(taken) {
		c.results[i] = result
	}
	return nil
}

// runSubgraph converts the body of an If or a Loop, and returns its outputs.
func (c *call) runSubgraph(g *graph, inputs ...*object) (outputs []*object) {
	if len(inputs) != len(g.inputs) {
		ir.Fail("its subgraph takes %d inputs, and is given %d", len(g.inputs), len(inputs))
	}
	f := c.innerFrame()
	f.outer, f.attributes = c.frame, c.frame.attributes
	for i, v := range g.inputs {
		f.define(v.name, inputs[i])
	}
	for _, t := range g.initializers {
		f.define(t.name, &object{tensor: c.Const(t.read(c.files))})
	}
	c.run(f, g.nodes)
	for _, v := range g.outputs {
		outputs = append(outputs, f.find(v.name))
	}
	return outputs
}

// loop unrolls a Loop whose count and condition depend on shapes alone.
func loop(c *call) *ir.Value {
	body, trips := c.required("body", kindGraph).graph, int64(math.MaxInt64)
	if c.optional(0) != nil {
		trips = c.scalar(0).Int(0)
	}
	conditional := c.optional(1) != nil
	going, carried := !conditional || c.scalar(1).Int(0) != 0, []*object{}
	for i := 2; i < len(c.operands); i++ {
		carried = append(carried, c.operand(i))
	}
	if len(body.outputs) <= len(carried) {
		ir.Fail("its body has %d outputs, too few for a condition and %d values", len(body.outputs), len(carried))
	}
	scans := make([][]*ir.Value, len(body.outputs)-1-len(carried))
	for i := int64(0); going && i < trips; i++ {
		if i == maxTrips || !conditional && trips > maxTrips {
			ir.Fail("it runs over %d times, which is the limit; rewrite the loop with ops on whole tensors", maxTrips)
		}
		counters := []*object{{tensor: c.Scalar(ir.I64, float64(i))}, {tensor: c.Scalar(ir.Bool, 1)}}
		outputs := c.runSubgraph(body, append(counters, carried...)...)
		carried = outputs[1 : 1+len(carried)]
		for j, o := range outputs[1+len(carried):] {
			scans[j] = append(scans[j], c.addAxes(o.mustBeTensor(), 0))
		}
		if conditional {
			t := c.known(outputs[0].mustBeTensor())
			if t == nil || t.Size() != 1 {
				ir.Fail("its condition must be known at compile time; rewrite the model so that its loops depend on shapes alone")
			}
			going = t.Int(0) != 0
		}
	}
	for i, o := range carried {
		c.results[i] = o
	}
	for j, steps := range scans {
		c.set(len(carried)+j, c.join(0, steps))
	}
	return nil
}

func identity(c *call) *ir.Value {
	c.results[0] = c.operand(0)
	return nil
}

// sequence returns the sequence that is operand 0.
func (c *call) sequence() []*ir.Value {
	o := c.operand(0)
	if o == nil || o.tensor != nil {
		ir.Fail("operand 0 must be a sequence")
	}
	return o.sequence
}

// position reads operand i as an index into a sequence of n tensors, no later than last, which is also the default.
func (c *call) position(i, n, last int) int {
	given := last
	if c.optional(i) != nil {
		given = int(c.scalar(i).Int(0))
	}
	if given < -n || given > last || last < 0 {
		ir.Fail("a sequence of %d tensors has no position %d", n, given)
	}
	if given < 0 {
		return given + n
	}
	return given
}

// yieldsSequence adapts a converter whose output is a sequence.
func yieldsSequence(convert func(*call) []*ir.Value) converter {
	return func(c *call) *ir.Value {
		items := convert(c)
		c.nodes += len(items) // copying a sequence is work too
		c.results[0] = &object{sequence: items}
		return nil
	}
}

func sequenceEmpty(c *call) []*ir.Value {
	elementType(c.intAttr("dtype", int(typeFloat))).dtype()
	return nil
}

func sequenceInsert(c *call) []*ir.Value {
	items := c.sequence()
	return slices.Insert(slices.Clone(items), c.position(2, len(items), len(items)), c.in(1))
}

func sequenceErase(c *call) []*ir.Value {
	items := c.sequence()
	at := c.position(1, len(items), len(items)-1)
	return slices.Concat(items[:at], items[at+1:])
}

func sequenceAt(c *call) *ir.Value {
	items := c.sequence()
	c.in(1)
	return items[c.position(1, len(items), len(items)-1)]
}

func sequenceLength(c *call) *ir.Value { return c.Scalar(ir.I64, float64(len(c.sequence()))) }

func splitToSequence(c *call) []*ir.Value {
	x, sizes := c.in(0), c.optional(1)
	axis, keep := c.axisAttr(x, 0), c.intAttr("keepdims", 1) != 0
	if sizes != nil && sizes.Rank() > 0 {
		return c.cut(x, axis, c.ints(1))
	}
	parts := c.cut(x, axis, c.chunks(x.Shape[axis], c.intsOr(1, []int{1})[0]))
	if sizes == nil && !keep {
		for i, part := range parts {
			parts[i] = c.dropAxes(part, axis)
		}
	}
	return parts
}

func concatFromSequence(c *call) *ir.Value {
	parts, axis := slices.Clone(c.sequence()), int(c.required("axis", kindInt).integer)
	if c.flag("new_axis") {
		for i, part := range parts {
			parts[i] = c.addAxes(part, axis)
		}
	}
	return c.join(axis, parts)
}
