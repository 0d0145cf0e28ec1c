package driver

import (
	"context"
	"errors"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func load(t *testing.T, path string, job Job) *Program {
	t.Helper()
	if _, err := toolchain.Find(target.Host()); err != nil {
		t.Fatalf("run make test, which installs LLVM: %v", err)
	}
	p, err := Load(path, job)
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return p
}

func loadMLP(t *testing.T, job Job, set ...string) *Program {
	t.Helper()
	job.Config, job.Set, job.Ranks, job.Loss = "../../testdata/cases/mlp-ddp/config.json", set, 2, passes.CrossEntropy
	return load(t, "../../testdata/models/mlp.onnx", job)
}

func openData(t *testing.T, name string) *data.Source {
	source, err := data.Open("../../testdata/data/" + name + ".safetensors")
	check(t, err)
	t.Cleanup(func() { check(t, source.Close()) })
	return source
}

// recorder notes the size of each collective that passes through it.
type recorder struct {
	collective.Group
	sizes []int
}

func (r *recorder) Start(call *collective.Call) (collective.Handle, error) {
	r.sizes = append(r.sizes, len(slices.Concat(call.In...)))
	return r.Group.Start(call)
}

func (r *recorder) take() (sizes []int) {
	sizes, r.sizes = r.sizes, nil
	return sizes
}

func TestOnlyTheLastMicroBatchReducesGradients(t *testing.T) {
	// The gradients of the three layers, weight and bias together, in the order backward finishes them.
	const last, middle, first = 4 * (100 + 1) * 10, 4 * (128 + 1) * 100, 4 * (64 + 1) * 128
	var previous Weights
	for capBytes, want := range map[int][]int{
		1 << 20:       {last + middle + first},
		last + middle: {last + middle, first},
		1:             {4 * 10, 4 * 100, 4 * 128, 4 * 1000, 4 * 64 * 128, 4 * 128 * 100},
	} {
		megabytes := strconv.FormatFloat(float64(capBytes)/(1<<20), 'g', -1, 64)
		p := loadMLP(t, Job{}, "gradient_accumulation_steps=4", "dscc.bucket_cap_mb="+megabytes)
		plan, err := p.Plan()
		check(t, err)
		set, err := openData(t, "digits").Bind(p.Inputs())
		check(t, err)
		var weights Weights
		check(t, runtime.RunRanks(t.Context(), local.New(2, local.Options{}), func(ctx context.Context, g collective.Group) error {
			group := &recorder{Group: g}
			engine, err := p.OpenEngine(ctx, group, RunOptions{})
			if err != nil {
				return err
			}
			defer engine.Close()
			group.take() // loading broadcasts the weights
			loader, err := set.Loader(p.Settings(), g.Rank(), data.Order{})
			for i := 0; i < 8 && err == nil; i++ {
				_, forwardErr := engine.Forward(ctx, loader)
				inForward, backwardErr := group.take(), engine.Backward(ctx)
				inBackward := group.take()
				result, stepErr := engine.Step(ctx)
				err = errors.Join(forwardErr, backwardErr, stepErr)

				got, expected := [][]int{inForward, slices.Sorted(slices.Values(inBackward)), group.take()}, make([][]int, 3)
				var traffic runtime.Traffic
				if i%4 == 3 { // the update sums the loss and the count of labels
					expected, traffic = [][]int{nil, slices.Sorted(slices.Values(want)), {8}}, plan.Collectives
				}
				if diff := cmp.Diff(expected, got) + cmp.Diff(traffic, result.Traffic); diff != "" {
					t.Errorf("cap %d, micro-batch %d: in Forward, Backward and Step:\n%s", capBytes, i, diff)
				}
			}
			if err == nil && g.Rank() == 1 {
				weights, err = engine.Weights(ctx)
			}
			return err
		}))
		planned := runtime.Count{Calls: len(want) + 1, Bytes: last + middle + first + 8}
		if plan.Collectives[program.AllReduce] != planned || len(plan.Buckets) != len(want) {
			t.Errorf("cap %d: the plan has %v in the buckets %v; want %v", capBytes, plan.Collectives, plan.Buckets, planned)
		}
		if previous != nil && !cmp.Equal(previous, weights) {
			t.Errorf("cap %d: the buckets change the bits", capBytes)
		}
		previous = weights
	}
}

func TestStepAllocatesNothing(t *testing.T) {
	info, _ := debug.ReadBuildInfo()
	if slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes sync.Pool drop what it holds")
	}
	const warm, measured = 3, 10
	source := openData(t, "opticks")
	p := load(t, "../../testdata/models/gpt2.onnx", Job{
		Config: "../../testdata/cases/gpt2-ddp/config.json", Ranks: 2, Loss: passes.CausalLM, InputShapes: source.Shapes(),
	})
	// Steps take turns with this goroutine, so the count covers both ranks, their threads and the data.
	turn, done := make(chan struct{}), make(chan error, 1)
	go func() {
		_, err := p.Train(t.Context(), source, TrainOptions{
			RunOptions: RunOptions{Threads: 2}, Steps: warm + 1 + measured + 2,
			OnStep: func(Step) error { turn <- struct{}{}; return nil },
		})
		close(turn)
		done <- err
	}()
	for range warm {
		<-turn
	}
	allocs := testing.AllocsPerRun(measured, func() { <-turn })
	<-turn
	<-turn // so no rank was already collecting the weights
	if check(t, <-done); allocs != 0 {
		t.Errorf("a step allocates %v times", allocs)
	}
}

func TestMemoryLimitIsExact(t *testing.T) {
	plan, err := loadMLP(t, Job{}).Plan()
	check(t, err)
	p := loadMLP(t, Job{MemoryLimit: plan.PeakBytes})
	if threads, err := p.threads(RunOptions{Threads: 8}); err != nil || cpu.Footprint(p.layout, threads) != plan.PeakBytes {
		t.Errorf("%d threads do not fit the plan: %v", threads, err)
	}
	p.job.MemoryLimit--
	if _, err := Load(p.source, p.job); !errors.Is(err, ErrBadInput) {
		t.Errorf("a limit one byte short gave %v", err)
	}
}

func TestFolderIsCheckedBeyondItsChecksums(t *testing.T) {
	source := openData(t, "digits")
	for phrase, change := range map[string]func(*program.Program){
		"needs warp-drive, which this CPU lacks": func(p *program.Program) { p.Target.Features = []string{"warp-drive"} },
		"the code is for riscv64":                func(p *program.Program) { p.Target.Arch = "riscv64" },
		"not inside the arena":                   func(p *program.Program) { p.ArenaBytes /= 2 },
	} {
		dir := filepath.Join(t.TempDir(), "mlp")
		check(t, loadMLP(t, Job{}).WriteFolder(t.Context(), dir, func() error { return nil }))
		m, err := readManifest(dir)
		check(t, err)
		change(&m.Program)
		check(t, m.write(dir))
		p, err := Load(dir, Job{})
		if err == nil {
			_, err = p.Train(t.Context(), source, TrainOptions{})
		}
		if !errors.Is(err, ErrBadInput) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v; want bad input that says %q", err, phrase)
		}
	}
}
