package ir_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/dscc-dev/dscc/ir"
)

// printed has every statement and every kind of attribute, in the form that the printer gives them.
const printed = `dscc 2

input @ids : i64[2]
param @h.0/weight : f32[2,2] frozen = [1, -0, 1e-45, +inf]
buffer @"a name" : bool[] = 1
output @y : f32[2,2]

kernel @lower matmul[1,2,2] {
  %0 = arg : f32[2,2]
  %1 = matmul %0, %0 triangle="lower_left" : f32[2,2]
  yield %1
}

func @model {
  %0 = load param @h.0/weight : f32[2,2] in "h.0"
  %1 = slice %0 start=[1,0] step=[-1,1] : f32[2,2]
  %2 = attention %0, %1, %1 scale=0.125 causal safe rate=0.1 stream=3 : f32[2,2]
  %3 = layer_norm %2 epsilon=1e-05 : f32[2,2]
  %4 = call @lower %3
  %5 = result %4 index=0 : f32[2,2]
  %6 = all_reduce %5, %0 group="world"
  %7 = wait %6
  %8 = result %7 index=1 : f32[2,2]
  %9 = const : i64[2] = [-9223372036854775808, 9223372036854775807]
  %10 = iota axis=1 : i32[2,2]
  %11 = transpose %8 axes=[1,0] : f32[2,2]
  store output @y %11
}
`

func parse(t *testing.T, text string) *ir.Module {
	t.Helper()
	m, err := ir.Parse(text)
	if err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	return m
}

// checkRoundTrip compares the modules themselves, so it sees what the printer leaves out.
func checkRoundTrip(t *testing.T, m *ir.Module) {
	t.Helper()
	again := parse(t, m.String())
	pointers := cmpopts.IgnoreFields(ir.Attrs{}, "Global", "Kernel", "Data")
	if diff := cmp.Diff(flatten(m), flatten(again), pointers, cmpopts.EquateEmpty(), cmpopts.EquateNaNs()); diff != "" {
		t.Errorf("the module changed (-printed +parsed):\n%s", diff)
	}
}

// flatten lists the parts of a module with numbers and names for the pointers among them. It also
// drops the method Equal that they inherit from their types, which is all that cmp would compare.
func flatten(m *ir.Module) (parts [][]any) {
	for _, g := range m.Globals {
		parts = append(parts, []any{g.Role, g.Name, g.Type, g.Frozen, contents(g.Literal())})
	}
	for _, f := range slices.Concat(m.Kernels, m.Funcs) {
		at := map[*ir.Value]int{}
		numbers := func(values []*ir.Value) (list []int) {
			for _, v := range values {
				list = append(list, at[v])
			}
			return list
		}
		for i, v := range f.Values {
			subject := ""
			if v.Global != nil {
				subject = v.Global.Role.String() + v.Global.Name
			} else if v.Kernel != nil {
				subject = v.Kernel.Name
			}
			at[v] = i
			parts = append(parts, []any{v.Op, subject, numbers(v.Args), v.Type, v.Attrs, contents(v.Data), v.Scope})
		}
		parts = append(parts, []any{f.Name, f.Nest, f.Domain, numbers(f.Results)})
	}
	return parts
}

func contents(t *ir.Tensor) any {
	switch {
	case t == nil:
		return nil
	case t.DType == ir.Bool: // any byte but 0 is true
		return t.Floats()
	}
	return t.Data
}

