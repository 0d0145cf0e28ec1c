package onnx

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This file rewrites a graph so that any runtime computes what dscc's own evaluation does.

// inferenceNodes lists the nodes of the main graph, with no noise that is for training alone and no change to a buffer.
func (e *exporter) inferenceNodes(ws *weightSet) (nodes []*node) {
	emit := func(op, output string, inputs ...string) string {
		nodes = append(nodes, &node{op: opName{name: op}, inputs: inputs, outputs: []string{output}})
		return output
	}
	// fill makes the output of n a value, in the shape of a draw. The draw itself stays only if it has no operand to go by.
	fill := func(n, draw *node, value string) {
		name, like := n.outputs[0], ""
		if len(draw.inputs) > 0 {
			like = draw.inputs[0]
		} else if like = draw.outputs[0]; draw == n {
			like = name + ", drawn"
			nodes, n.outputs = append(nodes, n), []string{like}
		}
		filled := emit("Expand", name+", filled", value, emit("Shape", name+", shape", like))
		if castsToFloat(n) {
			nodes, n.inputs[0] = append(nodes, n), filled
		} else {
			emit("Identity", name, filled)
		}
	}
	previous := map[string]string{}
	for _, w := range ws.all {
		if w.next != "" {
			previous[w.next], w.next = w.name, ""
		}
	}
	for _, n := range ws.graph.nodes {
		mask, isMask := e.keepMasks[n]
		_, rests := e.facts.drawsInEvaluation(n)
		switch mean, isNoise := meanOfDraw(n); {
		case len(n.outputs) != 1:
			nodes = append(nodes, n)
		case previous[n.outputs[0]] != "":
			emit("Identity", n.outputs[0], previous[n.outputs[0]])
		case isMask:
			fill(n, mask.draw, mask.probability)
		case isNoise && rests:
			w := &weight{name: n.outputs[0] + ", mean", data: ir.TensorOf(ir.TypeOf(ir.F32), mean), element: cmp.Or(e.types[n.outputs[0]], typeFloat)}
			ws.add(w)
			fill(n, n, w.name)
		default:
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// meanOfDraw is the mean of the numbers that n draws, if it draws uniform or normal ones.
func meanOfDraw(n *node) (mean float64, draws bool) {
	given := func(name string, absent float64) float64 {
		if i := slices.IndexFunc(n.attributes, func(a *attribute) bool { return a.name == name }); i >= 0 {
			return n.attributes[i].float
		}
		return absent
	}
	switch n.op.String() {
	case "RandomUniform", "RandomUniformLike":
		return (given("low", 0) + given("high", 1)) / 2, true
	case "RandomNormal", "RandomNormalLike":
		return given("mean", 0), true
	}
	return 0, false
}

// forInference turns off the dropout of n, or makes it a norm by its running statistics.
func (n *node) forInference() {
	switch n.op.String() {
	case "Dropout":
		n.inputs = n.inputs[:min(len(n.inputs), 2)]
	case "InstanceNormalization":
		if len(n.inputs) > meanOperand {
			n.op.name = "BatchNormalization"
		}
	case "BatchNormalization":
		n.inputs, n.outputs = n.inputs[:min(len(n.inputs), batchesOperand)], n.outputs[:min(len(n.outputs), 1)]
		n.attributes = slices.DeleteFunc(n.attributes, func(a *attribute) bool { return a.name == "training_mode" })
	}
}
