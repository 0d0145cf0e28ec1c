package ir

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
)

// Parse reads the text form and verifies it. An error gives the line at fault.
func Parse(text string) (*Module, error) {
	if n := countGlobals(text); n > MaxGlobals {
		return nil, fmt.Errorf("the text declares %d globals, over the limit of %d", n, MaxGlobals)
	}
	p := parser{root: &Module{}}
	p.module = p.root
	number := 0
	for source := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		number++
		if err := Try(func() { p.statement(&line{source}) }); err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
	}
	switch {
	case !p.versioned:
		return nil, fmt.Errorf("IR text begins with the line \"dscc %d\"", TextVersion)
	case p.open != nil:
		return nil, fmt.Errorf("line %d: %s has no closing brace", number, symbol(p.open.Func.Name))
	case p.schedule != nil:
		return nil, fmt.Errorf("line %d: schedule %s has no closing brace", number, symbol(p.schedule.Name))
	}
	return p.root, p.root.Verify()
}

// MaxGlobals is the most globals that [Parse] takes.
const MaxGlobals = 1 << 18

func countGlobals(text string) (n int) {
	for source := range strings.Lines(text) {
		if role, _, ok := strings.Cut(source, "@"); ok && slices.Contains(roleNames, strings.TrimSpace(role)) {
			n++
		}
	}
	return n
}

type parser struct {
	root      *Module
	module    *Module   // the root, or the stage being read
	schedule  *Schedule // the one being read
	versioned bool
	open      *Builder // the function being read
	values    map[string]*Value
}

func (p *parser) statement(l *line) {
	switch {
	case l.peek() == "":
	case !p.versioned:
		l.expect("dscc")
		if version := l.integer(); version < 1 || version > TextVersion {
			Fail("this is version %d of the IR, and this dscc reads up to %d; use a newer dscc", version, TextVersion)
		}
		p.versioned = true
	case p.schedule != nil:
		p.loop(l)
	case p.open == nil:
		p.declaration(l)
	case l.accept("}"):
		p.open = nil
	case p.open.Func.Nest != NestNone && l.accept("yield"):
		p.open.Func.Results = p.operands(l)
	default:
		p.op(l)
	}
	l.expect("")
}

func (p *parser) declaration(l *line) {
	switch {
	case l.peek() == "func" || l.peek() == "kernel":
		p.function(l)
	case l.accept("class"):
		path := l.symbol()
		l.expect(":")
		p.module.SetClass(path, l.text())
	case l.accept("mesh"):
		p.mesh(l)
	case l.accept("group"):
		if p.root.Mesh == nil {
			Fail("a group needs a mesh before it")
		}
		g := Group{Name: l.text()}
		l.properties(g.properties())
		p.root.Mesh.Groups = append(p.root.Mesh.Groups, g)
	case l.accept("fact"):
		parseFact(l, &p.module.Facts)
	case l.accept("stage"):
		if n := l.integer(); n != len(p.root.Stages) {
			Fail("stage %d must be stage %d", n, len(p.root.Stages))
		}
		p.module = &Module{}
		p.root.Stages = append(p.root.Stages, p.module)
	case l.accept("schedule"):
		p.schedule = &Schedule{Name: l.symbol()}
		l.expect("{")
	default:
		p.global(l)
	}
}

func (p *parser) mesh(l *line) {
	if p.root.Mesh != nil {
		Fail("the mesh is declared twice")
	}
	mesh := &Mesh{}
	l.list(func() {
		name := l.text()
		l.expect("=")
		mesh.Axes = append(mesh.Axes, MeshAxis{name, l.integer()})
	})
	p.root.Mesh = mesh
}

func parseFact(l *line, f *Facts) {
	if !l.accept("ops") {
		l.properties(f.properties())
		return
	}
	op := l.symbol()
	l.expect(":")
	dtype := parseDType(l)
	l.expect("=")
	if f.Ops == nil {
		f.Ops = OpCounts{}
	}
	if f.Ops[op] == nil {
		f.Ops[op] = map[DType]int{}
	}
	f.Ops[op][dtype] = l.integer()
}

func (p *parser) loop(l *line) {
	if l.accept("}") {
		p.module.Schedules, p.schedule = append(p.module.Schedules, *p.schedule), nil
		return
	}
	l.expect("repeat")
	loop := Loop{Times: l.integer()}
	l.expect(":")
	for more := true; more; more = l.accept(",") {
		loop.Funcs = append(loop.Funcs, l.symbol())
	}
	p.schedule.Loops = append(p.schedule.Loops, loop)
}

func (p *parser) global(l *line) {
	role, name, entry := parseRole(l), l.symbol(), ""
	if role.IsData() && l.accept("entry") {
		entry = l.text()
	}
	if g := p.module.GlobalOf(entry, role, name); g != nil {
		Fail("%v is declared twice", g)
	}
	l.expect(":")
	g := p.module.DeclareIn(entry, role, name, parseType(l))
	g.Sharding = parseSharding(l)
	for l.accept("alias") {
		g.Aliases = append(g.Aliases, l.text())
	}
	l.properties(g.properties())
	if l.accept("=") {
		stored := g.WholeType()
		if stored.DType.UnmarshalText([]byte(l.peek())) == nil {
			l.next()
		}
		g.Init = parseLiteral(l, stored)
	}
}

func parseSharding(l *line) (s Sharding) {
	if l.accept("shard") {
		l.expect("of")
		s.Whole = parseShape(l)
		if l.properties(s.properties()); !s.Sharded() {
			l.unexpected(`"split" or "in"`)
		}
	}
	if l.accept("partial") {
		s.Partial = l.text()
	}
	return s
}

