package bench

import (
	"fmt"
	"testing"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

var floats = []ir.DType{ir.F32, ir.BF16}

// BenchmarkMatMul times a layer's product and its two gradients, packing included.
func BenchmarkMatMul(b *testing.B) {
	targets := map[string]target.Target{"host": target.Native(), "avx2": target.AVX2}
	for _, name := range []string{"host", "avx2"} {
		for _, dtype := range floats {
			for _, size := range [][3]int{{2048, 2048, 2048}, {512, 3072, 768}, {1024, 256, 1024}, {1024, 1024, 256}, {100, 1000, 1000}, {1000, 1000, 100}} {
				for _, form := range []string{"AB", "ABt", "AtB"} {
					if to := targets[name]; to.RunsOn(target.Host()) == nil && (name == "host" || dtype == ir.F32) {
						b.Run(fmt.Sprintf("%s/%v/%dx%dx%d/%s", name, dtype, size[0], size[1], size[2], form), func(b *testing.B) {
							matMul(b, to, dtype, size[0], size[1], size[2], form)
						})
					}
				}
			}
		}
	}
}

func matMul(b *testing.B, to target.Target, dtype ir.DType, m, n, k int, form string) {
	compile(b, to, func(g graph) *ir.Value {
		matrix := func(rows, columns int, transposed bool) *ir.Value {
			if transposed {
				return g.SwapAxes(g.given(dtype, columns, rows), 0, 1)
			}
			return g.given(dtype, rows, columns)
		}
		return g.MatMul(matrix(m, k, form == "AtB"), matrix(k, n, form == "ABt"))
	}).againstArithmetic(dtype, 2*m*n*k)
}

// BenchmarkAttention counts only the two products below the diagonal.
func BenchmarkAttention(b *testing.B) {
	const heads, width = 24, 64
	for _, dtype := range floats {
		for _, length := range []int{128, 256, 1024, 4096} {
			b.Run(fmt.Sprintf("%v/%d", dtype, length), func(b *testing.B) {
				compile(b, target.Native(), func(g graph) *ir.Value {
					each := func() *ir.Value { return g.given(dtype, heads, length, width) }
					return g.Attention(each(), each(), each(), nil, ir.Attrs{Scale: 0.125, Causal: true})
				}).againstArithmetic(dtype, 2*heads*length*length*width)
			})
		}
	}
}

// BenchmarkStreams times the families that memory bounds: maps, rows, columns and scatters.
func BenchmarkStreams(b *testing.B) {
	const rows, columns = 4096, 1024
	for _, c := range []struct {
		name   string
		passes int // over a tensor of rows × columns
		build  func(g graph, x *ir.Value) *ir.Value
	}{
		{"add", 3, func(g graph, x *ir.Value) *ir.Value { return g.Add(x, g.given(ir.F32, rows, columns)) }},
		{"tanh", 2, func(g graph, x *ir.Value) *ir.Value { return g.Op(ir.OpTanh, x) }},
		{"softmax", 2, func(g graph, x *ir.Value) *ir.Value { return g.Softmax(x) }},
		{"layer_norm", 2, func(g graph, x *ir.Value) *ir.Value { return g.LayerNorm(x, 1e-5) }},
		{"cross_entropy", 1, func(g graph, x *ir.Value) *ir.Value { return g.CrossEntropy(x, g.given(ir.I32, rows)) }},
		{"column_sum", 1, func(g graph, x *ir.Value) *ir.Value { return g.Sum(x, 0) }},
		{"scatter", 3, func(g graph, x *ir.Value) *ir.Value {
			return g.Op(ir.OpScatterAdd, g.given(ir.F32, 1000, columns), g.given(ir.I32, rows), x)
		}},
	} {
		b.Run(c.name, func(b *testing.B) {
			compile(b, target.Host(), func(g graph) *ir.Value { return c.build(g, g.given(ir.F32, rows, columns)) }).againstMemory(c.passes * rows * columns * 4)
		})
	}
}
