package onnx

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// This file reads the notes that PyTorch's two exporters leave in a model.

const (
	keySignature   = "pkg.torch.export.ExportedProgram.graph_signature"
	keyKind        = "pkg.torch.export.graph_signature.InputSpec.kind"
	keyPlaceholder = "pkg.torch.onnx.original_node_name"
	keyScopes      = "pkg.torch.onnx.name_scopes"
	keyClasses     = "pkg.torch.onnx.class_hierarchy"
	keyCall        = "pkg.torch.onnx.fx_node"
	keyFoldedFrom  = "pkg.onnxscript.optimizer.folded_from"
)

var (
	pythonString  = regexp.MustCompile(`'([^']*)'|"([^"]*)"`)
	signatureLine = regexp.MustCompile(`(?m)^(?P<name>\w+): (?P<kind>[A-Z_]+) target='(?P<target>.*)'`)
	outputLine    = regexp.MustCompile(`(?m)^(\w+): USER_OUTPUT`)
	// Older exporters print the signature as one Python value.
	signatureSpec = regexp.MustCompile(`putKind\.(?P<kind>[A-Z_]+): \d+>, arg=TensorArgument\(name='(?P<name>\w+)'\), target='(?P<target>[^']*)'`)
)

// release is the major and minor version of the PyTorch that wrote a file, or zeros.
type release [2]int

func torchRelease(m *model) (r release) {
	if m.producer == "pytorch" {
		_, _ = fmt.Sscanf(m.version, "%d.%d", &r[0], &r[1])
	}
	return r
}

func (r release) atLeast(major, minor int) bool {
	return slices.Compare(r[:], []int{major, minor}) >= 0
}

// pythonStrings reads a printed list such as ['a', 'b'].
func pythonStrings(list string) []string {
	var items []string
	for _, match := range pythonString.FindAllStringSubmatch(list, -1) {
		items = append(items, match[1]+match[2])
	}
	return items
}

// scope is the path of the module that n came from, or "" if it has none.
func (n *node) scope() string {
	// torch.export lists each enclosing module by its full path, then the call.
	if scopes := pythonStrings(n.metadata.get(keyScopes)); len(scopes) >= 2 {
		return scopes[len(scopes)-2]
	}
	if !strings.HasPrefix(n.name, "/") {
		return ""
	}
	// TorchScript repeats a container's name in its items: /blocks/blocks.0/fc/Gemm.
	var path []string
	parts := strings.Split(n.name, "/")
	for i := 1; i < len(parts)-1; i++ {
		if !strings.HasPrefix(parts[i+1], parts[i]+".") {
			path = append(path, parts[i])
		}
	}
	return strings.Join(path, ".")
}

// class is that of the module that n came from, or "" if the file does not say.
func (n *node) class() string {
	if classes := pythonStrings(n.metadata.get(keyClasses)); len(classes) >= 2 {
		return leaf(classes[len(classes)-2])
	}
	return ""
}

// noteClasses records the classes of the modules around n. Only torch.export gives them.
func (n *node) noteClasses(m *ir.Module) {
	scopes, classes := pythonStrings(n.metadata.get(keyScopes)), pythonStrings(n.metadata.get(keyClasses))
	for i := 1; i < len(scopes)-1 && len(classes) == len(scopes); i++ {
		m.SetClass(scopes[i], leaf(classes[i]))
	}
}

// signature lists the state that a module had when torch.export traced it.
type signature struct {
	names      []string          // of the parameters
	parameters map[string]string // by placeholder: p_fc_weight → fc.weight
	buffers    map[string]string // likewise, with the tensors that are plain attributes
	mutations  []mutation
	outputs    []string // the calls whose results the model returns
}

// mutation says that the forward pass leaves the result of a call in a buffer or a parameter.
type mutation struct {
	call, target string
	parameter    bool
}

func parseSignature(text string) signature {
	s := signature{parameters: map[string]string{}, buffers: map[string]string{}}
	for _, pattern := range []*regexp.Regexp{signatureLine, signatureSpec} {
		for _, match := range pattern.FindAllStringSubmatch(text, -1) {
			name, target := match[pattern.SubexpIndex("name")], match[pattern.SubexpIndex("target")]
			switch kind := match[pattern.SubexpIndex("kind")]; kind {
			case "PARAMETER":
				s.names, s.parameters[name] = append(s.names, target), target
			case "BUFFER", "CONSTANT_TENSOR":
				s.buffers[name] = target
			case "BUFFER_MUTATION", "PARAMETER_MUTATION":
				s.mutations = append(s.mutations, mutation{name, target, kind == "PARAMETER_MUTATION"})
			}
		}
	}
	for _, match := range outputLine.FindAllStringSubmatch(text, -1) {
		s.outputs = append(s.outputs, match[1])
	}
	return s
}

// arguments lists those of some targets that are passed to the PyTorch call that n is part of.
func arguments(n *node, targets map[string]string) (names []string) {
	for _, placeholder := range n.call.values() {
		if name, ok := targets[placeholder]; ok {
			names = append(names, name)
		}
	}
	return names
}

// linear names the parameters of the linear layer that n is part of. Either may be "".
func (s signature) linear(n *node) (matrix, bias string) {
	if n.call.op != "linear" {
		return "", ""
	}
	return s.parameters[n.call.value(1, "weight")], s.parameters[n.call.value(2, "bias")]
}

// tracedValues maps the names that calls use to those of the graph. A value that the optimizer removed has none.
func tracedValues(g *graph, s signature) map[string]string {
	names := map[string]string{}
	for _, n := range g.nodes {
		if len(n.outputs) > 0 && n.call.name != "" {
			names[n.call.name] = n.outputs[0] // a result that is also an output has been renamed, but comes last
		}
	}
	for _, n := range g.nodes {
		for _, name := range n.outputs {
			names[name] = name
		}
	}
	stored := map[string]bool{}
	for _, t := range g.initializers {
		stored[t.name] = true
	}
	for _, targets := range []map[string]string{s.parameters, s.buffers} {
		for placeholder, target := range targets {
			if stored[target] {
				names[placeholder] = target
			}
		}
	}
	for _, v := range g.inputs {
		names[v.name], names[v.metadata.get(keyPlaceholder)] = v.name, v.name
	}
	delete(names, "")
	return names
}

// owner is the path of the module that holds a parameter.
func owner(parameter string) string { return parameter[:max(strings.LastIndex(parameter, "."), 0)] }

// leaf is the name of a parameter within its module.
func leaf(parameter string) string { return parameter[strings.LastIndex(parameter, ".")+1:] }
