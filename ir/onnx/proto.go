package onnx

import (
	"bytes"
	"cmp"
	"fmt"
	"iter"
	"math"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/dscc-dev/dscc/ir"
)

// This file reads the parts of onnx.proto that dscc uses. The case labels are its field numbers.
// A part that keeps its whole message can be written again.

// Limits on a file, which bound the memory and time that importing it takes.
const (
	maxFields  = 1 << 24 // protobuf fields, not counting weights
	maxNesting = 64      // subgraphs and function calls within each other
	maxTrips   = 1 << 12 // of a Loop, which is unrolled
	maxOps     = 1 << 21 // nodes once functions are inlined, and IR ops
)

type model struct {
	producer  string
	version   string           // of the producer
	opsets    map[string]int64 // by domain
	graph     *graph
	metadata  metadata
	functions map[opName]*function

	functionOrder []opName
}

// opName identifies an op or a function. The standard domain is "".
type opName struct{ domain, name, overload string }

func (o opName) String() string {
	name := o.name
	if o.domain != "" {
		name = o.domain + "::" + name
	}
	return strings.Trim(strconv.Quote(name), `"`)
}

type graph struct {
	message                 []byte
	nodes                   []*node
	initializers            []*tensor
	inputs, outputs, values []*valueInfo
	metadata                metadata
}

type function struct {
	message         []byte
	name            opName
	inputs, outputs []string
	defaults        []*attribute
	nodes           []*node
}

type node struct {
	message         []byte
	name            string
	op              opName
	inputs, outputs []string // "" stands for an optional one that is left out
	attributes      []*attribute
	metadata        metadata
	call            fxCall // that torch.export lowered to it
}

// label is what a message calls n. A node need not have a name, but its outputs do.
func (n *node) label() string {
	if n.name == "" {
		return cmp.Or(n.outputs...)
	}
	return n.name
}

func (n *node) String() string {
	if scope := n.scope(); scope != "" {
		return fmt.Sprintf("node %q (%v in %q)", n.label(), n.op, scope)
	}
	return fmt.Sprintf("node %q (%v)", n.label(), n.op)
}

// attributeKind is AttributeProto.AttributeType.
type attributeKind int64

const (
	kindFloat   attributeKind = 1
	kindInt     attributeKind = 2
	kindString  attributeKind = 3
	kindTensor  attributeKind = 4
	kindGraph   attributeKind = 5
	kindFloats  attributeKind = 6
	kindInts    attributeKind = 7
	kindStrings attributeKind = 8
)

type attribute struct {
	message   []byte
	name      string
	reference string // in a function's body: the caller's attribute to use instead
	kind      attributeKind
	float     float64
	integer   int64
	text      string
	tensor    *tensor
	graph     *graph
	floats    []float64
	integers  []int64
	texts     []string
}

type valueInfo struct {
	message  []byte
	name     string
	element  elementType // 0 if the value is not a tensor
	ranked   bool
	dims     []Dim
	metadata metadata
}

type tensor struct {
	name     string
	element  elementType
	shape    ir.Shape
	raw      []byte
	message  []byte // the whole TensorProto; elements in its typed fields are read on demand
	external bool
	place    metadata // location, offset and length, if it is external
	metadata metadata
}

func (t *tensor) String() string { return fmt.Sprintf("tensor %q", t.name) }

// metadata is a list of keys and values. Much of it is stack traces, so it stays in the file.
type metadata []struct{ key, value []byte }

func (m metadata) get(key string) string {
	for _, entry := range m {
		if string(entry.key) == key {
			return string(entry.value)
		}
	}
	return ""
}

type decoder struct {
	count, depth int
	line         string // the last node's call
	call         fxCall
}

func (d *decoder) spend() {
	if d.count++; d.count > maxFields {
		ir.Fail("the graph has over %d fields, which is the limit", maxFields)
	}
}

// fields yields the fields of the message in f, and counts them against the limit.
func (d *decoder) fields(f field) iter.Seq[field] {
	return func(yield func(field) bool) {
		for inner := range fields(f.bytes()) {
			if d.spend(); !yield(inner) {
				return
			}
		}
	}
}

func decodeModel(data []byte) *model {
	switch {
	case bytes.HasPrefix(data, []byte(lfsPointer)):
		ir.Fail("the file is a Git LFS pointer, not the model; fetch it with git lfs pull")
	case bytes.HasPrefix(data, []byte("PK\x03\x04")):
		ir.Fail("the file is a zip archive, as torch.save writes, not an ONNX model; export one with torch.onnx.export")
	}
	d, m := &decoder{}, &model{opsets: map[string]int64{}, functions: map[opName]*function{}}
	for f := range d.fields(field{wire: protowire.BytesType, value: data}) {
		switch f.number {
		case 2:
			m.producer = f.text()
		case 3:
			m.version = f.text()
		case 7:
			m.graph = d.graph(f)
		case 8:
			domain, version := d.opset(f)
			m.opsets[domain] = version
		case 14:
			m.metadata = d.entry(m.metadata, f)
		case 25:
			fn := d.function(f)
			m.functions[fn.name], m.functionOrder = fn, append(m.functionOrder, fn.name)
		}
	}
	if m.graph == nil || len(m.opsets) == 0 {
		malformed("it lacks a graph or an opset")
	}
	return m
}

const lfsPointer = "version https://git-lfs"

func domainName(f field) string {
	if name := f.text(); name != "ai.onnx" {
		return name
	}
	return ""
}

