//go:build cuda

package cuda_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// perceptron compiles a model that is quick to run, with a micro-batch of some size.
func perceptron(t *testing.T, samples int, job dscc.Job, settings string) *dscc.Program {
	job.Device, job.Loss, job.Set = dscc.CUDA, passes.MSE, strings.Fields(settings)
	p := must(dscc.Compile(must(nn.MLP(nn.MLPConfig{Batch: samples, Sizes: []int{8, 8, 8}})), job))
	t.Cleanup(func() { p.Close() })
	return p
}

func step(ctx context.Context, e *runtime.Engine) error {
	x := ir.NewTensor(ir.TypeOf(ir.F32, e.Settings().MicroBatch, 8))
	_, err := e.TrainBatch(ctx, func(int) runtime.Batch { return runtime.Tensors{"x": x, "labels": x} })
	return err
}

func wantError(t *testing.T, err, kind error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("want an error (%v) that says %q, got %v", kind, phrase, err)
		}
	}
}

// Under cudasim this also shows that nothing is left allocated, and that no rank hangs.
func TestEveryFailedCallEndsTheRun(t *testing.T) {
	needsStandIn(t)
	p := perceptron(t, 2, dscc.Job{Ranks: 2}, zero3+optimizer)
	for function := range strings.FieldsSeq(`cuDeviceGetCount cuDeviceGet cuDeviceGetAttribute cuDevicePrimaryCtxRetain
		cuMemAlloc cuMemHostAlloc cuMemHostRegister cuMemsetD8Async cuMemcpyHtoDAsync cuMemcpyDtoHAsync
		cuModuleLoadDataEx cuModuleGetFunction cuFuncSetAttribute cuLaunchKernel
		cuStreamCreateWithPriority cuStreamQuery cuStreamWaitEvent cuEventCreate cuEventRecord cuEventQuery
		cuStreamBeginCapture cuGraphInstantiateWithFlags cuGraphUpload cuGraphLaunch
		ncclGetUniqueId ncclCommInitRankConfig ncclCommCount ncclGroupStart ncclAllReduce ncclReduceScatter ncclAllGather ncclCommGetAsyncError`) {
		t.Run(function, func(t *testing.T) {
			t.Setenv("CUDASIM_FAIL", function)
			phrase := "CUDA: "
			if function == "ncclCommGetAsyncError" { // it tells of the call that was in progress
				phrase = "ncclCommInitRankConfig"
			} else if strings.HasPrefix(function, "nccl") {
				phrase = function
			}
			wantError(t, p.Run(t.Context(), dscc.RunOptions{}, step), nil, phrase)
		})
	}
}

func TestARankInNCCLIsFreed(t *testing.T) {
	errFull := errors.New("disk full")
	// Rank 0 queues a step that can never end, for rank 1 does something else.
	beside := func(p *dscc.Program, other func(context.Context) error) (waiting, overall error) {
		opened := make(chan struct{}) // or else rank 1's failure might end the opening of rank 0's engine
		overall = p.Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
			if e.Rank() == 1 {
				<-opened
				return other(ctx)
			}
			close(opened)
			waiting = step(context.WithoutCancel(ctx), e)
			return waiting
		})
		return waiting, overall
	}
	for name, settings := range map[string]string{"one communicator": "", "several": "pipeline.stages=2"} {
		t.Run("by a rank that fails, with "+name, func(t *testing.T) {
			t.Setenv("CUDASIM_FAIL", "ncclCommFinalize") // which may wait for rank 0; cudasim reports what that leaves unfreed
			waiting, overall := beside(perceptron(t, 2, dscc.Job{Ranks: 2}, settings), func(context.Context) error { return errFull })
			wantError(t, waiting, collective.ErrAborted, "rank 1", "disk full")
			wantError(t, overall, errFull, "disk full")
		})
	}
	t.Run("by the timeout", func(t *testing.T) {
		_, overall := beside(perceptron(t, 2, dscc.Job{Ranks: 2}, "dscc.collective_timeout=3"), func(ctx context.Context) error {
			<-ctx.Done()
			return nil
		})
		wantError(t, overall, runtime.ErrStuck, "collective_timeout", "rank 0 is in step 1")
	})
}

func TestTooLittleMemoryIsReportedBeforeStepOne(t *testing.T) {
	p := perceptron(t, 1<<20, dscc.Job{}, "")
	if must(p.Plan()).PeakBytes < must(cuda.Cards())[0].Bytes {
		t.Skip("the GPU has room")
	}
	err := p.Run(t.Context(), dscc.RunOptions{}, func(context.Context, *runtime.Engine) error { panic("an engine was opened") })
	wantError(t, err, cuda.ErrNoMemory, "GPU 0", "is free", "activations and temporaries", "smaller micro-batch")
	wantError(t, err, dscc.ErrBadInput, "")
}

func TestImpossiblePlacesAreRefused(t *testing.T) {
	p := perceptron(t, 2, dscc.Job{Ranks: 2}, "")
	wantError(t, p.Run(t.Context(), dscc.RunOptions{GPUs: []int{99}}, step), dscc.ErrBadInput, "name each once")
	wantError(t, p.Run(t.Context(), dscc.RunOptions{GPUs: []int{0}, Backend: dscc.NCCL}, step), dscc.ErrBadInput, "a GPU for each", "RunOptions.Backend local")
	if must(cuda.Cards())[0].Capability != 90 {
		wantError(t, perceptron(t, 2, dscc.Job{Target: "sm_90a"}, "").Run(t.Context(), dscc.RunOptions{}, step), dscc.ErrBadInput, "cannot run code for sm_90a")
	}
}
