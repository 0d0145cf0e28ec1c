package cpu

import (
	"os"
	"runtime"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
)

// Each kernel appends a decimal digit to every element, so an element lists the launches that
// reached it, in order.
const digitKernels = `dscc 1
kernel @append_digit map[2500] {
  %x = arg : i64[2500]
  %digit = arg : i64[]
  %ten = const : i64[] = 10
  %shifted = mul %x, %ten
  %y = add %shifted, %digit
  yield %y
}
kernel @append_zero map[2500] {
  %x = arg : i64[2500]
  %ten = const : i64[] = 10
  %y = mul %x, %ten
  yield %y
}`

func TestChainedLaunchesRunWholeAndInOrder(t *testing.T) {
	code := must(codegen.Generate(must(ir.Parse(digitKernels))(t), target.Host()))(t)
	path := must(must(toolchain.Find(target.Host()))(t).Build(t.Context(), target.Host(), code.Units))(t)
	library := must(Load(must(os.ReadFile(path))(t)))(t)
	defer library.Close()

	const small, zero, shared, empty = 0, 1, 2, 3
	kernels := append(code.Kernels, code.Kernels[small], code.Kernels[small])
	kernels[shared].Work, kernels[empty].Tasks = 1<<40, 0
	if kernels[small].Tasks < 2 {
		t.Fatal("a kernel of one task cannot show that a chain runs them all")
	}
	const elements = 2500
	number := program.Span{Bytes: 8 * elements}
	var instrs []program.Instr
	for i, kernel := range []int{small, zero, small, shared, small, empty, small, small, shared} {
		digit := program.Span{Offset: number.Bytes + 8*i, Bytes: 8}
		instrs = append(instrs, program.Instr{Op: ir.OpCall, Kernel: kernel, Buffers: []program.Span{number, digit, number}})
		if kernel == zero {
			instrs[i].Buffers = []program.Span{number, number}
		}
	}
	digits := ir.TensorOf(ir.TypeOf(ir.I64, 9), 1, 2, 3, 4, 5, 6, 7, 8, 9)

	p := &program.Program{ArenaBytes: number.Bytes + digits.Bytes(), Kernels: kernels}
	for _, threads := range []int{1, 3} {
		for _, together := range []int{1, 2, len(instrs)} {
			d := must(New(library, p, Options{Threads: threads}))(t)
			copy(d.Arena()[number.Bytes:], digits.Data)
			var launches []func() error
			for group := range slices.Chunk(instrs, together) {
				launches = append(launches, must(d.Bind(group...))(t))
			}
			runtime.GC() // a chain holds its parts' addresses as integers
			for _, launch := range slices.Repeat(launches, 2) {
				if err := launch(); err != nil {
					t.Fatal(err)
				}
			}
			got := ir.Tensor{Type: ir.TypeOf(ir.I64, elements), Data: d.Arena()}
			for i := range elements {
				if got.Int(i) != 10345789_10345789 {
					t.Fatalf("%d threads, bound %d at a time: element %d is %d", threads, together, i, got.Int(i))
				}
			}
			if err := d.Close(); err != nil {
				t.Error(err)
			}
		}
	}

	// The results would be the same if nothing were chained.
	var launches []*launch
	for _, threads := range []int{1, 1, 1, 3, 1, 0, 1, 1, 3, 3} {
		launches = append(launches, &launch{threads: threads})
	}
	var lengths []int
	for _, l := range must((&device{library: library}).chain(launches))(t) {
		lengths = append(lengths, max(len(l.parts), 1))
	}
	if want := []int{3, 1, 1, 1, 2, 1, 1}; !slices.Equal(lengths, want) {
		t.Errorf("the calls hold %v launches, want %v", lengths, want)
	}
}
