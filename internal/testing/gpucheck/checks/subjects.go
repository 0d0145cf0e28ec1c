package main

import (
	"context"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	goruntime "runtime"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// subject is a model and its job. Its weights follow from a seed, so the archive need not hold them.
type subject struct {
	name       string
	model      model
	loss       passes.Loss // without one, it is only evaluated
	settings   string      // dotted keys
	integers   bool        // its weights are small ones, whose sums are exact in any order
	withoutTMA bool

	must *property // if not nil, what it is there to show. At full size, packing fails without it
}

// property is something that one of a program's kernels has.
type property struct {
	name string
	has  func(t string, f *ir.Func, k program.Kernel) bool
}

var (
	tma = &property{"tensor maps", func(t string, _ *ir.Func, k program.Kernel) bool { return t != "sm_90a" || len(k.TensorMaps) > 0 }}

	tmaIn8Bits = &property{"tensor maps of 8-bit floats", func(t string, _ *ir.Func, k program.Kernel) bool {
		return t != "sm_90a" || slices.ContainsFunc(k.TensorMaps, func(m program.TensorMap) bool { return m.ElementBytes == 1 })
	}}

	groups = &property{"a grouped matmul", func(_ string, f *ir.Func, _ program.Kernel) bool {
		return slices.ContainsFunc(f.Values, func(v *ir.Value) bool { return v.Grouped != "" })
	}}

	wideIndex = &property{"a result of over 2³¹ elements", func(_ string, f *ir.Func, _ program.Kernel) bool {
		return slices.ContainsFunc(f.Results, func(v *ir.Value) bool { return v.Size() > 1<<31 })
	}}
)

// cpuTarget is one that every host of a GPU runs.
func cpuTarget() string {
	if goruntime.GOARCH == "arm64" {
		return "neon"
	}
	return "avx2"
}

// compile leaves the weights out. Adam's epsilon is so large that it does not magnify the rounding of tiny
// gradients, and its rate so large that the rounding of the weights does not hide the update.
func (b subject) compile(target string) (*driver.Program, error) {
	m, err := b.model()
	if err != nil {
		return nil, err
	}
	for _, g := range m.WithRole(ir.Param) {
		g.Init = nil
	}
	p, err := driver.Compile(m, driver.Job{Target: target, Loss: b.loss, Inference: b.loss == "",
		Set: strings.Fields("optimizer.type=AdamW optimizer.params.lr=1 optimizer.params.eps=1 gradient_clipping=1 " + b.settings)})
	if err != nil || !b.withoutTMA {
		return p, err
	}
	schedules := codegen.Schedules{}
	for i, k := range p.Layout().Kernels {
		if !k.Schedule.Persistent {
			continue
		}
		narrower := k.Schedule // for a chain that has no registers to spare for addresses
		narrower.Persistent, narrower.PingPong, narrower.TileColumns = false, false, narrower.TileColumns/2
		near := append(codegen.Neighbours(p.Final().Kernels[i], p.Target(), k.Schedule), narrower)
		schedules[k.Name] = near[slices.IndexFunc(near, func(s program.KernelSchedule) bool { return !s.Persistent })]
	}
	return p, p.Reschedule(schedules)
}

// compiled is the part of the archive that has a subject's folder for a target.
func (s *suite) compiled(b subject, target string) part {
	return folderPart(target, b.name, func() (*driver.Program, error) {
		p, err := b.compile(target)
		if err != nil || s.tiny || !p.Target().IsGPU() {
			return p, err
		}
		has := func(want *property) bool {
			for i, k := range p.Layout().Kernels {
				if want.has(target, p.Final().Kernels[i], k) {
					return true
				}
			}
			return false
		}
		if b.must != nil && !has(b.must) {
			return nil, fmt.Errorf("no kernel has %s", b.must.name)
		} else if b.withoutTMA && has(tma) {
			return nil, fmt.Errorf("a kernel still has %s", tma.name)
		}
		return p, nil
	})
}

// load opens a compiled folder. For a GPU it has the driver compile the code now, outside any turn.
func (s *suite) load(name, target string) (*driver.Program, error) {
	dir := filepath.Join(s.dir, target, name)
	p, err := driver.Load(dir, driver.Job{})
	if err != nil {
		return nil, err
	}
	if s.closers = append(s.closers, p.Close); !p.Target().IsGPU() {
		return p, nil
	}
	ptx, err := s.code(name)
	if err != nil {
		return nil, err
	}
	protocol.Doing.Send("the driver's compiling")
	bench, err := cuda.NewBench(s.cards[0], ptx, p.Layout().Kernels, 0)
	if err != nil {
		return nil, err
	}
	s.closers = append(s.closers, bench.Close) // it keeps the context, which is slow to make
	return p, nil
}

func (s *suite) code(name string) ([]byte, error) {
	return os.ReadFile(filepath.Join(s.dir, s.target, name, "kernels.ptx"))
}

// seeded is [suite.load] for a subject, which it gives its weights. They are exact in bfloat16, as a frozen one may be stored.
func (s *suite) seeded(b subject, target string) (*driver.Program, error) {
	p, err := s.load(b.name, target)
	if err != nil {
		return nil, err
	}
	weights := driver.Weights{}
	for _, g := range p.WeightGlobals() {
		if g.Role == ir.Buffer {
			if weights[g.Name], err = ir.ReadAll(g.Init); err != nil {
				return nil, err
			}
			continue
		}
		w, numbers := ir.NewTensor(ir.TypeOf(ir.BF16, g.WholeType().Shape...)), numbersFor(g.Name)
		mean, deviation := 0.0, 0.1
		switch {
		case strings.Contains(g.Name, "lora_B"): // an adapter's update is small beside its weight
			deviation = 0.02
		case w.Rank() == 4: // a convolution's
			deviation = 1 / math.Sqrt(float64(w.Size()/w.Shape[0]))
		case w.Rank() > 1:
			deviation = 1 / math.Sqrt(float64(w.Shape[w.Rank()-1]))
		case !strings.HasSuffix(g.Name, "bias"): // a norm's
			mean = 1
		}
		for i := range w.Size() {
			if b.integers {
				w.SetFloat(i, float64(numbers.IntN(5)-2))
			} else {
				w.SetFloat(i, mean+deviation*numbers.NormFloat64())
			}
		}
		weights[g.Name] = w
	}
	return p, p.SetWeights(weights)
}

// pair is a seeded subject for the GPU and for the CPU.
func (s *suite) pair(b subject) (onGPU, onCPU *driver.Program, err error) {
	if onGPU, err = s.seeded(b, s.target); err == nil {
		onCPU, err = s.seeded(b, cpuTarget())
	}
	return onGPU, onCPU, err
}

func numbersFor(name string) *rand.Rand {
	return rand.New(rand.NewPCG(1, uint64(crc32.ChecksumIEEE([]byte(name)))))
}

// noise is a micro-batch, and always the same one. Its positions are those of packed samples of many lengths.
func noise(inputs []program.Tensor) runtime.Tensors {
	batch := runtime.Tensors{}
	for _, in := range inputs {
		t, numbers := ir.NewTensor(in.Type), numbersFor(in.Name)
		for i := range t.Size() {
			switch {
			case in.Name == positionIDs:
				if length := t.Shape[1]; i%length > 0 && numbers.IntN(length) >= 5 {
					t.SetInt(i, t.Int(i-1)+1)
				}
			case in.Limit > 0:
				t.SetInt(i, numbers.Int64N(int64(in.Limit)))
			default:
				t.SetFloat(i, numbers.NormFloat64())
			}
		}
		batch[in.Name] = t
	}
	return batch
}

// turnFor is the turn that a program needs to be run in. A large one has the GPU's memory to itself, but for the peer's.
func (s *suite) turnFor(p *driver.Program) protocol.Verb {
	if p.Layout().ArenaBytes > s.cards[0].Bytes/32 {
		return protocol.Reserve
	}
	return protocol.Share
}

// runEngine opens an engine on the weights that p was given, and leaves them as they are.
func (s *suite) runEngine(ctx context.Context, p *driver.Program, use func(context.Context, *runtime.Engine) error) error {
	protocol.Loading.Send("opening the engine for %v", p.Target())
	return p.RunAlone(ctx, s.options, use)
}

// distance is the norm of the difference of two tensors. A nil b is zeros.
func distance(a, b *ir.Tensor) float64 {
	squares := 0.0
	for i := range a.Size() {
		d := a.Float(i)
		if b != nil {
			d -= b.Float(i)
		}
		squares += d * d
	}
	return math.Sqrt(squares)
}
