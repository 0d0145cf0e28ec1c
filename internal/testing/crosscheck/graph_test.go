package crosscheck

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"

	"pgregory.net/rapid"

	"github.com/dscc-dev/dscc/ir"
)

// graph grows a random model whose values all stay near 1, so that one tolerance suits them all.
type graph struct {
	*ir.Builder
	t       *rapid.T
	numbers *rand.Rand
	dtype   ir.DType
	values  []*ir.Value
	rounds  bool // some value is a 16-bit float
}

var extents = []int{1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 32, 35, 64, 131}

const largest = 6000

// newGraph returns a graph and a scalar that depends on its last value and on some others.
// Those values are also stored, to buffers.
func newGraph(t *rapid.T, dtype ir.DType) (*graph, *ir.Value) {
	g := &graph{Builder: (&ir.Module{}).NewFunc(ir.Model), t: t, dtype: dtype,
		numbers: rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "numbers"), 0))}
	var shape ir.Shape
	for range 1 + g.choose(3) {
		shape = append(shape, g.extent(largest/shape.Size()))
	}
	g.values = append(g.values, g.param(shape...))
	for range 4 + g.choose(10) {
		x := g.values[max(len(g.values)-1-g.choose(4)/2*g.choose(4), 0)]
		if v := steps[g.choose(len(steps))](g, x); v.Size() <= largest && v.Rank() > 0 {
			g.values = append(g.values, v)
		}
	}
	loss := g.Scalar(dtype, 0)
	for i, v := range g.values {
		if i == len(g.values)-1 || g.choose(4) == 0 {
			g.Store(g.Module.Declare(ir.Buffer, strconv.Itoa(i), v.Type), v)
			loss = g.Add(loss, g.Total(g.Mul(v, g.Const(g.noise(v.Shape)))))
		}
	}
	return g, loss
}

// choose draws from [0, n). rapid favours small draws, so they go through a hash; 0 still shrinks to 0.
func (g *graph) choose(n int) int {
	return int(rapid.Uint32().Draw(g.t, "choice") * 2654435761 >> 8 % uint32(n))
}

func (g *graph) extent(limit int) int { return max(min(extents[g.choose(len(extents))], limit), 1) }

func (g *graph) noise(shape ir.Shape) *ir.Tensor {
	t := ir.NewTensor(ir.Type{DType: g.dtype, Shape: shape})
	for i := range t.Size() {
		t.SetFloat(i, 2*g.numbers.Float64()-1)
	}
	return t
}

func (g *graph) load(role ir.Role, init *ir.Tensor) *ir.Value {
	global := g.Module.Declare(role, "t"+strconv.Itoa(len(g.Module.Globals)), init.Type)
	global.Init = init
	return g.Load(global)
}

func (g *graph) param(shape ...int) *ir.Value { return g.load(ir.Param, g.noise(shape)) }

func (g *graph) indices(limit int, shape ...int) *ir.Value {
	t := ir.NewTensor(ir.TypeOf([]ir.DType{ir.I32, ir.I64}[g.choose(2)], shape...))
	for i := range t.Size() {
		t.SetInt(i, g.numbers.Int64N(int64(limit)))
	}
	return g.load(ir.Buffer, t)
}

// partner is an earlier value that broadcasts to the shape of x, or a new parameter that does.
func (g *graph) partner(x *ir.Value) *ir.Value {
	fitting := slices.DeleteFunc(slices.Clone(g.values), func(v *ir.Value) bool {
		joined, ok := ir.BroadcastShapes(v.Shape, x.Shape)
		return v == x || !ok || !joined.Equal(x.Shape)
	})
	if len(fitting) > 0 && g.choose(3) > 0 {
		return fitting[g.choose(len(fitting))]
	}
	shape := slices.Clone(x.Shape[g.choose(2)*g.choose(x.Rank()):])
	for axis := range shape {
		if g.choose(4) == 0 {
			shape[axis] = 1
		}
	}
	return g.param(shape...)
}

func (g *graph) positive(x *ir.Value) *ir.Value { return g.Add(g.Mul(x, x), g.Like(x, 0.5)) }

func (g *graph) shrink(x *ir.Value, terms int) *ir.Value {
	return g.Scale(x, 1/math.Sqrt(float64(terms)))
}

func (g *graph) someAxes(x *ir.Value) []int {
	axes := slices.DeleteFunc(ir.AxisRange(0, x.Rank()), func(int) bool { return g.choose(2) == 0 })
	if len(axes) == 0 {
		return []int{x.Rank() - 1}
	}
	return axes
}

