package crosscheck

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

func TestThreadsShareTheRowsThatAreInGroups(t *testing.T) {
	const threads, rows, grouped, width = 8, 1 << 15, 1 << 12, 32
	m, to := &ir.Module{}, target.Host()
	b := m.NewFunc("forward")
	input := func(name string, shape ...int) *ir.Value {
		return b.Load(m.Declare(ir.Input, name, ir.TypeOf(ir.F32, shape...)))
	}
	product := b.GroupedMatMul(ir.Rows, input("x", rows, width), input("w", 1, width, width), b.Full(ir.TypeOf(ir.I32, 1), grouped))
	spare := b.Op(ir.OpLe, b.Scalar(ir.I32, grouped), b.Iota(ir.TypeOf(ir.I32, rows, 1), 0))
	uncounted := b.Like(product, float64(math.Float32frombits(0x02020202))) // which countShares takes for unwritten
	b.Store(m.Declare(ir.Output, "y", product.Type), b.Select(spare, uncounted, product))
	_, err := passes.RunOnly(m, passes.Job{Target: to}, "fuse")
	check(t, err)
	code, err := codegen.Generate(m, to)
	check(t, err)
	library, err := purego.Dlopen(buildForHost(t, to, code.Units), purego.RTLD_NOW|purego.RTLD_LOCAL)
	check(t, err)
	defer func() { check(t, purego.Dlclose(library)) }()
	symbol, err := purego.Dlsym(library, code.Kernels[0].Name)
	check(t, err)
	const mean = 4 * grouped * width / threads
	if shares := countShares(symbol, m.Kernels[0], code.Kernels[0], threads); slices.Min(shares) < mean/2 || slices.Max(shares) > 2*mean {
		t.Errorf("the threads wrote %v bytes of the rows in groups, and the mean is %d", shares, mean)
	}
}

func TestRaggedKernelsStopAfterTheRowsInUse(t *testing.T) {
	eachOf(t, []string{"avx2", "sm_90a"}, func(t *testing.T, to target.Target) {
		const rows, width = 2100, 12
		b, used := benchFor(t, to), map[string]int{}
		for _, n := range []int{0, 131, rows} {
			x, ends := func() *ir.Value { return b.integers(ir.F32, rows, width) }, b.given(ir.TensorOf(ir.TypeOf(ir.I32, 2), n/3, n))
			for nest, v := range []*ir.Value{
				b.Scale(x(), 2), b.Add(x(), b.integers(ir.F32, rows, 1)), b.Sum(x(), 1), b.GroupedMatMul(ir.Rows, x(), b.integers(ir.F32, 2, width, width), ends),
			} {
				name := fmt.Sprint(nest, ".", n)
				used[name] = n
				b.result(name, b.Add(v, b.Like(v, 0.5))) // so that no element is zero
			}
		}
		want, m := interpret(t, b.Module, interp.State{}, ir.Model), b.Module.Clone()
		_, err := passes.RunOnly(m, passes.Job{Target: to}, "fuse")
		check(t, err)
		for _, k := range m.Kernels {
			k.Ragged, k.Values = true, slices.Insert(k.Values, len(k.Args()), &ir.Value{Op: ir.OpArg, Type: ir.TypeOf(ir.I32, 2)})
		}
		f := m.Func(ir.Model)
		for _, v := range slices.Clone(f.Values) {
			if v.Op == ir.OpStore {
				n, call := used[v.Global.Name], v.Args[0].Args[0]
				counts := m.Declare(ir.Constant, v.Global.Name, ir.TypeOf(ir.I32, 2))
				counts.Init = ir.TensorOf(counts.Type, n/2, n-n/2)
				load := &ir.Value{Op: ir.OpLoad, Type: counts.Type, Attrs: ir.Attrs{Global: counts}}
				f.Values, call.Args = slices.Insert(f.Values, 0, load), append(call.Args, load)
			}
		}
		p, err := passes.RunOnly(m, passes.Job{Target: to}, "memory")
		check(t, err)
		x := newMachine(t, m, p, to)
		x.run(ir.Model)
		for _, g := range b.Module.WithRole(ir.Output) {
			got, want, n := x.tensor(ir.Output, g.Name).Floats(), want[g].Floats(), used[g.Name]*g.Shape[1]
			if last := len(got) - 1; !slices.Equal(got[:n], want[:n]) || n == 0 && got[last] == want[last] {
				t.Errorf("output %s: the rows in use are wrong, or the last row was computed though none is in use", g.Name)
			}
		}
	})
}
