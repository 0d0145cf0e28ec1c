package crosscheck

import (
	"math"
	"slices"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/dscc-dev/dscc/codegen"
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