// window chooses, for each axis of whole, a stretch of it with any step.
func (g *graph) window(whole ir.Shape) (start, step []int, part ir.Shape) {
	for _, n := range whole {
		first, stride, count := 0, 1, n
		if g.choose(2) == 0 {
			first, stride = g.choose(n), []int{1, 1, 2, 3, -1, -2}[g.choose(6)]
			if count = (n-1-first)/stride + 1; stride < 0 {
				count = first/-stride + 1
			}
			count -= g.choose(2) * g.choose(count)
		}
		start, step, part = append(start, first), append(step, stride), append(part, count)
	}
	return start, step, part
}

func transpose(g *graph, x *ir.Value) *ir.Value {
	return g.Transpose(x, rapid.Permutation(ir.AxisRange(0, x.Rank())).Draw(g.t, "axes")...)
}

// withConstant gives the simplifier its identities, and their near misses.
func withConstant(g *graph, x *ir.Value) *ir.Value {
	c := g.Like(x, []float64{0, 1, -1, 2}[g.choose(4)])
	switch op := []ir.Op{ir.OpAdd, ir.OpSub, ir.OpMul, ir.OpDiv, ir.OpNeg, ir.OpSelect}[g.choose(6)]; {
	case op == ir.OpDiv:
		return g.Div(x, g.Like(x, []float64{1, 2, -2, 3}[g.choose(4)]))
	case op == ir.OpNeg:
		return g.Op(op, g.Op(op, x))
	case op == ir.OpSelect:
		return g.Select(g.Scalar(ir.Bool, float64(g.choose(2))), x, g.Op(ir.OpSin, x))
	case g.choose(2) == 0:
		return g.Op(op, c, x)
	default:
		return g.Op(op, x, c)
	}
}

