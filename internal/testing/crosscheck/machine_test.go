package crosscheck

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/testing/ptxsim"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
)

func TestMain(m *testing.M) {
	cache, err := os.MkdirTemp("", "crosscheck")
	if err != nil {
		panic(err)
	}
	defaults := []error{os.Setenv("DSCC_CACHE", cache),
		flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "3"), flag.Set("rapid.nofailfile", "true")}
	for _, err := range defaults {
		if err != nil {
			panic(err)
		}
	}
	debug.SetGCPercent(400)
	m.Run()
	_ = os.RemoveAll(cache)
}

var thorough = flag.Bool("thorough", false, "try every pair of type and layout, and not only each of them, and add random attentions")

// tester is what *testing.T and *rapid.T share.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
}

func check(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

var targetNames = []string{"sse4", "avx2", "avx512bf16", amxTarget(), "neon", "sm_80", "sm_89", "sm_90a"}

func amxTarget() string {
	if target.AMX.RunsOn(target.Host()) == nil {
		return "amx"
	}
	return "amx-lowered"
}

// eachTarget runs a test for every family of loops that codegen has.
func eachTarget(t *testing.T, test func(t *testing.T, to target.Target)) {
	eachOf(t, targetNames, test)
}

func eachCPU(t *testing.T, test func(t *testing.T, to target.Target)) {
	eachOf(t, slices.DeleteFunc(slices.Clone(targetNames), func(name string) bool { return strings.HasPrefix(name, "sm_") }), test)
}

// eachWideTarget is for tests without 8-bit floats, which are all that sm_89 treats otherwise than sm_80.
func eachWideTarget(t *testing.T, test func(t *testing.T, to target.Target)) {
	eachOf(t, slices.DeleteFunc(slices.Clone(targetNames), func(name string) bool { return name == "sm_89" }), test)
}

func eachOf(t *testing.T, names []string, test func(t *testing.T, to target.Target)) {
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			to, err := target.Parse(name)
			check(t, err)
			test(t, to)
		})
	}
}

// machine runs a program for any target on this host, with every access checked.
type machine struct {
	t       tester
	program *program.Program
	arena   []byte
	launch  func(k program.Kernel, buffers [][]byte)

	path, ptx string // a GPU's code
}

// withArena returns a machine that has a module's initial state, and no code yet.
func withArena(t tester, m *ir.Module, p *program.Program) *machine {
	// Nothing may depend on what a temporary held before.
	x := &machine{t: t, program: p, arena: bytes.Repeat([]byte{0xff}, p.ArenaBytes)}
	for _, g := range m.Globals {
		if g.Init != nil {
			copy(x.tensor(g.Role, g.Name).Data, g.Literal().Convert(g.DType).Data)
		} else if g.Role != ir.Activation {
			clear(x.tensor(g.Role, g.Name).Data)
		}
	}
	return x
}

// newInterpreter evaluates each kernel's IR, and so needs no LLVM.
func newInterpreter(t tester, m *ir.Module, p *program.Program) *machine {
	x, kernels := withArena(t, m, p), map[string]*ir.Func{}
	p.Kernels = nil
	for _, kernel := range m.Kernels {
		p.Kernels, kernels[kernel.Name] = append(p.Kernels, program.Kernel{Name: kernel.Name}), kernel
	}
	x.launch = func(k program.Kernel, buffers [][]byte) {
		var args []*ir.Tensor
		for i, arg := range kernels[k.Name].Args() {
			args = append(args, &ir.Tensor{Type: arg.Type, Data: bytes.Clone(buffers[i])}) // a result may lie over it
		}
		for i, result := range interp.Call(kernels[k.Name], args) {
			copy(buffers[len(args)+i], result.Data)
		}
	}
	return x
}

func newMachine(t tester, m *ir.Module, p *program.Program, to target.Target) *machine {
	return newScheduledMachine(t, m, p, to, nil)
}

func newScheduledMachine(t tester, m *ir.Module, p *program.Program, to target.Target, schedules codegen.Schedules) *machine {
	code, err := codegen.GenerateWith(m, to, schedules)
	check(t, err)
	p.Kernels = code.Kernels
	x := withArena(t, m, p)
	if to.IsGPU() {
		x.loadPTX(build(t, to, code.Units))
	} else {
		x.loadLibrary(buildForHost(t, to, code.Units))
	}
	return x
}

