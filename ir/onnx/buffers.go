package onnx

import (
	"cmp"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// This file finds the buffers that training changes. ONNX has no state, so the exporters drop their updates, or the
// buffers themselves, and merge them with any tensor that starts out equal.

// separateMergedBuffers gives each call its own buffers back. A fresh batch norm's running mean equals its bias,
// and would otherwise be trained with it.
func (ws *weightSet) separateMergedBuffers(s signature) {
	stored := maps.Clone(ws.byName)
	for _, n := range ws.graph.nodes {
		named := slices.Concat(arguments(n, s.buffers), arguments(n, s.parameters))
		missing := slices.DeleteFunc(arguments(n, s.buffers), func(name string) bool { return stored[name] != nil })
		for i, input := range n.inputs {
			w := ws.byName[input]
			switch own := s.buffers[n.call.value(i, "")]; {
			case w == nil || len(missing) == 0:
			case n.op.name == "BatchNormalization" && i >= meanOperand && slices.Contains(missing, own):
				ws.copyAs(n, i, own)
			case n.op.name == "BatchNormalization" || slices.Contains(named, input) || w.kind == "" && !w.parameter:
			case len(missing) == 1:
				ws.copyAs(n, i, missing[0])
			default:
				ir.Fail("%v: the exporter's optimizer merged one of %s with %q; export again with optimize=False", n, show.Names(missing), input)
			}
		}
	}
}

// copyAs makes operand i of n a tensor of its own, which is not trained.
func (ws *weightSet) copyAs(n *node, i int, name string) {
	if merged := ws.byName[n.inputs[i]]; ws.byName[name] == nil {
		ws.add(&weight{name: name, data: merged.data, element: merged.element, source: merged.source, kind: "BUFFER"})
	}
	n.inputs[i] = name
}

// findStatistics marks the means and variances that norms keep, and hands the norms any that their nodes lack.
func (ws *weightSet) findStatistics(s signature, f facts, torchScript bool) {
	for _, n := range ws.graph.nodes {
		switch n.op.name {
		case "InstanceNormalization":
			ws.restoreInstanceStatistics(n, s)
		case "BatchNormalization":
			ws.restoreBatchCount(n, f, torchScript)
		default:
			continue
		}
		for _, i := range []int{meanOperand, varianceOperand} {
			w := ws.floatOperand(n, i)
			if w != nil && (w == ws.floatOperand(n, 1) || w == ws.floatOperand(n, 2) || i == meanOperand && w == ws.floatOperand(n, i+1)) {
				ws.copyAs(n, i, n.label()+[]string{".running_mean", ".running_var"}[i-meanOperand])
				w = ws.floatOperand(n, i)
			}
			if w != nil {
				w.buffer, w.parameter, w.doubt, w.statistic = true, false, "", true
			}
		}
	}
}

func (ws *weightSet) restoreInstanceStatistics(n *node, s signature) {
	names := []string{s.buffers[n.call.value(3, "running_mean")], s.buffers[n.call.value(4, "running_var")]}
	if n.call.op != "instance_norm" || slices.Contains(names, "") || len(n.inputs) != meanOperand {
		return
	}
	for first, name := range names {
		if ws.byName[name] == nil {
			t := ir.TypeOf(ir.F32, ws.channels(n))
			ws.add(&weight{name: name, data: ir.TensorOf(t, slices.Repeat([]int{first}, t.Size())...), element: typeFloat})
			ws.fresh = append(ws.fresh, name)
		}
	}
	n.inputs = append(n.inputs, names...)
}

// channels is the extent of axis 1 of the tensor that a norm takes.
func (ws *weightSet) channels(n *node) int {
	if scale := ws.floatOperand(n, 1); scale != nil {
		return scale.data.Size()
	}
	for _, v := range slices.Concat(ws.graph.inputs, ws.graph.values) {
		if v.name == n.inputs[0] && len(v.dims) > 1 && 0 < v.dims[1].Size && v.dims[1].Size <= maxOps {
			return v.dims[1].Size
		}
	}
	ir.Fail("%v: the file lacks its running statistics and their size; %s", n, helperHint)
	return 0
}

// restoreBatchCount gives a batch norm with momentum=None the count that it averages by. TorchScript writes the
// momentum of the one batch that it traced, which keeps nothing of the old statistics.
func (ws *weightSet) restoreBatchCount(n *node, f facts, torchScript bool) {
	mean := ws.floatOperand(n, meanOperand)
	if mean == nil || len(n.inputs) != batchesOperand || !trainsNorm(n) {
		return
	}
	module := owner(mean.name)
	seen, cumulative := f.Cumulative[module]
	if torchScript && slices.ContainsFunc(n.attributes, func(a *attribute) bool { return a.name == "momentum" && a.float == 0 }) {
		ws.warn("TorchScript writes momentum=None and momentum=1 alike; %q is taken to have None, and averages all its batches", module)
		seen, cumulative = 1, true
	}
	if name := join(module, "num_batches_tracked"); cumulative {
		if ws.byName[name] == nil {
			ws.add(&weight{name: name, data: ir.TensorOf(ir.TypeOf(ir.I64), seen), element: typeInt64})
		}
		n.inputs, ws.byName[name].buffer, ws.byName[name].statistic = append(n.inputs, name), true, true
	}
}

// findUpdates marks the other buffers that the forward pass writes, and finds the value that each is left with.
func (ws *weightSet) findUpdates(s signature, f facts, traced map[string]string) {
	mutations := slices.Clone(s.mutations)
	for _, target := range slices.Sorted(maps.Keys(f.Updates)) { // the signature misses a buffer that is assigned
		if !slices.ContainsFunc(s.mutations, func(m mutation) bool { return m.target == target }) {
			mutations = append(mutations, mutation{target: target})
		}
	}
	for _, m := range mutations {
		w, next := ws.byName[m.target], cmp.Or(f.Updates[m.target], traced[m.call])
		switch {
		case m.parameter:
			ws.untrainable("the forward pass writes to the parameter %q, which dscc cannot do; make it a buffer, or compute the new value without storing it", m.target)
		case w != nil && w.statistic, w == nil && leaf(m.target) == "num_batches_tracked":
		case w == nil:
			ws.unsaved = append(ws.unsaved, m.target)
		case next == "":
			ws.untrainable("the forward pass updates the buffer %q, and the exporter dropped that update because no output needs it; %s", m.target, helperHint)
		default:
			w.buffer, w.next = true, next
		}
	}
}

func join(module, name string) string {
	if module == "" {
		return name
	}
	return module + "." + name
}
