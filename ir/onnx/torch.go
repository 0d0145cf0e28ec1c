package onnx

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// This file reads the notes that PyTorch's two exporters leave in a model.

const (
	keySignature  = "pkg.torch.export.ExportedProgram.graph_signature"
	keyKind       = "pkg.torch.export.graph_signature.InputSpec.kind"
	keyScopes     = "pkg.torch.onnx.name_scopes"
	keyClasses    = "pkg.torch.onnx.class_hierarchy"
	keyCall       = "pkg.torch.onnx.fx_node"
	keyFoldedFrom = "pkg.onnxscript.optimizer.folded_from"
)

var (
	pythonString  = regexp.MustCompile(`'([^']*)'|"([^"]*)"`)
	parameterLine = regexp.MustCompile(`(?m)^(\w+): PARAMETER target='(.*)'$`)
	// Older exporters print the signature as one Python value.
	parameterSpec = regexp.MustCompile(`InputKind\.PARAMETER: \d+>, arg=TensorArgument\(name='(\w+)'\), target='([^']*)'`)
	placeholder   = regexp.MustCompile(`%(\w+)`)
	paddingIndex  = regexp.MustCompile(`target=torch\.ops\.aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)`)
	trainingNorm  = regexp.MustCompile(`target=torch\.ops\.aten\.\w*batch_norm[\w.]*\]\(args = \([^)]*, True, `)
	mutationLine  = regexp.MustCompile(`BUFFER_MUTATION\b.*? target='([^']*)'`)
	linearCall    = regexp.MustCompile(`target=torch\.ops\.aten\.linear\.default\]\(args = \(%\w+, %(\w+)(?:, %(\w+))?`)
)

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

// noteClasses records the classes of the modules around n. Only torch.export gives them.
func (n *node) noteClasses(m *ir.Module) {
	scopes, classes := pythonStrings(n.metadata.get(keyScopes)), pythonStrings(n.metadata.get(keyClasses))
	for i := 1; i < len(scopes)-1 && len(classes) == len(scopes); i++ {
		m.SetClass(scopes[i], classes[i][strings.LastIndexByte(classes[i], '.')+1:])
	}
}

// signature lists the parameters that a module had when torch.export traced it.
type signature struct {
	names         []string
	byPlaceholder map[string]string // p_fc_weight → fc.weight
}

func parseSignature(text string) signature {
	s := signature{byPlaceholder: map[string]string{}}
	for _, pattern := range []*regexp.Regexp{parameterLine, parameterSpec} {
		for _, match := range pattern.FindAllStringSubmatch(text, -1) {
			s.names = append(s.names, match[2])
			s.byPlaceholder[match[1]] = match[2]
		}
	}
	return s
}

// arguments lists the parameters passed to the PyTorch call that n is part of.
func (s signature) arguments(n *node) []string {
	var names []string
	for _, match := range placeholder.FindAllStringSubmatch(n.metadata.get(keyCall), -1) {
		if name, ok := s.byPlaceholder[match[1]]; ok {
			names = append(names, name)
		}
	}
	return names
}

// linear names the parameters of the linear layer that n is part of. Either may be "".
func (s signature) linear(n *node) (matrix, bias string) {
	if match := linearCall.FindStringSubmatch(n.metadata.get(keyCall)); match != nil {
		return s.byPlaceholder[match[1]], s.byPlaceholder[match[2]]
	}
	return "", ""
}

// paddingRow is the row of an embedding that gets no gradient, if n is part of one that has such a row.
func (n *node) paddingRow() (row int, ok bool) {
	match := paddingIndex.FindStringSubmatch(n.metadata.get(keyCall))
	if match == nil {
		return 0, false
	}
	row, err := strconv.Atoi(match[1])
	return row, err == nil
}

// tracedInTraining reports whether n is a batch norm that was in training mode. torch.export's node says that it was not.
func (n *node) tracedInTraining() bool { return trainingNorm.MatchString(n.metadata.get(keyCall)) }

// changedBuffers lists the buffers that the forward pass writes, but for those of batch norms.
func changedBuffers(signature string) (names []string) {
	for _, match := range mutationLine.FindAllStringSubmatch(signature, -1) {
		if !slices.Contains([]string{"running_mean", "running_var", "num_batches_tracked"}, leaf(match[1])) {
			names = append(names, match[1])
		}
	}
	return names
}

// owner is the path of the module that holds a parameter.
func owner(parameter string) string { return parameter[:max(strings.LastIndex(parameter, "."), 0)] }

// leaf is the name of a parameter within its module.
func leaf(parameter string) string { return parameter[strings.LastIndex(parameter, ".")+1:] }
