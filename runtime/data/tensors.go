package data

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

// named is tensors, each under the name of the input that it is for.
type named map[string]*array

func (s *Source) readSafetensors(path string, file []byte) (content, error) {
	raws, err := safetensors.ParseRaw(path, file)
	if err != nil {
		return nil, err
	}
	tensors := named{}
	for name, raw := range raws {
		e, letters := element{kind: boolean, size: 1}, strings.TrimRight(raw.DType, "0123456789")
		if width, err := strconv.Atoi(raw.DType[len(letters):]); err == nil {
			e = element{kind: kind(strings.ToLower(letters)), size: width / 8}
		}
		tensors[name] = newArray(e, raw.Shape, raw.Data)
	}
	return s.rename(tensors)
}

// rename applies the options that say which tensor feeds an input.
func (s *Source) rename(tensors named) (content, error) {
	names := map[string]string{}
	maps.Copy(names, s.options.Names)
	if labels := s.options.Labels; len(labels) > 1 {
		return nil, errors.New("only a table can have several --label columns; name one tensor")
	} else if len(labels) == 1 {
		names[labelsInput] = labels[0]
	}
	renamed := maps.Clone(tensors)
	for _, name := range slices.Sorted(maps.Values(names)) {
		if delete(renamed, name); tensors[name] == nil {
			return nil, fmt.Errorf("there is no tensor %q; the file has %s", name, some(slices.Sorted(maps.Keys(tensors))))
		}
	}
	for input, name := range names {
		renamed[input] = tensors[name]
	}
	return renamed, nil
}

func (n named) shapes() map[string]ir.Shape {
	shapes := make(map[string]ir.Shape, len(n))
	for name, a := range n {
		shapes[name] = a.shape
	}
	return shapes
}

func (n named) feeds(inputs []program.Tensor) (feeds []feed, unused []string, err error) {
	var missing []string
	left, seen := maps.Clone(n), map[string]bool{}
	for _, in := range inputs {
		name := in.Name
		if n[name] == nil {
			name = cmp.Or(in.Default, name)
		}
		if n[name] == nil && !seen[name] {
			missing = append(missing, fmt.Sprintf("%q, %s", name, wanted(in)))
		}
		feeds, seen[name] = append(feeds, feed{in: in, name: fmt.Sprintf("tensor %q", name), data: n[name]}), true
		delete(left, name)
	}
	if len(missing) > 0 {
		return nil, nil, fmt.Errorf("there is no tensor %s; the file has %s; save one under each input's name, or add --input INPUT=TENSOR",
			strings.Join(missing, ", and no "), some(slices.Sorted(maps.Keys(n))))
	}
	for _, f := range feeds {
		if err := f.data.ready(); err != nil {
			return nil, nil, fmt.Errorf("%s: %w", f.name, err)
		}
	}
	return feeds, slices.Sorted(maps.Keys(left)), nil
}

// some quotes the first few names.
func some(names []string) string {
	const limit = 10
	if len(names) > limit {
		return fmt.Sprintf("%.80q and %d more", names[:limit], len(names)-limit)
	}
	return fmt.Sprintf("%.80q", names)
}
