package interp

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func parse(t *testing.T, text string) *ir.Module {
	t.Helper()
	m, err := ir.Parse("dscc 1\n" + text)
	if err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	return m
}

func run(t *testing.T, s State, m *ir.Module) {
	t.Helper()
	if err := s.Run(m, "f"); err != nil {
		t.Fatal(err)
	}
}

// example is one op, and what it gives. Each tensor is a constant as IR text writes it.
type example struct {
	op       string // without its operands
	operands []string
	want     string
}

func on(operands ...string) []string { return operands }

func (e example) evaluate(t *testing.T) (got, want *ir.Tensor) {
	t.Helper()
	var constants, names []string
	for i, operand := range e.operands {
		constants, names = append(constants, fmt.Sprintf("%%%d = const : %s\n", i, operand)), append(names, fmt.Sprint("%", i))
	}
	op, attrs, _ := strings.Cut(e.op, " ")
	resultType, _, _ := strings.Cut(e.want, " = ")
	m := parse(t, fmt.Sprintf("output @y : %s\nfunc @f {\n%s%%y = %s %s %s : %s\nstore output @y %%y\n}",
		e.want, strings.Join(constants, ""), op, strings.Join(names, ", "), attrs, resultType))
	s, y := State{}, m.Globals[0]
	run(t, s, m)
	return s[y], y.Literal()
}

const (
	matrix = "f32[2,3] = [1, 2, 3, 4, 5, 6]"
	square = "f32[2,2] = [1, 2, 3, 4]"
	left   = "bool[4] = [0, 0, 1, 1]"
	right  = "bool[4] = [0, 1, 0, 1]"
	lesser = "f32[4] = [1, 2, -0, nan]"
	higher = "f32[4] = [2, 1, 0, nan]"
)

