package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// manyClasses is where an output projection becomes a large part of a step, and its logits a large part of the memory.
const manyClasses = 1024

// compactRows moves the rows whose labels count to the front before an output projection, which then stops at the last of them.
// Its gradients stop there too, so a prompt or padding costs the projection nothing.
//
//	cross_entropy(matmul(h, w), labels)  →  unpermute(cross_entropy(matmul(permute(h), w, count), permute(labels)))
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
		ignored := b.Cast(b.Op(ir.OpNot, b.Counted(labels)), ir.I32)
		count := b.Reshape(b.Narrow(b.GroupEnds(ignored, 2), 0, 0, 1))

		b.Scope = product.Scope
		logits := b.LimitedMatMul(ir.Rows, b.Permute(product.Args[0], ignored, 2), product.Args[1], count)
		for _, step := range steps {
			logits = repeatOn(b, step, logits)
		}
		b.Scope = v.Scope
		if labels = b.Permute(labels, ignored, 2); v == graded {
			regraded[correct] = countCorrect(b, logits, labels)
		}
		return b.Reshape(b.Unpermute(b.CrossEntropy(logits, labels), ignored, 2), v.Shape...)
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
