package ptxsim

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
)

// These tests compile LLVM IR with every llc installed. The oracle is the same IR, run on this machine's CPU,
// so no reading of PTX's manual stands on both sides.

// snippet is LLVM IR that computes %r from %a, %b and %c.
type snippet struct{ in, out, body string }

var integerTypes = []string{"i8", "i16", "i32", "i64"}

func widthOf(t string) (bits int) {
	_, _ = fmt.Sscanf(t, "i%d", &bits) // the tests name only integer types here
	return bits
}

// integerOps are statements that set %r from %a, %b and %c of type T, and are defined for all values.
// MASK is T's width less one, and WIDE is the type of twice the width.
func integerOps() []string {
	ops := []string{
		"%r = call T @llvm.abs.T(T %a, i1 false)", "%r = call T @llvm.ctlz.T(T %a, i1 false)",
		"%r = call T @llvm.ctpop.T(T %a)", "%r = call T @llvm.bitreverse.T(T %a)",
		"%r = sub T 0, %a", "%r = xor T %a, -1", "%r = add T %a, -77", "%r = mul T %a, 12",
		"%t = mul T %a, %b; %r = add T %t, %c",
		"%t = lshr T %a, 3; %r = and T %t, 15", "%t = shl T %a, 2; %r = ashr T %t, 5",
		"%t = and T %a, 15; %u = shl T %b, 4; %r = or T %t, %u",
		"%t = trunc T %a to i1; %r = select i1 %t, T %b, T %c",
		"%t = trunc T %a to i1; %u = icmp slt T %b, %c; %v = xor i1 %t, %u; %w = and i1 %v, %t; %r = sext i1 %w to T",
		"%t = icmp eq T %a, 0; %u = icmp ugt T %b, %c; %v = or i1 %t, %u; %w = xor i1 %v, true; %r = zext i1 %w to T",
	}
	each := func(names string, forms ...string) {
		for name := range strings.FieldsSeq(names) {
			for _, form := range forms {
				ops = append(ops, strings.ReplaceAll(form, "OP", name))
			}
		}
	}
	each("add sub mul and or xor", "%r = OP T %a, %b")
	each("shl lshr ashr", "%t = and T %b, MASK; %r = OP T %a, %t", "%r = OP T %a, MASK")
	each("udiv urem sdiv srem", "%t = and T %b, -3; %u = or T %t, 4; %r = OP T %a, %u", "%r = OP T %a, 7", "%r = OP T %a, 16")
	each("smin smax umin umax sadd.sat usub.sat", "%r = call T @llvm.OP.T(T %a, T %b)")
	each("fshl fshr", "%r = call T @llvm.OP.T(T %a, T %b, T %c)", "%r = call T @llvm.OP.T(T %a, T %a, T 5)")
	each("eq ne slt sle sgt sge ult ule ugt uge", "%t = icmp OP T %a, %b; %r = select i1 %t, T %c, T 3")
	each("zext sext", "%t = OP T %a to WIDE; %u = OP T %b to WIDE; %v = mul WIDE %t, %u; %w = lshr WIDE %v, MASK; "+
		"%x = lshr WIDE %w, 1; %r = trunc WIDE %x to T")
	return ops
}

func specialise(op, t string) string {
	return strings.NewReplacer("MASK", fmt.Sprint(widthOf(t)-1), "WIDE", fmt.Sprint("i", 2*widthOf(t)), "T", t).Replace(op)
}

func integerSnippets() (all []snippet) {
	for _, t := range integerTypes {
		for _, op := range integerOps() {
			all = append(all, snippet{t, t, specialise(op, t)})
		}
		for _, wide := range integerTypes[slices.Index(integerTypes, t)+1:] {
			all = append(all, snippet{wide, t, fmt.Sprintf("%%t = add %s %%a, %%b; %%r = trunc %[1]s %%t to %s", wide, t)})
			for _, extend := range []string{"zext", "sext"} {
				all = append(all, snippet{t, wide, fmt.Sprintf("%%t = %s %s %%a to %s; %%u = %[1]s %[2]s %%b to %[3]s; %%r = mul %[3]s %%t, %%u", extend, t, wide)})
			}
		}
		if t != "i8" {
			all = append(all, snippet{t, t, specialise("%r = call T @llvm.bswap.T(T %a)", t)})
		}
	}
	return all
}

