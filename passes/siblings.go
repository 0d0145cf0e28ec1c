package passes

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// This is the part of fuse that merges whole kernels, where a launch and a pass over memory cost more than any arithmetic.
// Kernels over the same rows share one pass, as a norm's gradient and those of its weight and bias do. A matmul sums the columns
// of an operand, which is a linear layer's bias gradient. Small maps share one launch.
//
//	dw = call @columns(g, x); dx = call @rows(g, x)  →  dx, dw = call @rows(g, x)

const (
	siblingDistance = 24      // the most calls between two that are merged
	smallKernel     = 1 << 14 // points, which take less time than a launch
	maxBuffers      = 64      // of a merged kernel
)

// mergeSiblings assumes that no two calls share a kernel yet.
func mergeSiblings(f *ir.Func, limits target.LoopLimits) {
	if !limits.MergesKernels {
		return
	}
	s := siblings{limits: limits, uses: map[*ir.Value]int{}, awaits: map[*ir.Value]int{}}
	var collectives []*ir.Value
	for _, v := range f.Values {
		s.count(v.Args, 1)
		for _, arg := range v.Args {
			s.awaits[v] = max(s.awaits[v], s.awaits[arg])
		}
		if v.Op.Class() == ir.Collective {
			collectives = append(collectives, v)
			s.awaits[v] = len(collectives)
		}
	}
	s.sent = f.Upstream(nil, collectives...)
	for i := 0; i < len(f.Values); {
		end := i + 1
		for end < len(f.Values) && f.Values[end].Op == ir.OpResult {
			end++
		}
		s.add(f.Values[i:end])
		i = end
	}
	f.Values = s.done
	f.Prune()
}

type siblings struct {
	limits target.LoopLimits
	done   []*ir.Value
	uses   map[*ir.Value]int
	awaits map[*ir.Value]int  // the last collective that an op needs, counting from 1
	sent   map[*ir.Value]bool // some collective needs it
}

func (s *siblings) count(args []*ir.Value, n int) {
	for _, arg := range args {
		s.uses[arg] += n
	}
}

// add appends an op and its results. A call first takes in those earlier ones that it can, and what needs them then follows it.
func (s *siblings) add(ops []*ir.Value) {
	call, after := ops[0], []*ir.Value(nil)
	for at, distance := len(s.done)-1, 0; call.Op == ir.OpCall && at >= 0 && distance < siblingDistance; at-- {
		earlier := s.done[at]
		if earlier.Op != ir.OpCall {
			continue
		} else if distance++; !s.suit(earlier, call) {
			continue
		}
		if results, followers, others, ok := partitionBetween(earlier, s.done[at+1:], call); ok {
			ops = slices.Concat(ops, s.merge(earlier, results, call))
			s.done, after = append(s.done[:at], others...), append(followers, after...)
		}
	}
	s.done = append(append(s.done, ops...), after...)
}

// partitionBetween sorts the ops between two calls into the first one's results, what follows from those, and the others.
// The followers must not lead to the second call. They trade places with the others, so only one side may have any real work.
func partitionBetween(first *ir.Value, between []*ir.Value, second *ir.Value) (results, followers, others []*ir.Value, ok bool) {
	follows := map[*ir.Value]bool{first: true}
	for _, v := range between {
		switch follows[v] = slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return follows[arg] }); {
		case v.Op == ir.OpResult && v.Args[0] == first:
			results = append(results, v)
		case follows[v]:
			followers = append(followers, v)
		default:
			others = append(others, v)
		}
	}
	// A gradient's reduction may wait for a pass over the same rows. It should not for a launch, since a whole bucket would.
	sharesPass := loopsOf(first.Kernel, second.Kernel).Nest != ir.NestMap
	matters := func(v *ir.Value) bool {
		if v.Op == ir.OpWait {
			v = v.Args[0]
		}
		isSmall := v.Op == ir.OpCall && v.Kernel.Domain.Size() <= smallKernel
		return v.Op != ir.OpLoad && v.Op != ir.OpResult && !isSmall && (!sharesPass || v.Purpose != ir.ForGradients)
	}
	waits := slices.ContainsFunc(second.Args, func(arg *ir.Value) bool { return slices.Contains(followers, arg) })
	return results, followers, others, !waits && (!slices.ContainsFunc(followers, matters) || !slices.ContainsFunc(others, matters))
}

