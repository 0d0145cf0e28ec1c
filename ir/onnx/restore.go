package onnx

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// This file undoes those changes of an exporter that leave enough behind to be undone exactly.

// restoreLinearLayers gives each linear layer its own parameters back. torch.export's optimizer folds
// the weight's Transpose into a nameless constant, drops a bias of zeros and merges equal tensors,
// but each node still records the call it came from, with the parameters' names.
func (ws *weightSet) restoreLinearLayers(s signature) {
	added := map[string]bool{} // biases that have an Add of their own
	for _, n := range ws.graph.nodes {
		if _, bias := s.linear(n); n.op.name == "Add" {
			added[bias] = true
		}
	}
	var nodes []*node
	for _, n := range ws.graph.nodes {
		matrix, bias := s.linear(n)
		switch stored := ws.floatOperand(n, 1); {
		case stored == nil:
		case n.op.name == "Add":
			ws.restore(n, 1, bias, stored.data)
		case stored.data.Rank() != 2:
		case n.op.name == "MatMul" && stored.kind == "" && !stored.parameter:
			if ws.restore(n, 1, matrix, transposed(stored.data)) {
				n.inputs[1] = fmt.Sprintf("%s, transposed for node %d", matrix, len(nodes))
				nodes = append(nodes, &node{
					op: opName{name: "Transpose"}, inputs: []string{matrix}, outputs: []string{n.inputs[1]}, metadata: n.metadata, call: n.call,
				})
			}
		case n.op.name == "Gemm" && stored.parameter && slices.ContainsFunc(n.attributes, isTransB):
			ws.restore(n, 1, matrix, stored.data)
			if merged := ws.floatOperand(n, 2); merged != nil {
				ws.restore(n, 2, bias, merged.data)
			} else if len(n.inputs) == 2 && !added[bias] && stored.data.Size() > 0 {
				n.inputs = append(n.inputs, "")
				ws.restore(n, 2, bias, ir.NewTensor(ir.TypeOf(ir.F32, stored.data.Shape[0])))
			}
		}
		nodes = append(nodes, n)
	}
	ws.graph.nodes = nodes
}

func isTransB(a *attribute) bool { return a.name == "transB" && a.integer != 0 }

// floatOperand returns operand i of n if it is a float initializer.
func (ws *weightSet) floatOperand(n *node, i int) *weight {
	if i < len(n.inputs) {
		if w := ws.byName[n.inputs[i]]; w != nil && w.data.DType.IsFloat() {
			return w
		}
	}
	return nil
}

// restore makes operand i of n the named parameter, unless there is no name or it has other data.
func (ws *weightSet) restore(n *node, i int, name string, data *ir.Tensor) bool {
	if name == "" {
		return false
	}
	if w := ws.byName[name]; w == nil {
		ws.add(&weight{name: name, data: data, parameter: true, element: ws.floatOperand(n, 1).element})
	} else if w.data != data && !w.data.Equal(data) {
		return false
	}
	n.inputs[i] = name
	return true
}

var mergeNode = regexp.MustCompile(`^Identity_\d+$`)

// separateEqualWeights undoes TorchScript's merging of parameters that merely start out equal, such
// as the weights of two norms. It keeps one, and defines the other names by Identity nodes.
// Tied parameters do not look like this: they have one name throughout.
func (ws *weightSet) separateEqualWeights() {
	ws.graph.nodes = slices.DeleteFunc(ws.graph.nodes, func(n *node) bool {
		merged := n.op == opName{name: "Identity"} && mergeNode.MatchString(n.name) &&
			len(n.inputs) == 1 && len(n.outputs) == 1 && ws.byName[n.inputs[0]] != nil
		if merged {
			dup := *ws.byName[n.inputs[0]]
			dup.name = n.outputs[0]
			ws.add(&dup)
		}
		return merged
	})
}

func transposed(matrix *ir.Tensor) *ir.Tensor {
	b := &ir.Builder{Func: &ir.Func{}}
	return interp.Apply(b.Transpose(b.Const(matrix), 1, 0), matrix)
}
