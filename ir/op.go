package ir

// Op is an operation. The table below defines each one: its name, operands, attributes, type rule and sharding rule.
// The elementwise ops have a table of their own, in elementwise.go.
type Op uint8

// The ops. docs/ir.md gives their meaning.
const (
	OpInvalid Op = iota

	OpConst
	OpIota
	OpLoad
	OpArg
	OpStore

	OpReshape
	OpTranspose
	OpBroadcast
	OpSlice
	OpPad
	OpWindow
	OpConcat
	OpGather

	OpReduceSum
	OpReduceMax
	OpMatMul
	OpScatterAdd

	OpSoftmax
	OpLogSoftmax
	OpLogSumExp
	OpLayerNorm
	OpRMSNorm
	OpCrossEntropy
	OpDropout
	OpAttention
	OpConv
	OpConvTranspose
	OpIfTraining
	OpDetach
	OpUniform
	OpExtent
	OpRowsLike
	OpPermute
	OpUnpermute
	OpGroupEnds

	OpAllReduce
	OpReduceScatter
	OpAllGather
	OpReplicate
	OpShift
	OpAllMax
	OpAllToAll
	OpRaggedAllToAll
	OpSend
	OpRecv
	OpToHost
	OpToDevice
	OpUnshard
	OpWait
	OpCall
	OpResult

	firstElementwise // elementwise.go numbers the rest
)

// Class groups the ops that passes treat alike.
type Class uint8

// The classes.
const (
	Leaf        Class = iota + 1 // no operands
	Effect                       // changes state
	Elementwise                  // one element from the same element of each operand, broadcast as in NumPy
	View                         // moves elements and computes nothing
	Reduction                    // combines elements along axes, which stay with extent 1
	Contraction                  // matmul and scatter_add, which each need their own loop nest
	Composite                    // defined by its decomposition into other ops
	Collective                   // starts communication, with other ranks or with the host, which OpWait ends
	Plumbing                     // ops with several results or none, and the op that picks one
)

// Attrs holds what an op knows at compile time. An op uses only the fields its definition lists.
type Attrs struct {
	Global      *Global
	Kernel      *Func
	Data        *Tensor
	Axes        []int // a permutation, or the axes to reduce in rising order
	Start, Step []int // for each axis
	Dilation    []int
	Axis        int
	Index       int
	Stream      int     // tells one random op from another
	Rate        float64 // the probability that dropout zeroes an element
	Epsilon     float64
	Scale       float64
	Causal      bool
	Safe        bool   // a row that is all -inf gives zeros, not NaN
	Group       string // of a collective: its name in the module's mesh
	Purpose     Purpose
	Params      []string // for each operand of a collective, the parameter that it belongs to, if it does
	Shapes      []Shape  // of a collective's results
	Distance    int
	Untracked   bool // the gradient passes as if nothing had been summed
	Triangle    Triangle
	Limited     MatMulAxis // along which a matmul stops at its third operand
	Grouped     MatMulAxis // that a matmul cuts into groups, which end where its third operand says
	Groups      int        // how many values a key can have
	Distinct    int        // each run of so many keys has no two alike
	Bounded     bool       // an attention finds from its bias the span of keys that each query sees, and leaves out the rest
	FP8         bool       // a matmul, or a gradient of one, that is to get 8-bit operands
	Transient   bool       // a matmul's product, or an attention's scores, must never be stored
	Running     bool       // a maximum of transient scores that other sums of them need only as a factor of exp(-maximum)
	Float32     bool       // a product that keeps float32 operands in mixed precision
	Approximate bool       // a function of floats that a GPU may compute to 14 bits
}

// Triangle says which half of which matrix a matmul treats as zero, and so need not compute.
// The diagonal belongs to the half that is kept.
type Triangle string

// The triangles.
const (
	Whole       Triangle = ""
	LowerResult Triangle = "lower_result"
	LowerLeft   Triangle = "lower_left" // of the left operand
	UpperLeft   Triangle = "upper_left"
)

// MatMulAxis is an axis along which a matmul may stop early, or be cut into groups, at places that are known only as it runs.
type MatMulAxis string

// The axes.
const (
	Unlimited MatMulAxis = ""
	Rows      MatMulAxis = "rows"  // of the product; those from a limit on are zero
	Depth     MatMulAxis = "depth" // the terms of each sum; those from a limit on are left out
)