var steps = []func(g *graph, x *ir.Value) *ir.Value{
	func(g *graph, x *ir.Value) *ir.Value {
		return g.Op([]ir.Op{ir.OpTanh, ir.OpLogistic, ir.OpErf, ir.OpSin, ir.OpCos, ir.OpNeg, ir.OpAbs}[g.choose(7)], x)
	},
	func(g *graph, x *ir.Value) *ir.Value {
		return g.Op([]ir.Op{ir.OpLog, ir.OpSqrt}[g.choose(2)], g.positive(x))
	},
	func(g *graph, x *ir.Value) *ir.Value { return g.Op(ir.OpExp, g.Op(ir.OpTanh, x)) },
	func(g *graph, x *ir.Value) *ir.Value {
		return g.Op([]ir.Op{ir.OpAdd, ir.OpSub, ir.OpMul}[g.choose(3)], x, g.partner(x))
	},
	func(g *graph, x *ir.Value) *ir.Value { return g.Add(g.partner(x), x) },
	func(g *graph, x *ir.Value) *ir.Value {
		return g.Op([]ir.Op{ir.OpMax, ir.OpMin}[g.choose(2)], x, g.param(x.Dim(-1)))
	},
	func(g *graph, x *ir.Value) *ir.Value { return g.Div(x, g.positive(g.partner(x))) },
	func(g *graph, x *ir.Value) *ir.Value {
		return g.Op(ir.OpPow, g.positive(g.Op(ir.OpSin, x)), g.Op(ir.OpTanh, g.partner(x)))
	},
	func(g *graph, x *ir.Value) *ir.Value {
		position := g.Iota(ir.Type{DType: ir.I32, Shape: x.Shape}, g.choose(x.Rank()))
		return g.Select(g.Op(ir.OpLt, g.Cast(g.indices(8, x.Dim(-1)), ir.I32), position), x, g.partner(x))
	},

	withConstant, withConstant,
	func(g *graph, x *ir.Value) *ir.Value {
		return g.Op(ir.OpPow, g.positive(g.Op(ir.OpSin, x)), g.Like(x, []float64{-2, -1, -0.5, 0.5, 1, 1.5, 2, 3}[g.choose(8)]))
	},

	transpose,
	func(g *graph, x *ir.Value) *ir.Value { return transpose(g, transpose(g, x)) },
	func(g *graph, x *ir.Value) *ir.Value {
		start, step, part := g.window(x.Shape)
		return g.Add(x, g.Pad(g.Broadcast(g.param(1), part), start, step, x.Shape))
	},
	func(g *graph, x *ir.Value) *ir.Value {
		shape := ir.Shape{x.Size()}
		for range 3 {
			if n := extents[g.choose(len(extents))]; shape[0]%n == 0 {
				shape = append(ir.Shape{shape[0] / n, n}, shape[1:]...)
			}
		}
		return g.Reshape(x, shape...)
	},
	func(g *graph, x *ir.Value) *ir.Value {
		axis := g.choose(x.Rank() + 1)
		thin := g.Reshape(x, slices.Insert(slices.Clone(x.Shape), axis, 1)...)
		return g.Broadcast(thin, thin.Shape.With(axis, g.extent(4)))
	},
	func(g *graph, x *ir.Value) *ir.Value {
		start, step, part := g.window(x.Shape)
		return g.Slice(x, start, step, part)
	},
	func(g *graph, x *ir.Value) *ir.Value {
		start, step, part := g.window(x.Shape)
		return g.Add(x, g.Pad(g.param(part...), start, step, x.Shape))
	},
	func(g *graph, x *ir.Value) *ir.Value {
		axis := g.choose(x.Rank())
		return g.Concat(axis, x, g.param(x.Shape.With(axis, g.extent(16))...), g.Op(ir.OpNeg, x))
	},
	func(g *graph, x *ir.Value) *ir.Value {
		return g.Gather(x, g.indices(x.Dim(0), g.extent(8), g.extent(3)))
	},
	func(g *graph, x *ir.Value) *ir.Value {
		n := g.extent(8)
		rows := g.Gather(x, g.indices(x.Dim(0), n))
		return g.Op(ir.OpScatterAdd, x, g.indices(x.Dim(0), n), g.Mul(rows, g.param(x.Shape[1:]...)))
	},

	func(g *graph, x *ir.Value) *ir.Value { return g.Mean(x, g.someAxes(x)...) },
	func(g *graph, x *ir.Value) *ir.Value { // the parameter breaks ties
		return g.Reduce(ir.OpReduceMax, g.Add(x, g.param(x.Shape...)), g.someAxes(x)...)
	},
	func(g *graph, x *ir.Value) *ir.Value { return g.Sub(x, g.Mean(x, g.someAxes(x)...)) },
	func(g *graph, x *ir.Value) *ir.Value {
		return g.shrink(g.MatMul(x, g.param(x.Dim(-1), g.extent(35))), x.Dim(-1))
	},
	func(g *graph, x *ir.Value) *ir.Value {
		return g.shrink(g.MatMul(x, g.Transpose(g.param(g.extent(35), x.Dim(-1)), 1, 0)), x.Dim(-1))
	},
	func(g *graph, x *ir.Value) *ir.Value {
		if x.Rank() < 2 || x.Size()*x.Dim(-2) > 50*largest {
			return x
		}
		triangle := []ir.Triangle{ir.Whole, ir.LowerResult, ir.LowerLeft, ir.UpperLeft}[g.choose(4)]
		return g.Scale(g.Triangular(triangle, x, g.SwapAxes(x, -1, -2)), 1/float64(x.Dim(-1)))
	},
	func(g *graph, x *ir.Value) *ir.Value { // only parameters are rounded: their bits are the same everywhere
		if g.dtype == ir.F64 {
			return x
		}
		g.rounds = true
		half, k := []ir.DType{ir.BF16, ir.F16}[g.choose(2)], g.extent(35)
		left, right := g.Cast(g.param(x.Shape.With(x.Rank()-1, k)...), half), g.Cast(g.param(k, x.Dim(-1)), half)
		return g.Add(x, g.shrink(g.MatMul(g.Mul(left, left), right), k))
	},

	convolve, convolveChannelsFirst, pool,

	func(g *graph, x *ir.Value) *ir.Value { return g.Softmax(x) },
	func(g *graph, x *ir.Value) *ir.Value {
		return g.Op([]ir.Op{ir.OpLogSumExp, ir.OpLogSoftmax}[g.choose(2)], x)
	},
	func(g *graph, x *ir.Value) *ir.Value { return g.LayerNorm(x, 0.3) },
	func(g *graph, x *ir.Value) *ir.Value { return g.RMSNorm(x, 0.3) },
	func(g *graph, x *ir.Value) *ir.Value { return g.Dropout(x, 0.25) },
	func(g *graph, x *ir.Value) *ir.Value {
		labels := g.indices(x.Dim(-1), x.Shape[:x.Rank()-1]...)
		labels.Global.Literal().SetInt(0, []int64{0, ir.IgnoreLabel}[g.choose(2)])
		return g.CrossEntropy(x, labels)
	},
	func(g *graph, x *ir.Value) *ir.Value {
		if x.Rank() < 2 {
			return x
		}
		keys := g.param(x.Shape.With(x.Rank()-2, g.extent(17))...)
		attrs := ir.Attrs{Scale: 1 / float64(x.Dim(-1)), Causal: g.choose(2) == 1, Safe: g.choose(2) == 1, Rate: 0.2 * float64(g.choose(2))}
		return g.Attention(x, keys, g.Op(ir.OpSin, keys), []*ir.Value{nil, g.param(keys.Dim(-2))}[g.choose(2)], attrs)
	},
	attendToItself,
}
