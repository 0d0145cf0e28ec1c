package onnx

import (
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// embeddingBagOp stands for a whole call of embedding_bag. The exporter lowers one to a loop over the bags, which
// would be unrolled once for each sample, and which forgets the padding row.
var embeddingBagOp = opName{domain: "aten", name: "embedding_bag"}

func isEmbeddingBag(c fxCall) bool { return strings.Contains(c.op, "embedding_bag") }

// restoreEmbeddingBags replaces the node that ends each such call. The call's other nodes are then dead.
func restoreEmbeddingBags(g *graph, traced map[string]string) {
	last := map[string]*node{}
	for _, n := range g.nodes {
		if isEmbeddingBag(n.call) && len(n.outputs) == 1 && n.op.name == "CastLike" {
			last[n.call.name] = n
		}
	}
	for _, n := range last {
		inputs := []string{traced[n.call.value(0, "weight")], traced[n.call.value(1, "indices")], traced[n.call.value(2, "offsets")]}
		if weights := n.call.value(6, "per_sample_weights"); weights != "" {
			inputs = append(inputs, traced[weights])
		}
		if !slices.Contains(inputs, "") {
			n.op, n.inputs, n.attributes = embeddingBagOp, inputs, nil
		}
	}
}

func embeddingBag(c *call) *ir.Value {
	const sum, mean = 0, 1 // the third mode is max
	table, offsets := c.in(0), c.ints(2)
	if c.traced.flag(7, "include_last_offset") && len(offsets) > 0 {
		offsets = offsets[:len(offsets)-1]
	}
	size := c.in(1).Size() / max(len(offsets), 1)
	for i, offset := range offsets {
		if offset != i*size || size*len(offsets) != c.in(1).Size() {
			ir.Fail("the bags have different sizes; give EmbeddingBag a matrix of indices, filled out with its padding_idx")
		}
	}
	indices := c.Reshape(c.in(1), len(offsets), size)
	rows := c.Gather(table, indices)
	if weights := c.optional(3); weights != nil {
		rows = c.Mul(rows, c.Reshape(weights, len(offsets), size, 1))
	}
	counted := c.addAxes(c.Op(ir.OpNot, c.equals(indices, c.traced.number(8, "padding_idx", -1))), -1)
	count := c.Sum(c.Cast(counted, ir.F32), 1)
	switch c.traced.number(4, "mode", sum) {
	case sum:
		rows = c.Sum(c.Where(counted, rows), 1)
	case mean:
		rows = c.Div(c.Sum(c.Where(counted, rows), 1), c.Op(ir.OpMax, count, c.Like(count, 1)))
	default:
		rows = c.MaxPool(c.Select(counted, rows, c.Like(rows, math.Inf(-1))), 1, ir.Sweep{Step: size, Dilation: 1, Positions: 1, Taps: size})
		rows = c.Where(c.above(count, 0), rows)
	}
	return c.dropAxes(rows, 1)
}