// IgnoreLabel is the label that cross-entropy does not count.
const IgnoreLabel = -100

// Purpose says what a collective carries.
type Purpose string

// The purposes. A collective that a model starts itself need not give one.
const (
	ForGradients   Purpose = "gradient"
	ForWeights     Purpose = "weights"
	ForActivations Purpose = "activation" // and their cotangents
	ForStatistics  Purpose = "statistic"  // losses, norms, scales and buffers
)

const variadic = -1

type opInfo struct {
	name  string
	class Class
	arity int
	attrs string // names in the text form, separated by spaces
	// infer returns the result type, or calls Fail. Ops whose type is a choice read it from v.Type.
	infer func(v *Value) Type
	// factors names the axes that can be split, in a rule that starts with none. It is nil if the op needs all of them whole.
	factors func(v *Value, f Factors)
}

var ops [opCount]opInfo

// The type rules name ops in their messages, so the table cannot be a variable's initializer.
func init() {
	ops = [opCount]opInfo{
		OpConst: {"const", Leaf, 0, "", inferConst, nil},
		OpIota:  {"iota", Leaf, 0, "axis", inferIota, alikeFactors},
		OpLoad:  {"load", Leaf, 0, "", inferLoad, nil},
		OpArg:   {"arg", Leaf, 0, "", inferArg, nil},
		OpStore: {"store", Effect, 1, "", inferStore, nil},

		OpReshape:   {"reshape", View, 1, "", inferReshape, nil},
		OpTranspose: {"transpose", View, 1, "axes", inferTranspose, transposeFactors},
		OpBroadcast: {"broadcast", View, 1, "", inferBroadcast, alikeFactors},
		OpSlice:     {"slice", View, 1, "start step", inferSlice, sliceFactors},
		OpPad:       {"pad", View, 1, "start step", inferPad, sliceFactors},
		OpWindow:    {"window", View, 1, "axis step", inferWindows, windowFactors},
		OpConcat:    {"concat", View, variadic, "axis", inferConcat, concatFactors},
		OpGather:    {"gather", View, 2, "", inferGather, gatherFactors},

		OpReduceSum:  {"reduce_sum", Reduction, 1, "axes", inferReduce, reductionFactors},
		OpReduceMax:  {"reduce_max", Reduction, 1, "axes running", inferReduce, reductionFactors},
		OpMatMul:     {"matmul", Contraction, variadic, "triangle limited grouped fp8 transient float32", inferMatMul, matMulFactors},
		OpScatterAdd: {"scatter_add", Contraction, 3, "", inferScatterAdd, scatterFactors},

		OpSoftmax:      {"softmax", Composite, 1, "safe", inferRowwise, rowFactors},
		OpLogSoftmax:   {"log_softmax", Composite, 1, "", inferRowwise, rowFactors},
		OpLogSumExp:    {"log_sum_exp", Composite, 1, "", inferLogSumExp, rowFactors},
		OpLayerNorm:    {"layer_norm", Composite, 1, "epsilon", inferRowwise, rowFactors},
		OpRMSNorm:      {"rms_norm", Composite, 1, "epsilon", inferRowwise, rowFactors},
		OpCrossEntropy: {"cross_entropy", Composite, 2, "", inferCrossEntropy, leadingFactors},
		OpDropout:      {"dropout", Composite, 1, "rate stream", inferDropout, nil},
		OpAttention:    {"attention", Composite, variadic, "scale causal safe rate stream transient bounded float32", inferAttention, attentionFactors},

		OpConv:          {"conv", Composite, 2, "start step dilation float32", inferConv, convFactors},
		OpConvTranspose: {"conv_transpose", Composite, 2, "start step dilation float32", inferConv, batchFactors},
		OpIfTraining:    {"if_training", Composite, 2, "", inferIfTraining, alikeFactors},
		OpDetach:        {"detach", Composite, 1, "", uniform(anything), alikeFactors},
		OpUniform:       {"uniform", Composite, 0, "stream", inferUniform, nil},
		OpExtent:        {"extent", Composite, 1, "axis", inferExtent, nil},
		OpRowsLike:      {"rows_like", Composite, 2, "axis", inferRowsLike, nil},
		OpPermute:       {"permute", Composite, 2, "groups", inferPermute, permuteFactors},
		OpUnpermute:     {"unpermute", Composite, 2, "groups", inferPermute, permuteFactors},
		OpGroupEnds:     {"group_ends", Composite, 1, "groups distinct", inferGroupEnds, groupEndsFactors},

		OpAllReduce:      {"all_reduce", Collective, variadic, "group purpose params untracked", inferAllReduce, nil},
		OpReduceScatter:  {"reduce_scatter", Collective, variadic, "group purpose params shapes", inferReduceScatter, nil},
		OpAllGather:      {"all_gather", Collective, variadic, "group purpose params shapes", inferAllGather, nil},
		OpReplicate:      {"replicate", Collective, variadic, "group purpose params", inferTransfer, nil},
		OpShift:          {"shift", Collective, variadic, "group purpose params distance", inferTransfer, nil},
		OpAllMax:         {"all_max", Collective, variadic, "group purpose params", inferAllReduce, nil},
		OpAllToAll:       {"all_to_all", Collective, variadic, "group purpose", inferAllToAll, nil},
		OpRaggedAllToAll: {"ragged_all_to_all", Collective, 3, "group purpose shapes", inferRaggedAllToAll, nil},
		OpSend:           {"send", Collective, variadic, "group purpose params", inferTransfer, nil},
		OpRecv:           {"recv", Collective, variadic, "group purpose params", inferTransfer, nil},
		OpToHost:         {"to_host", Collective, variadic, "", inferCopy, nil},
		OpToDevice:       {"to_device", Collective, variadic, "", inferCopy, nil},
		OpUnshard:        {"unshard", Plumbing, 0, "", func(*Value) Type { return Type{} }, nil},
		OpWait:           {"wait", Plumbing, 1, "", inferWait, nil},
		OpCall:           {"call", Plumbing, variadic, "", inferCall, nil},
		OpResult:         {"result", Plumbing, 1, "index", inferResult, collectiveFactors},
	}
	for op, e := range elementwiseOps {
		ops[op] = opInfo{e.name, Elementwise, e.arity, "", e.infer, alikeFactors}
		if op.HasApproximation() {
			ops[op].attrs = "approximate"
		}
	}
}

