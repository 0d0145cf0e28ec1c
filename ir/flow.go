package ir

import "slices"

// Downstream finds the values of f that some source reaches, the sources included.
// It passes only through the ops that through accepts, or through all if that is nil.
func (f *Func) Downstream(source, through func(*Value) bool) map[*Value]bool {
	reached := map[*Value]bool{}
	for _, v := range f.Values {
		fed := slices.ContainsFunc(v.DataArgs(), func(arg *Value) bool { return reached[arg] })
		if source(v) || fed && (through == nil || through(v)) {
			reached[v] = true
		}
	}
	return reached
}

// Upstream finds the values of f that some roots are computed from, the roots included.
// It passes only through the ops that through accepts, or through all if that is nil.
func (f *Func) Upstream(through func(*Value) bool, roots ...*Value) map[*Value]bool {
	reached := map[*Value]bool{}
	for _, v := range roots {
		reached[v] = true
	}
	for _, v := range slices.Backward(f.Values) {
		if reached[v] && (through == nil || through(v)) {
			for _, arg := range v.DataArgs() {
				reached[arg] = true
			}
		}
	}
	return reached
}

// PassesGradient reports whether a gradient can flow through v to its operands.
func (v *Value) PassesGradient() bool {
	return (v.DType.IsFloat() || v.DType == Void) && v.Op != OpFloor && v.Op != OpRound && v.Op != OpDetach
}

// LoadsParam reports whether v reads a parameter.
func (v *Value) LoadsParam() bool { return v.Op == OpLoad && v.Global.Role == Param }
