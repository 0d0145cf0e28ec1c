package ptxsim

import (
	"encoding/binary"
	"slices"
	"strings"
)

// space is one of PTX's state spaces.
type space string

const (
	genericSpace space = ""
	globalSpace  space = "global"
	sharedSpace  space = "shared"
	localSpace   space = "local"
	constSpace   space = "const"
	paramSpace   space = "param"
)

// Each array lies alone in the middle of a window of addresses, so a stray access cannot land in a neighbour.
// The variables' windows fit in 32 bits, as pointers to shared memory may. No address is in two state spaces,
// so the generic address of a variable is the same number. A parameter's is marked, for only a tensor map may have one.
const (
	genericParam    = 1 << 63
	variableWindow  = 24 // bits
	bufferWindow    = 40
	maxVariables    = 1<<(32-variableWindow) - 1
	maxVariableSize = 1 << (variableWindow - 2)
)

func windowMiddle(i, bits int) uint64 { return uint64(i+1)<<bits | 1<<(bits-1) }

// place gives v an address in k, which is no better aligned than a static variable asks for.
func (k *kernel) place(v *variable) uint64 {
	i := slices.Index(k.variables, v)
	if i < 0 {
		if i = len(k.variables); i == maxVariables {
			failf("the kernel has more than %d variables", maxVariables)
		}
		k.variables = append(k.variables, v)
	}
	if v.dynamic {
		return windowMiddle(0, variableWindow) + uint64(k.firstDynamic())<<variableWindow
	}
	return windowMiddle(i, variableWindow) + uint64(v.align)
}

// firstDynamic is the index of the variable that all names for dynamic shared memory refer to.
func (k *kernel) firstDynamic() int {
	return slices.IndexFunc(k.variables, func(v *variable) bool { return v.dynamic })
}

// array is a buffer or a variable during a launch.
type array struct {
	name    string
	space   space
	address uint64
	size    int
	data    []byte // in local memory, each thread's copy in turn

	history *history // nil where threads cannot race
	offset  int      // of data in history, which overlapping buffers share
}

// locate finds the size bytes that an instruction accesses in a state space.
func (t *thread) locate(in space, address uint64, size, align int) (a *array, offset int) {
	arrays, window := t.launch.variables, address>>variableWindow-1
	if address>>32 != 0 {
		arrays, window = t.launch.buffers, address>>bufferWindow-1
	}
	if window >= uint64(len(arrays)) {
		failf("out of bounds: address %#x is in no buffer or variable", address)
	}
	a = &arrays[window]
	offset = int(address - a.address)
	switch {
	case offset < 0 || offset+size > a.size:
		failf("out of bounds: %d bytes at offset %d of %s, which has %d", size, offset, a.name, a.size)
	case in != genericSpace && in != a.space:
		failf("wrong state space: %s is in %s memory", a.name, a.space)
	case address&uint64(align-1) != 0:
		failf("misaligned: %d bytes at offset %d of %s", size, offset, a.name)
	case a.space == localSpace:
		offset += t.index * a.size
	}
	return a, offset
}

// access is what a load and a store have in common.
type access struct {
	space   space
	element dtype
	count   int
	address address
}

func decodeAccess(s *statement) *access {
	a := &access{count: 1}
	a.space = space(strings.TrimSuffix(s.option("global", "shared", "shared::cta", "local", "const", "param"), "::cta"))
	s.option("weak", "volatile")
	s.option("ca", "cg", "cs", "lu", "cv", "wb", "wt") // hints to caches
	if vector := s.option("v2", "v4"); vector != "" {
		a.count = int(vector[1] - '0')
	}
	a.element = s.dtype()
	return a
}

// address is an operand in brackets.
type address struct {
	base    slot
	pointer dtype // of base
	offset  uint64
}

func (s *statement) address() address { return s.addressIn(s.operand()) }

func (s *statement) addressIn(o operand) address {
	if !o.isMemory || o.coordinates != nil {
		failf("the address is not in brackets")
	}
	a := address{pointer: u64, offset: o.value}
	if variable, ok := s.parser.addressOf(o.name); ok {
		a.offset += variable
	} else if o.name != "" {
		r := s.parser.register(o.name)
		a.base, a.pointer.bits = r.slot, r.bits
	}
	return a
}

func (a address) of(t *thread) uint64 { return a.pointer.extend(t.registers[a.base] + a.offset) }

func (a *access) locate(t *thread) (*array, int) {
	size := a.count * a.element.bytes()
	return t.locate(a.space, a.address.of(t), size, size)
}

func load(s *statement) {
	a, coherent := decodeAccess(s), !s.flag("nc")
	dst := s.destinations(a.count)
	a.address = s.address()
	size := a.element.bytes()
	s.act = func(t *thread) {
		from, offset := a.locate(t)
		if from.history != nil {
			from.checkRead(t, t.now(), offset, a.count*size, coherent)
		}
		for i, d := range dst {
			t.registers[d] = a.element.extend(getBits(from.data[offset+i*size:][:size]))
		}
	}
}

func store(s *statement) {
	a := decodeAccess(s)
	a.address = s.address()
	src := s.sources(a.count, a.element)
	size := a.element.bytes()
	s.act = func(t *thread) {
		to, offset := a.locate(t)
		if to.space == constSpace || to.space == paramSpace {
			failf("%s memory is read-only", to.space)
		}
		var staged [32]byte
		for i, r := range src {
			putBits(staged[i*size:][:size], t.registers[r])
		}
		to.write(t, t.now(), offset, staged[:a.count*size])
	}
}

func (a *array) write(t *thread, by visit, offset int, value []byte) {
	if a.history != nil {
		a.checkWrite(t, by, offset, value)
	}
	copy(a.data[offset:], value)
}

func convertAddress(s *statement) {
	var mark uint64
	if generic := !s.flag("to"); s.require("global", "shared", "local", "const", "param") == "param" && generic {
		mark = genericParam
	}
	t := s.dtype()
	s.computes(func(a, _, _, _ uint64) uint64 { return t.extend(a) | mark }, t)
}

func getBits(b []byte) uint64 {
	switch len(b) {
	case 1:
		return uint64(b[0])
	case 2:
		return uint64(binary.LittleEndian.Uint16(b))
	case 4:
		return uint64(binary.LittleEndian.Uint32(b))
	}
	return binary.LittleEndian.Uint64(b)
}

func putBits(b []byte, bits uint64) {
	for i := range b {
		b[i] = byte(bits >> (8 * i))
	}
}
