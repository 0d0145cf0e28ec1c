package kernelcheck

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// The periods of inputs are primes, so that no tile, row or k-tile has the elements of another.
const (
	period       = 131071
	periodBlocks = 2039 // of a quantized type
)

// Floats are normal at the first attempt. Those are never equal, as an argmax needs, so the next ones have a few whole
// numbers. One has infinities too, for a kernel that only looks for them. The last hides much, for one that finds a mask's bounds.
const (
	infiniteAttempt = 7
	hidingAttempt   = 8
	attempts        = 9
)

// attempts leaves the infinities out for tensor cores, which multiply the terms that a mask hides by zero.
func (t *Trial) attempts() int {
	if t.Func.Nest == ir.NestMatMul || t.Func.Nest == ir.NestChain {
		return infiniteAttempt
	}
	return attempts
}

// inputs gives the pattern that each argument repeats. Arguments that lie in one place have one.
func (t *Trial) inputs(attempt int) []*ir.Tensor {
	uses, owners, patterns := usesOf(t.Func), t.owners(), []*ir.Tensor{}
	for i, arg := range t.Func.Args() {
		if owners[i] != i {
			patterns = append(patterns, patterns[owners[i]])
		} else {
			patterns = append(patterns, uses[arg].draw(arg.Type, attempt, rand.New(rand.NewPCG(uint64(i*attempts+attempt), uint64(arg.Size())))))
		}
	}
	setFlags(t.Func, patterns)
	return patterns
}

// setFlags gives each argument that is one bool the value under which the kernel does more. The other skips an update, say.
func setFlags(kernel *ir.Func, patterns []*ir.Tensor) {
	work := func(flag *ir.Tensor, value bool) int {
		flag.SetBool(0, value)
		e := newEvaluator(kernel, patterns)
		for _, result := range kernel.Results {
			e.of[result](0)
		}
		return e.work
	}
	for _, flag := range patterns {
		if flag.DType == ir.Bool && flag.Size() == 1 {
			flag.SetBool(0, work(flag, true) >= work(flag, false))
		}
	}
}

// use is what a kernel does with a value, as far as that limits what would make a telling input.
type use struct {
	positive  bool    // a float that ends up under a root, a logarithm or a fraction bar
	deviation float64 // of a matmul's operand, so that its product is near 1

	meaning meaning // of an integer
	extent  int     // of what it indexes, bounds or shares out
	special []int64 // the constants that it is tested for, such as the label that does not count
}

// meaning is what an integer is for. Of two, the later one wins.
type meaning uint8

const (
	plain meaning = iota
	randomKey
	rank       // of which a remainder says what part of a tensor this is
	prediction // a label, which is compared with an argmax that counts down from the extent
	index
	lowerBound
	upperBound
	limit
	groupEnds
	rowCounts
)

func (u *use) merge(other use) {
	u.positive, u.deviation, u.special = u.positive || other.positive, max(u.deviation, other.deviation), append(u.special, other.special...)
	if other.meaning > u.meaning {
		u.meaning, u.extent = other.meaning, other.extent
	}
}

// usesOf follows each op's needs back to the arguments.
func usesOf(kernel *ir.Func) map[*ir.Value]*use {
	uses, users, transient := map[*ir.Value]*use{}, kernel.Users(), kernel.Transients()
	for _, v := range kernel.Values {
		uses[v] = &use{}
	}
	if args := kernel.Args(); kernel.Ragged {
		uses[args[len(args)-1]].merge(use{meaning: rowCounts, extent: kernel.Results[0].Dim(0)})
	}
	for _, v := range slices.Backward(kernel.Values) {
		for i, arg := range v.Args {
			uses[arg].merge(inherited(v, i, *uses[v]))
			uses[arg].merge(needOf(v, i))
		}
		if v.Op == ir.OpMatMul && !transient.Feed(v) {
			gain := math.Sqrt(float64(v.Args[0].Dim(-1)))
			if next := users[v]; v.Transient && len(next) == 1 && next[0].Op == ir.OpMul { // attention's scale
				if scale, ok := next[0].Args[1].Splat(); ok && scale > 0 {
					gain *= scale
				}
			}
			uses[v.Args[0]].merge(use{deviation: 1 / math.Sqrt(gain)})
			uses[v.Args[1]].merge(use{deviation: 1 / math.Sqrt(gain)})
		}
	}
	return uses
}

// inherited is the part of v's use that passes to its operand i.
func inherited(v *ir.Value, i int, u use) use {
	switch v.Op {
	case ir.OpSelect:
		if i > 0 {
			return u
		}
	case ir.OpGather, ir.OpDiv:
		if i == 0 {
			return u
		}
	case ir.OpSub:
		if i == 0 || u.deviation > 0 {
			return u
		}
	case ir.OpMul:
		if v.Args[0] != v.Args[1] && v.DType.IsFloat() {
			return u
		}
	case ir.OpAdd, ir.OpMax, ir.OpMin, ir.OpCast, ir.OpCopy, ir.OpKeep, ir.OpReduceSum, ir.OpReduceMax:
		return u
	default:
		if v.Op.Class() == ir.View {
			return u
		}
	}
	return use{}
}

