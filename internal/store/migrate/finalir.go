package migrate

import (
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// FinalIR reads the IR of a compiled folder, and completes it. Version 1 left to names what
// the phase of a function is, and to the scopes of its results which parameters a collective carries.
func FinalIR(text string) (*ir.Module, error) {
	m, err := ir.Parse(text)
	if err == nil && strings.HasPrefix(text, "dscc 1\n") {
		finalIRTo2(m)
	}
	return m, err
}

func finalIRTo2(m *ir.Module) {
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
