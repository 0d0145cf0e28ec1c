package onnx

import (
	"bufio"
	"errors"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strconv"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

// maxInline is the most bytes of weights that go in the model's own file, which protobuf limits to 2 GiB.
var maxInline = 3 << 29

// Export writes the model at path to output, with other weights and ready for inference: without dropout, and with
// batch norms that use their running statistics. The weights must have every parameter, under any of its names.
// The entries of metadata are added to the model's.
// If the weights are too large for one file, they go in a second, whose name is output's with ".data" added.
func Export(output, path string, weights map[string]*ir.Tensor, metadata map[string]string, warn func(string)) error {
	files := newFiles(path)
	defer files.unmap()
	e := exporter{used: map[string]bool{}, metadata: metadata}
	var model pieces
	if err := ir.Try(func() {
		data := files.model()
		m := decodeModel(data)
		e.importer = newImporter(m, files, Options{Warn: warn, Inference: true})
		model = e.model(m, data, weights, filepath.Base(output)+".data")
	}); err != nil {
		return badinput.Errorf("%s: %w", path, err)
	}
	if e.external != nil {
		if err := atomicfile.Write(output+".data", e.external.write); err != nil {
			return err
		}
	}
	return atomicfile.Write(output, model.write)
}

// pieces is a protobuf message in parts, so that weights need not be copied into it.
type pieces [][]byte

func (p pieces) size() (n int) {
	for _, piece := range p {
		n += len(piece)
	}
	return n
}

func (p pieces) write(w io.Writer) (err error) {
	buffered := bufio.NewWriter(w)
	for _, piece := range p {
		_, err = buffered.Write(piece) // its errors are sticky
	}
	return errors.Join(err, buffered.Flush())
}

func (p *pieces) nest(number protowire.Number, inner ...[]byte) {
	header := protowire.AppendVarint(protowire.AppendTag(nil, number, protowire.BytesType), uint64(pieces(inner).size()))
	*p = append(append(*p, header), inner...)
}

func (p *pieces) texts(number protowire.Number, texts ...string) {
	for _, text := range texts {
		p.nest(number, []byte(text))
	}
}

func (p *pieces) entry(number protowire.Number, key, value string) {
	var pair pieces
	pair.texts(1, key)
	pair.texts(2, value)
	p.nest(number, pair...)
}

func (p *pieces) integer(number protowire.Number, x int) {
	*p = append(*p, protowire.AppendVarint(protowire.AppendTag(nil, number, protowire.VarintType), uint64(x)))
}

// without copies a message, but for the fields with some numbers.
func without(message []byte, numbers ...protowire.Number) (p pieces) {
	for f := range fields(message) {
		switch {
		case slices.Contains(numbers, f.number):
		case f.wire == protowire.BytesType:
			p.nest(f.number, f.value)
		default:
			p = append(p, protowire.AppendTag(nil, f.number, f.wire), f.value)
		}
	}
	return p
}

// exporter encodes what the importer decoded and restored. The numbers are those of onnx.proto's fields.
type exporter struct {
	*importer
	used     map[string]bool // the names that a node or the graph's outputs read
	metadata map[string]string
	external pieces
}

func (e *exporter) model(m *model, data []byte, trained map[string]*ir.Tensor, dataFile string) pieces {
	ws, p := e.readWeights(m), without(data, 7, 14, 25)
	outputs := e.facts.ownOutputs(m.graph)
	nodes := liveNodes(e.inferenceNodes(ws), outputs, ws)
	for _, entry := range m.metadata {
		if key := string(entry.key); key != keyFacts && e.metadata[key] == "" { // the facts describe the training that has been taken out
			p.entry(14, key, string(entry.value))
		}
	}
	for _, key := range slices.Sorted(maps.Keys(e.metadata)) {
		p.entry(14, key, e.metadata[key])
	}
	for _, name := range m.functionOrder {
		fn := m.functions[name]
		p.nest(25, slices.Concat(without(fn.message, 7), e.nodes(7, fn.nodes))...)
	}
	graph, size := slices.Concat(without(m.graph.message, 1, 5, 12), e.nodes(1, nodes)), 0
	for _, v := range outputs {
		graph.nest(12, v.message)
	}
	for _, v := range slices.Concat(m.graph.inputs, outputs) {
		e.used[v.name] = true
	}
	all := slices.DeleteFunc(ws.all, func(w *weight) bool { return !e.used[w.name] })
	for _, w := range all {
		w.take(trained)
		size += w.data.Bytes()
	}
	if size <= maxInline {
		dataFile = ""
	}
	for _, w := range all {
		graph.nest(5, e.initializer(w, dataFile)...)
	}
	p.nest(7, graph...)
	return p
}

// take gives a parameter or a buffer its trained value.
func (w *weight) take(trained map[string]*ir.Tensor) {
	names := append([]string{w.name}, w.aliases...)
	i := slices.IndexFunc(names, func(name string) bool { return trained[name] != nil })
	switch {
	case !w.parameter && !w.buffer:
	case i >= 0:
		t := trained[names[i]]
		if !t.Shape.Equal(w.data.Shape) || t.DType.IsFloat() != w.data.DType.IsFloat() {
			ir.Fail("%q is %v, but in the weights it is %v; use weights saved from this model", w.name, w.data.Type, t.Type)
		}
		w.data = t
	case w.parameter:
		ir.Fail("the weights have no tensor for %q; use weights saved from this model", w.name)
	}
}

func (e *exporter) initializer(w *weight, dataFile string) (p pieces) {
	var data []byte
	if w.parameter || w.buffer || w.source == nil {
		data = w.data.Convert(elementTypes[w.element].stored).Data
	} else {
		data = w.source.bytes(e.files)
	}
	for _, n := range w.data.Shape {
		p.integer(1, n)
	}
	p.integer(2, int(w.element))
	p.texts(8, w.name)
	const page = 4096 // a smaller tensor may be a shape, which tools expect to find inline
	if dataFile == "" || len(data) < page {
		p.nest(9, data)
		return p
	}
	p.entry(13, "location", dataFile)
	p.entry(13, "offset", strconv.Itoa(e.external.size()))
	p.entry(13, "length", strconv.Itoa(len(data)))
	p.integer(14, 1)
	e.external = append(e.external, data, make([]byte, -len(data)&(page-1)))
	return p
}

func (e *exporter) nodes(number protowire.Number, nodes []*node) (p pieces) {
	for _, n := range nodes {
		n.forInference()
		body := without(n.message, 1, 2, 4, 5)
		body.texts(1, n.inputs...)
		body.texts(2, n.outputs...)
		body.texts(4, n.op.name)
		for _, a := range n.attributes {
			body.nest(5, e.attribute(a)...)
		}
		for _, name := range n.inputs {
			e.used[name] = true
		}
		p.nest(number, body...)
	}
	return p
}

func (e *exporter) attribute(a *attribute) pieces {
	if a.tensor != nil && a.tensor.external {
		ir.Fail("%v is an attribute whose data is in another file; save the model with convert_attribute=False", a.tensor)
	}
	if a.graph == nil {
		return pieces{a.message}
	}
	p := without(a.message, 6)
	p.nest(6, slices.Concat(without(a.graph.message, 1), e.nodes(1, a.graph.nodes))...)
	return p
}