// needOf is what v itself asks of its operand i.
func needOf(v *ir.Value, i int) use {
	switch {
	case v.Op == ir.OpSqrt, v.Op == ir.OpLog, v.Op == ir.OpDiv && i == 1, v.Op == ir.OpPow && i == 0:
		return use{positive: true}
	case v.Op == ir.OpRem && i == 0 && v.Size() == 1:
		return use{meaning: rank}
	case v.Op == ir.OpRandom:
		return use{meaning: randomKey}
	case (v.Op == ir.OpGather || v.Op == ir.OpScatterAdd) && i == 1:
		return use{meaning: index, extent: v.Args[0].Dim(0)}
	case v.Op == ir.OpMatMul && i == 2:
		u := use{meaning: groupEnds, extent: v.Args[0].Dim(-1)}
		if v.Limited != ir.Unlimited {
			u.meaning = limit
		}
		if v.Grouped == ir.Rows || v.Limited == ir.Rows {
			u.extent = v.Dim(-2)
		}
		return u
	case comparisons[v.Op] == nil:
		return use{}
	}
	other, equality := v.Args[1-i], v.Op == ir.OpEq || v.Op == ir.OpNe
	if constant, ok := other.Splat(); ok && equality && other.DType.IsInt() {
		return use{special: []int64{int64(constant)}}
	}
	for other.Op.Class() == ir.View || other.Op == ir.OpCast || other.Op == ir.OpAdd {
		other = other.Args[0]
	}
	if other.Op == ir.OpSub && equality {
		if classes, ok := other.Args[0].Splat(); ok {
			return use{meaning: prediction, extent: int(classes)}
		}
	}
	switch {
	case other.Op != ir.OpIota:
		return use{}
	case equality:
		return use{meaning: index, extent: other.Shape[other.Axis]}
	case i == 0:
		return use{meaning: lowerBound, extent: other.Shape[other.Axis]}
	}
	return use{meaning: upperBound, extent: other.Shape[other.Axis]}
}

// draw makes the pattern of an argument.
func (u *use) draw(of ir.Type, attempt int, random *rand.Rand) *ir.Tensor {
	n := min(of.Size(), period)
	if of.DType.IsQuantized() {
		n = min(of.Size(), periodBlocks*of.DType.Block())
	}
	if of.DType.IsFloat() {
		return u.drawFloats(of, n, attempt, random).Convert(of.DType)
	}
	pattern := ir.NewTensor(ir.TypeOf(of.DType, n))
	if u.meaning >= groupEnds {
		for i, x := range u.shareOut(n, random) {
			pattern.SetInt(i, int64(x))
		}
		return pattern
	}
	for i := range n {
		pattern.SetInt(i, u.drawInteger(n == 1, attempt, random))
	}
	return pattern
}

func (u *use) drawFloats(of ir.Type, n, attempt int, random *rand.Rand) *ir.Tensor {
	// One number for a tensor or for each row is a scale, a rate, a variance or a softmax's total, or else may have any sign.
	isStatistic := of.Rank() == 0 || of.Size() == 1 || of.Shape[of.Rank()-1] == 1
	deviation := 1.0
	if u.deviation > 0 {
		deviation = u.deviation
	}
	pattern := ir.NewTensor(ir.TypeOf(ir.F32, n))
	for i := range n {
		switch {
		case attempt == infiniteAttempt && random.IntN(8) == 0:
			pattern.SetFloat(i, math.Inf(1))
		case attempt == hidingAttempt && random.IntN(2) == 0:
			pattern.SetFloat(i, math.Inf(-1))
		case attempt > 0:
			pattern.SetFloat(i, float64(1+random.IntN(3)))
		case isStatistic || u.positive:
			pattern.SetFloat(i, 0.5+0.4*random.Float64())
		default:
			pattern.SetFloat(i, deviation*random.NormFloat64())
		}
	}
	return pattern
}

// mostOf is how many of n rows or terms are in use: nearly all, but if possible not whole tiles.
func mostOf(n int) int { return n - min(n/8, 37) }

func (u *use) drawInteger(alone bool, attempt int, random *rand.Rand) int64 {
	switch n := max(u.extent, 1); {
	case len(u.special) > 0 && !alone && random.IntN(8) == 0:
		return u.special[random.IntN(len(u.special))]
	case u.meaning == randomKey:
		return random.Int64()
	case u.meaning == rank && alone: // the first has the indices that are drawn here
		return int64(attempt)
	case u.meaning == prediction:
		return int64(n - 1 - random.IntN(3))
	case u.meaning == index && random.IntN(8) == 0: // the ends are always compared, and a scatter meets them many times
		return int64(random.IntN(2) * (n - 1))
	case u.meaning == index:
		return random.Int64N(int64(n))
	case u.meaning == lowerBound:
		return random.Int64N(int64(n/4 + 1))
	case u.meaning == limit, u.meaning == upperBound && alone:
		return int64(mostOf(n))
	case u.meaning == upperBound:
		return int64(n - 1 - random.IntN(n/2+1))
	case alone: // a step, or a count
		return 3
	case attempt == hidingAttempt:
		return 0
	}
	return random.Int64N(4) // a mask that is mostly set, or the samples of a packed row
}

// shareOut cuts most of the extent into n groups, and gives their ends or their sizes. Of four or more, one is empty.
func (u *use) shareOut(n int, random *rand.Rand) []int {
	used := mostOf(u.extent)
	ends := make([]int, n)
	for i := range ends {
		ends[i] = int((float64(i+1) + random.Float64() - 0.5) * float64(used) / float64(n))
	}
	if ends[n-1] = used; n >= 4 {
		ends[1] = ends[0]
	}
	for i := n - 1; i > 0 && u.meaning == rowCounts; i-- {
		ends[i] -= ends[i-1]
	}
	return ends
}
