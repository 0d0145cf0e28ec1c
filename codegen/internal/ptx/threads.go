package ptx

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// below builds body for only those threads whose i is below n.
func (k *kernel) below(i index.Index, n int, body func(i index.Index)) {
	if confined, inside := i.Confine(k.Builder, n); inside == nil {
		body(confined)
	} else {
		k.If(inside, func() { body(index.Of(i.Value(k.Builder, loop.I64), n)) }, nil)
	}
}

// share distributes [0, n) among some threads, round robin. Each folds body over its own part, starting from first.
func (k *kernel) share(n int, member index.Index, members int, first *loop.Value, body func(i index.Index, carried *loop.Value) *loop.Value) *loop.Value {
	if n%members == 0 {
		return index.Fold(k.Builder, n/members, []*loop.Value{first}, func(turn index.Index, carried []*loop.Value) []*loop.Value {
			return []*loop.Value{body(turn.Times(members).Add(member), carried[0])}
		})[0]
	}
	return k.Fold(member.Value(k.Builder, loop.I64), k.Index(n), members, []*loop.Value{first}, func(i *loop.Value, carried []*loop.Value) []*loop.Value {
		return []*loop.Value{body(index.Of(i, n), carried[0])}
	})[0]
}

// eachShared shares out [0, n) among the block's threads.
func (k *kernel) eachShared(n int, body func(i index.Index)) {
	index.Each(k.Builder, index.CeilDiv(n, k.threads), func(turn index.Index) { k.below(turn.Times(k.threads).Add(k.thread), n, body) })
}

// vector is the ith run of some lanes.
func (k *kernel) vector(i index.Index, lanes int) index.Index {
	return i.Times(lanes).Add(index.Lanes(k.Builder, lanes))
}

func (k *kernel) int32(i index.Index) *loop.Value { return i.Value(k.Builder, loop.I32) }

// unflatten hides how the positions are related. So their bounds survive any sum, and the divisions of views cancel.
func (k *kernel) unflatten(i index.Index, shape []int) []index.Index {
	at := i.Unflatten(k.Builder, shape)
	for axis, position := range at {
		at[axis] = index.Of(position.Value(k.Builder, loop.I64), shape[axis])
	}
	return at
}

// split is i / n and i mod n in that way, for an i below count·n.
func (k *kernel) split(i index.Index, count, n int) (q, r index.Index) {
	at := k.unflatten(i, []int{count, n})
	return at[0], at[1]
}

// barrier waits for all the threads of the block, or of this thread's role in it.
func (k *kernel) barrier() {
	if k.ownBarrier != nil {
		k.syncAt(*k.ownBarrier, k.threads)
	} else {
		k.Together("llvm.nvvm.barrier0", loop.None)
	}
}

func (k *kernel) commitCopies() { k.asm("cp.async.commit_group;", 0) }

// awaitCopies waits for all but the latest few groups of this thread's copies.
func (k *kernel) awaitCopies(latest int) { k.asm(fmt.Sprintf("cp.async.wait_group %d;", latest), 0) }

// exchange returns v as the thread has it whose lane differs from this one's by the given bits.
func (k *kernel) exchange(v *loop.Value, bits int) *loop.Value {
	word := func(w *loop.Value) *loop.Value {
		everyLane := k.Int(loop.I32, -1)
		return k.Together("llvm.nvvm.shfl.sync.bfly.i32", loop.I32, everyLane, w, k.Int(loop.I32, int64(bits)), k.Int(loop.I32, warpSize-1))
	}
	if v.Kind != loop.I64 {
		return k.Bitcast(word(k.Bitcast(v, loop.I32)), v.Kind)
	}
	half := func(w *loop.Value) *loop.Value { return k.ZeroExtend(word(k.Convert(w, loop.I32)), loop.I64) }
	return k.Op(loop.Or, half(v), k.Imm(loop.ShiftLeft, half(k.Imm(loop.ShiftRight, v, 32)), 32))
}

// uniform tells ptxas that a warp's threads agree on a word, so that it keeps what follows from it in uniform registers.
func (k *kernel) uniform(v *loop.Value) *loop.Value {
	return k.Together("llvm.nvvm.shfl.sync.idx.i32", loop.I32, k.Int(loop.I32, -1), v, k.Int(loop.I32, 0), k.Int(loop.I32, warpSize-1))
}

// scanLanes combines what the lanes before this one have, and what all of the warp has.
func (k *kernel) scanLanes(m element.Monoid, v *loop.Value) (before, total *loop.Value) {
	before = m.Identity
	for distance := 1; distance < warpSize; distance *= 2 {
		other, follows := k.exchange(v, distance), k.Imm(loop.Ne, k.Imm(loop.And, k.int32(k.thread), int64(distance)), 0)
		before, v = k.Select(follows, m.Combine(before, other), before), m.Combine(v, other)
	}
	return before, v
}

// counting adds up 32-bit integers.
func (k *kernel) counting() element.Monoid {
	return element.Monoid{Identity: k.Int(loop.I32, 0), Combine: func(x, y *loop.Value) *loop.Value { return k.Op(loop.Add, x, y) }}
}

// Instructions that LLVM lacks, or spells differently in each version, are inline assembly.
// In its text, $0 and on are the results and then the operands.

var registerClasses = map[loop.Kind]string{loop.I32: "r", loop.I64: "l", loop.F32: "f"}

// asm runs an instruction that gives n words.
func (k *kernel) asm(text string, n int, operands ...*loop.Value) []*loop.Value {
	kind := loop.I32
	if n == 0 {
		kind = loop.None
	}
	return k.Asm(text, constrain(slices.Repeat([]string{"=r"}, n), operands), kind, n, operands...)
}

// accumulate runs an instruction that updates sums in place. In its text, the operands follow two sets of sums.
func (k *kernel) accumulate(text string, sums []*loop.Value, operands ...*loop.Value) []*loop.Value {
	tied := slices.Repeat([]string{"=f"}, len(sums))
	for i := range sums {
		tied = append(tied, fmt.Sprint(i))
	}
	return k.Asm(text, constrain(tied, operands), loop.F32, len(sums), slices.Concat(sums, operands)...)
}

func constrain(constraints []string, operands []*loop.Value) string {
	for _, v := range operands {
		constraints = append(constraints, registerClasses[v.Kind])
	}
	return strings.Join(append(constraints, "~{memory}"), ",")
}

// registers is the text of a vector operand.
func registers(first, n int) string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprint("$", first+i)
	}
	return "{" + strings.Join(names, ",") + "}"
}
