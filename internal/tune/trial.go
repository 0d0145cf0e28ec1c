package tune

import (
	"context"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// trial runs one kernel under several schedules, on one thread and on made-up operands.
type trial struct {
	kernel *ir.Func
	target target.Target
	llvm   *toolchain.LLVM
}

// race returns the best time of each schedule. They take turns, so that whatever slows the machine slows them all.
func (t trial) race(ctx context.Context, schedules []program.KernelSchedule) (seconds []float64, err error) {
	const minTurns, minTime = 3, 300 * time.Millisecond
	p, library, err := t.build(ctx, schedules)
	if err != nil {
		return nil, err
	}
	defer library.Close()
	spans := t.layOut(p)
	device, err := cpu.New(library, p, cpu.Options{})
	if err != nil {
		return nil, err
	}
	defer device.Close()
	args := t.kernel.Args()
	for i, arg := range args {
		fill(&ir.Tensor{Type: arg.Type, Data: runtime.Bytes(device.Arena(), spans[i])})
	}
	results := device.Arena()[spans[len(args)].Offset:]

	seconds = slices.Repeat([]float64{math.Inf(1)}, len(schedules))
	var want uint32
	for turn, begun := 0, time.Now(); turn < minTurns || time.Since(begun) < minTime; turn++ {
		for i := range schedules {
			launch, err := device.Bind(program.Instr{Op: ir.OpCall, Kernel: i, Buffers: spans})
			if err != nil {
				return nil, err
			}
			start := time.Now()
			if err := launch(); err != nil {
				return nil, err
			}
			seconds[i] = min(seconds[i], time.Since(start).Seconds())
			switch {
			case ctx.Err() != nil:
				return nil, context.Cause(ctx)
			case turn > 0:
			case i == 0:
				want = crc32.ChecksumIEEE(results)
			case crc32.ChecksumIEEE(results) != want:
				return nil, fmt.Errorf("the schedules %+v and %+v give different bits", schedules[0], schedules[i])
			}
		}
	}
	return seconds, nil
}

// build compiles a copy of the kernel for each schedule.
func (t trial) build(ctx context.Context, schedules []program.KernelSchedule) (*program.Program, *cpu.Library, error) {
	m, named := &ir.Module{}, codegen.Schedules{}
	for i, s := range schedules {
		name := fmt.Sprint("candidate_", i)
		m.Kernels, named[name] = append(m.Kernels, t.kernel.Clone(name)), s
	}
	code, err := codegen.GenerateWith(m, t.target, named)
	if err != nil {
		return nil, nil, err
	}
	path, err := t.llvm.Build(ctx, t.target, code.Units)
	if err != nil {
		return nil, nil, err
	}
	object, err := os.ReadFile(path)
	if err != nil {
		return nil, nil, err
	}
	library, err := cpu.Load(object)
	return &program.Program{Kernels: code.Kernels}, library, err
}

// layOut gives each argument, and then each result, a span of p's arena.
func (t trial) layOut(p *program.Program) (spans []program.Span) {
	for _, v := range slices.Concat(t.kernel.Args(), t.kernel.Results) {
		spans = append(spans, program.Span{Offset: p.ArenaBytes, Bytes: v.Bytes()})
		p.ArenaBytes += (v.Bytes()/program.Alignment + 5) * program.Alignment // staggered, as a program's are
	}
	return spans
}

// fill makes up an operand. An integer on its own may be a matmul's limit, so it is large.
func fill(x *ir.Tensor) {
	const distinct = 4099
	if x.DType.IsQuantized() { // any codes will do, and each scale is a bfloat16
		x = &ir.Tensor{Type: ir.TypeOf(ir.BF16, len(x.Data)/2), Data: x.Data}
	}
	numbers := rand.New(rand.NewPCG(1, uint64(x.Size())))
	for i := range min(x.Size(), distinct) {
		switch {
		case x.DType.IsFloat():
			x.SetFloat(i, numbers.Float64()-0.5)
		case x.DType == ir.Bool:
			x.SetInt(i, 1)
		case x.Size() == 1:
			x.SetInt(i, 1<<30)
		default:
			x.SetInt(i, int64(i))
		}
	}
	for filled := distinct * x.DType.Size(); filled < len(x.Data); {
		filled += copy(x.Data[filled:], x.Data[:filled])
	}
}
