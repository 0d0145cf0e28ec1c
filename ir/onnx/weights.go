package onnx

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// This file decides which initializers are parameters. Exporters fold, transpose and merge them.
// What restore.go cannot undo is refused here: the model would run, but not train as meant.

// weight is an initializer of the main graph.
type weight struct {
	name       string
	data       *ir.Tensor // in the file's own type
	parameter  bool
	frozen     bool
	doubt      string   // why it may not be meant for training after all
	buffer     bool     // it is saved and loaded, but not trained
	statistic  bool     // a buffer that the converter of a norm updates
	next       string   // for any other buffer that changes, the value that it takes
	aliases    []string // the other names of a tied parameter
	element    elementType
	source     *tensor  // nil if it was restored
	kind       string   // what torch.export marked it as, if anything
	foldedFrom []string // the values that onnxscript's optimizer computed it from, if it says
}

// global declares a parameter or a buffer. The model computes in float32, whatever floats the file holds.
func (w *weight) global() *ir.Global {
	g := &ir.Global{Role: ir.Param, Name: w.name, Type: w.data.Type, Init: w.value(), Aliases: w.aliases, Frozen: w.frozen}
	if w.buffer {
		g.Role = ir.Buffer
	}
	if g.DType.IsFloat() {
		g.DType = ir.F32
	}
	return g
}

// value reads w without leaving its file in memory.
func (w *weight) value() ir.Source { return weights.Mapped(w.data, weights.Model, nil) }

// weightSet is the initializers of the main graph, and what is known of each.
type weightSet struct {
	graph     *graph
	all       []*weight
	byName    map[string]*weight
	trainable func(name string) bool
	inference bool
	fresh     []string // running statistics whose values the file lacks
	unsaved   []string // buffers that change, but that nothing reads and the file lacks

	importer *importer
}

// warn is for what concerns training alone.
func (ws *weightSet) warn(format string, args ...any) {
	if !ws.inference {
		ws.importer.warn(format, args...)
	}
}

// untrainable refuses a model that could only be evaluated, unless that is all that is asked.
func (ws *weightSet) untrainable(format string, args ...any) {
	if !ws.inference {
		ir.Fail("%s", fmt.Sprintf(format, args...))
	}
}

// readWeights lists the initializers of m. It may change the nodes of m to restore a parameter or a buffer.
func (im *importer) readWeights(m *model) *weightSet {
	g, notes := m.graph, map[string]metadata{}
	for _, v := range slices.Concat(g.inputs, g.values) {
		notes[v.name] = slices.Concat(notes[v.name], v.metadata)
	}
	ws := &weightSet{graph: g, byName: map[string]*weight{}, trainable: glob.Compile(im.options.Trainable...), inference: im.options.Inference, importer: im}
	for _, t := range g.initializers {
		note := slices.Concat(notes[t.name], t.metadata)
		ws.add(&weight{name: t.name, data: t.stored(im.files), element: t.element, source: t,
			kind: note.get(keyKind), foldedFrom: pythonStrings(note.get(keyFoldedFrom))})
	}

	s, marked := im.signature, slices.ContainsFunc(ws.all, func(w *weight) bool { return w.kind != "" })
	im.torchScript = im.fromTorch && !marked && g.metadata.get(keySignature) == ""
	if marked || g.metadata.get(keySignature) != "" {
		ws.followSignature(s)
	} else {
		ws.guess(im.torchScript)
	}
	ws.findStatistics(s, im.facts, im.torchScript)
	ws.findUpdates(s, im.facts, im.tracedValues)
	if im.facts.recorded() {
		ws.followFacts(im.facts)
	} else if im.fromTorch {
		ws.guessFrozen()
	}
	if ws.fresh != nil {
		ws.warn("the exporter left out the values of %s, so unless %v or a checkpoint has them, they start as a new layer's do; to keep them, %s",
			show.Names(ws.fresh), option.Weights, helperHint)
	}
	if ws.unsaved != nil {
		ws.warn("no output depends on %s, which the forward pass updates, so the exporter left them out and they are not saved; to keep them, %s",
			show.Names(ws.unsaved), helperHint)
	}
	for _, w := range ws.all {
		if w.parameter && w.source != nil {
			im.noteWidened(w.element)
		}
	}
	return ws
}

func (ws *weightSet) add(w *weight) {
	if ws.byName[w.name] != nil {
		ir.Fail("initializer %q appears twice; export the model again", w.name)
	}
	ws.all, ws.byName[w.name] = append(ws.all, w), w
}

// followSignature handles a model from torch.export, which says what its parameters were.
func (ws *weightSet) followSignature(s signature) {
	listed := map[string]bool{}
	for _, name := range s.names {
		listed[name] = true
	}
	for _, w := range ws.all {
		w.parameter = w.data.DType.IsFloat() && (w.kind == "PARAMETER" || listed[w.name])
	}
	ws.restoreLinearLayers(s)
	ws.separateMergedBuffers(s)
	ws.findAliases(s)
	if ws.importer.facts.recorded() {
		return
	}
	if lost := ws.lost(s); lost != nil {
		ir.Fail("the exporter's optimizer merged these parameters with equal ones, or folded them away, so they cannot be trained: %s; "+
			"export again with torch.onnx.export(..., optimize=False)", allOf(lost))
	}
}

// findAliases gives each tied parameter its other names. The exporter lists them all, but stores one, which the
// other modules then use in place of their own.
func (ws *weightSet) findAliases(s signature) {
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