func floatSnippets() (all []snippet) {
	each := func(out, names, form string) {
		for name := range strings.FieldsSeq(names) {
			all = append(all, snippet{"float", strings.ReplaceAll(out, "OP", name), strings.ReplaceAll(form, "OP", name)})
		}
	}
	each("float", "fadd fsub fmul fdiv", "%r = OP float %a, %b")
	each("float", "1.0 -1.0 3.0", "%r = fdiv float OP, %a")
	each("float", "fadd fsub", "%t = fmul float %a, %b; %r = OP float %t, %c")
	each("float", "fneg", "%r = OP float %a")
	each("float", "fabs sqrt floor ceil trunc rint nearbyint", "%r = call float @llvm.OP.f32(float %a)")
	each("float", "copysign", "%r = call float @llvm.OP.f32(float %a, float %b)")
	each("float", "minnum maxnum", // adding 0 hides which zero it is, and quiets a NaN: LLVM leaves both open
		"%t = fadd float %a, 0.0; %u = fadd float %b, 0.0; %r = call float @llvm.OP.f32(float %t, float %u)")
	each("i8", "oeq one olt ole ogt oge ord ueq une ult ule ugt uge uno", "%t = fcmp OP float %a, %b; %r = zext i1 %t to i8")
	each("float", "olt ugt", "%t = fcmp OP float %a, %b; %r = select i1 %t, float %c, float 2.5")
	each("OP", "i8 i16 i32 i64", "%r = call OP @llvm.fptosi.sat.OP.f32(float %a)")
	each("OP", "i8 i16 i32 i64", "%r = call OP @llvm.fptoui.sat.OP.f32(float %a)")
	each("i16", "bf16", "%t = bitcast float %a to i32; %u = lshr i32 %t, 16; %v = and i32 %u, 1; %w = add i32 %v, 32767; "+
		"%x = add i32 %t, %w; %y = lshr i32 %x, 16; %r = trunc i32 %y to i16")
	if host := target.Host(); host.Has("fma") || host.Has("neon") { // elsewhere it is a call to libm
		each("float", "fma", "%r = call float @llvm.OP.f32(float %a, float %b, float %c)")
	}
	for _, t := range integerTypes {
		all = append(all, snippet{t, "float", "%r = sitofp " + t + " %a to float"}, snippet{t, "float", "%r = uitofp " + t + " %a to float"})
	}
	return append(all, snippet{"i16", "float", "%t = zext i16 %a to i32; %u = shl i32 %t, 16; %r = bitcast i32 %u to float"})
}

// vectorSnippets make llc pack, unpack and permute. The comparison is unsigned because LLVM 21.1
// miscompiles a signed one of <4 x i8>: it widens the bytes with zeros.
func vectorSnippets() (all []snippet) {
	for _, t := range []string{"<2 x i16>", "<4 x i8>", "<2 x i32>", "<4 x i16>"} {
		for _, op := range []string{"%r = add T %a, %b", "%t = icmp ult T %a, %b; %r = select <N x i1> %t, T %c, T %a"} {
			all = append(all, snippet{t, t, strings.NewReplacer("T", t, "N", t[1:2]).Replace(op)})
		}
	}
	return append(all,
		snippet{"<4 x i8>", "<4 x i8>", "%r = shufflevector <4 x i8> %a, <4 x i8> %b, <4 x i32> <i32 6, i32 0, i32 3, i32 5>"},
		snippet{"<4 x i8>", "i32", "%t = extractelement <4 x i8> %a, i32 2; %r = sext i8 %t to i32"})
}