func TestTextAsEditorsSaveIt(t *testing.T) {
	for name, text := range map[string]string{
		"as printed":       printed,
		"byte order mark":  "\ufeff" + printed,
		"CRLF":             strings.ReplaceAll(printed, "\n", "\r\n"),
		"both":             "\ufeff" + strings.ReplaceAll(printed, "\n", "\r\n"),
		"no final newline": strings.TrimSpace(printed),
		"tabs":             strings.ReplaceAll(printed, "  ", "\t"),
		"comments":         "# first\n" + strings.ReplaceAll(printed, "\n", " # a \"remark\n"),
		"no spaces":        strings.NewReplacer(" = ", "=", " : ", ":", ", ", ",").Replace(printed),
		"named values":     strings.ReplaceAll(printed, "%", "%value."),
	} {
		if diff := cmp.Diff(printed, parse(t, text).String()); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
	checkRoundTrip(t, parse(t, printed))
}

func TestAnyNameRoundTrips(t *testing.T) {
	for _, name := range []string{"", " ", "a b", "a\n", "a\r\nb", `"`, `\`, "#1", "%0", "@x", "x:0", "{}", "func", "in",
		"frozen", "/h.0/Add", "onnx::MatMul_7", "权重", "\ufeff", "\x00", "\xff\xfe", "\u2028"} {
		m := &ir.Module{}
		b := m.NewFunc(name)
		b.Scope = name
		x := b.Load(m.Declare(ir.Param, name, ir.TypeOf(ir.F32)))
		b.Store(m.Declare(ir.Grad, name, x.Type), b.AllReduce("group "+name, x)[0])
		checkRoundTrip(t, m)
	}
}

func holding(t *ir.Tensor) *ir.Module {
	m := &ir.Module{}
	m.Declare(ir.Buffer, "x", t.Type).Init = t
	m.NewFunc("f").Const(t)
	return m
}

func TestAnyBitsRoundTrip(t *testing.T) {
	numbers := rand.New(rand.NewPCG(1, 2))
	for _, dtype := range []ir.DType{ir.Bool, ir.I32, ir.I64, ir.BF16, ir.F16, ir.F32, ir.F64} {
		for _, shape := range []ir.Shape{{}, {0}, {2, 0}, {1}, {2, 3}, {64}, {65}} {
			for range 10 {
				x := ir.NewTensor(ir.Type{DType: dtype, Shape: shape})
				for i := range x.Data {
					if x.Data[i] = byte(numbers.Uint32()); dtype == ir.Bool {
						x.Data[i] &= 1
					}
				}
				checkRoundTrip(t, holding(x))
			}
		}
	}
}

func TestLiterals(t *testing.T) {
	bits := func(dtype ir.DType, data ...byte) *ir.Tensor { return &ir.Tensor{Type: ir.TypeOf(dtype), Data: data} }
	for want, x := range map[string]*ir.Tensor{
		"0.1":                               ir.TensorOf(ir.TypeOf(ir.F32), 0.1),
		"0.100097656":                       ir.TensorOf(ir.TypeOf(ir.BF16), 0.1),
		"[-inf, -0]":                        ir.TensorOf(ir.TypeOf(ir.F16, 2), math.Inf(-1), math.Copysign(0, -1)),
		"9007199254740993":                  ir.TensorOf(ir.TypeOf(ir.I64), 1<<53+1),
		"[]":                                ir.NewTensor(ir.TypeOf(ir.F32, 0)),
		`"` + strings.Repeat("A", 88) + `"`: ir.NewTensor(ir.TypeOf(ir.Bool, 66)),

		// NaNs keep their signs and payloads, signalling ones too.
		`"AQCAfw=="`:     bits(ir.F32, 1, 0, 0x80, 0x7f),
		`"NBLA/w=="`:     bits(ir.F32, 0x34, 0x12, 0xc0, 0xff),
		`"gX8="`:         bits(ir.BF16, 0x81, 0x7f),
		`"Afw="`:         bits(ir.F16, 0x01, 0xfc),
		`"AQAAAAAA8H8="`: bits(ir.F64, 1, 0, 0, 0, 0, 0, 0xf0, 0x7f),
	} {
		m := holding(x)
		if !strings.Contains(m.String(), " = "+want+"\n") {
			t.Errorf("want %s in\n%v", want, m)
		}
		checkRoundTrip(t, m)
	}
}

func TestOutlineLeavesOutWeightsAndKeepsTables(t *testing.T) {
	m := parse(t, "dscc 2\nparam @w : f32[] = 1\nbuffer @b : f32[] = 2\nconstant @c : f32[] = 3")
	if got, want := m.Outline(), "dscc 2\n\nparam @w : f32[]\nbuffer @b : f32[]\nconstant @c : f32[] = 3\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// Whatever the text, Parse does not panic, and what it accepts prints as text that means the same.
func FuzzParse(f *testing.F) {
	f.Add(printed)
	f.Add(printed[:len(printed)/2])
	f.Add("\ufeffdscc 2\r\nparam @\"\\xff\" : bf16[2] = \"gX8AAA==\" # NaN\r\n")
	f.Add("dscc 2\nbuffer @b : i64[1048576,1048576] = [1]")
	f.Add("dscc 2\nkernel @k map[1] {\n%0 = call @k\nyield %0\n}")
	f.Add("dscc 2\nfunc @f {\n%x = const : f32[0] = []\n%y = pad %x start=[-5] step=[9] : f32[3]\n%z = concat %x, %y axis=0\n}")
	f.Add("dscc 2\nfunc @f {\n%i = iota axis=0 : i64[2]\n%r = random %i, %i\n%s = scatter_add %r, %i, %r\n%m = reduce_max %s axes=[0]\n}")
	f.Fuzz(func(t *testing.T, text string) {
		if m, err := ir.Parse(text); err == nil {
			checkRoundTrip(t, m)
		}
	})
}
