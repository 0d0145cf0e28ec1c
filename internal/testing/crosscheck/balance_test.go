package crosscheck

import (
	"bytes"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// longLlama has one layer of the benchmarks' llama-4k, whose others use the same kernels.
func longLlama(b *nn.Builder) {
	const tokens, vocabulary, width, inner, keyHeads, group, head = 4096, 32000, 384, 1024, 2, 3, 64
	zeros := nn.WeightInit(nn.Constant(0))
	linear := func(name string, x *ir.Value, out int) *ir.Value { return b.Linear(name, x, out, nn.NoBias(), zeros) }
	x := b.Embedding("embed", b.Input("input_ids", ir.I64, 1, tokens), vocabulary, width, zeros)
	y := b.RMSNorm("norm_1", x)
	heads := func(name string, perKey int) *ir.Value {
		split := b.SwapAxes(b.Reshape(linear(name, y, keyHeads*perKey*head), tokens, keyHeads*perKey, head), 0, 1)
		shared := b.Broadcast(b.Reshape(split, keyHeads, perKey, tokens, head), ir.Shape{keyHeads, group, tokens, head})
		return b.Reshape(shared, keyHeads*group, tokens, head)
	}
	y = b.Attention(heads("q", group), heads("k", 1), heads("v", 1), nil, ir.Attrs{Scale: 0.125, Causal: true})
	x = b.Add(x, linear("o", b.Reshape(b.SwapAxes(y, 0, 1), 1, tokens, width), width))
	y = b.RMSNorm("norm_2", x)
	x = b.Add(x, linear("down", b.Mul(b.SiLU(linear("gate", y, inner)), linear("up", y, inner)), width))
	b.Output("logits", linear("head", b.RMSNorm("norm", x), vocabulary))
}

// countShares runs each thread's tasks in turn, and counts the bytes of the largest result that they write.
// In a causal chain, a byte counts once for each key of its row.
func countShares(symbol uintptr, f *ir.Func, k program.Kernel, threads int) (shares []int) {
	const unwritten = 2 // which nothing computes from zeros
	var buffers [][]byte
	for _, arg := range f.Args() {
		buffers = append(buffers, make([]byte, arg.Bytes()))
	}
	for _, result := range f.Results {
		buffers = append(buffers, bytes.Repeat([]byte{unwritten}, result.Bytes()))
	}
	largest := slices.MaxFunc(buffers[len(f.Args()):], func(a, b []byte) int { return len(a) - len(b) })
	rows, keys := 1, func(int) int { return 1 }
	if f.Nest == ir.NestChain {
		length, sum := f.Domain[1], f.Values[slices.IndexFunc(f.Values, func(v *ir.Value) bool { return v.Triangle != ir.Whole })]
		rows, keys = f.Domain[0]*length, func(row int) int {
			return map[ir.Triangle]int{ir.LowerLeft: row%length + 1, ir.UpperLeft: length - row%length}[sum.Triangle]
		}
	}
	pointers, scratch := make([]unsafe.Pointer, len(buffers)), make([]byte, k.Scratch+1<<16) // so large that it starts a page
	for i, buffer := range buffers {
		pointers[i] = unsafe.Pointer(&buffer[0])
	}
	before := 0
	for i := range threads {
		if begin, end := (program.Share{Index: i, Of: threads}).Range(k.Tasks); begin < end {
			purego.SyscallN(symbol, uintptr(unsafe.Pointer(&pointers[0])), uintptr(begin), uintptr(end), uintptr(unsafe.Pointer(&scratch[0])))
		}
		total, size := 0, len(largest)/rows
		for row := range rows {
			total += keys(row) * (size - bytes.Count(largest[row*size:][:size], []byte{unwritten}))
		}
		shares, before = append(shares, total-before), total
	}
	runtime.KeepAlive(pointers)
	return shares
}

func TestLargeKernelsAreBalancedFor64Threads(t *testing.T) {
	const threads, large = 64, 1 << 24
	test := func(t *testing.T, to target.Target) {
		m, err := nn.Build(1, longLlama)
		check(t, err)
		p, err := passes.Run(m, passes.Job{Target: to, Loss: passes.CausalLM, LossOnly: true, Strategy: strategy.Strategy{
			Ranks: 1, MicroBatch: 1, Accumulation: 1, Precision: ir.BF16, GradType: ir.F32, Optimizer: strategy.Optimizer{Algorithm: strategy.Adam}}})
		check(t, err)
		code, err := codegen.Generate(m, to)
		check(t, err)
		library, err := purego.Dlopen(buildForHost(t, to, code.Units), purego.RTLD_NOW|purego.RTLD_LOCAL)
		check(t, err)
		defer func() { check(t, purego.Dlclose(library)) }()
		calls := map[int]int{}
		for _, name := range []string{"forward", "backward", "update"} {
			for _, in := range p.Routine(name).Instrs {
				if in.Op == ir.OpCall {
					calls[in.Kernel]++
				}
			}
		}
		var work, critical float64 // of a step, and of its busiest threads, as if each were all 64
		for i, n := range calls {
			k, f := code.Kernels[i], m.Kernels[i]
			excess := threads / float64(min(k.Tasks, threads)) // a small kernel is not run
			if k.Work >= large {
				symbol, err := purego.Dlsym(library, k.Name)
				check(t, err)
				shares, total := countShares(symbol, f, k, threads), 0
				for _, share := range shares {
					total += share
				}
				excess = float64(threads*slices.Max(shares)) / float64(total)
				report := fmt.Sprintf("%s%v has %d tasks, and its busiest thread %.2f times the mean", k.Name, f.Domain, k.Tasks, excess)
				if t.Log(report); !(excess <= 1.5) {
					t.Error(report)
				}
			}
			work, critical = work+float64(n*k.Work), critical+excess*float64(n*k.Work)
		}
		if t.Logf("over a step, %.3f times", critical/work); !(critical <= 1.1*work) {
			t.Errorf("over a step, the busiest threads have %.2f times the mean", critical/work)
		}
	}
	if *thorough {
		eachCPU(t, test)
	} else {
		test(t, target.Host())
	}
}
