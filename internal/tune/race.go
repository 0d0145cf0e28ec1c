package tune

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"reflect"
	goruntime "runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Race is one kernel, compiled under several schedules. It is plain data, so it can be run where there is no LLVM.
type Race struct {
	Args, Results []ir.Type
	Grouped       int         // the rows or terms that the groups of its matmul share, if it has any
	Candidates    []Candidate // the first is the one to beat
}

// Candidate is the kernel under one schedule.
type Candidate struct {
	Kernel  program.Kernel
	Code    []byte  // PTX of its own, or a shared object that has every candidate
	Seconds float64 // of a launch, once the race has been run
	Failure string  // why it is out of the race, if it is
}

// Compile builds a race. Only the first schedule must compile.
func Compile(ctx context.Context, llvm *toolchain.LLVM, kernel *ir.Func, t target.Target, schedules []program.KernelSchedule) (*Race, error) {
	r := &Race{Candidates: make([]Candidate, len(schedules))}
	for _, v := range kernel.Args() {
		r.Args = append(r.Args, v.Type)
	}
	for _, v := range kernel.Results {
		r.Results = append(r.Results, v.Type)
	}
	for _, v := range kernel.Values {
		if v.Op == ir.OpMatMul && v.Grouped == ir.Rows {
			r.Grouped = v.Dim(0)
		} else if v.Op == ir.OpMatMul && v.Grouped == ir.Depth {
			r.Grouped = v.Args[0].Dim(-1)
		}
	}
	together := len(schedules) // a CPU's device runs one library
	if t.IsGPU() {
		together = 1 // the driver may refuse a candidate, and with it all of its module
	}
	var builds errgroup.Group
	builds.SetLimit(goruntime.GOMAXPROCS(0))
	for first := 0; first < len(schedules); first += together {
		m, named := &ir.Module{}, codegen.Schedules{}
		for i := first; i < first+together; i++ {
			name := fmt.Sprint("candidate_", i)
			m.Kernels, named[name] = append(m.Kernels, kernel.Clone(name)), schedules[i]
		}
		builds.Go(func() error {
			err := build(ctx, llvm, m, t, named, r.Candidates[first:])
			if err != nil && first > 0 {
				r.Candidates[first] = Candidate{Kernel: program.Kernel{Schedule: schedules[first]}, Failure: err.Error()}
				return context.Cause(ctx)
			}
			return err
		})
	}
	return r, builds.Wait()
}

// build fills in a candidate for each of m's kernels.
func build(ctx context.Context, llvm *toolchain.LLVM, m *ir.Module, t target.Target, schedules codegen.Schedules, into []Candidate) error {
	code, err := codegen.GenerateWith(m, t, schedules)
	if err != nil {
		return err
	}
	path, err := llvm.Build(ctx, t, code.Units)
	if err != nil {
		return err
	}
	built, err := os.ReadFile(path)
	for i, k := range code.Kernels {
		into[i] = Candidate{Kernel: k, Code: built}
	}
	return err
}

// Winner is the index of the fastest candidate, if that is clearly faster than the first, and otherwise 0.
func (r *Race) Winner() (winner int) {
	const minGain = 1.02 // less is noise
	for i, c := range r.Candidates {
		if c.Failure == "" && c.Seconds*minGain < r.Candidates[0].Seconds && c.Seconds < r.Candidates[winner].Seconds {
			winner = i
		}
	}
	return winner
}

// Changes lists the fields in which one schedule differs from another, as a manifest spells them.
func Changes(from, to program.KernelSchedule) string {
	var changes []string
	for field, value := range reflect.ValueOf(to).Fields() {
		if !value.Equal(reflect.ValueOf(from).FieldByIndex(field.Index)) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			changes = append(changes, fmt.Sprintf("%s=%v", name, value))
		}
	}
	return strings.Join(changes, " ")
}

// layOut gives each argument, and then each result, a span of an arena.
func (r *Race) layOut() (spans []program.Span, arenaBytes int) {
	for _, t := range slices.Concat(r.Args, r.Results) {
		spans = append(spans, program.Span{Offset: arenaBytes, Bytes: t.Bytes()})
		arenaBytes += (t.Bytes()/program.Alignment + 5) * program.Alignment // staggered, as a program's are
	}
	return spans, arenaBytes
}