// The result of a primitive is the nearest number of its type, so these must match to the bit.
var primitives = []example{
	{"iota axis=0", nil, "i32[2,3] = [0, 0, 0, 1, 1, 1]"},
	{"iota axis=1", nil, "i64[2,3] = [0, 1, 2, 0, 1, 2]"},

	{"neg", on("f32[3] = [1, -2, 0]"), "f32[3] = [-1, 2, -0]"},
	{"neg", on("i32[2] = [5, -2147483648]"), "i32[2] = [-5, -2147483648]"},
	{"abs", on("f32[3] = [-1.5, -0, -inf]"), "f32[3] = [1.5, 0, inf]"},
	{"abs", on("i64[2] = [-3, 3]"), "i64[2] = [3, 3]"},
	{"exp", on("f32[4] = [0, 1, -inf, 89]"), "f32[4] = [1, 2.7182818285, 0, inf]"},
	{"log", on("f32[4] = [1, 2, 0, -1]"), "f32[4] = [0, 0.6931471806, -inf, nan]"},
	{"sqrt", on("f32[3] = [9, 2, -1]"), "f32[3] = [3, 1.4142135624, nan]"},
	{"tanh", on("f32[3] = [0, 1, -inf]"), "f32[3] = [0, 0.7615941560, -1]"},
	{"logistic", on("f32[4] = [0, 1, -1000, inf]"), "f32[4] = [0.5, 0.7310585786, 0, 1]"},
	{"erf", on("f32[3] = [0, 1, -inf]"), "f32[3] = [0, 0.8427007929, -1]"},
	{"sin", on("f32[3] = [0, 1, inf]"), "f32[3] = [0, 0.8414709848, nan]"},
	{"cos", on("f32[2] = [0, 1]"), "f32[2] = [1, 0.5403023059]"},
	{"floor", on("f32[3] = [1.9, -1.1, 2]"), "f32[3] = [1, -2, 2]"},
	{"round", on("f32[5] = [0.5, 1.5, 2.5, -0.5, 2.6]"), "f32[5] = [0, 2, 2, -0, 3]"},
	{"not", on(left), "bool[4] = [1, 1, 0, 0]"},

	{"add", on("f32[2,1] = [10, 20]", "f32[3] = [1, 2, 3]"), "f32[2,3] = [11, 12, 13, 21, 22, 23]"},
	{"add", on("bf16[2] = [256, 258]", "bf16[] = 1"), "bf16[2] = [256, 260]"},
	{"add", on("i32[] = 2147483647", "i32[] = 1"), "i32[] = -2147483648"},
	{"add", on("i64[] = 9007199254740992", "i64[] = 1"), "i64[] = 9007199254740993"},
	{"sub", on("f32[2] = [5, inf]", "f32[2] = [7, inf]"), "f32[2] = [-2, nan]"},
	{"mul", on("f16[2] = [1.5, 256]", "f16[2] = [-4, 256]"), "f16[2] = [-6, inf]"},
	{"div", on("f32[3] = [1, -1, 0]", "f32[3] = [4, 0, 0]"), "f32[3] = [0.25, -inf, nan]"},
	{"div", on("i32[4] = [7, -7, 7, -2147483648]", "i32[4] = [2, 2, 0, -1]"), "i32[4] = [3, -3, 0, -2147483648]"},
	{"rem", on("i64[4] = [7, -7, 7, 7]", "i64[4] = [3, 3, -3, 0]"), "i64[4] = [1, -1, 1, 0]"},
	{"pow", on("f32[5] = [2, -2, 4, -4, 0]", "f32[5] = [10, 3, -0.5, 0.5, 0]"), "f32[5] = [1024, -8, 0.5, nan, 1]"},
	{"max", on("f32[3] = [1, nan, 1]", "f32[3] = [2, 1, nan]"), "f32[3] = [2, nan, nan]"},
	{"min", on("f32[3] = [1, nan, 1]", "f32[3] = [2, 1, nan]"), "f32[3] = [1, nan, nan]"},
	{"and", on(left, right), "bool[4] = [0, 0, 0, 1]"},
	{"or", on(left, right), "bool[4] = [0, 1, 1, 1]"},
	{"eq", on(lesser, higher), "bool[4] = [0, 0, 1, 0]"},
	{"eq", on("i64[] = 9007199254740992", "i64[] = 9007199254740993"), "bool[] = 0"},
	{"ne", on(lesser, higher), "bool[4] = [1, 1, 0, 1]"},
	{"lt", on(lesser, higher), "bool[4] = [1, 0, 0, 0]"},
	{"le", on(lesser, higher), "bool[4] = [1, 0, 1, 0]"},
	{"select", on("bool[2,1] = [1, 0]", "f32[2] = [1, 2]", "f32[] = -inf"), "f32[2,2] = [1, 2, -inf, -inf]"},

	{"cast", on("f32[5] = [1.9, -1.9, 3e9, -inf, nan]"), "i32[5] = [1, -1, 2147483647, -2147483648, 0]"},
	{"cast", on("f32[2] = [1e19, -1e19]"), "i64[2] = [9223372036854775807, -9223372036854775808]"},
	{"cast", on("f32[3] = [-0, 0.25, nan]"), "bool[3] = [0, 1, 1]"},
	{"cast", on("f32[3] = [257, 259, 257.5]"), "bf16[3] = [256, 260, 258]"},
	{"cast", on("i64[2] = [4294967297, -1]"), "i32[2] = [1, -1]"},
	{"cast", on("i32[] = 16777217"), "f32[] = 16777216"},
	{"cast", on(left), "f32[4] = [0, 0, 1, 1]"},

	{"reshape", on(matrix), "f32[3,2] = [1, 2, 3, 4, 5, 6]"},
	{"transpose axes=[1,0]", on(matrix), "f32[3,2] = [1, 4, 2, 5, 3, 6]"},
	{"transpose axes=[1,2,0]", on("i32[2,2,2] = [0, 1, 2, 3, 4, 5, 6, 7]"), "i32[2,2,2] = [0, 4, 1, 5, 2, 6, 3, 7]"},
	{"broadcast", on("f32[2,1] = [1, 2]"), "f32[2,2,2] = [1, 1, 2, 2, 1, 1, 2, 2]"},
	{"slice start=[1,0] step=[-1,2]", on(matrix), "f32[2,2] = [4, 6, 1, 3]"},
	{"pad start=[1,0] step=[-1,2]", on(square), "f32[2,3] = [3, 0, 4, 1, 0, 2]"},
	{"window axis=0 step=[1,2]", on("i32[4] = [0, 1, 2, 3]"), "i32[2,2] = [0, 2, 1, 3]"},
	{"copy", on(square), square},
	{"keep", on(square), square},
	{"concat axis=1", on(square, "f32[2,0] = []", "f32[2,1] = [8, 9]"), "f32[2,3] = [1, 2, 8, 3, 4, 9]"},
	{"gather", on(square, "i64[3] = [1, -1, 2]"), "f32[3,2] = [3, 4, 1, 2, 3, 4]"},

	{"reduce_sum axes=[0]", on(matrix), "f32[1,3] = [5, 7, 9]"},
	{"reduce_sum axes=[0,2]", on("i32[2,2,2] = [0, 1, 2, 3, 4, 5, 6, 7]"), "i32[1,2,1] = [10, 18]"},
	{"reduce_sum axes=[0]", on("f32[3] = [1e8, 1, -1e8]"), "f32[1] = [1]"},
	{"reduce_sum axes=[0]", on("f32[0] = []"), "f32[1] = [0]"},
	{"reduce_max axes=[1]", on("f32[2,2] = [-3, -2, nan, 1]"), "f32[2,1] = [-2, nan]"},
	{"reduce_max axes=[0]", on("f32[0] = []"), "f32[1] = [-inf]"},
	{"reduce_max axes=[0]", on("i32[0] = []"), "i32[1] = [-2147483648]"},

	{"matmul", on(square, matrix), "f32[2,3] = [9, 12, 15, 19, 26, 33]"},
	{"matmul", on("bf16[2,1,2] = [256, 1, 2, 3]", "bf16[2,2,1] = [1, 1, 4, 5]"), "f32[2,1,1] = [257, 23]"},
	{"matmul", on("f32[1,0] = []", "f32[0,2] = []"), "f32[1,2] = [0, 0]"},
	{"matmul grouped=rows", on("f32[4,1] = [1, 2, 3, 4]", "f32[3,1,2] = [1, 2, nan, nan, 10, 20]", "i32[3] = [1, 1, 3]"), "f32[4,2] = [1, 2, 20, 40, 30, 60, 0, 0]"},
	{"matmul grouped=depth", on("f32[1,4] = [1, 2, 3, nan]", "f32[4,1] = [1, 10, 100, 1000]", "i32[3] = [1, 1, 3]"), "f32[3,1,1] = [1, 0, 320]"},
	{"matmul triangle=lower_result", on(square, matrix), "f32[2,3] = [9, 0, 0, 19, 26, 0]"},
	{"matmul triangle=lower_left", on(square, matrix), "f32[2,3] = [1, 2, 3, 19, 26, 33]"},
	{"matmul triangle=upper_left", on(square, matrix), "f32[2,3] = [9, 12, 15, 16, 20, 24]"},
	{"scatter_add", on(square, "i32[3] = [1, -4, 9]", "f32[3,2] = [10, 20, 30, 40, 50, 60]"), "f32[2,2] = [31, 42, 63, 84]"},
	{"scatter_add", on("f32[1] = [1e8]", "i32[2] = [0, 0]", "f32[2] = [1, -1e8]"), "f32[1] = [0]"},
}