// suit reports whether the loops of one kernel can do the work of two calls, and whether that saves anything.
func (s *siblings) suit(first, second *ir.Value) bool {
	a, b := first.Kernel, second.Kernel
	if a.Ragged || b.Ragged || len(a.Values)+len(b.Values) > 2*maxMembers || len(first.Args)+len(a.Results)+len(second.Args)+len(b.Results) > maxBuffers {
		return false
	}
	isHanded := func(arg *ir.Value) bool { return arg.Op == ir.OpResult && arg.Args[0] == first }
	if a.Nest == ir.NestMap && b.Nest == ir.NestMap {
		// No collective may come to need another, for the two may share a bucket.
		apart := s.awaits[first] != s.awaits[second] || s.awaits[first] > 0 && (s.sent[first] || s.sent[second])
		return !apart && a.Domain.Equal(b.Domain) && a.Domain.Size() <= smallKernel && !slices.ContainsFunc(second.Args, isHanded) &&
			!hasViews(a) && !hasViews(b) && termsOf(a) == termsOf(b) && (termsOf(a) == 0 || len(a.Results)+len(b.Results) <= 2*s.limits.MaxColumnSums)
	}
	if a.Nest == ir.NestMatMul || b.Nest == ir.NestMatMul { // an epilogue cannot wait for the sums, which other blocks make
		return !slices.ContainsFunc(second.Args, isHanded) && (sumsOperand(first, second) || sumsOperand(second, first))
	}
	rows := loopsOf(a, b)
	sharesPass := func(arg *ir.Value) bool {
		return arg.Size() == rows.Domain.Size() && (isHanded(arg) || slices.Contains(first.Args, arg))
	}
	if rows.Nest != ir.NestRows || !slices.ContainsFunc(second.Args, sharesPass) || !s.fitRows(rows, a, b) {
		return false
	}
	for i, param := range b.Args() {
		if isHanded(second.Args[i]) && !staysInRow(b, param, rows) {
			return false
		}
	}
	return true
}

// loopsOf is the one of two kernels whose loops a merged kernel has.
func loopsOf(a, b *ir.Func) *ir.Func {
	if a.Nest == ir.NestMap {
		return b
	}
	return a
}

// sumsOperand reports whether all that one call does is to sum the columns of an operand of another's matmul, which has no such sum yet.
func sumsOperand(sum, product *ir.Value) bool {
	k := product.Kernel
	if has, _ := k.OperandSum(); k.Nest != ir.NestMatMul || has != nil || sum.Kernel.Nest != ir.NestMap || len(sum.Kernel.Results) > 1 {
		return false
	}
	var same func(x, y *ir.Value) bool
	same = func(x, y *ir.Value) bool {
		if x.Op == ir.OpArg && y.Op == ir.OpArg {
			return sum.Args[slices.Index(sum.Kernel.Args(), x)] == product.Args[slices.Index(k.Args(), y)]
		}
		return x.Signature() == y.Signature() && slices.EqualFunc(x.Args, y.Args, same)
	}
	return sum.Kernel.Results[0].SummedOperand(k.FirstMatMul(), same) >= 0
}

func hasViews(k *ir.Func) bool {
	return slices.ContainsFunc(k.Values, func(v *ir.Value) bool {
		return v.Op.Class() == ir.View && v.Op != ir.OpReshape && v.Op != ir.OpBroadcast
	})
}

// termsOf is how many terms each point of a map reduces, or 0.
func termsOf(k *ir.Func) int {
	if i := slices.IndexFunc(k.Values, func(v *ir.Value) bool { return v.Op.Class() == ir.Reduction }); i >= 0 {
		return k.Values[i].Args[0].Size() / k.Values[i].Size()
	}
	return 0
}

