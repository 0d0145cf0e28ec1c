package roofline

import (
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

const kernels = `dscc 2

kernel @residual matmul[1,64,32] {
  %0 = arg : bf16[64,16]
  %1 = arg : bf16[16,32]
  %2 = arg : f32[64,32]
  %3 = matmul %0, %1 : f32[64,32]
  %4 = add %3, %2 : f32[64,32]
  yield %4
}

kernel @causal matmul[1,64,32] {
  %0 = arg : f32[64,64]
  %1 = arg : f32[64,32]
  %2 = matmul %0, %1 triangle="lower_left" : f32[64,32]
  yield %2
}

kernel @slices map[20] {
  %0 = arg : bf16[10,6]
  %1 = cast %0 : f32[10,6]
  %2 = slice %1 start=[0,0] step=[1,1] : f32[10,2]
  %3 = slice %1 start=[0,4] step=[1,1] : f32[10,2]
  %4 = arg : f32[2]
  %5 = add %2, %3 : f32[10,2]
  %6 = mul %5, %4 : f32[10,2]
  yield %6
}

kernel @lookup map[6] {
  %0 = arg : f32[1000,3]
  %1 = arg : i64[2]
  %2 = gather %0, %1 : f32[2,3]
  yield %2
}

kernel @update scatter[3000] {
  %0 = arg : f32[1000,3]
  %1 = arg : i64[2]
  %2 = arg : f32[2,3]
  %3 = scatter_add %0, %1, %2 : f32[1000,3]
  yield %3
}
`

func TestBounds(t *testing.T) {
	m, err := ir.Parse(kernels)
	if err != nil {
		t.Fatal(err)
	}
	card := Card{Processors: 4, Bandwidth: 1, Flops32: 2, Flops16: 16}
	const product, operands, sums = 2 * 64 * 32 * 16, 2 * (64*16 + 16*32), 4 * 64 * 32
	for i, want := range []Bound{
		{Shape: "bf16[1,64,32] k=16", Bytes: operands + 2*sums, Arithmetic: product, Seconds: operands + 2*sums, ProductSeconds: operands + sums/2},
		{Shape: "f32[1,64,32] k=64", Bytes: 4*64*64 + 2*sums, Arithmetic: 2 * product, Seconds: product, ProductSeconds: product},
		{Shape: "[20]", Bytes: 2*40 + 4*2 + 4*20, Arithmetic: 200, Seconds: 168},
		{Shape: "[6]", Bytes: 4*6 + 8*2 + 4*6, Arithmetic: 200, Seconds: 100},
		{Shape: "[3000]", Bytes: 3*4*6 + 8*2, Arithmetic: 200, Seconds: 100},
	} {
		want.Tiles, want.Waves, want.Occupancy = 5, 2, 5.0/8
		if got := card.Bound(m.Kernels[i], program.Kernel{Tasks: 5, Work: 200}, 1); got != want {
			t.Errorf("%s has %+v, want %+v", m.Kernels[i].Name, got, want)
		}
	}
}