// A composite rounds after each op of its definition. 1.0986123 is ln 3.
var composites = []example{
	{"softmax", on("f32[3,2] = [0, 1.0986123, 1000, 1000, 5, -inf]"), "f32[3,2] = [0.25, 0.75, 0.5, 0.5, 1, 0]"},
	{"softmax", on("f32[2] = [-inf, -inf]"), "f32[2] = [nan, nan]"},
	{"softmax safe", on("f32[2,2] = [-inf, -inf, 1, 1]"), "f32[2,2] = [0, 0, 0.5, 0.5]"},
	{"log_softmax", on("f32[2,2] = [0, 1.0986123, 1e4, 1e4]"), "f32[2,2] = [-1.3862944, -0.2876821, -0.6931472, -0.6931472]"},
	{"log_sum_exp", on("f32[3,2] = [0, 1.0986123, 1000, 1000, -inf, -inf]"), "f32[3,1] = [1.3862944, 1000.69315, -inf]"},
	{"layer_norm epsilon=16", on("f32[2,2] = [1, 7, 5, 5]"), "f32[2,2] = [-0.6, 0.6, 0, 0]"},
	{"rms_norm epsilon=75", on("f32[2] = [1, 7]"), "f32[2] = [0.1, 0.7]"},
	{"cross_entropy", on("f32[3,2] = [0, 1.0986123, 1e8, 1e8, 1, 2]", "i64[3] = [0, 1, -100]"), "f32[3] = [1.3862944, 0.6931472, 0]"},
	{"conv start=[-1] step=[2] dilation=[1]", on("f32[1,4,1] = [1, 2, 3, 4]", "f32[1,1,2] = [10, 1]"), "f32[1,3,1] = [1, 23, 40]"},
	{"conv_transpose start=[-1] step=[2] dilation=[1]", on("f32[1,3,1] = [1, 2, 3]", "f32[1,1,2] = [10, 1]"), "f32[1,4,1] = [1, 20, 2, 30]"},
	{"detach", on("f32[] = 1"), "f32[] = 1"},
	{"extent axis=1", on(matrix), "i64[] = 3"},
	{"permute groups=3", on("f32[5] = [1, 2, 3, 4, 5]", "i32[5] = [2, 0, 9, -1, 2]"), "f32[5] = [2, 4, 1, 3, 5]"},
	{"unpermute groups=3", on("f32[5] = [2, 4, 1, 3, 5]", "i32[5] = [2, 0, 9, -1, 2]"), "f32[5] = [1, 2, 3, 4, 5]"},
	{"group_ends groups=3", on("i32[5] = [2, 0, 9, -1, 2]"), "i32[3] = [2, 2, 5]"},
	{"rows_like axis=0", on("f32[2] = [7, 8]", matrix), "f32[2] = [7, 8]"},
	{"if_training", on("f32[] = 1", "f32[] = 2"), "f32[] = 1"},
	{"attention scale=0.5", on("f32[2,1] = [2, 0]", "f32[2,1] = [0, 1.0986123]", "f32[2,1] = [4, 8]"), "f32[2,1] = [7, 6]"},
	{"attention scale=1 causal", on("f32[2,1] = [1, 1]", "f32[2,1] = [0, 1.0986123]", "f32[2,1] = [4, 8]"), "f32[2,1] = [4, 7]"},
	{"attention scale=2 safe", on("f32[2,1] = [0, 0]", "f32[2,1] = [1, 1]", "f32[2,1] = [4, 8]", "f32[2,2] = [1.0986123, 0, -inf, -inf]"),
		"f32[2,1] = [5, 0]"},
}

