package passes

import "github.com/dscc-dev/dscc/ir"

// dropFrozenMasters stores each frozen parameter once, in the type that the model reads it in. Nothing updates it, so it
// needs no float32 master beside a working copy: the engine rounds it as it loads it, to the same bits as a cast would.
// It assumes that parameters are not yet sharded. One that the model reads in two types keeps both.
//
//	param w : f32 frozen; working w : bf16; load working w  →  param w : bf16 frozen; load param w
//	param w : f32 frozen; cast(load param w) : bf16         →  the same
func dropFrozenMasters(c *compilation) {
	readAs, merged := readTypes(c.Module), map[*ir.Global]*ir.Global{}
	for _, p := range c.WithRole(ir.Param) {
		if !p.Frozen {
			continue
		}
		working := c.Global(ir.Working, p.Name)
		dtype, isRead := readAs[p]
		switch declared := p.DType != ir.F32; {
		case working == nil:
			if !declared && isHalf(dtype) {
				p.DType, merged[p] = dtype, p
			}
		case declared && !working.Scaled: // the model's own choice stands
			merged[working] = p
		case !declared && !isRead:
			p.DType, p.Scaled, merged[working] = working.DType, working.Scaled, p
			if p.Scaled {
				merged[factorOf(c.Module, working)] = factorOf(c.Module, p)
			}
		}
	}
	if len(merged) == 0 {
		return
	}
	for _, f := range c.Funcs {
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			switch {
			case v.Op == ir.OpLoad && merged[v.Global] == v.Global:
				return b.Load(v.Global)
			case v.Op == ir.OpLoad && merged[v.Global] != nil:
				return b.Cast(b.Load(merged[v.Global]), v.DType)
			case v.Op == ir.OpCast && v.Args[0].DType == v.DType:
				return v.Args[0]
			}
			return nil
		})
	}
	c.Remove(func(g *ir.Global) bool { return merged[g] != nil && merged[g] != g })
}

// readTypes gives, for each global that an op reads, the one type that all its readers cast it to, or else its own type.
func readTypes(m *ir.Module) map[*ir.Global]ir.DType {
	types := map[*ir.Global]ir.DType{}
	for _, f := range m.Funcs {
		for _, v := range f.Values {
			for _, arg := range v.Args {
				if arg.Op != ir.OpLoad {
					continue
				}
				if earlier, isRead := types[arg.Global]; v.Op == ir.OpCast && (!isRead || earlier == v.DType) {
					types[arg.Global] = v.DType
				} else {
					types[arg.Global] = arg.DType
				}
			}
		}
	}
	return types
}

func isHalf(dtype ir.DType) bool { return dtype.IsFloat() && dtype.Bits() == 16 }