func build(t tester, to target.Target, units []string) string {
	llvm, err := toolchain.Find(to)
	check(t, err)
	path, err := llvm.Build(context.Background(), to, units)
	check(t, err)
	return path
}

// dotBF16 is the instruction's definition in Intel's manual, but for its handling of subnormals.
const dotBF16 = `define internal <16 x float> @dot_bf16(<16 x float> %c, <16 x i32> %a, <16 x i32> %b) {
  %one = insertelement <16 x i32> undef, i32 16, i32 0
  %by = shufflevector <16 x i32> %one, <16 x i32> undef, <16 x i32> zeroinitializer
  %sum1 = call <16 x float> @add_high(<16 x float> %c, <16 x i32> %a, <16 x i32> %b, <16 x i32> %by)
  %a0 = shl <16 x i32> %a, %by
  %b0 = shl <16 x i32> %b, %by
  %sum0 = call <16 x float> @add_high(<16 x float> %sum1, <16 x i32> %a0, <16 x i32> %b0, <16 x i32> %by)
  ret <16 x float> %sum0
}
define internal <16 x float> @add_high(<16 x float> %c, <16 x i32> %a, <16 x i32> %b, <16 x i32> %by) {
  %a1 = lshr <16 x i32> %a, %by
  %a2 = shl <16 x i32> %a1, %by
  %x = bitcast <16 x i32> %a2 to <16 x float>
  %b1 = lshr <16 x i32> %b, %by
  %b2 = shl <16 x i32> %b1, %by
  %y = bitcast <16 x i32> %b2 to <16 x float>
  %product = fmul <16 x float> %x, %y
  %sum = fadd <16 x float> %c, %product
  ret <16 x float> %sum
}`

// roundBF16 is vcvtne2ps2bf16 for numbers that are normal or zero.
const roundBF16 = `define internal <32 x i16> @round_bf16(<16 x float> %high, <16 x float> %low) {
  %both = shufflevector <16 x float> %low, <16 x float> %high, <32 x i32> <ORDER>
  %bits = bitcast <32 x float> %both to <32 x i32>
  %top = lshr <32 x i32> %bits, <16S>
  %odd = and <32 x i32> %top, <1S>
  %nudged = add <32 x i32> %bits, %odd
  %sum = add <32 x i32> %nudged, <32767S>
  %rounded = lshr <32 x i32> %sum, <16S>
  %halves = trunc <32 x i32> %rounded to <32 x i16>
  ret <32 x i16> %halves
}`

func spellVectors(text string) string {
	order := make([]string, 32)
	for i := range order {
		order[i] = fmt.Sprint("i32 ", i)
	}
	text = strings.Replace(text, "ORDER", strings.Join(order, ", "), 1)
	return regexp.MustCompile(`\d+S`).ReplaceAllStringFunc(text, func(n string) string {
		return strings.Join(slices.Repeat([]string{"i32 " + n[:len(n)-1]}, 32), ", ")
	})
}

// standIns replace the intrinsics that a host may lack.
var standIns = []struct{ intrinsic, name, definition string }{
	{"@llvm.x86.avx512bf16.dpbf16ps.512", "@dot_bf16", dotBF16},
	{"@llvm.x86.avx512bf16.cvtne2ps2bf16.512", "@round_bf16", spellVectors(roundBF16)},
}

// buildForHost compiles a CPU target's LLVM IR for this machine, whose LLVM splits the vectors it lacks.
func buildForHost(t tester, to target.Target, units []string) string {
	host := target.Host()
	if to.RunsOn(host) == nil {
		return build(t, to, units)
	}
	for i, unit := range units {
		unit = strings.Replace(unit, to.Arch+"-unknown", host.Arch+"-unknown", 1)
		for _, s := range standIns {
			unit = regexp.MustCompile(`(?m)^declare .*`+s.name+`.*$`).ReplaceAllLiteralString(strings.ReplaceAll(unit, s.intrinsic, s.name), s.definition)
		}
		units[i] = unit
	}
	return build(t, host, units)
}