func TestPrimitives(t *testing.T) {
	for _, e := range primitives {
		got, want := e.evaluate(t)
		for i := range want.Size() {
			if string(got.Element(i)) != string(want.Element(i)) && !bothNaN(got.Float(i), want.Float(i)) {
				t.Errorf("%s of %q: element %d is %v, want %s", e.op, e.operands, i, got.Float(i), e.want)
			}
		}
	}
}

func TestComposites(t *testing.T) {
	for _, e := range composites {
		got, want := e.evaluate(t)
		for i, y := range want.Floats() {
			if x := got.Float(i); x != y && !bothNaN(x, y) && !(math.Abs(x/y-1) < 3e-7) {
				t.Errorf("%s of %q: element %d is %v, want %s", e.op, e.operands, i, x, e.want)
			}
		}
	}
}

func bothNaN(x, y float64) bool { return math.IsNaN(x) && math.IsNaN(y) }

func TestEveryOpThatComputesHasAnExample(t *testing.T) {
	tested := map[string]bool{"random": true, "dropout": true, "uniform": true} // by their statistics
	for _, examples := range [][]example{primitives, composites} {
		for _, e := range examples {
			tested[strings.Fields(e.op)[0]] = true
		}
	}
	for _, op := range ir.Ops() {
		if class := op.Class(); ir.Elementwise <= class && class <= ir.Composite && !tested[op.String()] {
			t.Errorf("%v has no example", op)
		}
	}
}

func TestRandomIsUniformAndUsesEveryBit(t *testing.T) {
	const draws, bins = 16000, 16
	random := func(key, position uint64) float64 {
		scalar := ir.TypeOf(ir.I64)
		return ir.OpRandom.Evaluate(ir.TypeOf(ir.F32), ir.TensorOf(scalar, int64(key)), ir.TensorOf(scalar, int64(position))).Float(0)
	}
	var counts [bins]int
	for position := range uint64(draws) {
		counts[int(random(7, position)*bins)]++
	}
	for bin, n := range counts {
		if n < 870 || n > 1130 { // about four standard deviations
			t.Errorf("bin %d has %d of %d draws", bin, n, draws)
		}
	}
	for bit := range 64 {
		if x := random(7, 9); random(7^1<<bit, 9) == x || random(7, 9^1<<bit) == x {
			t.Errorf("bit %d of the key or the position changes nothing", bit)
		}
	}
}

