package data

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

type arrays = map[string]*array

// named is tensors, each under the name of the input that it is for.
type named struct {
	tensors arrays
	chosen  map[string]string // for an input, the tensor that the options give it
	warn    func(format string, args ...any)
}

func (s *Source) readSafetensors(path string, file []byte) (content, error) {
	raws, err := safetensors.ParseRaw(path, file)
	if err != nil {
		return nil, err
	}
	tensors := arrays{}
	for name, raw := range raws {
		e, letters := element{kind: boolean, size: 1}, strings.TrimRight(raw.DType, "0123456789")
		if width, err := strconv.Atoi(raw.DType[len(letters):]); err == nil {
			e = element{kind: kind(strings.ToLower(letters)), size: width / 8}
		}
		tensors[name] = newArray(e, raw.Shape, raw.Data)
	}
	return s.name(tensors)
}

// name applies the options that say which tensor feeds an input.
func (s *Source) name(tensors arrays) (content, error) {
	n := &named{tensors: tensors, chosen: map[string]string{}, warn: s.warn}
	maps.Copy(n.chosen, s.options.Names)
	if labels := s.options.Labels; len(labels) > 1 {
		return nil, fmt.Errorf("only a table can have several %v columns; name one tensor", option.Label)
	} else if len(labels) == 1 {
		n.chosen[labelsInput] = labels[0]
	}
	for _, name := range slices.Sorted(maps.Values(n.chosen)) {
		if tensors[name] == nil {
			return nil, fmt.Errorf("there is no tensor %q; the file has %s", name, show.Names(n.names()))
		}
	}
	return n, nil
}

func (n *named) names() []string { return slices.Sorted(maps.Keys(n.tensors)) }

// nameFor is the name of the tensor that is meant for an input. The file may lack it.
func (n *named) nameFor(input string) string { return cmp.Or(n.chosen[input], input) }

func (n *named) shapes() map[string]ir.Shape {
	shapes := make(map[string]ir.Shape, len(n.tensors))
	for _, input := range slices.AppendSeq(n.names(), maps.Keys(n.chosen)) {
		shapes[input] = n.tensors[n.nameFor(input)].shape
	}
	return shapes
}

func (n *named) feeds(inputs []program.Tensor) (feeds []feed, unused []string, err error) {
	for _, input := range slices.Sorted(maps.Keys(n.chosen)) {
		if !hasInput(inputs, input) && input != labelsInput && input != maskFor(inputs) {
			return nil, nil, fmt.Errorf("%v names %q, and the model has no such input; it needs %s", option.Input, input, needs(inputs))
		}
	}
	var missing []string
	unread, seen := maps.Clone(n.tensors), map[string]bool{}
	for _, in := range inputs {
		name := n.nameFor(in.Name)
		if n.tensors[name] == nil && defaultsToTokens(in, inputs) {
			name = n.nameFor(in.Default)
		}
		if n.tensors[name] == nil && !seen[name] {
			missing = append(missing, fmt.Sprintf("%q, %s", name, wanted(in)))
		}
		feeds, seen[name] = append(feeds, feed{in: in, name: fmt.Sprintf("tensor %q", name), data: n.tensors[name]}), true
		delete(unread, name)
	}
	if len(missing) > 0 {
		return nil, nil, fmt.Errorf("there is no tensor %s; the file has %s; save one under each input's name, or add %v INPUT=TENSOR, or %v TENSOR for the labels",
			strings.Join(missing, ", and no "), show.Names(n.names()), option.Input, option.Label)
	}
	for _, f := range feeds {
		if err := f.data.ready(); err != nil {
			return nil, nil, fmt.Errorf("%s: %w", f.name, err)
		}
		if err := f.checkShape(); err != nil {
			return nil, nil, err
		}
	}
	if err := n.settleLabels(feeds, inputs, unread); err != nil {
		return nil, nil, err
	}
	if name := n.chosen[labelsInput]; unread[name] != nil { // predicting passes over the labels, which it knows by that name
		delete(unread, name)
		unread[labelsInput] = n.tensors[name]
	}
	return feeds, slices.Sorted(maps.Keys(unread)), nil
}

func hasInput(inputs []program.Tensor, name string) bool {
	return slices.ContainsFunc(inputs, func(in program.Tensor) bool { return in.Name == name })
}
