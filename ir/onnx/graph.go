package onnx

import (
	"fmt"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// The opsets whose ops the table describes.
const (
	minOpset = 13
	maxOpset = 29
)

// importer builds the one function of a module.
type importer struct {
	*ir.Builder
	files     *files
	functions map[opName]*function
	folder    interp.Folder
	options   Options
	warned    map[string]bool
	nodes     int                     // converted so far
	isData    map[*ir.Value]bool      // what fromData has found
	updates   map[*ir.Value]*ir.Value // the store that follows each load of a buffer that changes
	sizes     map[*function]int       // what inlinedSize has found

	logarithms map[*ir.Value]*ir.Value // what each Log was taken of
	layers     map[string]int          // how many of each recurrent call's layers have been converted
	dropouts   map[string]bool         // the calls that have a Dropout of their own

	// What the file says of itself.
	fromTorch, torchScript bool
	torch                  release
	halfModel              bool // it has 16-bit parameters
	facts                  facts
	signature              signature
	tracedValues           map[string]string
	types                  map[string]elementType
	keepMasks              map[*node]keepMask
}

func newImporter(m *model, files *files, o Options) *importer {
	im := &importer{
		Builder: new(ir.Module).NewFunc(ir.Model), files: files, functions: m.functions, options: o,
		warned: map[string]bool{}, isData: map[*ir.Value]bool{}, updates: map[*ir.Value]*ir.Value{}, sizes: map[*function]int{},
		logarithms: map[*ir.Value]*ir.Value{}, layers: map[string]int{}, dropouts: map[string]bool{},
		fromTorch: m.producer == "pytorch", torch: torchRelease(m), facts: parseFacts(m.metadata.get(keyFacts)), signature: parseSignature(m.graph.metadata.get(keySignature)),
		types: map[string]elementType{},
	}
	im.tracedValues, im.keepMasks = tracedValues(m.graph, im.signature), im.trainingMasks(m.graph)
	for _, v := range slices.Concat(m.graph.values, m.graph.outputs) {
		im.types[v.name] = v.element
	}
	return im
}

// object is what a name in a graph stands for: a tensor, or else a sequence of them.
type object struct {
	tensor   *ir.Value
	sequence []*ir.Value
}

func (o *object) mustBeTensor() *ir.Value {
	if o == nil || o.tensor == nil {
		ir.Fail("a tensor is needed where the file has a sequence, or nothing")
	}
	return o.tensor
}

// frame holds the names of one graph, or of one call of a function.
type frame struct {
	objects    map[string]*object    // nil for a function's optional input that was left out
	outer      *frame                // a subgraph sees the names around it
	attributes map[string]*attribute // of the enclosing call
	scope      string                // for nodes that have none of their own
	traced     fxCall                // likewise
	depth      int
}

func (f *frame) define(name string, o *object) {
	if _, defined := f.objects[name]; defined {
		ir.Fail("%q is defined twice; export the model again", name)
	}
	f.objects[name] = o
}

func (f *frame) find(name string) *object {
	if name == "" {
		return nil
	}
	for ; f != nil; f = f.outer {
		if o, defined := f.objects[name]; defined {
			return o
		}
	}
	ir.Fail("%q is used before anything defines it; export the model again", name)
	return nil
}

func convert(m *model, files *files, o Options) *ir.Module {
	if opset, ok := m.opsets[""]; ok && (opset < minOpset || opset > maxOpset) {
		ir.Fail("opset %d is not supported; export the model with an opset_version from %d to %d", opset, minOpset, maxOpset)
	}
	g, im := m.graph, newImporter(m, files, o)
	refuseCalls(g)
	restoreEmbeddingBags(g, im.tracedValues)
	ws := im.readWeights(m)
	outputs := im.facts.ownOutputs(g)
	nodes := liveNodes(g.nodes, outputs, ws)
	refuseUnsupported(m, nodes)

	top, inputs := &frame{objects: map[string]*object{}}, declaredInputs(g)
	types := inputTypes(inputs, o)
	im.facts.checkSizes(inputs, types)
	for i, t := range types {
		top.define(inputs[i].Name, &object{tensor: im.Load(im.Module.Declare(ir.Input, inputs[i].Name, t))})
		if inputs[i].Dims[0].Size == 0 { // so no constant in the file stands for the batch size
			im.Module.Declare(ir.Control, ir.Samples, ir.TypeOf(ir.I32))
		}
	}
	for _, v := range g.inputs {
		im.noteWidened(v.element)
	}
	for _, w := range ws.all {
		top.define(w.name, &object{tensor: im.loadWeight(w)})
		im.halfModel = im.halfModel || w.parameter && elementTypes[w.element].size == 2
	}
	im.runMain(top, nodes, ws)
	im.storeOutputs(top, outputs)
	if !o.Inference {
		im.checkTraining(top, nodes, ws)
	}
	im.Func.Prune()
	return im.Module
}

// runMain converts the main graph. Each buffer that changes takes its next value as soon as that is computed.
// Evaluation changes no buffer, so it goes on with the old value.
func (im *importer) runMain(top *frame, nodes []*node, ws *weightSet) {
	takers := map[string][]*weight{}
	for _, w := range ws.all {
		takers[w.next] = append(takers[w.next], w)
	}
	delete(takers, "")
	take := func(name string) {
		next := top.find(name)
		for _, w := range takers[name] {
			old := top.find(w.name).tensor
			im.update(old, next.mustBeTensor())
			top.objects[name] = &object{tensor: im.latest(old)}
		}
		delete(takers, name)
	}
	for _, n := range nodes {
		im.run(top, []*node{n})
		for _, name := range n.outputs {
			take(name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(takers)) { // an input, or another buffer
		take(name)
	}
}

func (im *importer) loadWeight(w *weight) *ir.Value {
	g := w.global()
	if !w.parameter && !w.buffer {
		im.Scope = ""
		return im.Const(w.data.Convert(g.DType))
	}
	im.Scope = owner(w.name)
	return im.Load(im.Module.Add(g))
}

func (im *importer) storeOutputs(top *frame, outputs []*valueInfo) {
	if len(outputs) == 0 {
		ir.Fail("the graph has no outputs; export a model that returns its loss or its predictions")
	}
	im.Scope = ""
	for _, v := range outputs {
		o := top.find(v.name)
		if o == nil || o.tensor == nil {
			ir.Fail("output %q is not a tensor; export a model that returns tensors", v.name)
		}
		if im.Module.Global(ir.Output, v.name) == nil {
			im.Store(im.Module.Declare(ir.Output, v.name, o.tensor.Type), o.tensor)
		}
	}
}

// run converts nodes, which ONNX keeps in an order they can run in.
func (im *importer) run(f *frame, nodes []*node) {
	if f.depth > maxNesting {
		ir.Fail("functions and subgraphs nest over %d deep, which is the limit", maxNesting)
	}
	for _, n := range nodes {
		im.nodes++
		im.reserve(0)
		if im.Scope = n.scope(); im.Scope == "" {
			im.Scope = f.scope
		}
		if _, known := im.Module.Classes[im.Scope]; !known {
			n.noteClasses(im.Module)
		}
		within(n, func() { newCall(im, f, n).convert() })
	}
}

// reserve checks that there is room for this many more ops.
func (im *importer) reserve(ops int) {
	if max(im.nodes, len(im.Func.Values))+ops > maxOps {
		ir.Fail("the model has over %d ops, which is the limit", maxOps)
	}
}

// warn reports each distinct message once.
func (im *importer) warn(format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	if im.options.Warn != nil && !im.warned[message] {
		im.warned[message] = true
		im.options.Warn(im.files.path + ": " + message)
	}
}

// noteWidened warns that the model computes in a float type other than float32.
func (im *importer) noteWidened(e elementType) {
	if e.isFloat() && e != typeFloat {
		im.warn("%v in the file is read as float32, so it rounds differently; the config chooses the precision of training", e)
	}
}
