package onnx

import (
	"regexp"
	"slices"
)

// This file finds the parameters that torch.export's optimizer took for constants. It folds what is computed from them,
// drops a product with one that is 1, and merges any two tensors that start out equal.

// lost lists the parameters that have no initializer, and that the model may have used. Any other that has none is
// another name of a tied one, or is not used, and PyTorch would not train it either.
func (ws *weightSet) lost(s signature) (lost []string) {
	var (
		passed    = map[string]bool{} // parameters that a node's call took
		folded    = map[string]bool{} // parameters that a constant was computed from
		borrows   = map[string]bool{} // modules that use another module's parameter
		rewritten = map[string]bool{} // modules with a parameter whose user has lost the record of its call
		untraced  = false             // some table of floats was computed from values that the file does not name
		optimized = isOptimized(ws.graph)
		removed   = ws.removedArithmetic(s)
	)
	for _, n := range ws.graph.nodes {
		for _, name := range arguments(n, s.parameters) {
			passed[name] = true
		}
		for i := range n.inputs {
			switch w := ws.floatOperand(n, i); {
			case w == nil:
			case w.parameter && n.call.name == "":
				rewritten[owner(w.name)] = true
			case w.parameter && optimized && ws.standsIn(n, w, s):
				folded[w.name] = true
			case w.parameter && owner(w.name) != n.scope():
				borrows[n.scope()] = true
			case !w.parameter && w.kind == "":
				for _, name := range w.foldedFrom {
					folded[name] = true
				}
				untraced = untraced || w.foldedFrom == nil && w.data.Size() > 1 && !w.isMask()
			}
		}
	}
	for _, name := range s.names {
		switch stored := ws.byName[name] != nil; {
		case folded[name], passed[name] && !stored:
			lost = append(lost, name)
		case stored, borrows[owner(name)] && owner(name) != "":
		case untraced, rewritten[owner(name)], optimized && (removed[owner(name)] || len(removed) > 0 && !parameterName.MatchString(name)):
			lost = append(lost, name)
		}
	}
	return lost
}

var (
	// The calls that the optimizer removes without changing what is computed, whatever the values.
	copyName = regexp.MustCompile(`^_*(alias|cat|clone|contiguous|convert_element_type\w*|detach|dropout|expand|permute|repeat|reshape|` +
		`slice|(un)?squeeze|t|to|to_copy|transpose|type_as|(unsafe_)?view)(_\d+)?$`)
	arithmeticName = regexp.MustCompile(`^(add|sub|mul|div)(_\d+)?$`)
)

// isOptimized reports whether the optimizer may have run. It leaves no Constant node.
func isOptimized(g *graph) bool {
	return !slices.ContainsFunc(g.nodes, func(n *node) bool { return n.op.name == "Constant" })
}

// standsIn reports whether n takes w in place of something that merely started out equal to it: the ones of a norm
// with no scale, or tanh(gate) for a gate of zero. A product is exempt, since it may have been fused from several calls.
func (ws *weightSet) standsIn(n *node, w *weight, s signature) bool {
	if slices.Contains([]string{"Gemm", "MatMul", "Conv", "ConvTranspose"}, n.op.name) || slices.Contains(arguments(n, s.parameters), w.name) {
		return false
	}
	return !slices.ContainsFunc(n.call.values(), func(name string) bool {
		return ws.importer.tracedValues[name] == "" && (copyName.MatchString(name) || s.parameters[name] != "")
	})
}

// removedArithmetic finds the modules in which a sum or a product has gone, as one with 0 or 1 does.
func (ws *weightSet) removedArithmetic(s signature) map[string]bool {
	removed := func(name string) bool {
		return ws.importer.tracedValues[name] == "" && arithmeticName.MatchString(name)
	}
	scopes := map[string]bool{}
	for _, n := range ws.graph.nodes {
		folded := slices.ContainsFunc(n.inputs, func(name string) bool { return ws.byName[name] != nil && ws.byName[name].foldedFrom != nil })
		if !folded && slices.ContainsFunc(n.call.values(), removed) {
			scopes[n.scope()] = true
		}
	}
	if slices.ContainsFunc(s.outputs, removed) {
		scopes[""] = true
	}
	return scopes
}