func TestUniformIsEvenInTheUnitInterval(t *testing.T) {
	m, s := parse(t, "output @y : f32[4000]\ncontrol @micro_batch : i64[]\ncontrol @random_key : i64[] = 7\n"+
		"func @f {\n%y = uniform stream=1 : f32[4000]\nstore output @y %y\n}"), State{}
	run(t, s, m)
	quarters := map[float64]int{}
	for _, u := range s[m.Globals[0]].Floats() {
		quarters[math.Floor(4*u)]++
	}
	for quarter, n := range quarters {
		if quarter < 0 || quarter > 3 || n < 900 || n > 1100 {
			t.Errorf("%d of 4000 draws are in quarter %v", n, quarter)
		}
	}
}

func TestDropoutDependsOnPositionInTheGlobalBatch(t *testing.T) {
	drop := func(elements, microBatch, key, stream int) string {
		m := parse(t, fmt.Sprintf(`output @y : f32[%d]
control @micro_batch : i64[] = %d
control @random_key : i64[] = %d
func @f {
  %%three = const : f32[] = 3
  %%x = broadcast %%three : f32[%[1]d]
  %%y = dropout %%x rate=0.25 stream=%[4]d
  store output @y %%y
}`, elements, microBatch, key, stream))
		s, digits := State{}, ""
		run(t, s, m)
		for _, x := range s[m.Globals[0]].Floats() {
			digits += fmt.Sprint(x)
		}
		return digits
	}
	whole := drop(2000, 0, 5, 1)
	if zeros := strings.Count(whole, "0"); zeros < 420 || zeros > 580 || strings.Count(whole, "4") != 2000-zeros {
		t.Errorf("want a quarter 0 and the rest 4, got %s", whole)
	}
	if drop(1000, 0, 5, 1)+drop(1000, 1, 5, 1) != whole {
		t.Error("two micro-batches drop other elements than the whole batch")
	}
	if drop(2000, 0, 6, 1) == whole || drop(2000, 0, 5, 2) == whole {
		t.Error("another key or stream drops the same elements")
	}
}

func TestLoadsSeeTheStateOnEntry(t *testing.T) {
	m := parse(t, `buffer @a : i32[] = 7
buffer @b : i32[]
func @f {
  %a = load buffer @a
  store buffer @b %a
  %b = load buffer @b
  store buffer @a %b
}`)
	s := State{}
	for _, want := range [][2]int64{{0, 7}, {7, 0}} {
		run(t, s, m)
		if got := [2]int64{s.Get(m.Globals[0]).Int(0), s.Get(m.Globals[1]).Int(0)}; got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	if err := s.Run(m, "g"); err == nil || !strings.Contains(err.Error(), `no function "g"`) {
		t.Errorf("a missing function gave %v", err)
	}
}

func TestResultsOfCallsAndCollectivesKeepTheirOrder(t *testing.T) {
	m := parse(t, `output @y : f32[]
kernel @k map[1] {
  %a = arg : f32[]
  %b = arg : f32[]
  %difference = sub %a, %b
  %quotient = div %a, %b
  yield %difference, %quotient
}
func @f {
  %a = const : f32[] = 12
  %b = const : f32[] = 4
  %call = call @k %a, %b
  %eight = result %call index=0
  %three = result %call index=1
  %start = all_reduce %three, %eight group="world"
  %done = wait %start
  %base = result %done index=1
  %y = pow %base, %three
  store output @y %y
}`)
	s := State{}
	if run(t, s, m); s[m.Globals[0]].Float(0) != 512 {
		t.Errorf("got %v, want 8³", s[m.Globals[0]].Floats())
	}
}

func TestFolderComputesOnlyWhatIsKnownAndSmall(t *testing.T) {
	m := &ir.Module{}
	b, folder := m.NewFunc("f"), Folder{}
	sum := b.Cast(b.Sum(b.Iota(ir.TypeOf(ir.I32, 5), 0), 0), ir.F32)
	if got, err := folder.Value(sum); err != nil || got.Float(0) != 10 {
		t.Errorf("0 + … + 4 gave %v, %v", got, err)
	}
	state := m.Declare(ir.Buffer, "state", sum.Type)
	state.Init = ir.NewTensor(sum.Type)
	for name, v := range map[string]*ir.Value{
		"state":       b.Add(sum, b.Load(state)),
		"a composite": b.Dropout(sum, 0.5),
		"a huge sum":  b.Sum(b.Broadcast(sum, ir.Shape{MaxFolded + 1}), 0),
	} {
		if _, err := folder.Value(v); !errors.Is(err, ErrNotConstant) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}
