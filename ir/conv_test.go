package ir_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// position is where element i of a shape lies on each axis.
func position(shape ir.Shape, i int) []int {
	at := make([]int, len(shape))
	for axis, stride := range shape.Strides() {
		at[axis] = i / stride % shape[axis]
	}
	return at
}

// eachTerm visits the flat indices of every product y += x·w in the definition of a convolution.
func eachTerm(x, w, y ir.Shape, sweeps []ir.Sweep, visit func(x, w, y int)) {
	perGroup := w[0] / (x[len(x)-1] / w[1])
	for i := range y.Size() {
		out := position(y, i)
		channel := out[len(out)-1]
		for j := range w[1:].Size() {
			tap, at, inside := position(w[1:], j), out[0], true
			for axis, s := range sweeps {
				along := s.Start + out[axis+1]*s.Step + tap[axis+1]*s.Dilation
				at, inside = at*x[axis+1]+along, inside && 0 <= along && along < x[axis+1]
			}
			if inside {
				visit(at*x[len(x)-1]+channel/perGroup*w[1]+tap[0], channel*w[1:].Size()+j, i)
			}
		}
	}
}

func TestConvolutionsMatchTheirDefinition(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	upTo := func(n int) int { return 1 + r.IntN(n) }
	integers := func(shape ir.Shape) *ir.Tensor { // whose sums are exact
		x := ir.NewTensor(ir.TypeOf(ir.F32, shape...))
		for i := range x.Size() {
			x.SetFloat(i, float64(r.IntN(9)-4))
		}
		return x
	}
	for range 100 {
		groups, image, kernel := upTo(3), ir.Shape{upTo(2)}, ir.Shape{0, upTo(3)}
		var sweeps []ir.Sweep
		for range upTo(3) {
			s := ir.Sweep{Start: r.IntN(6) - 4, Step: upTo(3), Dilation: upTo(2), Positions: upTo(3), Taps: upTo(3)}
			sweeps, image, kernel = append(sweeps, s), append(image, upTo(5)), append(kernel, s.Taps)
		}
		kernel[0], image = groups*upTo(2), append(image, groups*kernel[1])

		m := &ir.Module{}
		b, x, w := m.NewFunc(ir.Model), integers(image), integers(kernel)
		conv := b.Conv(b.Const(x), b.Const(w), sweeps)
		g := integers(conv.Shape)
		adjoint := b.ConvTranspose(b.Const(g), b.Const(w), sweeps, image)
		y, dx, dw := make([]float64, g.Size()), make([]float64, x.Size()), make([]float64, w.Size())
		eachTerm(image, kernel, conv.Shape, sweeps, func(i, j, k int) {
			y[k] += x.Float(i) * w.Float(j)
			dx[i] += g.Float(k) * w.Float(j)
			dw[j] += g.Float(k) * x.Float(i)
		})

		want := map[*ir.Global][]float64{}
		expect := func(name string, v *ir.Value, values []float64) {
			output := m.Declare(ir.Output, name, v.Type)
			b.Store(output, v)
			want[output] = values
		}
		expect("conv", conv, y)
		expect("conv_transpose", adjoint, dx)
		expect("conv's weight gradient", b.ConvWeightGradient(conv, b.Const(g)), dw)
		expect("conv_transpose's weight gradient", b.ConvWeightGradient(adjoint, b.Const(x)), dw)
		state := interp.State{}
		if err := state.Run(m, ir.Model); err != nil {
			t.Fatal(err)
		}
		for output, values := range want {
			if got := state[output].Floats(); !slices.Equal(got, values) {
				t.Fatalf("%s of %v by %v along %+v is %v, want %v", output.Name, image, kernel, sweeps, got, values)
			}
		}
	}
}
