package interp

import (
	"errors"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// MaxFolded is the most elements that [Folder] will write out for one op.
const MaxFolded = 1 << 27

// ErrNotConstant means that a value depends on data, on state or on a composite, or is past [MaxFolded].
var ErrNotConstant = errors.New("the value is not known at compile time")

// Folder computes values that depend only on constants, and remembers them. Its zero value is ready.
type Folder struct {
	constant map[*ir.Value]bool
	values   map[*ir.Value]*Constant
}

// IsConstant reports whether v depends only on constants. It computes nothing.
func (f *Folder) IsConstant(v *ir.Value) bool {
	if f.constant == nil {
		f.constant, f.values = map[*ir.Value]bool{}, map[*ir.Value]*Constant{}
	}
	is, known := f.constant[v]
	if !known {
		class := v.Op.Class()
		is = v.Op == ir.OpConst || v.Op == ir.OpExtent || v.Op == ir.OpIota || v.Op == ir.OpRowsLike || ir.Elementwise <= class && class <= ir.Contraction
		for _, arg := range v.DataArgs() {
			is = is && f.IsConstant(arg)
		}
		f.constant[v] = is
	}
	return is
}

// Value computes all of v's elements, or returns [ErrNotConstant].
func (f *Folder) Value(v *ir.Value) (*ir.Tensor, error) {
	if c := f.Fold(v); c != nil {
		if t := c.Dense(); t != nil {
			return t, nil
		}
	}
	return nil, ErrNotConstant
}

// Fold computes v without writing out what repeats. It returns nil if v is not constant, or is past [MaxFolded] even so.
func (f *Folder) Fold(v *ir.Value) *Constant {
	if !f.IsConstant(v) {
		return nil
	}
	if c, tried := f.values[v]; tried {
		return c
	}
	var args []*Constant
	for _, arg := range v.DataArgs() {
		args = append(args, f.Fold(arg))
	}
	if f.values[v] = nil; !slices.Contains(args, nil) {
		f.values[v] = foldOp(v, args)
	}
	return f.values[v]
}

// foldOp tries the op's own rule, which keeps its result small, and otherwise leaves it to the interpreter.
func foldOp(v *ir.Value, args []*Constant) (c *Constant) {
	switch class := v.Op.Class(); {
	case v.Size() == 0 || slices.ContainsFunc(args, func(arg *Constant) bool { return arg.Size() == 0 }):
	case v.Op == ir.OpConst:
		return constantOf(v.Type, v.Data)
	case v.Op == ir.OpIota:
		return foldIota(v)
	case v.Op == ir.OpRowsLike:
		return args[0]
	case v.Op == ir.OpBroadcast:
		return args[0].broadcast(v.Shape)
	case v.Op == ir.OpTranspose:
		return foldTranspose(v, args[0])
	case v.Op == ir.OpReshape:
		c = foldReshape(v, args[0])
	case v.Op == ir.OpGather:
		c = foldGather(v, args[0], args[1])
	case class == ir.Elementwise:
		for i, arg := range args {
			args[i] = arg.broadcast(v.Shape)
		}
		if c = foldLinear(v, args); c == nil {
			return apply(v, args, func(arg *Constant, axis int) bool { return arg.uniform(axis) })
		}
	case class == ir.Reduction, v.Op == ir.OpSlice, v.Op == ir.OpPad, v.Op == ir.OpConcat:
		return apply(v, args, func(_ *Constant, axis int) bool {
			return passesOver(v, axis) && !slices.ContainsFunc(args, func(arg *Constant) bool { return !arg.uniform(axis) })
		})
	}
	if c == nil {
		return apply(v, args, nil)
	}
	return c
}

// passesOver reports whether an op that keeps its operands' axes gives a uniform result along one where they are uniform.
func passesOver(v *ir.Value, axis int) bool {
	switch v.Op {
	case ir.OpSlice:
		return true
	case ir.OpConcat:
		return axis != v.Axis
	}
	return v.Shape[axis] == v.Args[0].Shape[axis]
}

// apply interprets v on its operands, written out but for the axes that skips picks, if it is not nil.
// The result has extent 1 wherever all of them are skipped.
func apply(v *ir.Value, args []*Constant, skips func(arg *Constant, axis int) bool) *Constant {
	small, operands := *v, make([]*ir.Tensor, len(args))
	for i, arg := range args {
		if operands[i] = arg.spell(func(axis int) bool { return skips != nil && skips(arg, axis) }); operands[i] == nil {
			return nil
		}
	}
	small.Shape, small.Start = slices.Clone(v.Shape), slices.Clone(v.Start)
	for axis := range small.Shape {
		if skips != nil && !slices.ContainsFunc(args, func(arg *Constant) bool { return !skips(arg, axis) }) {
			if small.Shape[axis] = 1; small.Start != nil {
				small.Start[axis] = 0
			}
		}
	}
	if small.Size() > MaxFolded {
		return nil
	}
	return constantOf(v.Type, Apply(&small, operands...))
}

func foldIota(v *ir.Value) *Constant {
	c, line := constantOf(v.Type, ir.NewTensor(ir.Type{DType: v.DType, Shape: ones(v.Rank())})), *v
	if c.Slopes[v.Axis] = 1; v.Shape[v.Axis] > 1 && c.exact() {
		return c
	}
	if line.Shape = c.Tile.Shape.With(v.Axis, v.Shape[v.Axis]); line.Size() > MaxFolded {
		return nil
	}
	return constantOf(v.Type, Apply(&line))
}

// exact reports whether c's elements are integers that neither their type nor a float64 would wrap or round.
func (c *Constant) exact() bool {
	if !c.DType.IsInt() {
		return false
	}
	low, high := c.Bounds()
	return max(-low, high) < math.Ldexp(1, min(c.DType.Bits()-1, 52))
}

// foldLinear keeps slopes through the integer ops that are linear in them. It returns nil for any other.
func foldLinear(v *ir.Value, args []*Constant) *Constant {
	if !slices.ContainsFunc(args, (*Constant).Slanted) || slices.ContainsFunc(args, func(arg *Constant) bool { return !arg.exact() }) {
		return nil
	}
	var factors [2]float64 // of each operand's slopes
	switch x, y := args[0], args[len(args)-1]; {
	case v.Op == ir.OpCast:
		factors[0] = 1
	case v.Op == ir.OpAdd:
		factors = [2]float64{1, 1}
	case v.Op == ir.OpSub:
		factors = [2]float64{1, -1}
	case v.Op == ir.OpMul && y.Tile.Size() == 1 && !y.Slanted():
		factors[0] = y.Tile.Float(0)
	case v.Op == ir.OpMul && x.Tile.Size() == 1 && !x.Slanted():
		factors[1] = x.Tile.Float(0)
	default:
		return nil
	}
	tiles, slopes := make([]*Constant, len(args)), make([]int64, v.Rank())
	for i, arg := range args {
		tiles[i] = constantOf(arg.Type, arg.Tile)
		for axis, slope := range arg.Slopes {
			if math.Abs(factors[i]*float64(slope)) >= 1<<52 {
				return nil
			}
			slopes[axis] += int64(factors[i]) * slope
		}
	}
	c := apply(v, tiles, func(arg *Constant, axis int) bool { return arg.uniform(axis) })
	if c == nil {
		return nil
	}
	if c.Slopes = slopes; !c.exact() {
		return nil
	}
	return c
}

func foldTranspose(v *ir.Value, x *Constant) *Constant {
	small, slopes := *v, make([]int64, v.Rank())
	small.Shape = make(ir.Shape, v.Rank())
	for i, axis := range v.Axes {
		small.Shape[i], slopes[i] = x.Tile.Shape[axis], x.Slopes[axis]
	}
	return &Constant{v.Type, Apply(&small, x.Tile), slopes}
}

// foldReshape keeps all of x's form if only axes of extent 1 come and go. Otherwise, x repeats with some period if its
// first axes are uniform, and so does the result. It returns nil if that period does not line up with the result's axes.
func foldReshape(v *ir.Value, x *Constant) *Constant {
	tile, slopes, from := ones(v.Rank()), make([]int64, v.Rank()), 0
	isUnit := func(n int) bool { return n == 1 }
	if slices.Equal(slices.DeleteFunc(slices.Clone(x.Shape), isUnit), slices.DeleteFunc(slices.Clone(v.Shape), isUnit)) {
		for axis, n := range v.Shape {
			if n > 1 {
				from += slices.IndexFunc(x.Shape[from:], func(n int) bool { return n > 1 })
				tile[axis], slopes[axis], from = x.Tile.Shape[from], x.Slopes[from], from+1
			}
		}
		return &Constant{v.Type, reshaped(x.Tile, tile), slopes}
	}
	for from < x.Rank() && x.uniform(from) {
		from++
	}
	one := *x // one period
	if from < x.Rank() && x.Slopes[from] == 0 {
		one.Shape = x.Shape.With(from, x.Tile.Shape[from])
	}
	period := one.spell(func(axis int) bool { return axis < from })
	if period == nil {
		return nil
	}
	for axis, rest := v.Rank()-1, period.Size(); rest > 1; axis-- {
		if tile[axis] = min(rest, v.Shape[axis]); max(rest, v.Shape[axis])%tile[axis] != 0 {
			return nil
		}
		rest /= tile[axis]
	}
	return constantOf(v.Type, reshaped(period, tile))
}

// foldGather looks only at one period of a table. Slopes of whole periods, such as one for each sample, then change nothing.
func foldGather(v *ir.Value, table, indices *Constant) *Constant {
	if table.Slanted() {
		if table = constantOf(table.Type, table.Compact()); table.Tile == nil {
			return nil
		}
	}
	rows, period := int64(table.Shape[0]), int64(table.Tile.Shape[0])
	level, inRange := constantOf(indices.Type, indices.Tile), indices.Within(0, table.Shape[0])
	for axis, slope := range indices.Slopes {
		if !inRange || slope%period != 0 {
			level.Slopes[axis] = slope
		}
	}
	picks := level.Compact()
	if picks == nil || picks.Size() > MaxFolded/table.Tile.Shape[1:].Size() {
		return nil
	}
	inPeriod, small := ir.NewTensor(ir.Type{DType: ir.I64, Shape: picks.Shape}), *v
	for i := range picks.Size() {
		row := picks.Int(i)
		if !inRange {
			row = min(max(row, 0), rows-1)
		}
		inPeriod.SetInt(i, (row%period+period)%period)
	}
	small.Shape = slices.Concat(picks.Shape, table.Tile.Shape[1:])
	return constantOf(v.Type, Apply(&small, table.Tile, inPeriod))
}
