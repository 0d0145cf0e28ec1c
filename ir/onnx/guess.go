package onnx

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// This file decides what is trained where the file does not say. A tensor that could be either gets a doubt, which
// stops the import unless the tensor has no gradient or the options settle it.

var (
	// The names that torch.nn, Keras and Flax give the parameters of their layers.
	parameterName = regexp.MustCompile(`(^|[./])(weight|bias|kernel|embeddings?|(in|[qkv])_proj_(weight|bias)|bias_[kv]|` +
		`(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?|weight_(g|orig)|original\d*)(:0)?$`)
	// The statistics of norms, the tables of sinusoidal and rotary positions, and the weights of losses.
	bufferName = regexp.MustCompile(`running_(mean|var)$|(^|\.)(pe|inv_freq|(cos|sin)_cached|freqs_(cos|sin)|pos_weight|class_weights?)$`)
	// The modules that people run under no_grad.
	teacherName   = regexp.MustCompile(`(?i)(^|[._])(teacher|ema|frozen|(target|momentum|ref|reference|key)_(net|network|model|encoder|policy)|encoder_k)[._]`)
	generatedName = regexp.MustCompile(`^onnx::\w+_\d+$`)
	numberedName  = regexp.MustCompile(`^\d+$`)
)

// operandUse is what an op takes a tensor for.
type operandUse uint8

const (
	anyUse     operandUse = 1 << iota
	layerUse              // the weights of a layer
	limitUse              // a bound or a class weight, which has a gradient but is seldom meant to
	settingUse            // something that must be known at compile time
)

func useOf(op string, operand int) operandUse {
	switch op {
	case "Range":
		return settingUse
	case "Dropout", "OneHot", "Resize", "Pad":
		return []operandUse{anyUse, settingUse}[min(operand, 1)]
	case "Clip", "Pow", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss":
		return []operandUse{anyUse, limitUse}[min(operand, 1)]
	case "Gemm", "MatMul", "Einsum", "Gather", "Transpose", "Conv", "ConvTranspose", "PRelu", "RNN", "LSTM", "GRU":
		return layerUse
	}
	if strings.HasSuffix(op, "Normalization") {
		return layerUse
	}
	return anyUse
}

// guess handles a model that does not say what its parameters are.
func (ws *weightSet) guess(torchScript bool) {
	if torchScript {
		ws.separateEqualWeights()
	}
	uses, products, losses := map[string]operandUse{}, map[string]bool{}, map[string]bool{}
	for _, n := range ws.graph.nodes {
		addsBias := n.op.name == "Add" && slices.ContainsFunc(n.inputs, func(input string) bool { return products[input] })
		for i, input := range n.inputs {
			if uses[input] |= useOf(n.op.name, i); addsBias {
				uses[input] |= layerUse
			}
		}
		if len(n.outputs) > 0 {
			products[n.outputs[0]] = slices.Contains([]string{"MatMul", "Gemm", "Conv", "ConvTranspose"}, n.op.name)
		}
		losses[n.scope()] = losses[n.scope()] || n.op.name == "Log" || n.op.name == "LogSoftmax"
	}
	for _, w := range ws.all {
		use, module := uses[w.name], owner(w.name)
		switch {
		case !w.data.DType.IsFloat() || w.data.Size() == 0 || use&settingUse != 0 || w.isMask():
		case ws.trainable(w.name):
			w.parameter = true
		case use == limitUse || bufferName.MatchString(w.name):
			w.buffer = true
		default:
			w.parameter = true
			// A frozen batch norm and a loss have a weight that is a buffer, and spell out what they do with it.
			spelledOut := use&layerUse == 0 && (ws.byName[join(module, "running_var")] != nil || losses[module])
			named := parameterName.MatchString(w.name) || leaf(w.name) == "weight_v" && ws.byName[join(module, "weight_g")] != nil
			if spelledOut || !named && (torchScript || use&layerUse == 0) {
				w.doubt = "the file does not say whether these are parameters, or buffers and constants"
				if torchScript {
					w.doubt = "TorchScript does not say whether these are parameters or buffers"
				}
			}
		}
	}
	ws.refuseFolded(torchScript)
}

