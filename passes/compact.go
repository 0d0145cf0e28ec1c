package passes

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// manyClasses is where an output projection becomes a large part of a step, and its logits a large part of the memory.
const manyClasses = 1024

// compactRows moves the rows whose labels count to the front before an output projection, which then stops at the last of them.
// Its gradients stop there too, so a prompt or padding costs the projection nothing.
//
//	cross_entropy(matmul(h, w), labels)  →  gather(cross_entropy(matmul(gather(h, order), w, count), gather(labels, order)), places)
func compactRows(c *compilation) {
	if c.Strategy.Reproducible.On { // a pipeline's cuts decide where this applies, and it changes the order of sums
		return
	}
	for _, f := range c.Funcs {
		if slices.ContainsFunc(f.Values, hasManyClasses) {
			compactFunc(c.Module, f)
		}
	}
}

func hasManyClasses(v *ir.Value) bool {
	return v.Op == ir.OpCrossEntropy && v.Args[0].Dim(-1) >= manyClasses && v.Size() > 1
}

func compactFunc(m *ir.Module, f *ir.Func) {
	users, regraded := f.Users(), map[*ir.Value]*ir.Value{}
	graded, correct := gradedLoss(f)
	if graded != nil { // what reads its logits after it is the accuracy, which moves along
		readers := users[graded.Args[0]]
		users[graded.Args[0]] = readers[:slices.Index(readers, graded)+1]
	}
	f.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if !hasManyClasses(v) {
			return regraded[v]
		}
		product, steps := projectionOf(v.Args[0], users)
		if product == nil {
			return nil
		}
		labels := b.Reshape(v.Args[1], v.Size())
		places, count := partition(b, b.Counted(labels))
		order := b.Op(ir.OpScatterAdd, b.Full(places.Type, 0), places, b.Iota(places.Type, 0))

		b.Scope = product.Scope
		logits := b.LimitedMatMul(ir.Rows, b.Op(ir.OpCopy, b.Gather(product.Args[0], order)), product.Args[1], count)
		for _, step := range steps {
			logits = repeatOn(b, step, logits)
		}
		b.Scope = v.Scope
		if labels = b.Gather(labels, order); v == graded {
			regraded[correct] = countCorrect(b, logits, labels)
		}
		return b.Reshape(b.Gather(b.CrossEntropy(logits, labels), places), v.Shape...)
	})
	f.Prune()
}

// projectionOf finds the matmul that logits come from, and the elementwise ops between, such as a bias and casts.
// Those must treat all rows alike, and nothing else may need any of them. It returns nil otherwise.
func projectionOf(logits *ir.Value, users map[*ir.Value][]*ir.Value) (product *ir.Value, steps []*ir.Value) {
	for x := logits; len(users[x]) == 1 && x.Rank() > 1 && x.Dim(-1) == logits.Dim(-1); {
		varying := slices.DeleteFunc(slices.Clone(x.Args), isOneRow)
		switch {
		case isProduct(x) && x.Rank() == 2 && !x.FP8 && x.Args[0].Dim(1) < x.Dim(1):
			return x, steps
		case len(varying) != 1 || varying[0].Size() != x.Size():
			return nil, nil
		case x.Op.Class() == ir.Elementwise:
			steps = slices.Insert(steps, 0, x)
		case x.Op != ir.OpReshape:
			return nil, nil
		}
		x = varying[0]
	}
	return nil, nil
}

func isOneRow(v *ir.Value) bool { return v.Rank() == 0 || v.Size() == v.Dim(-1) }

// repeatOn applies one of [projectionOf]'s steps to another matrix.
func repeatOn(b *ir.Builder, step, matrix *ir.Value) *ir.Value {
	dup := *step
	dup.Args = nil
	for _, arg := range step.Args {
		if isOneRow(arg) {
			dup.Args = append(dup.Args, b.Reshape(arg, arg.Size()))
		} else {
			dup.Args = append(dup.Args, matrix)
		}
	}
	return b.Emit(dup)
}

// partition gives each element of a vector its place in a stable order that has the true ones first, and counts those.
func partition(b *ir.Builder, first *ir.Value) (places, count *ir.Value) {
	n := first.Size()
	side := int(math.Ceil(math.Sqrt(float64(n))))
	ones := b.Reshape(b.Frame(b.Cast(first, ir.I32), 0, 0, side*side), side, side)
	totals := b.Reshape(b.Sum(ones, 1), 1, side)
	before := b.Add(sumsBefore(b, ones), b.Reshape(sumsBefore(b, totals), side, 1))
	before, count = b.Narrow(b.Reshape(before, side*side), 0, 0, n), b.Total(totals)
	return b.Select(first, before, b.Add(count, b.Sub(b.Iota(before.Type, 0), before))), count
}

// sumsBefore is the sum of what comes before each element in its row. It takes n² steps for a row, so rows should be short.
func sumsBefore(b *ir.Builder, x *ir.Value) *ir.Value {
	n := x.Dim(1)
	earlier := b.Op(ir.OpLt, b.Iota(ir.TypeOf(ir.I32, n), 0), b.Iota(ir.TypeOf(ir.I32, n, 1), 0))
	return b.Reshape(b.Sum(b.Where(earlier, b.Reshape(x, x.Dim(0), 1, n)), 2), x.Shape...)
}
