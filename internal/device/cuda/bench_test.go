//go:build cuda

package cuda_test

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// countPTX has each thread store its number in a byte.
const countPTX = `.version 7.0
.target sm_80
.address_size 64
.visible .entry count(.param .u64 out) {
	.reg .b32 %r<2>;
	.reg .b64 %rd<4>;
	ld.param.u64 %rd1, [out];
	mov.u32 %r1, %tid.x;
	cvt.u64.u32 %rd2, %r1;
	add.s64 %rd3, %rd1, %rd2;
	st.global.u8 [%rd3], %r1;
	ret;
}
`

var counts = []program.Span{{Offset: 256, Bytes: 4}}

func openBench(t *testing.T, threads int) cuda.Bench {
	b := must(cuda.NewBench(must(cuda.Cards())[0], []byte(countPTX), []program.Kernel{{Name: "count", Tasks: 1, Threads: threads}}, 1024))
	t.Cleanup(func() {
		if err := b.Close(); err != nil {
			t.Error(err)
		}
	})
	return b
}

func wantBytes(t *testing.T, b cuda.Bench, offset int, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	if err := b.Read(t.Context(), offset, got); err != nil || !bytes.Equal(got, want) {
		t.Errorf("read %v and the error %v, want %v", got, err, want)
	}
}

func needsStandIn(t *testing.T) {
	if os.Getenv("CUDASIM") == "" {
		t.Skip("only cudasim can be made to go wrong")
	}
}

func TestABenchOutlivesWhatTheDriverRefuses(t *testing.T) {
	b := openBench(t, 2048)
	wantError(t, b.Run(t.Context(), 0, counts), nil, `kernel "count"`, "CUDA_ERROR_INVALID_VALUE")
	_, err := b.Load([]byte("no PTX"), program.Kernel{Name: "count"})
	wantError(t, err, nil, "CUDA_ERROR_INVALID_PTX")

	kernel := must(b.Load([]byte(countPTX), program.Kernel{Name: "count", Tasks: 1, Threads: 4}))
	wantError(t, b.Run(t.Context(), kernel, []program.Span{{Offset: 1024, Bytes: 4}}), nil, "not inside the arena")
	launch := program.Instr{Op: ir.OpCall, Kernel: kernel, Buffers: counts}
	for _, cold := range []bool{false, true} {
		if times := must(b.Time(t.Context(), []program.Instr{launch, launch}, cold)); len(times) != 2 || times[0] <= 0 || times[1] <= 0 {
			t.Errorf("the times are %v", times)
		}
	}
	if err := b.Copy(program.Span{Offset: 261, Bytes: 4}, counts[0]); err != nil {
		t.Fatal(err)
	}
	wantBytes(t, b, 256, []byte{0, 1, 2, 3, 0, 0, 1, 2, 3, 0})
}

// A defect spoils its process, so each is met in a child. This process must go on unharmed.
func TestKernelsWithDefects(t *testing.T) {
	needsStandIn(t)
	defect := os.Getenv("CUDASIM_KERNEL")
	if defect == "" {
		for _, defect := range []string{"fault:count", "hang:c*", "wrong:*", "fault:another"} {
			child := exec.CommandContext(t.Context(), os.Args[0], "-test.run", t.Name())
			child.Env = append(os.Environ(), "CUDASIM_KERNEL="+defect)
			if said, err := child.CombinedOutput(); err != nil {
				t.Errorf("%s: %v\n%s", defect, err, said)
			}
		}
	}
	b := openBench(t, 4)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if defect == "hang:c*" {
		time.AfterFunc(100*time.Millisecond, cancel)
	}
	switch err := b.Run(ctx, 0, counts); defect {
	case "fault:count":
		wantError(t, err, cuda.ErrFault, `kernel "count"`, "CUDA_ERROR_ILLEGAL_ADDRESS (700)")
		_, err := cuda.NewBench(must(cuda.Cards())[0], nil, nil, 1)
		wantError(t, err, cuda.ErrFault, "700")
	case "hang:c*":
		wantError(t, err, context.Canceled, `kernel "count"`)
	case "wrong:*":
		wantBytes(t, b, 256, []byte{4, 5, 6, 7, 0})
	default:
		wantBytes(t, b, 256, []byte{0, 1, 2, 3, 0})
	}
}

func TestOneRankChecksNCCL(t *testing.T) {
	card := must(cuda.Cards())[0]
	t.Log(must(cuda.CheckNCCL(t.Context(), card)))
	needsStandIn(t)
	t.Setenv("CUDASIM_FAIL", "ncclRecv")
	_, err := cuda.CheckNCCL(t.Context(), card)
	wantError(t, err, nil, "with graphs", "ncclRecv")
}
