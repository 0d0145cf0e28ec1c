package onnx

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/interp"
)

// This file decides which initializers are parameters. Exporters fold, transpose and merge them, so it
// also undoes what can be undone exactly, and refuses the rest: the model would run, but not train as meant.

// weight is an initializer of the main graph.
type weight struct {
	name       string
	data       *ir.Tensor
	parameter  bool
	kind       string   // what torch.export marked it as, if anything
	foldedFrom []string // the values that onnxscript's optimizer computed it from, if it says
}

type weights struct {
	graph  *graph
	all    []*weight
	byName map[string]*weight
	warn   func(format string, args ...any)
}

// readWeights lists the initializers of m. It may change the nodes of m to restore a parameter.
func (im *importer) readWeights(m *model) []*weight {
	g, notes := m.graph, map[string]metadata{}
	for _, v := range slices.Concat(g.inputs, g.values) {
		notes[v.name] = slices.Concat(notes[v.name], v.metadata)
	}
	ws := &weights{graph: g, byName: map[string]*weight{}, warn: im.warn}
	for _, t := range g.initializers {
		note := slices.Concat(notes[t.name], t.metadata)
		ws.add(&weight{name: t.name, data: t.read(im.files), kind: note.get(keyKind), foldedFrom: pythonStrings(note.get(keyFoldedFrom))})
	}

	text := g.metadata.get(keySignature)
	if text != "" || slices.ContainsFunc(ws.all, func(w *weight) bool { return w.kind != "" }) {
		ws.followSignature(parseSignature(text))
	} else {
		ws.guess(m.producer == "pytorch")
	}
	if strings.Contains(text, "BUFFER_MUTATION") {
		im.warn("the model's forward pass changes a buffer, which ONNX cannot express; every buffer keeps its first value")
	}
	for _, t := range g.initializers {
		if ws.byName[t.name].parameter {
			im.noteWidened(t.element)
		}
	}
	return ws.all
}

func (ws *weights) add(w *weight) {
	if ws.byName[w.name] != nil {
		ir.Fail("initializer %q appears twice; export the model again", w.name)
	}
	ws.all, ws.byName[w.name] = append(ws.all, w), w
}

// followSignature handles a model from torch.export, which says what its parameters were.
func (ws *weights) followSignature(s signature) {
	listed := map[string]bool{}
	for _, name := range s.names {
		listed[name] = true
	}
	for _, w := range ws.all {
		w.parameter = w.data.DType.IsFloat() && (w.kind == "PARAMETER" || listed[w.name])
	}
	ws.restoreLinearWeights(s)

	lost := map[string]bool{}    // parameters that the graph should use, and does not
	borrows := map[string]bool{} // modules that use another module's parameter
	untraced := false            // some float table was computed from values that the file does not name
	for _, n := range ws.graph.nodes {
		for _, name := range s.arguments(n) {
			lost[name] = lost[name] || ws.byName[name] == nil
		}
		for _, input := range n.inputs {
			switch w := ws.byName[input]; {
			case w == nil:
			case w.parameter:
				borrows[n.scope()] = borrows[n.scope()] || owner(w.name) != n.scope()
			case w.kind == "" && w.data.DType.IsFloat():
				for _, name := range w.foldedFrom {
					lost[name] = true
				}
				untraced = untraced || w.foldedFrom == nil && w.data.Size() > 1 && !isMask(w.data)
			}
		}
	}
	// A tied parameter is listed under each name, and stored under the one that the graph uses.
	var damaged, absent []string
	for _, name := range s.names {
		switch {
		case lost[name]:
			damaged = append(damaged, name)
		case ws.byName[name] != nil || borrows[owner(name)]:
		case untraced:
			damaged = append(damaged, name)
		default:
			absent = append(absent, name)
		}
	}
	if damaged != nil {
		ir.Fail("the exporter's optimizer merged these parameters with equal ones, or folded them into constants, so they cannot be trained: %s; "+
			"export again with torch.onnx.export(..., optimize=False)", quoted(damaged))
	}
	if absent != nil {
		ws.warn("the exporter left out these parameters, so they are neither trained nor saved: %s; "+
			"if the model uses them, export again with optimize=False", quoted(absent))
	}
}

