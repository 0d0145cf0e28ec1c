package driver

import (
	"errors"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

const (
	offloadOptimizer = " zero_optimization.offload_optimizer.device=cpu"
	offloadWeights   = " zero_optimization.offload_param.device=cpu"
	shardAll         = " zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=0"
)

// compileStack compiles layers of equal size, whose weights dwarf their activations.
func compileStack(layers int, job Job, settings string) (*Program, error) {
	m, err := nn.Build(1, func(b *nn.Builder) {
		x := b.Input("x", ir.F32, 1, 128)
		for i := range layers {
			x = b.Linear(strings.Repeat("l", i+1), x, 128, nn.NoBias())
		}
		b.Output("y", x)
	})
	if err != nil {
		return nil, err
	}
	job.Loss, job.Set = passes.MSE, strings.Fields(settings)
	return Compile(m, job)
}

func TestOffloadFreesTheGPU(t *testing.T) {
	const layers, parameters = 32, 32 * 128 * 128
	for _, c := range []struct {
		settings    string
		ranks       int
		gpu, onHost float64 // bytes for each parameter
	}{
		{"zero_optimization.stage=1", 1, 18, 0},
		{"zero_optimization.stage=1" + offloadOptimizer, 1, 6, 12},
		{"zero_optimization.stage=2" + offloadOptimizer, 1, 2, 16},
		{shardAll + offloadWeights, 1, 16, 2},
		{shardAll + offloadOptimizer + offloadWeights, 1, 0, 18},
		{"zero_optimization.reduce_bucket_size=20000" + shardAll + offloadOptimizer + offloadWeights, 2, 0, 9},
	} {
		p, err := compileStack(layers, Job{Target: "sm_80", Ranks: c.ranks}, "bf16.enabled=true "+c.settings)
		if err != nil {
			t.Fatal(err)
		}
		// Beside the state, each side holds a few layers in flight.
		gpu, onHost := float64(p.layout.ArenaBytes)/parameters, float64(p.layout.HostBytes)/parameters
		if gpu < c.gpu || gpu > c.gpu+1.5 || onHost < c.onHost || onHost > c.onHost+1 {
			t.Errorf("%s: a parameter takes %.1f bytes on the GPU and %.1f on the host, want %v and %v", c.settings, gpu, onHost, c.gpu, c.onHost)
		}
	}
}

func TestABufferInTheWrongArenaIsRefused(t *testing.T) {
	p, err := compileStack(2, Job{Target: "sm_80", Ranks: 2}, shardAll+offloadOptimizer+offloadWeights)
	if err != nil {
		t.Fatal(err)
	}
	for _, r := range p.layout.Routines {
		for _, in := range r.Instrs {
			for i, span := range in.Buffers {
				if in.Buffers[i].Offset = program.HostBase; span.OnHost() {
					in.Buffers[i].Offset = 0
				}
				if err := runtime.Validate(p.layout, p.final); err == nil {
					t.Errorf("buffer %d of a %s in %s has changed sides unnoticed", i, in.Op, r.Name)
				}
				in.Buffers[i] = span
			}
		}
	}
}

func TestTheDeviceMustSuitTheTarget(t *testing.T) {
	for want, job := range map[string]Job{
		"Job.Device cpu cannot run":  {Device: CPU, Target: "sm_80"},
		"Job.Device cuda cannot run": {Device: CUDA, Target: "avx2"},
		`no device "tpu"`:            {Device: "tpu"},
	} {
		if _, err := compileStack(1, job, ""); !errors.Is(err, ErrBadInput) || !strings.Contains(err.Error(), want) {
			t.Errorf("want a refusal that says %q, got %v", want, err)
		}
	}
}