func (d *decoder) opset(message field) (domain string, version int64) {
	for f := range d.fields(message) {
		switch f.number {
		case 1:
			domain = domainName(f)
		case 2:
			version = f.integer()
		}
	}
	return domain, version
}

func (d *decoder) graph(message field) *graph {
	if d.depth++; d.depth > maxNesting {
		ir.Fail("subgraphs nest over %d deep, which is the limit", maxNesting)
	}
	g := &graph{message: message.bytes()}
	for f := range d.fields(message) {
		switch f.number {
		case 1:
			g.nodes = append(g.nodes, d.node(f))
		case 5:
			g.initializers = append(g.initializers, d.tensor(f))
		case 11:
			g.inputs = append(g.inputs, d.valueInfo(f))
		case 12:
			g.outputs = append(g.outputs, d.valueInfo(f))
		case 13:
			g.values = append(g.values, d.valueInfo(f))
		case 15:
			ir.Fail("sparse initializers are not supported; export the model with dense weights")
		case 16:
			g.metadata = d.entry(g.metadata, f)
		}
	}
	d.depth--
	return g
}

func (d *decoder) function(message field) *function {
	fn := &function{message: message.bytes()}
	for f := range d.fields(message) {
		switch f.number {
		case 1:
			fn.name.name = f.text()
		case 4:
			fn.inputs = append(fn.inputs, f.text())
		case 5:
			fn.outputs = append(fn.outputs, f.text())
		case 7:
			fn.nodes = append(fn.nodes, d.node(f))
		case 10:
			fn.name.domain = domainName(f)
		case 11:
			fn.defaults = append(fn.defaults, d.attribute(f))
		case 13:
			fn.name.overload = f.text()
		}
	}
	return fn
}

func (d *decoder) node(message field) *node {
	n := &node{message: message.bytes()}
	for f := range d.fields(message) {
		switch f.number {
		case 1:
			n.inputs = append(n.inputs, f.text())
		case 2:
			n.outputs = append(n.outputs, f.text())
		case 3:
			n.name = f.text()
		case 4:
			n.op.name = f.text()
		case 5:
			n.attributes = append(n.attributes, d.attribute(f))
		case 7:
			n.op.domain = domainName(f)
		case 8:
			n.op.overload = f.text()
		case 9:
			n.metadata = d.entry(n.metadata, f)
		}
	}
	if line := n.metadata.get(keyCall); line != d.line { // the nodes of one call are neighbours
		d.line, d.call = line, parseCall(line)
	}
	n.call = d.call
	return n
}

func (d *decoder) attribute(message field) *attribute {
	a := &attribute{message: message.bytes()}
	for f := range d.fields(message) {
		switch f.number {
		case 1:
			a.name = f.text()
		case 2, 7:
			for bits := range f.repeated(protowire.Fixed32Type) {
				d.spend()
				a.float = float64(math.Float32frombits(uint32(bits)))
				a.floats = append(a.floats, a.float)
			}
		case 3:
			a.integer = f.integer()
		case 4:
			a.text = f.text()
		case 5:
			a.tensor = d.tensor(f)
		case 6:
			a.graph = d.graph(f)
		case 8:
			for bits := range f.repeated(protowire.VarintType) {
				d.spend()
				a.integers = append(a.integers, int64(bits))
			}
		case 9:
			a.texts = append(a.texts, f.text())
		case 20:
			a.kind = attributeKind(f.integer())
		case 21:
			a.reference = f.text()
		}
	}
	return a
}

func (d *decoder) tensor(message field) *tensor {
	t := &tensor{message: message.bytes()}
	for f := range fields(t.message) {
		switch f.number {
		case 1:
			for extent := range f.repeated(protowire.VarintType) {
				d.spend()
				t.shape = append(t.shape, int(extent))
			}
		case 2:
			t.element = elementType(f.integer())
		case 8:
			t.name = f.text()
		case 9:
			t.raw = f.bytes()
		case 13:
			t.place = d.entry(t.place, f)
		case 14:
			t.external = f.integer() == 1
		case 16:
			t.metadata = d.entry(t.metadata, f)
		}
	}
	return t
}

func (d *decoder) valueInfo(message field) *valueInfo {
	v := &valueInfo{message: message.bytes()}
	for f := range d.fields(message) {
		switch f.number {
		case 1:
			v.name = f.text()
		case 2:
			for kind := range d.fields(f) {
				if kind.number == 1 {
					d.tensorType(v, kind)
				}
			}
		case 4:
			v.metadata = d.entry(v.metadata, f)
		}
	}
	return v
}

func (d *decoder) tensorType(v *valueInfo, message field) {
	for f := range d.fields(message) {
		switch f.number {
		case 1:
			v.element = elementType(f.integer())
		case 2:
			v.ranked = true
			for dim := range d.fields(f) {
				v.dims = append(v.dims, d.dim(dim))
			}
		}
	}
}

func (d *decoder) dim(message field) (dim Dim) {
	for f := range d.fields(message) {
		switch f.number {
		case 1:
			dim = Dim{Size: int(max(f.integer(), 0))} // some tools write -1 for "any"
		case 2:
			dim = Dim{Name: f.text()}
		}
	}
	return dim
}

func (d *decoder) entry(m metadata, message field) metadata {
	d.spend()
	var entry struct{ key, value []byte }
	for f := range fields(message.bytes()) {
		switch f.number {
		case 1:
			entry.key = f.bytes()
		case 2:
			entry.value = f.bytes()
		}
	}
	return append(m, entry)
}
