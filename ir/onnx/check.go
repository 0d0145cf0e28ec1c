package onnx

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
)

// This file has the checks of a whole graph: that it can be converted, and that it will train as its model did.

// liveNodes leaves out the nodes that neither an output nor a buffer depends on, whatever their ops.
func liveNodes(nodes []*node, outputs []*valueInfo, ws *weightSet) (live []*node) {
	needed := map[string]bool{}
	for _, v := range outputs {
		needed[v.name] = true
	}
	for _, w := range ws.all {
		needed[w.next] = true
	}
	var need func(n *node)
	need = func(n *node) {
		for _, name := range n.inputs {
			needed[name] = true
		}
		for _, a := range n.attributes {
			if a.graph != nil {
				for _, inner := range a.graph.nodes {
					need(inner)
				}
				for _, v := range a.graph.outputs {
					needed[v.name] = true
				}
			}
		}
	}
	for _, n := range slices.Backward(nodes) {
		keepsStatistics := slices.ContainsFunc(n.inputs, func(name string) bool { return ws.byName[name] != nil && ws.byName[name].statistic })
		if keepsStatistics || slices.ContainsFunc(n.outputs, func(name string) bool { return name != "" && needed[name] }) {
			need(n)
			live = append(live, n)
		}
	}
	slices.Reverse(live)
	return live
}

// refuseUnsupported lists, in one message, every op that some nodes use and the table lacks.
func refuseUnsupported(m *model, nodes []*node) {
	uses, visited := map[string][]*node{}, map[*function]bool{}
	for pending := [][]*node{nodes}; len(pending) > 0; pending = pending[1:] {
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
		count, n, from := "1 node:", uses[op][0], ""
		if len(uses[op]) > 1 {
			count = fmt.Sprintf("%d nodes, such as", len(uses[op]))
		}
		if n.call.op != "" {
			from = fmt.Sprintf(", from torch's %q in %q", n.call.op, n.scope())
		}
		lines = append(lines, fmt.Sprintf("  %s (%s %q%s)\n", op, count, n.label(), from))
	}
	if lines != nil {
		ir.Fail("the model uses ops that are not supported:\n%swrite those layers with the ops listed in docs/onnx.md, and export again", strings.Join(lines, ""))
	}
}

// checkTraining stops where a gradient depends on something that the file has lost or leaves open.
func (im *importer) checkTraining(top *frame, nodes []*node, ws *weightSet) {
	active := im.Func.Downstream((*ir.Value).LoadsParam, (*ir.Value).PassesGradient)
	for _, n := range nodes {
		hasGradient := func(name string) bool { return name != "" && active[top.find(name).tensor] }
		if lostDetach(n, im.tracedValues) && slices.ContainsFunc(n.inputs, hasGradient) {
			ir.Fail("%v: the exporter's optimizer removed a detach before it, so the gradient would be wrong; export again with optimize=False", n)
		}
	}

	var outputs []*ir.Value
	for _, v := range im.Func.Values {
		if v.Op == ir.OpStore && v.Global.Role == ir.Output {
			outputs = append(outputs, v.Args[0])
		}
	}
	reached, frozen := im.Func.Upstream((*ir.Value).PassesGradient, outputs...), glob.Compile(im.options.Freeze...)
	var doubt string
	var doubtful []string
	candidates := slices.DeleteFunc(slices.Clone(ws.all), func(w *weight) bool { return !w.parameter || !reached[top.find(w.name).tensor] })
	for _, w := range candidates {
		if w.doubt != "" && (doubt == "" || w.doubt == doubt) && !frozen(w.name) {
			doubt, doubtful = w.doubt, append(doubtful, w.name)
		}
	}
	if doubtful != nil && len(candidates) > 1 { // all that can be trained must be meant to be
		ir.Fail("%s: %s; name each with %v GLOB if it is to be trained, or with %v GLOB if it is not", doubt, allOf(doubtful), option.Trainable, option.Freeze)
	}

	switch {
	case im.torchScript:
		im.warn("TorchScript does not record detach, no_grad, requires_grad, padding_idx, writes to buffers or a custom backward; if the model has any, %s", helperHint)
	case im.fromTorch && !im.facts.recorded():
		im.warn("a plain export does not record no_grad, requires_grad or a custom backward; if the model has any, %s", helperHint)
	}
}
