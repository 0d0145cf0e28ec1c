package onnx

import "github.com/dscc-dev/dscc/ir"

// converter builds the IR for one node and returns its first output, or nil if it set that itself.
type converter func(c *call) *ir.Value

func converterOf(op opName) converter {
	if op == embeddingBagOp {
		return embeddingBag
	}
	if op.domain != "" {
		return nil
	}
	return converters[op.name]
}

var converters map[string]converter

// If converts other nodes through the table, so the table cannot be a variable's initializer.
func init() {
	converters = map[string]converter{
		// elementwise.go
		"Abs":            unary(ir.OpAbs),
		"Add":            binaryOp(ir.OpAdd),
		"And":            binaryOp(ir.OpAnd),
		"Cast":           cast,
		"CastLike":       castLike,
		"Ceil":           ceil,
		"Cos":            unary(ir.OpCos),
		"Cosh":           cosh,
		"Div":            binaryOp(ir.OpDiv),
		"Equal":          binaryOp(ir.OpEq),
		"Erf":            unary(ir.OpErf),
		"Exp":            unary(ir.OpExp),
		"Floor":          unary(ir.OpFloor),
		"Greater":        swapped(ir.OpLt),
		"GreaterOrEqual": swapped(ir.OpLe),
		"IsInf":          isInf,
		"IsNaN":          isNaN,
		"Less":           binaryOp(ir.OpLt),
		"LessOrEqual":    binaryOp(ir.OpLe),
		"Log":            logarithm,
		"Max":            variadic(ir.OpMax),
		"Mean":           mean,
		"Min":            variadic(ir.OpMin),
		"Mod":            mod,
		"Mul":            binaryOp(ir.OpMul),
		"Neg":            unary(ir.OpNeg),
		"Not":            unary(ir.OpNot),
		"Or":             binaryOp(ir.OpOr),
		"Pow":            pow,
		"Reciprocal":     reciprocal,
		"Round":          unary(ir.OpRound),
		"Sign":           sign,
		"Sin":            unary(ir.OpSin),
		"Sinh":           sinh,
		"Sqrt":           unary(ir.OpSqrt),
		"Sub":            binaryOp(ir.OpSub),
		"Sum":            variadic(ir.OpAdd),
		"Tan":            tan,
		"Where":          where,
		"Xor":            binaryOp(ir.OpNe),

		// activation.go
		"Celu":            celu,
		"Elu":             elu,
		"Gelu":            gelu,
		"HardSigmoid":     hardSigmoid,
		"HardSwish":       hardSwish,
		"LeakyRelu":       leakyRelu,
		"Mish":            mish,
		"PRelu":           prelu,
		"Relu":            relu,
		"Selu":            selu,
		"Shrink":          shrink,
		"Sigmoid":         unary(ir.OpLogistic),
		"Softplus":        ofOperand((*call).softplus),
		"Softsign":        softsign,
		"Swish":           swish,
		"Tanh":            unary(ir.OpTanh),
		"ThresholdedRelu": thresholdedRelu,

		// clamp.go
		"Clip": clip,

		// trig.go
		"Acos":  ofOperand((*call).acos),
		"Acosh": ofOperand((*call).acosh),
		"Asin":  ofOperand((*call).asin),
		"Asinh": ofOperand((*call).asinh),
		"Atan":  ofOperand((*call).atan),
		"Atanh": ofOperand((*call).atanh),

		// constant.go
		"Constant":        constant,
		"ConstantOfShape": constantOfShape,
		"EyeLike":         eyeLike,
		"Range":           arange,
		"Shape":           shapeOf,
		"Size":            sizeOf,

		// view.go
		"Concat":    concat,
		"Expand":    expand,
		"Flatten":   flatten,
		"Pad":       pad,
		"Reshape":   reshape,
		"Slice":     slice,
		"Split":     split,
		"Squeeze":   squeeze,
		"Tile":      tile,
		"Transpose": transpose,
		"Trilu":     trilu,
		"Unsqueeze": unsqueeze,

		// index.go
		"Gather":          gather,
		"GatherElements":  gatherElements,
		"GatherND":        gatherND,
		"OneHot":          oneHot,
		"ScatterElements": scatterElements,
		"ScatterND":       scatterND,

		// reduce.go
		"ArgMax":          argExtreme((*call).greatest),
		"ArgMin":          argExtreme((*call).least),
		"CumSum":          cumSum,
		"Hardmax":         hardmax,
		"ReduceL1":        reduction((*call).normL1),
		"ReduceL2":        reduction((*call).normL2),
		"ReduceLogSum":    reduction((*call).logSum),
		"ReduceLogSumExp": reduction((*call).logSumExp),
		"ReduceMax":       reduction((*call).greatest),
		"ReduceMean":      reduction((*call).Mean),
		"ReduceMin":       reduction((*call).least),
		"ReduceProd":      reduction((*call).product),
		"ReduceSum":       reduction((*call).Sum),
		"ReduceSumSquare": reduction((*call).sumOfSquares),

		// topk.go
		"TopK": topK,

		// random.go
		"Bernoulli":         bernoulli,
		"Dropout":           dropout,
		"Multinomial":       multinomial,
		"RandomNormal":      randomNormal,
		"RandomNormalLike":  randomNormal,
		"RandomUniform":     randomUniform,
		"RandomUniformLike": randomUniform,

		// recurrent.go
		"GRU":  gru,
		"LSTM": lstm,
		"RNN":  rnn,

		// loss.go
		"NegativeLogLikelihoodLoss": negativeLogLikelihood,
		"SoftmaxCrossEntropyLoss":   softmaxCrossEntropy,

		// matmul.go
		"Einsum": einsum,
		"Gemm":   gemm,
		"MatMul": matMul,

		// layer.go
		"GroupNormalization": groupNorm,
		"LayerNormalization": layerNorm,
		"LogSoftmax":         alongAxis((*call).logSoftmax),
		"LpNormalization":    lpNorm,
		"RMSNormalization":   rmsNorm,
		"Softmax":            alongAxis((*call).Softmax),

		// conv.go, pool.go and batchnorm.go
		"AveragePool":           averagePool,
		"BatchNormalization":    batchNorm,
		"Conv":                  conv,
		"ConvTranspose":         convTranspose,
		"GlobalAveragePool":     globalAveragePool,
		"GlobalMaxPool":         globalMaxPool,
		"InstanceNormalization": instanceNorm,
		"LpPool":                lpPool,
		"MaxPool":               maxPool,

		// resize.go
		"DepthToSpace": depthToSpace,
		"Resize":       resize,
		"SpaceToDepth": spaceToDepth,

		// attention.go
		"Attention":       attention,
		"RotaryEmbedding": rotaryEmbedding,

		// control.go
		"ConcatFromSequence": concatFromSequence,
		"Identity":           identity,
		"If":                 branch,
		"Loop":               loop,
		"SequenceAt":         sequenceAt,
		"SequenceConstruct":  yieldsSequence((*call).all),
		"SequenceEmpty":      yieldsSequence(sequenceEmpty),
		"SequenceErase":      yieldsSequence(sequenceErase),
		"SequenceInsert":     yieldsSequence(sequenceInsert),
		"SequenceLength":     sequenceLength,
		"SplitToSequence":    yieldsSequence(splitToSequence),
	}
}
