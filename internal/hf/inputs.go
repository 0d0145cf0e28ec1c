package hf

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// inputs are [batch, length]. All but the tokens are nil unless the data has them.
type inputs struct {
	tokens, mask, givenPositions, tokenTypes *ir.Value

	cache *cache // of the tokens before these, in generation
}

func (g *graph) readInputs() {
	input := func(name string, known bool) *ir.Value {
		if !known || name != InputIDs && !slices.Contains(g.options.Supplied, name) {
			return nil
		}
		return g.Input(name, ir.I64, g.options.Batch, g.options.Length)
	}
	g.tokens, g.mask, g.givenPositions = input(InputIDs, true), input(AttentionMask, true), input(PositionIDs, true)
	g.tokenTypes = input(TokenTypeIDs, g.config.TokenTypes > 0)
}

// positions is each token's position in its sample: [batch, length], or [length] if all rows have the same.
func (g *graph) positions() *ir.Value {
	switch length := g.tokens.Dim(1); {
	case g.givenPositions != nil:
		return g.givenPositions
	case g.family.positionsSkipPadding:
		real := g.Cast(g.Op(ir.OpNot, g.isPadding(g.tokens)), ir.I32)
		counts := g.Mul(g.scan(ir.OpReduceSum, real), real)
		return g.Add(counts, g.Like(counts, float64(g.model.firstPosition()-1)))
	default:
		return g.Iota(ir.TypeOf(ir.I32, length), 0)
	}
}

// isPadding is true where ids has the pad token.
func (g *graph) isPadding(ids *ir.Value) *ir.Value {
	pad, _ := g.model.PadToken()
	return g.Op(ir.OpEq, ids, g.Like(ids, float64(pad)))
}

// scan is the running sum or maximum along each row of x, which has no negative element.
func (g *graph) scan(reduction ir.Op, x *ir.Value) *ir.Value {
	queries, keys := g.indices()
	earlier := g.Where(g.Op(ir.OpLe, keys, queries), g.Reshape(x, x.Dim(0), 1, x.Dim(1)))
	return g.Reshape(g.Reduce(reduction, earlier, -1), x.Shape...)
}

// indices numbers the places of a row, down a column and along a row.
func (g *graph) indices() (queries, keys *ir.Value) {
	length := g.tokens.Dim(1)
	return g.Iota(ir.TypeOf(ir.I32, length, 1), 0), g.Iota(ir.TypeOf(ir.I32, length), 0)
}

// sampleStarts is where in its row each token's sample begins. One begins wherever the positions do not rise by one.
func (g *graph) sampleStarts() *ir.Value {
	positions, length := g.Cast(g.givenPositions, ir.I32), g.tokens.Dim(1)
	previous := g.Pad(g.Narrow(positions, 1, 0, length-1), []int{0, 1}, []int{1, 1}, positions.Shape)
	begins := g.Op(ir.OpNe, positions, g.Add(previous, g.Like(previous, 1)))
	_, places := g.indices()
	return g.scan(ir.OpReduceMax, g.Where(begins, places))
}
