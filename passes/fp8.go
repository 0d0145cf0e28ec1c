package passes

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// markFP8 chooses, as MS-AMP does, the matmuls that have a parameter for an operand, and those
// parameters. Autodiff passes the mark on to their gradients.
func (c *compilation) markFP8(f *ir.Func) {
	for _, v := range f.Values {
		for _, arg := range v.Args {
			if w := weightBeneath(arg); w != nil && !w.DType.IsQuantized() && v.Op == ir.OpMatMul && c.Strategy.FP8 > 0 {
				v.FP8, c.Global(ir.Param, w.Name).FP8 = true, true
			}
		}
	}
}

// lowerToFP8 gives the marked matmuls scaled 8-bit operands: E4M3 for inputs and weights, and E5M2 for
// gradients. Each of their parameters gets an E4M3 working copy, and a master in scaled float16.
//
//	matmul(x, load working w) fp8  →  mul(matmul(round(mul(x, s)), load working w), mul(1/s, w's factor))
func lowerToFP8(c *compilation) {
	if c.Strategy.FP8 == 0 {
		return
	}
	for _, p := range c.WithRole(ir.Param) {
		if !p.FP8 {
			continue
		}
		working := c.Global(ir.Working, p.Name)
		if working == nil {
			working = c.declareBeside(p, ir.Working)
		}
		working.DType, working.Scaled = ir.E4M3, true
		if !p.Frozen {
			p.DType, p.Scaled = ir.F16, true
		}
	}
	for _, f := range c.Funcs {
		q := quantizer{compilation: c, done: map[*ir.Value]scaledValue{}}
		q.run(f)
	}
}

type quantizer struct {
	*compilation
	done      map[*ir.Value]scaledValue // the tensors that have an 8-bit form
	histories int
}

func (q *quantizer) run(f *ir.Func) {
	forward := &ir.Func{Values: slices.Clone(f.Values)}
	dropStores(forward, storedByBackward)
	originals, isInput := slices.Clone(f.Values), map[*ir.Value]bool{}
	for _, v := range forward.Values {
		if v.FP8 {
			isInput[beneathViews(v.Args[0])], isInput[beneathViews(v.Args[1])] = true, true
		}
	}
	f.Rewrite(q.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		original := originals[0]
		originals = originals[1:]
		if v.Op == ir.OpLoad && weightBeneath(v) != nil && q.Global(ir.Param, v.Global.Name).FP8 {
			return q.loadWeight(b, v)
		}
		if !v.FP8 {
			return nil
		}
		var operands [2]scaledValue
		for i, arg := range v.Args[:2] {
			operands[i] = q.operand(b, arg, !isInput[beneathViews(original.Args[i])])
		}
		v.Args[0], v.Args[1], v.FP8, v.Float32 = operands[0].data, operands[1].data, false, false
		return b.Mul(b.Emit(*v), b.Mul(operands[0].factor, operands[1].factor))
	})
	f.Prune()
}

// loadWeight returns a weight for the ops that are no matmuls. Below O3 they read the master, unless it is a shard.
func (q *quantizer) loadWeight(b *ir.Builder, load *ir.Value) *ir.Value {
	p, working := q.Global(ir.Param, load.Global.Name), loadScaled(b, q.Global(ir.Working, load.Global.Name))
	value := working.value(b)
	if q.Strategy.FP8 < 3 && q.placementOf(p).group == "" {
		value = loadValue(b, p)
	}
	value = b.Cast(value, load.DType)
	q.done[value] = working
	return value
}

// operand quantizes v beneath its views, once for all the matmuls that use it.
func (q *quantizer) operand(b *ir.Builder, v *ir.Value, isGradient bool) scaledValue {
	if s, ok := q.done[v]; ok {
		return s
	}
	if v.Op.Class() == ir.View && len(v.Args) == 1 {
		s, view := q.operand(b, v.Args[0], isGradient), *v
		view.Args = []*ir.Value{s.data}
		s.data = b.Emit(view)
		if q.needsFP8AlongK() && v.Op == ir.OpTranspose && !v.SwapsLastAxes() && weightBeneath(s.data) == nil {
			s.data = b.Op(ir.OpCopy, s.data) // heads are merged as they are rounded, so that a row is one run
			q.done[v] = s
		}
		return s
	}
	dtype, kind, amax := ir.E4M3, ir.InputHistory, amaxOf(b, v)
	if isGradient {
		dtype, kind = ir.E5M2, ir.GradientHistory
	}
	q.done[v] = quantize(b, v, dtype, q.delayed(b, kind, amax), amax)
	return q.done[v]
}

// historyNames begins the names under which checkpoints keep the histories.
var historyNames = map[ir.Kind]string{ir.InputHistory: "input", ir.GradientHistory: "gradient"}

// delayed returns the largest of the last 16 amaxes, or the current one until there are so many, and
// records the current one. Evaluation always uses the current one, and records nothing.
func (q *quantizer) delayed(b *ir.Builder, kind ir.Kind, amax *ir.Value) *ir.Value {
	const length = 16
	if b.Func.Phase == ir.Evaluate {
		return amax
	}
	name := fmt.Sprint(historyNames[kind], ".", q.histories)
	if b.Func.Entry != "" && b.Func.Length == 0 { // only a shorter length has the main entry point's matmuls
		name += "/" + b.Func.Entry
	}
	g := q.Declare(ir.Scaling, name, ir.TypeOf(ir.F32, length))
	g.Kind, g.Optional = kind, true
	q.histories++
	positive := func(x *ir.Value) *ir.Value { return b.Op(ir.OpLt, b.Like(x, 0), x) }
	history := b.Load(g)
	longer := b.Concat(0, b.Reshape(amax, 1), b.Narrow(history, 0, 0, length-1))
	b.Store(g, b.Select(b.Op(ir.OpAnd, positive(amax), isFinite(b, amax)), longer, history))
	return b.Select(positive(b.Reshape(b.Narrow(history, 0, length-1, 1))), amaxOf(b, history), amax)
}
