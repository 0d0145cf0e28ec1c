package element

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// Group is one group of a grouped matmul, while code is built for it. The zero value is that of any other matmul.
type Group struct {
	Index    index.Index
	From, To *loop.Value // its rows or terms. They are in bounds and in order, whatever the ends are
	Real     *loop.Value // of rows, the condition that they are not those past the last end, whose product is zero
}

// end is where a group ends, if that lies between two bounds.
func (l *Lowerer) end(product *ir.Value, group index.Index, least, most *loop.Value) *loop.Value {
	return l.Min(l.Max(l.Convert(l.At(product.Args[2], group), loop.I64), least), most)
}

// TermsOf is a group of a matmul that is grouped in depth.
func (l *Lowerer) TermsOf(product *ir.Value, group index.Index) Group {
	from, k := l.Index(0), l.Index(product.Args[0].Dim(-1))
	if before, groups := group.Plus(-1), product.Args[2].Size(); !before.Misses(groups) {
		before, exists := before.Confine(l.Builder, groups)
		from = l.Select(exists, l.end(product, before, from, k), from)
	}
	return Group{Index: group, From: from, To: l.end(product, group, from, k)}
}

// RowsInGroups is where the last group of rows ends.
func (l *Lowerer) RowsInGroups(product *ir.Value) *loop.Value {
	return l.end(product, index.Const(product.Args[2].Size()-1), l.Index(0), l.Index(product.Dim(0)))
}

// EachGroupOfRows visits the groups that have some of the rows from top to bottom, with those rows only.
func (l *Lowerer) EachGroupOfRows(product *ir.Value, top, bottom *loop.Value, visit func(Group)) {
	groups := product.Args[2].Size()
	bottom = l.Min(bottom, l.Index(product.Dim(0)))
	index.Fold(l.Builder, groups+1, []*loop.Value{top}, func(i index.Index, from []*loop.Value) []*loop.Value {
		g := Group{From: from[0]}
		g.Index, g.Real = i.Confine(l.Builder, groups)
		g.To = l.Select(g.Real, l.end(product, g.Index, g.From, bottom), bottom)
		l.If(l.Op(loop.Lt, g.From, g.To), func() { visit(g) }, nil)
		return []*loop.Value{g.To}
	})
}

// Has is the condition that a row or a term is in the group.
func (g Group) Has(b *loop.Builder, position index.Index) *loop.Value {
	at := position.Value(b, loop.I32)
	return b.Op(loop.And, b.Op(loop.Le, b.Convert(g.From, loop.I32), at), b.Op(loop.Lt, at, b.Convert(g.To, loop.I32)))
}

// Chunks is the range of the chunks of some size, counted from an origin and at most n, that hold the group.
func (g Group) Chunks(b *loop.Builder, origin index.Index, size int, n *loop.Value) (from, to *loop.Value) {
	chunkOf := func(position *loop.Value) *loop.Value {
		distance := b.Max(b.Op(loop.Sub, position, origin.Value(b, loop.I64)), b.Index(0))
		return b.Min(b.Imm(loop.DivUnsigned, distance, int64(size)), n)
	}
	return chunkOf(g.From), chunkOf(b.Imm(loop.Add, g.To, int64(size-1)))
}

// InUse is how many of n equal parts of a ragged kernel's results lie in the rows that it must compute. Those rows divide n.
func (l *Lowerer) InUse(n int) *loop.Value {
	args, rows := l.Func.Args(), l.Func.Results[0].Dim(0)
	counts := args[len(args)-1]
	total := index.Fold(l.Builder, counts.Size(), []*loop.Value{l.Index(0)}, func(i index.Index, sum []*loop.Value) []*loop.Value {
		return []*loop.Value{l.Op(loop.Add, sum[0], l.Convert(l.At(counts, i), loop.I64))}
	})[0]
	return l.Imm(loop.Mul, l.Min(l.Max(total, l.Index(0)), l.Index(rows)), int64(n/rows))
}
