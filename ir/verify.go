package ir

import (
	"fmt"
	"slices"
)

// Verify checks that m is well formed: names are unique, every op has the type its definition
// gives it and follows its operands, a function stores to a global at most once, and every
// collective has exactly one wait.
//
// Functions have no branches, and all ranks of a stage run the same ones, so those meet the same
// collectives in the same order by construction. Between stages, that is proved. So is, in the final IR,
// that each gradient is summed exactly once over the ranks that share its parameter.
func (m *Module) Verify() error {
	return Try(func() {
		kernels := map[*Func]bool{}
		if m.Mesh != nil {
			if err := m.Mesh.Check(); err != nil {
				Fail("%v", err)
			} else if n := len(m.Stages); n > 0 && n != m.Mesh.Extent(PipelineAxis) {
				Fail("there are %d stages, and the mesh has room for %d", n, m.Mesh.Extent(PipelineAxis))
			}
		}
		verifyPart(m, m.Mesh, kernels)
		if len(m.Stages) > 0 && len(m.Globals)+len(m.Funcs) > 0 {
			Fail("a pipeline's globals and functions belong in its stages")
		}
		for i, stage := range m.Stages {
			if len(stage.Kernels)+len(stage.Stages) > 0 || stage.Mesh != nil {
				Fail("stage %d has a mesh, kernels or stages of its own", i)
			}
			if err := Try(func() { verifyPart(stage, m.Mesh, kernels) }); err != nil {
				Fail("stage %d: %v", i, err)
			}
		}
		verifyPipeline(m.Stages, m.Mesh)
		verifyGradients(m)
	})
}

func verifyPart(m *Module, mesh *Mesh, kernels map[*Func]bool) {
	v := verifier{module: m, mesh: mesh, globals: map[*Global]bool{}, kernels: kernels, names: map[string]bool{}}
	for _, g := range m.Globals {
		v.global(g)
	}
	for _, k := range m.Kernels {
		v.function(k)
		verifyKernel(k)
		v.kernels[k] = true
	}
	for _, f := range m.Funcs {
		v.function(f)
	}
	for _, s := range m.Schedules {
		v.declare("schedule " + symbol(s.Name))
		for _, loop := range s.Loops {
			missing := slices.ContainsFunc(loop.Funcs, func(name string) bool { return m.Func(name) == nil })
			if missing || len(loop.Funcs) == 0 || loop.Times < 1 || loop.Times > MaxRepeats {
				Fail("schedule %s: a loop must call functions of its own stage, from 1 to %d times", symbol(s.Name), MaxRepeats)
			}
		}
	}
}

type verifier struct {
	module  *Module
	mesh    *Mesh
	globals map[*Global]bool
	kernels map[*Func]bool
	names   map[string]bool
}

func (v *verifier) declare(name string) {
	if v.names[name] {
		Fail("%s is declared twice", name)
	}
	v.names[name] = true
}

func (v *verifier) global(g *Global) {
	v.declare(g.String() + property{"entry", &g.Entry}.String())
	if err := g.Shape.Check(); err != nil {
		Fail("%v: %v", g, err)
	}
	if g.DType == Void {
		Fail("%v has no element type", g)
	} else if g.DType.IsQuantized() && !g.Frozen {
		Fail("%v is %v, as only a frozen parameter may be", g, g.DType)
	}
	if err := v.mesh.CheckSharding(g.Sharding, g.Shape); err != nil {
		Fail("%v: %v", g, err)
	}
	if g.Init != nil && !canStart(g) {
		Fail("%v is %v, but its first value is not", g, g.WholeType())
	}
	if g.Of != "" && v.module.Global(Param, g.Of) == nil {
		Fail("%v is state of %q, which is no parameter", g, g.Of)
	}
	if n := len(g.Members); n > 0 && (g.Role != Param || g.WholeType().Rank() == 0 || g.WholeType().Shape[0] != n) {
		Fail("%v has %d members; only a parameter has any, and then one for each slice of its first axis", g, n)
	}
	if slices.ContainsFunc(g.FrozenMembers, func(i int) bool { return i < 0 || i >= len(g.Members) }) {
		Fail("%v has %d members, and %v are not all among them", g, len(g.Members), g.FrozenMembers)
	}
	v.globals[g] = true
}

// canStart reports whether g's first value suits it. Weights may be kept in floats of another width, and are converted as they are loaded.
func canStart(g *Global) bool {
	stored, whole, literal := g.Init.Stored(), g.WholeType(), g.Literal()
	if g.Role == Constant && literal == nil || literal != nil && len(literal.Data) != stored.Bytes() {
		return false
	}
	converts := (g.Role == Param || g.Role == Buffer) && stored.DType.IsFloat() && whole.DType.IsFloat()
	return stored.Shape.Equal(whole.Shape) && (stored.DType == whole.DType || converts)
}