var localName = regexp.MustCompile(`%[a-z]\b`)

// randomSnippets chain operations across widths, so that llc combines them into instructions that none gives alone.
func randomSnippets(count int) (all []snippet) {
	rng, ops := rand.New(rand.NewPCG(1, 2)), integerOps()
	for range count {
		var body []string
		values := []string{"%a", "%b", "%c"}
		for step := range 5 {
			t := integerTypes[rng.IntN(len(integerTypes))]
			narrow, widen := "trunc", []string{"zext", "sext"}[rng.IntN(2)]
			if t == "i64" {
				narrow, widen = "bitcast", "bitcast"
			}
			for i, name := range "abc" {
				from := values[len(values)-1]
				if i > 0 {
					from = values[rng.IntN(len(values))]
				}
				body = append(body, fmt.Sprintf("%%%c%d = %s i64 %s to %s", name, step, narrow, from, t))
			}
			body = append(body, localName.ReplaceAllString(specialise(ops[rng.IntN(len(ops))], t), fmt.Sprint("${0}", step)),
				fmt.Sprintf("%%value%d = %s %s %%r%[1]d to i64", step, widen, t))
			values = append(values, fmt.Sprintf("%%value%d", step))
		}
		all = append(all, snippet{"i64", "i64", strings.Join(body, "; ") + "; %r = xor i64 %value4, %value2"})
	}
	return all
}

var intrinsicCall = regexp.MustCompile(`call (\S+ @llvm\.[\w.]+)\((.*)\)`)

// unit makes function i from snippet i. It maps three 8-byte inputs to one 8-byte output, at its thread's index.
func unit(snippets []snippet, gpu bool) string {
	head := "define void @f%d(i64* %%in, i64* %%out, i32 %%i) {\n"
	if gpu {
		head = "define ptx_kernel void @f%d(i64* %%in, i64* %%out) {\n%%i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()\n"
	}
	var b strings.Builder
	for i, s := range snippets {
		fmt.Fprintf(&b, head, i)
		b.WriteString("%rows = bitcast i64* %in to [3 x i64]*\n")
		for column, name := range "abc" {
			fmt.Fprintf(&b, "%%cell.%c = getelementptr [3 x i64], [3 x i64]* %%rows, i32 %%i, i32 %d\n"+
				"%%from.%[1]c = bitcast i64* %%cell.%[1]c to %[3]s*\n%%%[1]c = load %[3]s, %[3]s* %%from.%[1]c\n", name, column, s.in)
		}
		fmt.Fprintf(&b, "%s\n%%cell = getelementptr i64, i64* %%out, i32 %%i\n%%to = bitcast i64* %%cell to %s*\n"+
			"store %[2]s %%r, %[2]s* %%to\nret void\n}\n", strings.ReplaceAll(s.body, "; ", "\n"), s.out)
	}
	declarations := map[string]bool{}
	for _, call := range intrinsicCall.FindAllStringSubmatch(b.String(), -1) {
		var types []string
		for arg := range strings.SplitSeq(call[2], ", ") {
			t, _, _ := strings.Cut(arg, " ")
			types = append(types, t)
		}
		declarations[fmt.Sprintf("declare %s(%s)\n", call[1], strings.Join(types, ", "))] = true
	}
	return b.String() + strings.Join(slices.Sorted(maps.Keys(declarations)), "")
}

const samples = 1024