func (p *parser) function(l *line) {
	p.values = map[string]*Value{}
	if l.next() == "func" {
		p.open = p.module.NewFunc(l.symbol())
		l.properties(p.open.Func.properties())
	} else {
		k := &Func{Name: l.symbol()}
		nest := slices.Index(nestNames, l.peek())
		if nest <= 0 {
			l.unexpected("one of " + strings.Join(nestNames[1:], ", "))
		}
		l.next()
		k.Nest, k.Domain = Nest(nest), l.integers()
		l.properties(k.properties())
		p.root.Kernels = append(p.root.Kernels, k)
		p.open = &Builder{Module: p.module, Func: k}
	}
	l.expect("{")
}

func (p *parser) op(l *line) {
	name := ""
	if l.accept("%") {
		if name = l.text(); p.values[name] != nil {
			Fail("%%%s is defined twice", name)
		}
		l.expect("=")
	}
	var v Value
	if err := v.Op.UnmarshalText([]byte(l.text())); err != nil {
		Fail("%v", err)
	}
	p.subject(l, &v)
	v.Args = p.operands(l)
	parseAttrs(l, &v)
	typed := l.accept(":")
	if typed {
		v.Type = parseType(l)
	}
	if v.Op == OpConst {
		l.expect("=")
		v.Data = parseLiteral(l, v.Type)
	}
	if l.accept("{") {
		v.Sharding = new(parseSharding(l))
		l.expect("}")
	}
	if l.accept("in") {
		v.Scope = l.text()
	}
	made := p.open.Emit(v)
	if typed && !made.Type.Equal(v.Type) {
		Fail("%v gives %v, not %v", v.Op, made.Type, v.Type)
	}
	if name != "" {
		p.values[name] = made
	}
}

// UnmarshalText reads the name that IR text uses.
func (op *Op) UnmarshalText(text []byte) error {
	i := slices.IndexFunc(ops[:], func(info opInfo) bool { return info.name == string(text) })
	if i <= 0 {
		return fmt.Errorf("unknown op %.40q", text)
	}
	*op = Op(i)
	return nil
}

func (p *parser) subject(l *line, v *Value) {
	switch v.Op {
	case OpLoad, OpStore:
		role, name := parseRole(l), l.symbol()
		if v.Global = p.module.GlobalOf(p.open.Func.Entry, role, name); v.Global == nil {
			Fail("%v %s is not declared", role, symbol(name))
		}
	case OpCall:
		name := l.symbol()
		i := slices.IndexFunc(p.root.Kernels, func(k *Func) bool { return k.Name == name })
		if i < 0 {
			Fail("kernel %s is not defined", symbol(name))
		}
		v.Kernel = p.root.Kernels[i]
	}
}

func (p *parser) operands(l *line) []*Value {
	var args []*Value
	for more := l.peek() == "%"; more; more = l.accept(",") {
		l.expect("%")
		name := l.text()
		if p.values[name] == nil {
			Fail("%%%s is not defined", name)
		}
		args = append(args, p.values[name])
	}
	return args
}

func parseAttrs(l *line, v *Value) {
	for slices.Contains(strings.Fields(ops[v.Op].attrs), l.peek()) {
		field := attrFields[l.next()](&v.Attrs)
		if _, isFlag := field.(*bool); !isFlag {
			l.expect("=")
		}
		l.value(field)
	}
}

func parseRole(l *line) (role Role) {
	if err := role.UnmarshalText([]byte(l.text())); err != nil {
		Fail("%.80v", err)
	}
	return role
}

func parseDType(l *line) (dtype DType) {
	if err := dtype.UnmarshalText([]byte(l.text())); err != nil {
		Fail("%.80v", err)
	}
	return dtype
}

func parseType(l *line) Type { return Type{parseDType(l), parseShape(l)} }

func parseShape(l *line) Shape {
	s := Shape(l.integers())
	if err := s.Check(); err != nil {
		Fail("%v", err)
	}
	return s
}

// parseLiteral reads a number, a flat list of numbers, or base64. It allocates only what the text spells out.
func parseLiteral(l *line, t Type) *Tensor {
	if t.DType == Void {
		Fail("a value needs a type before it")
	} else if t.DType.IsQuantized() {
		Fail("no value can be written in %v; give it in f32", t.DType)
	}
	out := &Tensor{Type: t}
	element := func() {
		i := len(out.Data) / t.DType.Size()
		out.Data = append(out.Data, make([]byte, t.DType.Size())...)
		word, fits := l.peek(), false
		if t.DType.IsFloat() {
			fits = out.setUnsaturated(i, l.float(max(32, 8*t.DType.Size())))
		} else {
			n := int64(l.integer())
			out.SetInt(i, n)
			fits = out.Int(i) == n
		}
		if !fits {
			Fail("%.40s is out of the range of %v", word, t.DType)
		}
	}
	switch token := l.peek(); {
	case token == "[":
		l.list(element)
	case strings.HasPrefix(token, `"`):
		var err error
		if out.Data, err = base64.StdEncoding.DecodeString(l.text()); err != nil {
			Fail("%v", err)
		} else if len(out.Data) != t.Bytes() {
			Fail("%v has %d bytes, and %d are given", t, t.Bytes(), len(out.Data))
		}
	default:
		element()
	}
	if len(out.Data) != t.Bytes() {
		Fail("%v has %d elements, and %d are given", t, t.Size(), len(out.Data)/t.DType.Size())
	}
	return out
}
