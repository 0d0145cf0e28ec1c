package passes

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// The forward and backward passes change state before anyone knows whether the step will be skipped:
// buffers, such as batch norm's running statistics, and FP8's amax histories. So @backup copies that
// state before a step's first pass, and the @update of a skipped step copies it back.
//
//	@backup  store control backup/buffer/mean, load buffer mean
//	@update  store buffer mean, select(skipped, load control backup/buffer/mean, load buffer mean)

const backupFunc = "backup"

// speculative lists the state that the passes of a step write.
func (c *compilation) speculative() []*ir.Global {
	written := writtenBy(c.Funcs...)
	return slices.DeleteFunc(slices.Clone(c.Globals), func(g *ir.Global) bool {
		return !written[g] || g.Size() == 0 || g.Role != ir.Buffer && !g.Kind.IsHistory()
	})
}

func (c *compilation) backupOf(g *ir.Global) *ir.Global {
	return c.Declare(ir.Control, fmt.Sprintf("backup/%v/%s", g.Role, g.Name), g.Type)
}

// addBackup adds @backup, unless the passes write no state.
func (c *compilation) addBackup() {
	if state := c.speculative(); len(state) > 0 {
		b := c.NewFunc(backupFunc)
		for _, g := range state {
			b.Store(c.backupOf(g), b.Load(g))
		}
	}
}

// rollBack undoes what the passes of a skipped step wrote.
func (u *updater) rollBack() {
	u.Scope = ""
	for _, g := range u.c.speculative() {
		u.Store(g, u.Select(u.skipped, u.Load(u.c.backupOf(g)), u.Load(g)))
	}
}

func isFloatBuffer(g *ir.Global) bool { return g.Role == ir.Buffer && g.DType.IsFloat() }

// checksBuffers reports whether any stage writes a buffer that could stop being finite.
func (c *compilation) checksBuffers() bool {
	return slices.ContainsFunc(append([]*compilation{c}, c.stages...), func(stage *compilation) bool {
		return slices.ContainsFunc(stage.speculative(), isFloatBuffer)
	})
}

// badBuffer is 1 if the step has made an element of one of this rank's buffers infinite or NaN, and otherwise 0.
// An element that already was does not count: a running minimum starts at infinity, and may stay there.
func (u *updater) badBuffer() *ir.Value {
	count := u.Scalar(ir.F32, 0)
	for _, g := range u.c.speculative() {
		if isFloatBuffer(g) {
			before, after := u.Cast(u.Load(u.c.backupOf(g)), ir.F32), u.Cast(u.Load(g), ir.F32)
			changed := u.Op(ir.OpAnd, u.Op(ir.OpNe, before, after), u.Op(ir.OpEq, before, before))
			bad := u.Op(ir.OpAnd, changed, u.Op(ir.OpNot, isFinite(u.Builder, u.Op(ir.OpAbs, after))))
			count = u.Add(count, u.Total(u.Cast(bad, ir.F32)))
		}
	}
	return u.total(u.Op(ir.OpMin, count, u.Like(count, 1)))
}