// inputs returns rows of three values: every pair of the awkward ones, then random ones.
func inputs(float bool) (data []byte) {
	rng := rand.New(rand.NewPCG(3, 4))
	awkward := []uint64{0, 1, 2, 31, 32, 64, 0x7F, 0x80, 0xFF, 0x7FFF, 0x8000, 0xFFFF, 1<<24 + 1, 1<<31 - 1, 1 << 31, 1<<32 - 1,
		1<<60 + 1<<36 + 1, 1<<63 - 1, 1 << 63, 1<<64 - 2, 1<<64 - 1}
	random := func() uint64 { return uint64(int64(rng.Uint64()) >> (rng.IntN(2) * rng.IntN(64))) }
	if float {
		awkward = []uint64{signBit, 1, exponentBits, signBit | exponentBits, canonicalNaN}
		for _, x := range []float32{0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 127.5, -129, 256, 65536, 1 << 31, -(1 << 31), 1 << 32, 1 << 63, 1 << 64, math.MaxFloat32} {
			awkward = append(awkward, fromFloat(x))
		}
		random = func() uint64 { return fromFloat(float32(math.Ldexp(rng.NormFloat64(), rng.IntN(4)*(rng.IntN(80)-40)))) }
	}
	for i := range samples {
		row := []uint64{random(), random(), random()}
		if n := len(awkward); i < n*n {
			row[0], row[1] = awkward[i/n], awkward[i%n]
		}
		for _, x := range row {
			data = binary.LittleEndian.AppendUint64(data, x)
		}
	}
	return data
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// eachLLVM runs a test on what every llc makes of a unit, for the oldest and the newest generation that it knows.
func eachLLVM(t *testing.T, unit string, test func(*testing.T, *Module)) {
	if _, err := toolchain.Find(target.Target{Arch: target.PTX, SM: "sm_80"}); err != nil {
		t.Skip(err)
	}
	for _, l := range toolchain.All() {
		for _, sm := range []string{"sm_80", "sm_89"} {
			gpu := target.Target{Arch: target.PTX, SM: sm}
			if !l.Supports(gpu) {
				continue
			}
			t.Run(l.Release+"/"+sm, func(t *testing.T) {
				t.Parallel()
				path, err := l.Build(t.Context(), gpu, []string{unit})
				check(t, err)
				test(t, parseFile(t, path))
			})
		}
	}
}

func parseFile(t testing.TB, path string) *Module {
	t.Helper()
	text, err := os.ReadFile(path)
	check(t, err)
	m, err := Parse(string(text))
	check(t, err)
	return m
}

func TestAgreesWithTheCPU(t *testing.T) {
	snippets := slices.Concat(integerSnippets(), floatSnippets(), vectorSnippets(), randomSnippets(100))
	l, err := toolchain.Find(target.Host())
	if err != nil {
		t.Skip(err)
	}
	path, err := l.Build(t.Context(), target.Host(), []string{unit(snippets, false)})
	check(t, err)
	library, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	check(t, err)

	data := map[bool][]byte{false: inputs(false), true: inputs(true)}
	wants := make([][]byte, len(snippets))
	for i, s := range snippets {
		var f func(in, out *byte, i int32)
		purego.RegisterLibFunc(&f, library, fmt.Sprint("f", i))
		wants[i] = make([]byte, 8*samples)
		for row := range int32(samples) {
			f(&data[s.in == "float"][0], &wants[i][0], row)
		}
	}
	eachLLVM(t, unit(snippets, true), func(t *testing.T, m *Module) {
		for i, s := range snippets {
			in, out := data[s.in == "float"], make([]byte, 8*samples)
			check(t, m.Launch(fmt.Sprint("f", i), Grid{1, samples, 0}, in, out))
			for row := range samples {
				at := func(b []byte, i int) uint64 { return binary.LittleEndian.Uint64(b[8*i:]) }
				got, want := at(out, row), at(wants[i], row)
				if got != want && (s.out != "float" || !isNaN(toFloat(got)) || !isNaN(toFloat(want))) {
					t.Errorf("f%d: %s\nof %s %#x, %#x, %#x is %#x, want %#x", i, s.body, s.in, at(in, 3*row), at(in, 3*row+1), at(in, 3*row+2), got, want)
					break
				}
			}
		}
	})
}
