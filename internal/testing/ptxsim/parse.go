package ptxsim

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Parse reads a PTX file and decodes every instruction of every kernel.
func Parse(ptx string) (*Module, error) {
	p := &parser{scanner: scanner{rest: ptx, ahead: 1}, scope: newScope(nil)}
	m := &Module{kernels: map[string]*kernel{}}
	if err := catch(func() { p.module(m) }); err != nil {
		return nil, fmt.Errorf("PTX line %d: %w", p.line, err)
	}
	return m, nil
}

type parser struct {
	scanner
	scope *scope
	*body // of the kernel being read
}

// scope holds the names declared in the file, or between a pair of braces.
type scope struct {
	outer     *scope
	registers map[string]*register
	ranges    map[string]registerRange // %r<9> declares %r0 to %r8, which get slots only if they are used
	variables map[string]*variable
	labels    map[string]int
	jumps     []*label // that are not resolved yet
}

type register struct {
	slot slot
	bits uint
}

type registerRange struct {
	count int
	bits  uint
}

func newScope(outer *scope) *scope {
	return &scope{outer, map[string]*register{}, map[string]registerRange{}, map[string]*variable{}, map[string]int{}, nil}
}

// body is a kernel under construction.
type body struct {
	kernel       *kernel
	constants    map[uint64]slot
	paramOffsets map[string]int
	multiplied   map[slot]bool // the registers that a wgmma holds
}

// label is a use of one. Its pc is set at the end of the scope that defines it.
type label struct {
	name string
	pc   int
}

func (p *parser) module(m *Module) {
	for p.advance(); p.token != ""; {
		switch word := p.take(); word {
		case ".version":
			p.take()
		case ".target":
			for m.target = p.name(); p.accept(","); {
				p.name()
			}
		case ".address_size":
			p.expect("64")
		case ".visible", ".weak", ".extern":
		case ".shared", ".global", ".const":
			p.declareVariable(word)
		case ".entry":
			k := p.entry()
			if m.kernels[k.name] != nil {
				failf("the kernel %s is defined twice", k.name)
			}
			m.kernels[k.name] = k
		default:
			failf("unknown directive %q", word)
		}
	}
}

func (p *parser) entry() *kernel {
	params := &variable{name: "the parameters", space: paramSpace, align: 16}
	k := &kernel{name: p.name(), registers: make([]uint64, fixedSlots), variables: []*variable{params}}
	p.body = &body{k, map[uint64]slot{0: slotZero}, map[string]int{}, map[slot]bool{}}
	p.expect("(")
	p.list(")", func() { p.declareParameter(params) })
	for !p.accept("{") {
		switch word := p.take(); word {
		case ".maxntid":
			k.maxThreads = p.threadCount()
		case ".reqntid":
			k.requiredThreads = p.threadCount()
		case ".minnctapersm":
			k.minBlocks = p.count()
		case ".maxnreg":
			k.maxRegisters = p.count()
		default:
			failf("unknown directive %q", word)
		}
	}
	p.block()
	k.code = append(k.code, instruction{act: exit, skipIf: 1, line: p.line, opcode: "the end"})
	for _, l := range p.scope.jumps {
		failf("the label %s is not defined in %s", l.name, k.name)
	}
	k.multiplies = len(p.multiplied) > 0
	for i := range k.code {
		in := &k.code[i]
		if in.registers = slices.DeleteFunc(in.registers, func(r slot) bool { return !p.multiplied[r] }); len(in.registers) == 0 {
			in.registers = nil
		}
	}
	return k
}

// declareParameter adds a scalar, a pointer or an array to the variable that holds all the parameters.
func (p *parser) declareParameter(params *variable) {
	p.expect(".param")
	align := 1
	if p.accept(".align") {
		align = p.count()
	}
	size := p.scalarType().bytes()
	if align = max(align, size); p.accept(".ptr") {
		p.accept(".global")
		if p.accept(".align") {
			p.count()
		}
	}
	name := p.name()
	if p.accept("[") {
		size *= p.count()
		p.expect("]")
	}
	offset := (params.size + align - 1) / align * align
	p.paramOffsets[name], params.size, params.align = offset, offset+size, max(params.align, align)
	p.kernel.params = append(p.kernel.params, param{offset, size})
}

func (p *parser) threadCount() int {
	n := p.count()
	for p.accept(",") {
		n *= p.count()
	}
	return n
}

// block reads statements up to the brace that closes a scope.
func (p *parser) block() {
	p.scope = newScope(p.scope)
	for !p.accept("}") {
		switch word := p.take(); {
		case word == "{":
			p.block()
		case word == ".reg":
			p.declareRegisters()
		case word == ".shared", word == ".local":
			p.declareVariable(word)
		case word == ".pragma":
			p.take()
			p.expect(";")
		case p.accept(":"):
			p.defineLabel(word)
		default:
			p.kernel.code = append(p.kernel.code, p.instruction(word))
		}
	}
	inner := p.scope
	p.scope = inner.outer
	for _, l := range inner.jumps {
		var defined bool
		if l.pc, defined = inner.labels[l.name]; !defined {
			p.scope.jumps = append(p.scope.jumps, l)
		}
	}
}

