package passes

import (
	"maps"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// listing is the list that an op is on.
type listing uint8

const (
	gray  listing = iota // runs in 16 bits if all its operands do
	white                // always runs in 16 bits
	black                // never does
)

// defaultLists holds what the user's lists start from. An elementwise op says for itself whether it is on the black list.
var defaultLists = map[listing]string{
	white: "matmul attention conv conv_transpose",
	black: "reduce_sum softmax log_softmax log_sum_exp layer_norm rms_norm cross_entropy",
}

// paddleNames gives, for the ops of the IR, the Paddle ops that they stand for. Their own names work too.
var paddleNames = map[string]string{
	"matmul":         "matmul_v2 linear bmm einsum fused_gemm_epilogue fused_linear",
	"attention":      "flash_attn fused_attention",
	"conv":           "conv1d conv2d conv3d depthwise_conv2d",
	"conv_transpose": "conv2d_transpose conv3d_transpose",
	"gather":         "lookup_table lookup_table_v2 embedding",
	"add":            "elementwise_add",
	"sub":            "elementwise_sub subtract",
	"mul":            "elementwise_mul multiply scale square",
	"div":            "elementwise_div divide",
	"pow":            "elementwise_pow",
	"max":            "elementwise_max maximum",
	"min":            "elementwise_min minimum",
	"select":         "where",
	"relu":           "",
	"erf":            "gelu",
	"tanh":           "gelu",
	"logistic":       "sigmoid silu swish",
	"reduce_sum":     "sum mean reduce_mean",
	"log_sum_exp":    "logsumexp",
	"cross_entropy":  "cross_entropy2 softmax_with_cross_entropy c_softmax_with_cross_entropy",
}

// planFromLists follows Paddle: a listed op has its list's precision, and the rest follow their
// operands. A run of unlisted elementwise ops rounds once, at its end, as Paddle's own activations do.
func planFromLists(f *ir.Func, amp strategy.AMP) precisionPlan {
	lists, plan := resolveLists(amp), precisionPlan{}
	for _, v := range f.Values {
		variables := slices.DeleteFunc(slices.Clone(v.Args), func(arg *ir.Value) bool { return !isVariable(arg) })
		switch list := lists[opName(v)]; {
		case v.DType != ir.F32 || list == black || v.Op.Class() == ir.Plumbing:
		case v.Op == ir.OpLoad:
			plan[v] = precision{half: v.Global.Role == ir.Param && amp.Level == strategy.O2}
		case list == white:
			plan[v] = precision{half: true, roundsOperands: true, roundsResult: true}
		case len(variables) > 0 && !slices.ContainsFunc(variables, func(arg *ir.Value) bool { return !plan[arg].half }):
			plan[v] = precision{half: true, roundsResult: v.Op.Class() != ir.View}
		}
	}
	continues := func(v *ir.Value) bool {
		return v.Op.Class() == ir.Elementwise && plan[v].half && !plan[v].roundsOperands
	}
	for v, users := range f.Users() {
		if continues(v) && !slices.ContainsFunc(users, func(u *ir.Value) bool { return !continues(u) }) {
			plan[v] = precision{half: true}
		}
	}
	return plan
}

func resolveLists(amp strategy.AMP) map[string]listing {
	lists := map[string]listing{}
	for list, names := range defaultLists {
		for name := range strings.FieldsSeq(names) {
			lists[name] = list
		}
	}
	for _, op := range ir.Ops() {
		if op.NeedsFloat32() {
			lists[op.String()] = black
		}
	}
	meanings, whitened := opMeanings(), map[string]string{}
	lookUp := func(key, name string) []string {
		if meanings[name] == nil {
			refuse("dscc.%s names the op %q, which dscc does not have; remove it, or use one of %s",
				key, name, strings.Join(slices.Sorted(maps.Keys(meanings)), ", "))
		}
		return meanings[name]
	}
	for _, name := range amp.White {
		for _, op := range lookUp("custom_white_list", name) {
			lists[op], whitened[op] = white, name
		}
	}
	for _, name := range amp.Black {
		for _, op := range lookUp("custom_black_list", name) {
			if other, both := whitened[op]; both {
				refuse("%q in dscc.custom_white_list and %q in dscc.custom_black_list both mean %s; remove one", other, name, op)
			}
			lists[op] = black
		}
	}
	return lists
}

// unlisted ops have no precision to choose.
var unlisted = []ir.Op{ir.OpCast, ir.OpCopy, ir.OpKeep, ir.OpIfTraining, ir.OpDetach, ir.OpPermute, ir.OpUnpermute, ir.OpGroupEnds}

// opMeanings maps each name that a list may hold to the ops that it means.
func opMeanings() map[string][]string {
	meanings := map[string][]string{}
	for _, op := range ir.Ops() {
		if class := op.Class(); class >= ir.Elementwise && class <= ir.Composite && class != ir.View && !slices.Contains(unlisted, op) {
			meanings[op.String()] = []string{op.String()}
		}
	}
	for _, op := range slices.Sorted(maps.Keys(paddleNames)) {
		meanings[op] = []string{op}
		for name := range strings.FieldsSeq(paddleNames[op]) {
			meanings[name] = append(meanings[name], op)
		}
	}
	return meanings
}

// opName is the name of v's op, or "relu" for the ways in which the IR spells that.
func opName(v *ir.Value) string {
	switch {
	case v.Op == ir.OpMax && (is(v.Args[0], 0) || is(v.Args[1], 0)):
		return "relu"
	case v.Op == ir.OpSelect && v.Args[0].Op == ir.OpLe && v.Args[0].Args[0] == v.Args[2] && is(v.Args[0].Args[1], 0) && is(v.Args[1], 0):
		return "relu"
	}
	return v.Op.String()
}
