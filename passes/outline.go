package passes

import (
	"slices"
	"strconv"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// poolConstants moves each constant of more than one element to a global, so that kernels which
// differ only in such tables are equal.
func poolConstants(m *ir.Module, f *ir.Func, pool map[string]*ir.Global, prefix string) {
	f.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if v.Op != ir.OpConst || v.Size() == 1 {
			return nil
		}
		key := v.Signature()
		for n := len(pool); pool[key] == nil; n++ {
			if name := prefix + strconv.Itoa(n); m.Global(ir.Constant, name) == nil {
				pool[key] = m.Declare(ir.Constant, name, v.Type)
				pool[key].Init = v.Data
			}
		}
		return b.Load(pool[key])
	})
}

// tablePrefix keeps the tables of different stages apart.
func (c *compilation) tablePrefix() string {
	if c.staged() {
		return "table." + strconv.Itoa(c.stage) + "."
	}
	return "table."
}

// materialise gives a buffer to each operand that must be in memory and would not be: it puts a
// reshape that changes nothing before it, for fusion to make a kernel of. It returns those reshapes.
func materialise(m *ir.Module, f *ir.Func) map[*ir.Value]bool {
	copies, stored := map[*ir.Value]bool{}, map[*ir.Value]bool{}
	f.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		for i, arg := range v.Args {
			isStore := v.Op == ir.OpStore
			if !isStore && v.Op.Class() != ir.Collective && (v.Op != ir.OpScatterAdd || i > 0) {
				continue
			}
			virtual := arg.Op.Class() == ir.View || arg.Op.Class() == ir.Leaf && (isStore || arg.Op != ir.OpLoad)
			if virtual || isStore && stored[arg] {
				v.Args[i] = b.Emit(ir.Value{Op: ir.OpReshape, Args: []*ir.Value{arg}, Type: arg.Type})
				copies[v.Args[i]] = true
			}
			stored[arg] = stored[arg] || isStore
		}
		return nil
	})
	return copies
}

// kernelSet adds kernels to a module, each distinct one once.
type kernelSet struct {
	module *ir.Module
	byText map[string]*ir.Func
}

func newKernelSet(m *ir.Module) *kernelSet {
	ks := &kernelSet{m, map[string]*ir.Func{}}
	for _, k := range m.Kernels {
		ks.byText[k.Clone("").String()] = k
	}
	return ks
}

// outline replaces each group of f by a call.
func (ks *kernelSet) outline(f *ir.Func, s *grouping, limits target.LoopLimits) {
	results := map[*group][]*ir.Value{}
	for _, v := range f.Values {
		if g := s.home[v.Position()]; g != nil && s.shared[v.Position()] {
			results[g] = append(results[g], v)
		}
	}
	old, rebuilt := f.Values, make([]*ir.Value, len(f.Values))
	f.Values = nil
	b := &ir.Builder{Module: ks.module, Func: f}
	emit := func(v ir.Value, args []*ir.Value) *ir.Value {
		v.Args, b.Scope = nil, ""
		for _, arg := range args {
			if rebuilt[arg.Position()] == nil {
				rebuilt[arg.Position()] = b.Load(arg.Global)
			}
			v.Args = append(v.Args, rebuilt[arg.Position()])
		}
		return b.Emit(v)
	}
	for _, v := range old {
		if g := s.home[v.Position()]; g != nil && g.root == v {
			kernel, args := s.kernelOf(g, results[g])
			call := emit(ir.Value{Op: ir.OpCall, Attrs: ir.Attrs{Kernel: kernel}, Scope: v.Scope}, args)
			for i, r := range results[g] {
				rebuilt[r.Position()] = b.Result(call, i)
			}
		} else if v.Op.Class() >= ir.Collective {
			rebuilt[v.Position()] = emit(*v, v.Args)
		}
	}
	for _, v := range old {
		if v.Op == ir.OpStore {
			emit(ir.Value{Op: ir.OpStore, Attrs: v.Attrs}, v.Args)
		}
	}
	skipSpareRows(f)
	mergeSiblings(f, limits)
	for _, v := range f.Values {
		if v.Op == ir.OpCall {
			v.Kernel = ks.intern(v.Kernel)
		}
	}
}

// kernelOf copies a group, and all that is inlined in it, to a kernel, and lists the values it reads.
// Ops are copied in the order the results need them, so that equal groups give equal text.
func (s *grouping) kernelOf(g *group, results []*ir.Value) (kernel *ir.Func, args []*ir.Value) {
	kernel = &ir.Func{Nest: g.nest, Domain: ir.Shape{g.rows}}
	switch g.nest {
	case ir.NestRows:
		kernel.Domain = ir.Shape{g.rows, g.columns}
	case ir.NestMatMul, ir.NestChain:
		m, n := g.anchor.Dim(-2), g.anchor.Dim(-1)
		kernel.Domain = ir.Shape{g.rows / (m * n), m, n}
	}
	var params []*ir.Value
	copies := map[*ir.Value]*ir.Value{}
	var visit func(v *ir.Value) *ir.Value
	visit = func(v *ir.Value) *ir.Value {
		if copies[v] != nil {
			return copies[v]
		}
		dup := &ir.Value{Op: ir.OpArg, Type: v.Type}
		if home := s.home[v.Position()]; v.Op == ir.OpLoad || v.Op == ir.OpResult || home != nil && home != g {
			args, params = append(args, v), append(params, dup)
		} else {
			dup.Op, dup.Attrs = v.Op, v.Attrs
			for _, arg := range v.Args {
				dup.Args = append(dup.Args, visit(arg))
			}
			kernel.Values = append(kernel.Values, dup)
		}
		copies[v] = dup
		return dup
	}
	for _, r := range results {
		kernel.Results = append(kernel.Results, visit(r))
	}
	kernel.Values = slices.Concat(params, kernel.Values)
	return kernel, args
}

func (ks *kernelSet) intern(kernel *ir.Func) *ir.Func {
	text := kernel.String()
	if ks.byText[text] == nil {
		kernel.Name = kernel.Nest.String() + "_" + strconv.Itoa(len(ks.module.Kernels))
		ks.module.Kernels = append(ks.module.Kernels, kernel)
		ks.byText[text] = kernel
	}
	return ks.byText[text]
}
