package onnx

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/interp"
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
	nodes     int                // converted so far
	isData    map[*ir.Value]bool // what fromData has found
	fromTorch bool
	updates   map[*ir.Value]*ir.Value // the store that follows each load of a buffer that changes
	sizes     map[*function]int       // what inlinedSize has found
}

// object is what a name in a graph stands for: a tensor, or else a sequence of them.
type object struct {
	tensor   *ir.Value
	sequence []*ir.Value
}

// frame holds the names of one graph, or of one call of a function.
type frame struct {
	objects    map[string]*object    // nil for a function's optional input that was left out
	outer      *frame                // a subgraph sees the names around it
	attributes map[string]*attribute // of the enclosing call
	scope      string                // for nodes that have none of their own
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
	restoreBernoulli(m.graph)
	refuseUnsupported(m)
	module := &ir.Module{}
	im := &importer{
		Builder: module.NewFunc(ir.Model), files: files, functions: m.functions, options: o,
		warned: map[string]bool{}, isData: map[*ir.Value]bool{}, sizes: map[*function]int{},
		updates: map[*ir.Value]*ir.Value{}, fromTorch: m.producer == "pytorch",
	}
	top := &frame{objects: map[string]*object{}}

	weights, inputs := im.readWeights(m), declaredInputs(m.graph)
	for i, t := range inputTypes(inputs, o) {
		top.define(inputs[i].Name, &object{tensor: im.Load(module.Declare(ir.Input, inputs[i].Name, t))})
	}
	for _, v := range m.graph.inputs {
		im.noteWidened(v.element)
	}
	for _, w := range weights {
		top.define(w.name, &object{tensor: im.loadWeight(w)})
	}
	im.run(top, m.graph.nodes)
	im.storeOutputs(top, m.graph.outputs)
	im.Func.Prune()
	return module
}

func (im *importer) loadWeight(w *weight) *ir.Value {
	role := ir.Param
	switch {
	case w.buffer:
		role = ir.Buffer
	case !w.parameter:
		im.Scope = ""
		return im.Const(w.data)
	}
	// Names are known to be distinct, so there is no need for Declare's search.
	g := &ir.Global{Role: role, Name: w.name, Type: w.data.Type, Init: w.data, Aliases: w.aliases}
	im.Module.Globals, im.Scope = append(im.Module.Globals, g), owner(w.name)
	return im.Load(g)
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

// refuseUnsupported lists, in one message, every op that the model uses and the table lacks.
func refuseUnsupported(m *model) {
	uses, visited := map[string][]*node{}, map[*function]bool{}
	for pending := [][]*node{m.graph.nodes}; len(pending) > 0; pending = pending[1:] {
		for _, n := range pending[0] {
			for _, a := range n.attributes {
				if a.graph != nil {
					pending = append(pending, a.graph.nodes)
				}
			}
			switch fn := m.functions[n.op]; {
			case converterOf(n.op) != nil:
			case fn == nil:
				uses[n.op.String()] = append(uses[n.op.String()], n)
			case !visited[fn]:
				visited[fn], pending = true, append(pending, fn.nodes)
			}
		}
	}
	var lines []string
	for _, op := range slices.Sorted(maps.Keys(uses)) {
		count := "1 node:"
		if len(uses[op]) > 1 {
			count = fmt.Sprintf("%d nodes, such as", len(uses[op]))
		}
		lines = append(lines, fmt.Sprintf("  %s (%s %q)\n", op, count, uses[op][0].label()))
	}
	if lines != nil {
		ir.Fail("the model uses ops that are not supported:\n%swrite those layers with the ops listed in docs/onnx.md, and export again", strings.Join(lines, ""))
	}
}