func (p *parser) defineLabel(name string) {
	if _, defined := p.scope.labels[name]; defined {
		failf("the label %s is defined twice", name)
	}
	p.scope.labels[name] = len(p.kernel.code)
}

func (p *parser) scalarType() dtype {
	word := p.take()
	t, ok := dtypes[strings.TrimPrefix(word, ".")]
	if !ok {
		failf("unknown type %q", word)
	}
	return t
}

func (p *parser) declareRegisters() {
	bits := p.scalarType().bits
	p.list(";", func() {
		name := p.name()
		if !p.accept("<") {
			p.scope.registers[name] = &register{p.newSlot(poison), bits}
			return
		}
		p.scope.ranges[name] = registerRange{p.count(), bits}
		p.expect(">")
	})
}

func (p *parser) declareVariable(directive string) {
	v := &variable{space: space(directive[1:])}
	if p.accept(".align") {
		v.align = p.count()
	}
	element := p.scalarType().bytes()
	v.name, v.size, v.align = p.name(), element, max(v.align, element)
	if p.accept("[") {
		if v.dynamic = v.space == sharedSpace && p.token == "]"; !v.dynamic {
			v.size *= p.count()
		}
		p.expect("]")
	}
	value := func() {
		bits, _ := p.number()
		v.init = append(v.init, make([]byte, element)...)
		putBits(v.init[len(v.init)-element:], bits)
	}
	if p.accept("=") {
		if p.accept("{") {
			p.list("}", value)
		} else {
			value()
		}
	}
	p.expect(";")
	if v.size > maxVariableSize {
		failf("%s has %d bytes, and the limit is %d", v.name, v.size, maxVariableSize)
	}
	p.scope.variables[v.name] = v
}

// instruction reads and decodes the statement that starts with word.
func (p *parser) instruction(word string) instruction {
	s := &statement{parser: p, instruction: instruction{skipIf: 1, line: p.line}}
	if word == "@" {
		if !p.accept("!") {
			s.skipIf = 0
		}
		s.guard, word = p.register(p.name()).slot, p.take()
	}
	s.opcode = word
	parts := strings.Split(word, ".")
	decode, ok := decoders[parts[0]]
	if !ok {
		failf("unknown instruction %s", word)
	}
	s.modifiers = parts[1:]
	p.list(";", func() { s.operands = append(s.operands, p.operand()) })
	if err := catch(func() { decode(s); s.finish() }); err != nil {
		failf("%s: %w", word, err)
	}
	return s.instruction
}

// operand is a name or a number, or else a vector or a pair of operands.
type operand struct {
	name     string
	value    uint64 // the number, or an offset from the name
	isFloat  bool
	isMemory bool      // in brackets
	elements []operand // {a, b}
	second   *operand  // the p of d|p

	coordinates []operand // the x and y of [a, {x, y}]
}

func (p *parser) operand() (o operand) {
	switch {
	case p.accept("{"):
		p.list("}", func() { o.elements = append(o.elements, p.operand()) })
		switch len(o.elements) {
		case 0:
			failf("a vector is empty")
		case 1:
			return o.elements[0]
		}
	case p.accept("["):
		if o = p.operand(); o.name != "" && int64(o.value) != int64(int32(o.value)) {
			failf("the offset %d of an address does not fit in 32 signed bits", int64(o.value))
		}
		if o.isMemory = true; p.accept(",") {
			p.expect("{")
			p.list("}", func() { o.coordinates = append(o.coordinates, p.operand()) })
		}
		p.expect("]")
	case p.token == "-" || p.token != "" && isDigit(p.token[0]):
		o.value, o.isFloat = p.number()
	default:
		o.name = p.name()
		if p.accept("+") || p.token == "-" {
			o.value = p.integer()
		} else if p.accept("|") {
			o.second = &operand{name: p.name()}
		}
	}
	return o
}

func (b *body) newSlot(initial uint64) slot {
	b.kernel.registers = append(b.kernel.registers, initial)
	return slot(len(b.kernel.registers) - 1)
}

func (b *body) constant(value uint64) slot {
	s, ok := b.constants[value]
	if !ok {
		s = b.newSlot(value)
		b.constants[value] = s
	}
	return s
}

func (p *parser) label(name string) *label {
	l := &label{name: name}
	p.scope.jumps = append(p.scope.jumps, l)
	return l
}

func (p *parser) register(name string) *register {
	prefix := strings.TrimRight(name, "0123456789")
	for s := p.scope; s != nil; s = s.outer {
		if r := s.registers[name]; r != nil {
			return r
		}
		if n, err := strconv.Atoi(name[len(prefix):]); err == nil && n < s.ranges[prefix].count {
			s.registers[name] = &register{p.newSlot(poison), s.ranges[prefix].bits}
			return s.registers[name]
		}
	}
	failf("%q is not a declared register", name)
	return nil
}

// addressOf returns the address of a variable or a parameter, if there is one of that name.
func (p *parser) addressOf(name string) (uint64, bool) {
	if offset, ok := p.paramOffsets[name]; ok {
		return p.kernel.place(p.kernel.variables[0]) + uint64(offset), true
	}
	for s := p.scope; s != nil; s = s.outer {
		if v := s.variables[name]; v != nil {
			return p.kernel.place(v), true
		}
	}
	return 0, false
}
