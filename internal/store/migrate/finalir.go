package migrate

import "github.com/dscc-dev/dscc/ir"

// FinalIR completes, in place, the IR of a compiled folder of some version. Version 1 left to names what
// the phase of a function is, and to the scopes of its results which parameters a collective carries.
func FinalIR(version int, m *ir.Module) {
	if version > 1 {
		return
	}
	phases := map[string]ir.Phase{
		"forward": ir.Forward, "forward.gathered": ir.Forward, "backward": ir.Backward, "backward.no_sync": ir.Backward,
		"evaluate": ir.Evaluate, "update": ir.Update, "load": ir.Update, "clear": ir.Update,
	}
	for _, part := range m.Parts() {
		for _, f := range part.Funcs {
			f.Phase = phases[f.Name]
			carried := map[*ir.Value]map[int]string{}
			for _, v := range f.Values {
				if v.Op.IsCollective() {
					carried[v] = map[int]string{}
				} else if v.Op == ir.OpResult && v.Args[0].Op == ir.OpWait && part.Global(ir.Param, v.Scope) != nil && v.Args[0].Args[0].Op.IsCollective() {
					carried[v.Args[0].Args[0]][v.Index] = v.Scope
				}
			}
			for start, params := range carried {
				for i := 0; i < len(params) && len(params) == len(start.Args); i++ {
					start.Params = append(start.Params, params[i])
				}
			}
		}
	}
}
