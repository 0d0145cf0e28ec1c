package onnx

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// This file decides which initializers are parameters. Exporters fold, transpose and merge them.
// What restore.go cannot undo is refused here: the model would run, but not train as meant.

// weight is an initializer of the main graph.
type weight struct {
	name       string
	data       *ir.Tensor
	parameter  bool
	buffer     bool     // it is saved and loaded, but not trained
	aliases    []string // the other names of a tied parameter
	element    elementType
	source     *tensor  // nil if it was restored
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
		ws.add(&weight{name: t.name, data: t.read(im.files), element: t.element, source: t,
			kind: note.get(keyKind), foldedFrom: pythonStrings(note.get(keyFoldedFrom))})
	}

	text := g.metadata.get(keySignature)
	if text != "" || slices.ContainsFunc(ws.all, func(w *weight) bool { return w.kind != "" }) {
		ws.followSignature(parseSignature(text))
	} else {
		ws.guess(m.producer == "pytorch")
	}
	ws.findStatistics()
	if changed := changedBuffers(text); changed != nil {
		im.warn("the model's forward pass changes a buffer, which ONNX cannot express, so these keep their first values: %s", quoted(changed))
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

// findStatistics marks the means and variances that batch norms keep.
func (ws *weights) findStatistics() {
	for _, n := range ws.graph.nodes {
		for _, w := range []*weight{ws.floatOperand(n, 3), ws.floatOperand(n, 4)} {
			if w != nil && n.op.name == "BatchNormalization" {
				w.buffer, w.parameter = true, false
			}
		}
	}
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
	ws.restoreLinearLayers(s)
	ws.findAliases(s)
	lost, absent := ws.missing(s)
	if lost != nil {
		ir.Fail("the exporter's optimizer merged these parameters with equal ones, or folded them away, so they cannot be trained: %s; "+
			"export again with torch.onnx.export(..., optimize=False)", quoted(lost))
	}
	if absent != nil {
		ws.warn("the exporter left out these parameters, so they are neither trained nor saved: %s; "+
			"if the model uses them, export again with optimize=False", quoted(absent))
	}
}

// findAliases gives each tied parameter its other names. The exporter lists them all, but stores one, which the
// other modules then use in place of their own.
func (ws *weights) findAliases(s signature) {
	unstored := map[string]bool{}
	for _, name := range s.names {
		unstored[name] = ws.byName[name] == nil
	}
	for _, n := range ws.graph.nodes {
		for i := range n.inputs {
			if w := ws.floatOperand(n, i); w != nil && w.parameter {
				if alias := n.scope() + "." + leaf(w.name); unstored[alias] {
					w.aliases, unstored[alias] = append(w.aliases, alias), false
				}
			}
		}
	}
}

// missing lists the parameters that have no initializer: those that the model may have used, and those
// that nothing suggests it did. A tied parameter is stored under one of its names, so is in neither.
func (ws *weights) missing(s signature) (lost, absent []string) {
	var (
		passed    = map[string]bool{} // parameters that a node's call took
		folded    = map[string]bool{} // parameters that a constant was computed from
		borrows   = map[string]bool{} // modules that use another module's parameter
		rewritten = map[string]bool{} // modules with a parameter whose user has lost the record of its call
		untraced  = false             // some table of floats was computed from values that the file does not name
	)
	for _, n := range ws.graph.nodes {
		for _, name := range s.arguments(n) {
			passed[name] = true
		}
		for i := range n.inputs {
			switch w := ws.floatOperand(n, i); {
			case w == nil:
			case w.parameter && n.metadata.get(keyCall) == "":
				rewritten[owner(w.name)] = true
			case w.parameter && owner(w.name) != n.scope():
				borrows[n.scope()] = true
			case !w.parameter && w.kind == "":
				for _, name := range w.foldedFrom {
					folded[name] = true
				}
				untraced = untraced || w.foldedFrom == nil && w.data.Size() > 1 && !isMask(w.data)
			}
		}
	}
	for _, name := range s.names {
		switch stored := ws.byName[name] != nil; {
		case folded[name], passed[name] && !stored:
			lost = append(lost, name)
		case stored, borrows[owner(name)] && owner(name) != "":
		case untraced, rewritten[owner(name)]:
			lost = append(lost, name)
		default:
			absent = append(absent, name)
		}
	}
	return lost, absent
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
		if w.data.DType.IsFloat() && w.data.Size() > 0 && !settings[w.name] && !isMask(w.data) {
			w.buffer = bufferName.MatchString(w.name)
			w.parameter = !w.buffer
		}
	}
	ws.refuseFolded(torchScript)
	if torchScript {
		ws.warnOfDoubts()
	}
}

// warnOfDoubts names the parameters that are not called as torch.nn calls its own, and so may be buffers.
func (ws *weights) warnOfDoubts() {
	var doubtful []string
	for _, w := range ws.all {
		if name := leaf(w.name); w.parameter && !strings.Contains(name, "weight") && !strings.Contains(name, "bias") {
			doubtful = append(doubtful, w.name)
		}
	}
	if doubtful != nil {
		ws.warn("TorchScript does not say which tensors are buffers, so these are taken for parameters: %s; "+
			"--freeze any that is a buffer, or export with dynamo=True", quoted(doubtful))
	}
}

var (
	// The statistics of norms, and the tables of sinusoidal and rotary positions.
	bufferName    = regexp.MustCompile(`running_(mean|var)$|(^|\.)(pe|inv_freq|(cos|sin)_cached|freqs_(cos|sin))$`)
	generatedName = regexp.MustCompile(`^onnx::\w+_\d+$`)
	numberedName  = regexp.MustCompile(`^\d+$`)
)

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

// isMask reports whether t holds an infinity, or the largest float32, which often stands for one.
func isMask(t *ir.Tensor) bool {
	for i := range t.Size() {
		if math.Abs(t.Float(i)) >= math.MaxFloat32 {
			return true
		}
	}
	return false
}
