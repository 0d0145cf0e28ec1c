package bench

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// graph is a function whose operands are random numbers in memory.
type graph struct{ *ir.Builder }

func (g graph) given(dtype ir.DType, shape ...int) *ir.Value {
	const distinct = 4099
	t, numbers := ir.NewTensor(ir.TypeOf(dtype, shape...)), rand.New(rand.NewPCG(1, 2))
	for i := range min(t.Size(), distinct) {
		if dtype.IsFloat() {
			t.SetFloat(i, numbers.Float64()-0.5)
		} else {
			t.SetInt(i, numbers.Int64N(1000))
		}
	}
	for filled := distinct * dtype.Size(); filled < len(t.Data); {
		filled += copy(t.Data[filled:], t.Data[:filled])
	}
	global := g.Module.Declare(ir.Buffer, fmt.Sprint(len(g.Module.Globals)), t.Type)
	global.Init = t
	return g.Load(global)
}

// subject is a graph, compiled for one thread.
type subject struct {
	*testing.B
	library *cpu.Library
	run     runtime.Launch
}

func compile(b *testing.B, to target.Target, build func(graph) *ir.Value) subject {
	g := graph{new(ir.Module).NewFunc(ir.Model)}
	result := build(g)
	g.Store(g.Module.Declare(ir.Output, "result", result.Type), result)
	p := must(passes.RunOnly(g.Module, passes.Job{Target: to}, "attention", "decompose", "chunk", "tidy", "fuse", "memory"))
	code := must(codegen.Generate(g.Module, to))
	p.Kernels = code.Kernels
	library := must(cpu.Load(must(os.ReadFile(must(must(toolchain.Find(to)).Build(b.Context(), to, code.Units))))))
	b.Cleanup(func() { _ = library.Close() })

	s := subject{B: b, library: library}
	device := s.open(p)
	for _, global := range g.Module.Globals {
		if global.Init != nil {
			device.Write(p.Tensor(global.Role, global.Name).Offset, global.Literal().Data)
		}
	}
	var launches []program.Instr
	for _, in := range p.Routine(ir.Model).Instrs {
		if in.Op == ir.OpCall {
			launches = append(launches, in)
		}
	}
	s.run = must(device.Bind(launches...))
	return s
}

func (s subject) open(p *program.Program) runtime.HostDevice {
	device := must(cpu.New(s.library, p, cpu.Options{}))
	s.Cleanup(func() { _ = device.Close() })
	return device
}

// againstArithmetic alternates the subject with a bare loop of as many multiply-adds, so that
// whatever else slows the core slows both.
func (s subject) againstArithmetic(dtype ir.DType, operations int) {
	tasks := max(operations/program.PeakWork, 1)
	loop := &program.Program{Kernels: []program.Kernel{{Name: program.PeakKernel(dtype), Tasks: tasks, Scratch: 4096}}}
	bare := must(s.open(loop).Bind(program.Instr{Op: ir.OpCall}))
	var own, limit watch
	for s.Loop() {
		own.time(s.run)
		limit.time(bare)
	}
	s.ReportMetric(float64(own.total.Nanoseconds())/float64(s.N), "ns/op")
	s.ReportMetric(float64(operations)/own.best.Seconds()/1e9, "GFLOP/s")
	share := 100 * float64(operations) / float64(tasks*program.PeakWork)
	s.ReportMetric(share*limit.best.Seconds()/own.best.Seconds(), "%peak-best")
	s.ReportMetric(share*limit.total.Seconds()/own.total.Seconds(), "%peak-mean")
}

// againstMemory sets the subject against a stream through main memory.
func (s subject) againstMemory(bytes int) {
	peak := must(s.library.Peak())
	var own watch
	for s.Loop() {
		own.time(s.run)
	}
	rate := float64(bytes) / own.best.Seconds()
	s.ReportMetric(rate/1e9, "GB/s")
	s.ReportMetric(100*rate/peak.Bytes, "%peak-best")
}

// watch times runs.
type watch struct{ best, total time.Duration }

func (w *watch) time(run runtime.Launch) {
	start := time.Now()
	must(0, run())
	took := time.Since(start)
	w.best, w.total = min(cmp.Or(w.best, took), took), w.total+took
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