// track is an open device, whose arena has a race's spans.
type track struct {
	runtime.Device
	spans []program.Span
	// launch runs a candidate, and gives its time. After an error the device may be of no more use.
	launch func(ctx context.Context, candidate int) (time.Duration, error)
	// typical is the time that stands for a candidate's laps.
	typical func(laps []time.Duration) time.Duration
}

// runToEnd runs a race again without each candidate that stops it, unless that is the first.
func (r *Race) runToEnd(run func() (finished bool, err error)) error {
	for r.Candidates[0].Failure == "" {
		if finished, err := run(); finished || err != nil {
			return err
		}
	}
	return nil
}

// run times the candidates that have not failed, on made-up operands. They take turns, so that whatever slows the machine
// slows them all. If a launch fails, so does its candidate, and the race stops unfinished.
func (r *Race) run(ctx context.Context, t track) (finished bool, err error) {
	const minTurns, minTime = 3, 300 * time.Millisecond
	results := t.spans[len(r.Args):]
	for i, arg := range r.Args {
		repeat(t, t.spans[i], r.pattern(arg))
	}
	laps := make([][]time.Duration, len(r.Candidates))
	var want uint32
	var begun time.Time
	for turn := 0; turn <= minTurns || time.Since(begun) < minTime; turn++ {
		for i := range r.Candidates {
			c := &r.Candidates[i]
			if c.Failure != "" {
				continue
			}
			if turn == 0 { // or a candidate that wrote nothing would seem right
				for _, span := range results {
					repeat(t, span, poison)
				}
			}
			lap, err := t.launch(ctx, i)
			switch {
			case ctx.Err() != nil:
				return false, context.Cause(ctx)
			case err != nil:
				c.Failure = err.Error()
				return false, nil
			case turn > 0:
				laps[i] = append(laps[i], lap)
				continue
			}
			got, err := checksum(ctx, t, results)
			if err != nil {
				return false, err
			}
			if begun = time.Now(); i == 0 {
				want = got
			} else if got != want {
				c.Failure = "it gives other bits"
			}
		}
	}
	for i := range r.Candidates {
		if len(laps[i]) > 0 {
			r.Candidates[i].Seconds = t.typical(laps[i]).Seconds()
		}
	}
	return true, nil
}

// pieceBytes is the most that moves to or from a device at once.
const pieceBytes = 1 << 20

// poison is a finite number in every type.
var poison = []byte{0x3c}

// pattern makes up the first elements of an operand. An integer on its own may be a matmul's limit, so it is large.
func (r *Race) pattern(t ir.Type) []byte {
	const distinct = 4099
	if t.DType.IsQuantized() { // any codes will do, and each scale is a bfloat16
		t = ir.TypeOf(ir.BF16, t.Bytes()/2)
	}
	x, numbers := ir.NewTensor(ir.TypeOf(t.DType, min(t.Size(), distinct))), rand.New(rand.NewPCG(1, uint64(t.Size())))
	for i := range x.Size() {
		switch {
		case x.DType.IsFloat():
			x.SetFloat(i, numbers.Float64()-0.5)
		case x.DType == ir.Bool:
			x.SetInt(i, 1)
		case x.Size() == 1:
			x.SetInt(i, 1<<30)
		case x.Size() < r.Grouped: // the ends of equal groups
			x.SetInt(i, int64((i+1)*r.Grouped/x.Size()))
		default:
			x.SetInt(i, int64(i))
		}
	}
	return x.Data
}

// repeat fills a span with copies of a pattern.
func repeat(d runtime.Device, span program.Span, pattern []byte) {
	piece := bytes.Repeat(pattern, min(span.Bytes, pieceBytes)/cmp.Or(len(pattern), 1)+1)
	for at := 0; at < span.Bytes; at += len(piece) {
		d.Write(span.Offset+at, piece[:min(len(piece), span.Bytes-at)])
	}
}

func checksum(ctx context.Context, d runtime.Device, spans []program.Span) (sum uint32, err error) {
	buffer := make([]byte, pieceBytes)
	for _, span := range spans {
		for at := 0; at < span.Bytes && err == nil; at += pieceBytes {
			piece := buffer[:min(pieceBytes, span.Bytes-at)]
			err = d.Read(ctx, span.Offset+at, piece)
			sum = crc32.Update(sum, crc32.IEEETable, piece)
		}
	}
	return sum, err
}
