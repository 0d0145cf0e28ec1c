// Package nn builds models in Go. Its layers compute what PyTorch's do, and give their parameters
// the same names, shapes and initial distributions, so weights move between the two unchanged.
//
// A layer is one call, which declares its parameters and returns its result. Input sizes are
// read from the input.
package nn

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

// maxParam is the most elements in one parameter, whose first value is drawn in order.
const maxParam = 1 << 31

// Builder adds layers to a model. Every op of [ir.Builder], such as Add and Reshape, works between them.
type Builder struct {
	*ir.Builder
	seed uint64
}

// Build runs define and returns the model, or the first mistake in it with the module path where
// it was made. The seed and a parameter's name decide that parameter's first value.
func Build(seed uint64, define func(b *Builder)) (*ir.Module, error) {
	m := &ir.Module{}
	return (&Builder{m.NewFunc(ir.Model), seed}).build(define)
}

func (b *Builder) build(define func(b *Builder)) (*ir.Module, error) {
	outputs := len(b.Module.WithRole(ir.Output))
	err := ir.Try(func() {
		define(b)
		require(len(b.Module.WithRole(ir.Output)) > outputs, "no output was declared; call Output with the model's prediction or its loss")
	})
	switch {
	case err == nil:
		return b.Module, nil
	case b.Scope != "":
		return nil, badinput.Errorf("in %q: %w", b.Scope, err)
	}
	return nil, badinput.Errorf("%w", err)
}

func require(ok bool, format string, args ...any) {
	if !ok {
		ir.Fail(format, args...)
	}
}

// In runs define inside a submodule, whose name goes before those of its layers and parameters.
func (b *Builder) In(name string, define func()) {
	outer := b.Scope
	b.Scope = b.path(name)
	define()
	b.Scope = outer // not deferred: after a mistake, Build reports the scope that was left open
}

// layer is In for a submodule with a class and a result.
func (b *Builder) layer(class, name string, define func() *ir.Value) (y *ir.Value) {
	b.Module.SetClass(b.path(name), class)
	b.In(name, func() { y = define() })
	return y
}

func (b *Builder) path(name string) string {
	require(name != "", "a name is empty")
	if b.Scope == "" {
		return name
	}
	return b.Scope + "." + name
}

func (b *Builder) declare(role ir.Role, name string, t ir.Type) *ir.Global {
	require(name != "", "the %v has no name", role)
	require(b.Module.Global(role, name) == nil, "there is already a %v %q; choose another name", role, name)
	require(!slices.ContainsFunc(t.Shape, func(n int) bool { return n < 1 }), "%v %q is %v; every size must be at least 1", role, name, t)
	return b.Module.Declare(role, name, t)
}

// Input declares the data of this name. The first axis is the micro-batch.
func (b *Builder) Input(name string, dtype ir.DType, shape ...int) *ir.Value {
	require(len(shape) > 0, "input %q needs a first axis that counts samples", name)
	require(dtype == ir.F32 || dtype == ir.Bool || dtype.IsInt(), "input %q must be f32, i64, i32 or bool; the config chooses the precision", name)
	return b.Load(b.declare(ir.Input, name, ir.TypeOf(dtype, slices.Clone(shape)...)))
}

// Output declares a result. The first is the loss, or the prediction to which one is attached.
func (b *Builder) Output(name string, x *ir.Value) {
	require(x != nil, "output %q is nil", name)
	b.Store(b.declare(ir.Output, name, x.Type), x)
}

// Param declares a float32 parameter of the current submodule.
func (b *Builder) Param(name string, init Init, shape ...int) *ir.Value {
	return b.Load(b.param(name, ir.F32, init, shape))
}

// FrozenParam declares a parameter that is never trained and that ranks store as dtype, such as [ir.BF16].
// It returns the parameter widened to float32.
func (b *Builder) FrozenParam(name string, dtype ir.DType, init Init, shape ...int) *ir.Value {
	require(dtype == ir.F32 || dtype.IsFloat() && dtype.Bits() == 16, "frozen parameter %q cannot be stored as %v; use f32, bf16 or f16", b.path(name), dtype)
	g := b.param(name, dtype, init, shape)
	g.Frozen = true
	return b.Cast(b.Load(g), ir.F32)
}

func (b *Builder) param(name string, dtype ir.DType, init Init, shape []int) *ir.Global {
	g := b.declare(ir.Param, b.path(name), ir.TypeOf(dtype, slices.Clone(shape)...))
	require(init != nil, "%v needs an Init, such as Normal(0.02)", g)
	require(g.Size() <= maxParam, "%v is %v, over the limit of %d elements; make it smaller", g, g.Type, maxParam)
	g.Init = init.source(g.Type, b.seed, g.Name)
	return g
}

// Shared returns a parameter that is already declared, by its full name, in float32.
func (b *Builder) Shared(name string) *ir.Value {
	g := b.Module.Global(ir.Param, name)
	require(g != nil, "there is no parameter %q to share; give the full name of an earlier one, such as \"encoder.embed.weight\"", name)
	return b.Cast(b.Load(g), ir.F32)
}