func (x *machine) loadPTX(path string) {
	text, err := os.ReadFile(path)
	check(x.t, err)
	x.path, x.ptx = path, string(text)
	x.interpret(x.ptx)
}

// interpret stands for a card of two processors, however many the kernels are tiled for.
func (x *machine) interpret(ptx string) {
	module, err := ptxsim.Parse(ptx)
	check(x.t, err)
	x.launch = func(k program.Kernel, buffers [][]byte) {
		k.Tasks = k.BlocksOn(2)
		check(x.t, module.LaunchKernel(k, buffers...))
	}
}

// loadLibrary runs each kernel twice, with every buffer against an unmapped page: first at its end,
// in one call, and then at its start, as three threads would share it. The bits must agree.
func (x *machine) loadLibrary(path string) {
	library, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	check(x.t, err)
	x.t.Cleanup(func() { check(x.t, purego.Dlclose(library)) })
	x.launch = func(k program.Kernel, buffers [][]byte) {
		symbol, err := purego.Dlsym(library, k.Name)
		check(x.t, err)
		whole, shared := x.callFenced(symbol, k, buffers, 1), x.callFenced(symbol, k, buffers, 3)
		for i := range buffers {
			if !bytes.Equal(whole[i], shared[i]) {
				x.t.Fatalf("%s: buffer %d depends on how its tasks are shared", k.Name, i)
			}
			copy(buffers[i], whole[i])
		}
	}
}

func (x *machine) callFenced(symbol uintptr, k program.Kernel, buffers [][]byte, calls int) (after [][]byte) {
	var mappings [][]byte
	fence := func(data []byte) []byte {
		page := os.Getpagesize()
		size := (len(data) + page - 1) / page * page
		mapping, err := unix.Mmap(-1, 0, size+2*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
		check(x.t, err)
		mappings = append(mappings, mapping)
		inside := mapping[page : page+size]
		check(x.t, unix.Mprotect(inside, unix.PROT_READ|unix.PROT_WRITE))
		if calls == 1 {
			inside = inside[size-len(data):]
		}
		return inside[:copy(inside, data)]
	}
	address := func(data []byte) uintptr { return uintptr(unsafe.Pointer(&data[0])) }

	copies, pointers := map[*byte][]byte{}, make([]uintptr, len(buffers))
	for i, buffer := range buffers {
		if copies[&buffer[0]] == nil { // a result may lie over an argument
			copies[&buffer[0]] = fence(buffer)
		}
		pointers[i] = address(copies[&buffer[0]])
	}
	for call := calls - 1; call >= 0; call-- {
		if begin, end := k.Tasks*call/calls, k.Tasks*(call+1)/calls; begin < end {
			scratch := fence(bytes.Repeat([]byte{0xff}, max(k.Scratch, program.Alignment)))
			purego.SyscallN(symbol, uintptr(unsafe.Pointer(&pointers[0])), uintptr(begin), uintptr(end), address(scratch))
		}
	}
	runtime.KeepAlive(pointers)
	for _, buffer := range buffers {
		after = append(after, bytes.Clone(copies[&buffer[0]]))
	}
	for _, mapping := range mappings {
		check(x.t, unix.Munmap(mapping))
	}
	return after
}

func (x *machine) tensor(role ir.Role, name string) *ir.Tensor {
	t := x.program.Tensor(role, name)
	return &ir.Tensor{Type: t.Type, Data: x.arena[t.Offset:][:t.Bytes()]}
}

// run runs routines as the only rank, for which a collective changes nothing.
func (x *machine) run(routines ...string) {
	for _, name := range routines {
		for _, in := range x.program.Routine(name).Instrs {
			var buffers [][]byte
			for _, span := range in.Buffers {
				buffers = append(buffers, x.arena[span.Offset:][:span.Bytes])
			}
			switch in.Op {
			case ir.OpCall:
				x.launch(x.program.Kernels[in.Kernel], buffers)
			case ir.OpCopy:
				copy(buffers[1], buffers[0])
			}
		}
	}
}