// guessFrozen finds the parameters that PyTorch probably did not train, which a plain export does not say.
func (ws *weightSet) guessFrozen() {
	const baseLayer, peftRoot = "base_layer.", "base_model.model."
	var adapted, roots, frozen []string
	for _, w := range ws.all {
		if module, _, ok := strings.Cut("."+w.name, "."+baseLayer); ok && w.parameter {
			adapted = append(adapted, strings.TrimPrefix(module+".", "."))
			if root, _, ok := strings.Cut(w.name, peftRoot); ok && !slices.Contains(roots, root+peftRoot) {
				roots = append(roots, root+peftRoot)
			}
		}
	}
	for _, w := range ws.all {
		within := func(module string) bool { return strings.HasPrefix(w.name, module) }
		switch isBase := strings.Contains(w.name, baseLayer); {
		case !w.parameter || ws.trainable(w.name):
		case teacherName.MatchString(w.name):
			w.doubt = "a plain export does not say whether these ran under no_grad, as their names suggest"
		case !isBase && (slices.ContainsFunc(adapted, within) || strings.Contains(w.name, ".modules_to_save.")):
			w.doubt = ""
		case isBase || slices.ContainsFunc(roots, within):
			w.frozen, w.doubt, frozen = true, "", append(frozen, w.name)
		case adapted != nil && roots == nil:
			w.doubt = "the model has PEFT's adapters, and a plain export does not say whether PEFT froze these too"
		}
	}
	if frozen != nil {
		ws.warn("the model has PEFT's adapters, so its base is frozen: %s; %v GLOB trains any part of it", show.Names(frozen), option.Trainable)
	}
}

// refuseFolded refuses the results of TorchScript's constant folding. Nothing records what they were
// computed from, and a tied weight would be trained as two.
func (ws *weightSet) refuseFolded(torchScript bool) {
	scopes := map[string]string{}
	for _, n := range ws.graph.nodes {
		for _, input := range n.inputs {
			if ws.byName[input] != nil {
				scopes[input] = n.scope()
			}
		}
	}
	const most = 20
	var folded []string
	for _, w := range ws.all {
		if generated := generatedName.MatchString(w.name) || torchScript && numberedName.MatchString(w.name); !w.parameter || !generated {
			continue
		}
		if len(folded) == most {
			folded = append(folded, "and more")
			break
		}
		description := fmt.Sprintf("%q", w.name)
		if scope := scopes[w.name]; scope != "" {
			description += fmt.Sprintf(" in %q", scope)
		}
		if dup := ws.transposeOf(w); dup != nil {
			description += fmt.Sprintf(" (an untied, transposed copy of %q)", dup.name)
		}
		folded = append(folded, description)
	}
	if folded != nil {
		ir.Fail("the exporter's constant folding replaced parameters with tensors computed from them, which would not train as meant: %s; "+
			"export again with torch.onnx.export(..., do_constant_folding=False, training=torch.onnx.TrainingMode.TRAINING)", strings.Join(folded, ", "))
	}
}

func (ws *weightSet) transposeOf(w *weight) *weight {
	if w.data.Rank() != 2 {
		return nil
	}
	data := transposed(w.data)
	for _, other := range ws.all {
		if other != w && other.data.Equal(data) {
			return other
		}
	}
	return nil
}

// isMask reports whether w holds an infinity, or the largest float32, which often stands for one.
func (w *weight) isMask() bool {
	found, err := weights.Contains(weights.As(w.value(), ir.F32), func(_ int, x float64) bool { return math.Abs(x) >= math.MaxFloat32 })
	if err != nil {
		ir.Fail("%w", err)
	}
	return found
}