func (v *verifier) function(f *Func) {
	v.declare(symbol(f.Name) + property{"entry", &f.Entry}.String())
	if !slices.Contains([]Phase{"", Forward, Backward, Evaluate, Update}, f.Phase) {
		Fail("%s has the unknown phase %q", symbol(f.Name), f.Phase)
	}
	at, stored, waits := numbering{values: f.Values}, map[*Global]bool{}, map[*Value]int{}
	for i, value := range f.Values {
		err := Try(func() {
			if slices.ContainsFunc(value.Args, func(arg *Value) bool { return at.of(arg) < 0 || at.of(arg) >= i }) {
				Fail("%v uses a value that is not defined before it", value.Op)
			}
			v.value(f, value)
			if value.Op == OpStore && stored[value.Global] {
				Fail("%v is stored twice", value.Global)
			}
		})
		if err != nil {
			Fail("%s: %v", describe(f, i), err)
		}
		switch value.Op {
		case OpStore:
			stored[value.Global] = true
		case OpWait:
			waits[value.Args[0]]++
		}
	}
	for i, value := range f.Values {
		if value.Op.Class() == Collective && waits[value] != 1 {
			Fail("%s: %v has %d waits; it needs one", describe(f, i), value.Op, waits[value])
		}
	}
	if slices.ContainsFunc(f.Results, func(r *Value) bool { return at.of(r) < 0 }) {
		Fail("%s yields a value that it does not define", symbol(f.Name))
	}
	f.Transients().verify(f)
	verifyPartials(f)
}

func (v *verifier) value(f *Func, value *Value) {
	if t := infer(value); !t.Equal(value.Type) {
		Fail("%v gives %v, not %v", value.Op, t, value.Type)
	}
	verifyQuantized(value)
	if value.Global != nil && !v.globals[value.Global] {
		Fail("%v is not in the module", value.Global)
	}
	if g := value.Global; g != nil && g.Role.IsData() && g.Entry != f.Entry {
		Fail("%v belongs to another entry point", g)
	}
	if value.Sharding != nil {
		if err := v.mesh.CheckSharding(*value.Sharding, value.Shape); err != nil {
			Fail("%v", err)
		}
	}
	if value.Group != "" {
		v.collective(value)
	}
	if value.Kernel != nil && !v.kernels[value.Kernel] {
		Fail("kernel %s is not in the module", value.Kernel.Name)
	}
	inKernel, class := f.Nest != NestNone, value.Op.Class()
	if inKernel && (value.Global != nil || class >= Composite) {
		Fail("%v cannot be inside a kernel", value.Op)
	}
	if inKernel && value.Op == OpConst && value.Size() != 1 {
		Fail("a constant inside a kernel has one element; pass %v as an argument", value.Type)
	}
	if !inKernel && value.Op == OpArg {
		Fail("only a kernel has arguments")
	}
}

func (v *verifier) collective(start *Value) {
	if !slices.Contains([]Purpose{"", ForGradients, ForWeights, ForActivations, ForStatistics}, start.Purpose) {
		Fail("unknown purpose %q", start.Purpose)
	}
	unknown := func(name string) bool { return v.module.Global(Param, name) == nil }
	if start.Params != nil && (len(start.Params) != len(start.Args) || slices.ContainsFunc(start.Params, unknown)) {
		Fail("%v must name a parameter of the module for each operand, or none", start.Op)
	}
	if v.mesh == nil {
		return
	}
	if v.mesh.Size(start.Group) == 0 {
		Fail("there is no group %q", start.Group)
	}
	checkSizes(start, v.mesh)
}

func verifyKernel(k *Func) {
	rank := map[Nest]int{NestMap: 1, NestRows: 2, NestMatMul: 3, NestScatter: 1, NestChain: 3}[k.Nest]
	if rank == 0 || len(k.Domain) != rank || k.Domain.Check() != nil || len(k.Results) == 0 {
		Fail("kernel %s needs a nest, a domain that suits it, and a result", k.Name)
	}
	if args := k.Args(); k.Ragged && (len(args) == 0 || args[len(args)-1].DType != I32 || k.Results[0].Rank() == 0) {
		Fail("kernel %s is ragged, so its results need rows, and its last argument must count them in i32", k.Name)
	}
	hasRows := k.Nest == NestRows || k.Nest == NestChain
	operandSum, _ := k.OperandSum()
	for _, r := range k.Results {
		if r.Size() != k.Domain.Size() && r != operandSum && !k.SumsColumns(r) && (!hasRows || r.Size() != k.Domain[:rank-1].Size()) {
			Fail("kernel %s: a result of %v does not cover %v%v", k.Name, r.Type, k.Nest, k.Domain)
		}
	}
	if k.Nest == NestChain {
		verifyChain(k)
		return
	}
	var got []Op
	for _, v := range k.Values {
		if v.Op.Class() == Contraction {
			got = append(got, v.Op)
		}
	}
	if want := map[Nest][]Op{NestMatMul: {OpMatMul}, NestScatter: {OpScatterAdd}}[k.Nest]; !slices.Equal(got, want) {
		Fail("kernel %s: a %v nest holds %v, not %v", k.Name, k.Nest, want, got)
	}
}

// describe locates op i of f for a message, under the number that the printer gives it.
func describe(f *Func, i int) string {
	where := fmt.Sprintf("%s, %%%d", symbol(f.Name), i)
	if scope := f.Values[i].Scope; scope != "" {
		where += fmt.Sprintf(" in %q", scope)
	}
	return where
}
