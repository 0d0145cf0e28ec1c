package passes

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// An interleaved stage holds several chunks of the model. From the cut to the schedule, each is an entry point of the stage:
// it has its own functions and activations, and they all share one state and one optimizer. So the passes between know of no chunks.

// chunkEntry names the entry point that a chunk is. The first is the main one.
func chunkEntry(chunk int) string {
	if chunk == 0 {
		return ""
	}
	return fmt.Sprint("chunk", chunk)
}

// ofChunk tells a function or a global apart from those of the stage's other chunks.
func ofChunk(name, entry string) string {
	if entry == "" {
		return name
	}
	return name + "." + entry
}

// joinChunks makes the chunks plain functions of one entry point, since they run side by side and read the same inputs.
//
//	func @forward entry "chunk1"  →  func @forward.chunk1
func (c *compilation) joinChunks() {
	chunks := c.entries()
	if len(chunks) == 1 {
		return
	}
	for _, chunk := range chunks {
		chunk.dropOthersGradients()
	}
	for _, f := range c.Funcs {
		f.Name, f.Entry = ofChunk(f.Name, f.Entry), ""
		for _, v := range f.Values {
			if v.Global != nil && v.Global.Role == ir.Input {
				v.Global = c.Global(ir.Input, v.Global.Name)
			}
		}
	}
	all := slices.Clone(c.Globals)
	c.Remove(func(*ir.Global) bool { return true })
	for _, g := range all {
		switch {
		case g.Role == ir.Input && g.Entry != "":
			continue
		case g.Role == ir.Activation && g.Kind == "":
			g.Name = ofChunk(g.Name, g.Entry)
		case g.Kind.IsHistory(): // so that a checkpoint's are not given to the matmuls of another cut
			g.Name += fmt.Sprint("/of.", len(chunks))
		}
		g.Entry = ""
		c.Add(g)
	}
}

// dropOthersGradients spares a chunk the gradients to which it adds nothing. Autodiff has each entry
// point add zeros to those, since any one might be the last to run, and must then reduce them all.
func (c *compilation) dropOthersGradients() {
	isGradient := func(g *ir.Global) bool { return g.Role == ir.Grad || g.Role == ir.Pending }
	backward, own := c.Func(backwardFunc), map[string]bool{}
	for v := range backward.Downstream(func(v *ir.Value) bool { return v.Op == ir.OpLoad && !isGradient(v.Global) }, nil) {
		if v.Op == ir.OpStore && isGradient(v.Global) {
			own[v.Global.Name] = true
		}
	}
	for _, v := range c.Func(forwardFunc).Values { // a gradient may also be a constant
		if v.Op == ir.OpLoad && weightBeneath(v) != nil {
			own[v.Global.Name] = true
		}
	}
	dropStores(backward, func(g *ir.Global) bool { return isGradient(g) && !own[g.Name] })
}