func (op Op) String() string { return ops[op].name }

// Class is the group that op belongs to.
func (op Op) Class() Class { return ops[op].class }

// Ops lists every op.
func Ops() []Op {
	var all []Op
	for op := OpInvalid + 1; op < opCount; op++ {
		all = append(all, op)
	}
	return all
}

// attrFields finds each attribute, by its name in the text form.
var attrFields = map[string]func(a *Attrs) any{
	"axes":      func(a *Attrs) any { return &a.Axes },
	"start":     func(a *Attrs) any { return &a.Start },
	"step":      func(a *Attrs) any { return &a.Step },
	"dilation":  func(a *Attrs) any { return &a.Dilation },
	"axis":      func(a *Attrs) any { return &a.Axis },
	"index":     func(a *Attrs) any { return &a.Index },
	"stream":    func(a *Attrs) any { return &a.Stream },
	"rate":      func(a *Attrs) any { return &a.Rate },
	"epsilon":   func(a *Attrs) any { return &a.Epsilon },
	"scale":     func(a *Attrs) any { return &a.Scale },
	"causal":    func(a *Attrs) any { return &a.Causal },
	"safe":      func(a *Attrs) any { return &a.Safe },
	"group":     func(a *Attrs) any { return &a.Group },
	"purpose":   func(a *Attrs) any { return (*string)(&a.Purpose) },
	"params":    func(a *Attrs) any { return &a.Params },
	"shapes":    func(a *Attrs) any { return &a.Shapes },
	"distance":  func(a *Attrs) any { return &a.Distance },
	"untracked": func(a *Attrs) any { return &a.Untracked },
	"fp8":       func(a *Attrs) any { return &a.FP8 },
	"triangle":  func(a *Attrs) any { return (*string)(&a.Triangle) },
	"limited":   func(a *Attrs) any { return (*string)(&a.Limited) },
	"grouped":   func(a *Attrs) any { return (*string)(&a.Grouped) },
	"groups":    func(a *Attrs) any { return &a.Groups },
	"distinct":  func(a *Attrs) any { return &a.Distinct },
	"running":   func(a *Attrs) any { return &a.Running },
	"bounded":   func(a *Attrs) any { return &a.Bounded },
	"transient": func(a *Attrs) any { return &a.Transient },
	"float32":   func(a *Attrs) any { return &a.Float32 },

	"approximate": func(a *Attrs) any { return &a.Approximate },
}
