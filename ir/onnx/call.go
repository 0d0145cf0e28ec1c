package onnx

import (
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// call is one node being converted. It notes which operands and attributes the converter reads,
// and refuses the node if any is left over, so that none can be ignored by accident.
type call struct {
	*importer
	frame      *frame
	node       *node
	traced     fxCall // the PyTorch call that it is part of, if that is known
	operands   []*object
	read       []bool
	attributes map[string]*attribute // those not read yet
	results    map[int]*object
}

func newCall(im *importer, f *frame, n *node) *call {
	c := &call{
		importer: im, frame: f, node: n,
		read: make([]bool, len(n.inputs)), attributes: map[string]*attribute{}, results: map[int]*object{},
	}
	if c.traced = n.call; n.call.name == "" {
		c.traced = f.traced
	}
	for _, name := range n.inputs {
		c.operands = append(c.operands, f.find(name))
	}
	for _, a := range n.attributes {
		if a.reference == "" {
			c.attributes[a.name] = a
		} else if given := f.attributes[a.reference]; given != nil {
			c.attributes[a.name] = given
		}
	}
	return c
}

func (c *call) convert() {
	convert := converterOf(c.node.op)
	if amended := amendments[lowering{c.traced.op, c.node.op.String()}]; amended != nil {
		convert = amended
	} else if convert == nil {
		convert = inline
	}
	before := len(c.Func.Values)
	if first := convert(c); first != nil {
		c.keepFloat32(c.Func.Values[min(before, len(c.Func.Values)):])
		c.set(0, c.finish(first))
	}
	for i, o := range c.operands {
		if o != nil && !c.read[i] {
			ir.Fail("operand %d (%q) is not supported", i, c.node.inputs[i])
		}
	}
	if len(c.attributes) > 0 {
		ir.Fail("attribute %s is not supported", show.Names(slices.Sorted(maps.Keys(c.attributes))))
	}
	for i, name := range c.node.outputs {
		if name == "" {
			continue
		}
		if c.results[i] == nil {
			ir.Fail("output %d (%q) is not supported", i, name)
		}
		c.frame.define(name, c.results[i])
	}
}

// finish applies to a node's first output what the rest of the file says of it.
func (c *call) finish(y *ir.Value) *ir.Value {
	if mask, ok := c.keepMasks[c.node]; ok && y.DType.IsFloat() {
		return c.Op(ir.OpIfTraining, y, c.Broadcast(c.Cast(c.frame.find(mask.probability).mustBeTensor(), y.DType), y.Shape))
	}
	if to := c.declaredType(); to.isNarrow() && y.DType.IsInt() && slices.Contains(overflowing, c.node.op.name) {
		return c.Cast(c.wrapAround(c.Cast(y, ir.I64), to), y.DType)
	}
	return y
}

// overflowing lists the ops that can leave the range of an integer type. Cast sees to that itself.
var overflowing = []string{"Add", "Sub", "Mul", "Neg", "Pow", "CastLike"}

// declaredType is the element type of the node's first output, or 0 if the file does not give it.
func (c *call) declaredType() elementType {
	if c.frame.depth > 0 || len(c.node.outputs) == 0 {
		return 0
	}
	return c.types[c.node.outputs[0]]
}

// keepFloat32 marks the products that the model computes in float32 on purpose: those of a 16-bit model
// that are float32, and those of the modules that the facts list.
func (c *call) keepFloat32(values []*ir.Value) {
	if c.halfModel && c.declaredType() == typeFloat || slices.Contains(c.facts.Float32, c.Scope) {
		for _, v := range values {
			v.Float32 = v.Op == ir.OpMatMul || v.Op == ir.OpAttention || v.Op == ir.OpConv || v.Op == ir.OpConvTranspose
		}
	}
}

// set gives the node an output.
func (c *call) set(i int, v *ir.Value) { c.results[i] = &object{tensor: v} }

// wants reports whether the node has an optional output.
func (c *call) wants(i int) bool { return i < len(c.node.outputs) && c.node.outputs[i] != "" }

// operand returns operand i, or nil if it was left out.
func (c *call) operand(i int) *object {
	if i >= len(c.operands) {
		return nil
	}
	c.read[i] = true
	return c.operands[i]
}

// optional returns the tensor that is operand i, or nil if it was left out.
func (c *call) optional(i int) *ir.Value {
	o := c.operand(i)
	if o == nil {
		return nil
	}
	if o.tensor == nil {
		ir.Fail("operand %d is a sequence, not a tensor", i)
	}
	return o.tensor
}

// in returns the tensor that is operand i.
func (c *call) in(i int) *ir.Value {
	v := c.optional(i)
	if v == nil {
		ir.Fail("operand %d is missing", i)
	}
	return v
}

// all returns every operand. There is at least one.
func (c *call) all() []*ir.Value {
	values := make([]*ir.Value, max(len(c.operands), 1))
	for i := range values {
		values[i] = c.in(i)
	}
	return values
}

// constant computes operand i, which is a shape, a list of axes, or some such setting.
func (c *call) constant(i int) *ir.Tensor {
	v := c.in(i)
	if v.Size() > maxOps {
		ir.Fail("operand %d (%q) has %d elements, too many for a setting", i, c.node.inputs[i], v.Size())
	}
	t, err := c.folder.Value(v)
	if err != nil {
		ir.Fail("operand %d (%q) must be known at compile time; rewrite the model so that it depends on shapes alone, not on data or parameters",
			i, c.node.inputs[i])
	}
	return t
}

// scalar computes operand i, which has one element.
func (c *call) scalar(i int) *ir.Tensor {
	if v := c.in(i); v.Size() != 1 {
		ir.Fail("operand %d is %v; it must have one element", i, v.Type)
	}
	return c.constant(i)
}

// ints computes the elements of operand i.
func (c *call) ints(i int) []int {
	t := c.constant(i)
	elements := make([]int, t.Size())
	for j := range elements {
		elements[j] = int(t.Int(j))
	}
	return elements
}

// intsOr is ints for an optional operand.
func (c *call) intsOr(i int, absent []int) []int {
	if c.optional(i) == nil {
		return absent
	}
	return c.ints(i)
}

// attribute returns an attribute, or nil if the node lacks it. It can be read once.
func (c *call) attribute(name string, kind attributeKind) *attribute {
	a := c.attributes[name]
	if a != nil && (a.kind != kind || kind == kindTensor && a.tensor == nil || kind == kindGraph && a.graph == nil) {
		ir.Fail("attribute %q has the wrong type", name)
	}
	delete(c.attributes, name)
	return a
}

func (c *call) required(name string, kind attributeKind) *attribute {
	a := c.attribute(name, kind)
	if a == nil {
		ir.Fail("attribute %q is missing", name)
	}
	return a
}

func (c *call) intAttr(name string, absent int) int {
	if a := c.attribute(name, kindInt); a != nil {
		return int(a.integer)
	}
	return absent
}

func (c *call) intsAttr(name string, absent []int) []int {
	a := c.attribute(name, kindInts)
	if a == nil {
		return absent
	}
	elements := make([]int, len(a.integers))
	for i, x := range a.integers {
		elements[i] = int(x)
	}
	return elements
}

func (c *call) floatAttr(name string, absent float64) float64 {
	if a := c.attribute(name, kindFloat); a != nil {
		return a.float
	}
	return absent
}

// flag reads an attribute that is off unless it is given.
func (c *call) flag(name string) bool { return c.intAttr(name, 0) != 0 }

// choice reads a string attribute that must be one of the choices. The first is the default.
func (c *call) choice(name string, choices ...string) string {
	a := c.attribute(name, kindString)
	if a == nil {
		return choices[0]
	}
	if !slices.Contains(choices, a.text) {
		ir.Fail("%s=%q is not supported; it must be one of %s", name, a.text, show.Names(choices))
	}
	return a.text
}

// intChoice is choice for an integer attribute.
func (c *call) intChoice(name string, choices ...int) int {
	x := c.intAttr(name, choices[0])
	if !slices.Contains(choices, x) {
		ir.Fail("%s=%d is not supported; it must be one of %v", name, x, choices)
	}
	return x
}

// axisAttr reads the attribute "axis", as an axis of x counted from the start.
func (c *call) axisAttr(x *ir.Value, absent int) int {
	return axisOf(c.intAttr("axis", absent), x.Rank())
}

// axisOf counts an axis from the start.
func axisOf(axis, rank int) int {
	if axis < -rank || axis >= rank {
		ir.Fail("a tensor with %d axes has no axis %d", rank, axis)
	}
	return (axis + rank) % rank
}

// axesOf counts distinct axes from the start.
func axesOf(axes []int, rank int) []int {
	var out []int
	for _, axis := range axes {
		if axis = axisOf(axis, rank); slices.Contains(out, axis) {
			ir.Fail("axis %d is named twice", axis)
		}
		out = append(out, axis)
	}
	return out
}

// checked returns a shape from the file once it is safe to multiply its extents.
func checked(shape ir.Shape) ir.Shape {
	if err := shape.Check(); err != nil {
		ir.Fail("%w", err)
	}
	return shape
}
