package golden

import (
	"fmt"
	"hash/fnv"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// keepsMeaning lists the passes after which a program must compute what it did before, each with
// how far a value may move, as a share of the largest in its tensor.
var keepsMeaning = map[string]float64{
	"fold":             rounding, // it simplifies too
	"composites":       rounding, // a composite's definition orders its ops in its own way
	"attention":        rounding, // it normalises after the product
	"compact":          rounding, // a weight's gradient adds the same rows in other runs
	"logits":           rounding, // likewise
	"align":            rounding, // a sum over several axes takes the rows first
	"approximate":      0,
	"join-parts":       0,
	"decompose":        0,
	"simplify":         rounding, // a power becomes products
	"tidy":             rounding,
	"chunk":            rounding, // a long sum is rounded between its two rounds
	"split-k":          rounding, // likewise
	"units":            0,
	"split":            0,
	"fp8-layout":       0,
	"fsdp-order-check": 0,
	"bucket":           0,
	"fuse":             0,
	"schedule":         0,
	"offload":          0,
}

// rounding is a few units in the last place of a float32.
const rounding = 1e-6

// sameMeaning interprets the IR from before and after a pass, if that pass must keep its meaning.
func sameMeaning(pass string, before, after *ir.Module) error {
	tolerance, keeps := keepsMeaning[pass]
	for seed := uint64(0); keeps && seed < 8; seed++ {
		want, err := trace(before, seed)
		if err != nil {
			return err
		}
		got, err := trace(after, seed)
		if err != nil {
			return err
		}
		for _, g := range before.Globals {
			if pass == "fp8-layout" && g.Role == ir.Activation { // it may be transposed
				continue
			}
			if err := sameStores(got[g.String()], want[g.String()], tolerance); err != nil {
				return fmt.Errorf("seed %d, %v: %w", seed, g, err)
			}
		}
	}
	return nil
}

// trace runs each function of m in turn, from a seeded state, and lists what each global is given.
func trace(m *ir.Module, seed uint64) (map[string][]*ir.Tensor, error) {
	m = m.Clone()
	for _, f := range m.Funcs { // declares the globals that dropout reads
		f.Expand(m, func(*ir.Value) bool { return true })
	}
	state, stores := interp.State{}, map[string][]*ir.Tensor{}
	for _, g := range m.Globals {
		if g.Role != ir.Constant {
			state[g] = draw(g, seed)
		}
	}
	for _, f := range m.Funcs {
		if err := state.Run(m, f.Name); err != nil {
			return nil, err
		}
		for _, v := range f.Values {
			if v.Op == ir.OpStore && v.Global.Size() > 0 {
				stores[v.Global.String()] = append(stores[v.Global.String()], state[v.Global])
			}
		}
	}
	return stores, nil
}

// draw gives g a value that depends on its name, and not on which other globals there are.
func draw(g *ir.Global, seed uint64) *ir.Tensor {
	name := fnv.New64()
	name.Write([]byte(g.String()))
	numbers, t := rand.New(rand.NewPCG(seed, name.Sum64())), ir.NewTensor(g.Type)
	for i := range t.Size() {
		switch {
		case g.DType == ir.Bool:
			t.SetInt(i, numbers.Int64N(2))
		case g.DType.IsInt():
			t.SetInt(i, numbers.Int64N(4))
		case g.Role == ir.Optimizer || g.Role == ir.Control: // an update divides by these, and takes their roots
			t.SetFloat(i, 0.5+numbers.Float64()/2)
		default:
			t.SetFloat(i, numbers.NormFloat64())
		}
	}
	return t
}

func sameStores(got, want []*ir.Tensor, tolerance float64) error {
	if len(got) != len(want) {
		return fmt.Errorf("it is stored %d times, not %d", len(got), len(want))
	}
	for n := range want {
		largest := 0.0
		for _, y := range want[n].Floats() {
			if math.IsNaN(y) {
				return fmt.Errorf("it was NaN before the pass, which hides any change; give the archive other ops")
			} else if !math.IsInf(y, 0) {
				largest = max(largest, math.Abs(y))
			}
		}
		for i, y := range want[n].Floats() {
			if x := got[n].Float(i); x != y && !(math.Abs(x-y) <= tolerance*largest) {
				return fmt.Errorf("element %d is %v, not %v", i, x, y)
			}
		}
	}
	return nil
}

func TestAChangeOfMeaningIsNoticed(t *testing.T) {
	const text = `dscc 1
input @x : f32[4]
output @y : f32[4]
func @model {
  %x = load input @x
  %c = const : f32[] = 2
  %y = mul %x, %c
  store output @y %y
}`
	a := &archive{T: t}
	for _, edit := range [][2]string{{"= 2", "= 2.0001"}, {"mul", "add"}, {"= 2", "= nan"}, {"store output @y %y", ""}} {
		if sameMeaning("simplify", a.parse(text), a.parse(strings.Replace(text, edit[0], edit[1], 1))) == nil {
			t.Errorf("%q became %q unnoticed", edit[0], edit[1])
		}
	}
}