// fitRows reports whether each kernel has the given rows or only sums their columns, and whether registers can hold those sums.
func (s *siblings) fitRows(rows *ir.Func, kernels ...*ir.Func) bool {
	var sums []*ir.Value
	for _, k := range kernels {
		own := slices.DeleteFunc(slices.Clone(k.Results), func(r *ir.Value) bool { return !rows.SumsColumns(r) })
		if sums = append(sums, own...); k.Nest == ir.NestMap && len(own) == len(k.Results) {
			continue
		} else if k.Nest != ir.NestRows || !k.Domain.Equal(rows.Domain) {
			return false
		}
	}
	columns := rows.Domain[1]
	misfit := func(sum *ir.Value) bool {
		return sum.Size() != sums[0].Size() || sum.Args[0].Dim(1) > runDown(rows.Domain.Size(), s.limits)
	}
	otherLength := func(v *ir.Value) bool { return v.RowLength() > columns }
	return len(sums) == 0 || len(sums) <= s.limits.MaxColumnSums && s.limits.MinHeldRow <= columns && columns <= s.limits.MaxHeldRow &&
		columns%s.limits.HeldRowUnit == 0 && !slices.ContainsFunc(sums, misfit) && !slices.ContainsFunc(rows.Values, otherLength)
}

// staysInRow reports whether a kernel needs each row of an argument only for the same row of some loops.
func staysInRow(k *ir.Func, param *ir.Value, rows *ir.Func) bool {
	reached := k.Downstream(func(v *ir.Value) bool { return v == param }, nil)
	for v := range reached {
		spreads := func(arg *ir.Value) bool { return reached[arg] && arg.Shape.Repeats(v.Shape) == 0 }
		switch class := v.Op.Class(); {
		case rows.SumsColumns(v), dropsMargin(v):
		case v.Size() != rows.Domain[0] && v.Size() != rows.Domain.Size():
			return false
		case class == ir.Elementwise || v.Op == ir.OpBroadcast:
			if slices.ContainsFunc(v.Args, spreads) {
				return false
			}
		case v != param && v.Op != ir.OpReshape && v.RowLength() == 0:
			return false
		}
	}
	return true
}

// merge makes the second call do the work of both. It returns those results of the first that are still needed, which are now the second's.
func (s *siblings) merge(first *ir.Value, results []*ir.Value, second *ir.Value) (needed []*ir.Value) {
	loops := loopsOf(first.Kernel, second.Kernel)
	merged := &ir.Func{Nest: loops.Nest, Domain: loops.Domain}
	var args, params []*ir.Value
	inside, byText, number := map[*ir.Value]*ir.Value{}, map[string]*ir.Value{}, map[*ir.Value]int{}
	include := func(call *ir.Value) {
		for i, v := range call.Kernel.Values {
			if v.Op == ir.OpArg {
				if inside[call.Args[i]] == nil {
					inside[call.Args[i]], args, params = v, append(args, call.Args[i]), append(params, v)
				}
				inside[v] = inside[call.Args[i]]
			} else {
				text := v.Signature()
				for j, arg := range v.Args {
					v.Args[j] = inside[arg]
					text += fmt.Sprint(" ", number[v.Args[j]])
				}
				if byText[text] == nil {
					byText[text], merged.Values = v, append(merged.Values, v)
				}
				inside[v] = byText[text]
			}
			number[v] = len(number)
		}
		s.count(call.Args, -1)
	}
	include(first)
	for _, r := range results {
		inside[r] = inside[first.Kernel.Results[r.Index]]
	}
	include(second)
	for _, r := range second.Kernel.Results {
		merged.Results = append(merged.Results, inside[r])
	}
	for _, r := range results {
		if s.uses[r] > 0 {
			r.Args, r.Index, needed = []*ir.Value{second}, len(merged.Results), append(needed, r)
			merged.Results = append(merged.Results, inside[r])
		}
	}
	merged.Values = slices.Concat(params, merged.Values)
	second.Kernel, second.Args = merged, args
	s.awaits[second], s.sent[second] = max(s.awaits[first], s.awaits[second]), s.sent[first] || s.sent[second]
	s.count(args, 1)
	return needed
}