// restoreLinearWeights undoes the folding of a linear layer's Transpose into a nameless constant.
// The MatMul still records the call it came from, and so the parameter's name.
func (ws *weights) restoreLinearWeights(s signature) {
	var nodes []*node
	for _, n := range ws.graph.nodes {
		if name := s.linearWeight(n); name != "" && n.op == (opName{name: "MatMul"}) && len(n.inputs) == 2 {
			if folded := ws.byName[n.inputs[1]]; folded != nil && folded.kind == "" && !folded.parameter && isMatrix(folded.data) {
				data := transposed(folded.data)
				if ws.byName[name] == nil {
					ws.add(&weight{name: name, data: data, parameter: true})
				}
				if ws.byName[name].data.Equal(data) {
					n.inputs[1] = fmt.Sprintf("%s, transposed for node %d", name, len(nodes))
					nodes = append(nodes, &node{
						op: opName{name: "Transpose"}, inputs: []string{name}, outputs: []string{n.inputs[1]}, metadata: n.metadata,
					})
				}
			}
		}
		nodes = append(nodes, n)
	}
	ws.graph.nodes = nodes
}

// guess handles a model that does not say what its parameters are.
func (ws *weights) guess(torchScript bool) {
	if torchScript {
		ws.separateEqualWeights()
	}
	settings := map[string]bool{}
	for _, n := range ws.graph.nodes {
		if slices.Contains([]string{"Dropout", "OneHot", "Range"}, n.op.name) {
			for i, input := range n.inputs {
				settings[input] = settings[input] || i > 0 || n.op.name == "Range"
			}
		}
	}
	for _, w := range ws.all {
		statistic := strings.HasSuffix(w.name, "running_mean") || strings.HasSuffix(w.name, "running_var")
		w.parameter = w.data.DType.IsFloat() && w.data.Size() > 0 && !statistic && !settings[w.name] && !isMask(w.data)
	}
	ws.refuseFolded(torchScript)
}

var (
	mergeNode     = regexp.MustCompile(`^Identity_\d+$`)
	generatedName = regexp.MustCompile(`^onnx::\w+_\d+$`)
	numberedName  = regexp.MustCompile(`^\d+$`)
)

// separateEqualWeights undoes TorchScript's merging of parameters that merely start out equal, such
// as the weights of two norms. It keeps one, and defines the other names by Identity nodes.
// Tied parameters do not look like this: they have one name throughout.
func (ws *weights) separateEqualWeights() {
	ws.graph.nodes = slices.DeleteFunc(ws.graph.nodes, func(n *node) bool {
		merged := n.op == opName{name: "Identity"} && mergeNode.MatchString(n.name) &&
			len(n.inputs) == 1 && len(n.outputs) == 1 && ws.byName[n.inputs[0]] != nil
		if merged {
			ws.add(&weight{name: n.outputs[0], data: ws.byName[n.inputs[0]].data})
		}
		return merged
	})
}

// refuseFolded refuses the results of TorchScript's constant folding. Nothing records what they were
// computed from, and a tied weight would be trained as two.
func (ws *weights) refuseFolded(torchScript bool) {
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
		if twin := ws.transposeOf(w); twin != nil {
			description += fmt.Sprintf(" (an untied, transposed copy of %q)", twin.name)
		}
		folded = append(folded, description)
	}
	if folded != nil {
		ir.Fail("the exporter's constant folding replaced parameters with tensors computed from them, which would not train as meant: %s; "+
			"export again with torch.onnx.export(..., do_constant_folding=False, training=torch.onnx.TrainingMode.TRAINING)", strings.Join(folded, ", "))
	}
}

func (ws *weights) transposeOf(w *weight) *weight {
	if !isMatrix(w.data) {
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

func isMatrix(t *ir.Tensor) bool { return t.DType.IsFloat() && t.Rank() == 2 }

func transposed(matrix *ir.Tensor) *ir.Tensor {
	b := &ir.Builder{Func: &ir.Func{}}
	return interp.Apply(b.Transpose(b.Const(matrix), 1, 0), matrix)
}

// isMask reports whether t holds an infinity, or the largest float32, which often stands for one.
func isMask(t *ir.Tensor) bool {
	for i := range t.Size() {
		if math.Abs(t.Float(i)) >= math.MaxFloat32 {
			return true
		}
	}
	return false
}
