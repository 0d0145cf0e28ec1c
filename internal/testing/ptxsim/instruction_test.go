package ptxsim

import (
	"fmt"
	"math/big"
	"math/rand/v2"
	"strings"
	"testing"
)

// evaluate runs a warp through body and returns each lane's %r0.
func evaluate(t *testing.T, body string) []uint32 {
	t.Helper()
	m, err := Parse(wrap(body + "; st.global.u32 [%own], %r0;"))
	check(t, err)
	out := make([]byte, 4*warpSize)
	check(t, m.Launch("k", Grid{1, warpSize, 0}, out, nil))
	return decode[uint32](t, out)
}

// TestCorners covers what PTX defines and LLVM IR leaves open, or llc seldom asks for.
// The expected values are worked out from the PTX ISA manual.
func TestCorners(t *testing.T) {
	const asWord = "; selp.u32 %r0, 1, 0, %p"
	floats := strings.NewReplacer("NAN", "0fFFC00001", "ONE", "0f3F800000", "TINY", "0f00000001")
	for body, want := range map[string]uint32{
		"shl.b32 %r0, 1, 64":                           0,
		"shr.s32 %r0, -8, 100":                         0xFFFFFFFF,
		"shf.l.clamp.b32 %r0, 0x11, 0x22, 40":          0x11,
		"shf.r.clamp.b32 %r0, 0x11, 0x22, 40":          0x22,
		"shf.r.wrap.b32 %r0, 0x1100, 0x22, 40":         0x22000011,
		"bfe.s32 %r0, 0x0F00, 8, 4":                    0xFFFFFFFF,
		"bfe.s32 %r0, 0x80000000, 28, 8":               0xFFFFFFF8,
		"bfe.u32 %r0, 0x80000000, 28, 8":               8,
		"bfe.s32 %r0, -1, 4, 0":                        0,
		"bfi.b32 %r0, 0x1AB, 0xFFFF0000, 12, 8":        0xFFFAB000,
		"prmt.b32 %r0, 0x33221180, 0x77665544, 0x7894": 0x77FF0044,
		"szext.wrap.s32 %r0, 0x1F0, 8":                 0xFFFFFFF0,
		"szext.clamp.u32 %r0, -1, 40":                  0xFFFFFFFF,
		"mad.hi.s32 %r0, -1, 5, 3":                     2,
		"abs.s32 %r0, 0x80000000":                      0x80000000,
		"setp.hi.u32 %p, -1, 1" + asWord:               1,

		"mov.b32 {%h0, %h1}, 0x12345678; mov.b32 %r0, {%h1, %h0}":                          0x56781234,
		"{ .reg .b32 tmp; mov.b64 {tmp, %r0}, 0x100000002; } bra end; end: mov.b32 %r1, 0": 1,
		"mov.u32 %r0, 1; { .reg .b32 %r0; mov.u32 %r0, 2; } mov.b32 %r1, 0":                1,

		"add.rn.bf16x2 %r0, 0x3F803F81, 0x3B803B80":             0x3F803F82, // two ties
		"fma.rn.bf16x2 %r0, 0x3FC03FC0, 0x3F833F81, 0x00018001": 0x3FC53FC1, // the least addend breaks them
		"sub.f16x2 %r0, 0x7C004200, 0x7C003C00":                 0x7FFF4000,
		"mul.ftz.f16x2 %r0, 0x84000001, 0x38004000":             0x80000000,
		"max.bf16x2 %r0, 0x7FC08000, 0xBF800000":                0xBF800000,
		"ex2.approx.ftz.bf16x2 %r0, 0x4040FF80":                 0x41000000,
		"tanh.approx.f32 %r0, 0f7F800000":                       0x3F800000,

		"cvt.sat.s8.s32 %r0, -300":                               0xFFFFFF80,
		"cvt.sat.u16.s32 %r0, -300":                              0,
		"cvt.sat.s32.u32 %r0, -1":                                0x7FFFFFFF,
		"cvt.rni.s32.f32 %r0, 0f40200000":                        2,          // 2.5
		"cvt.rmi.s32.f32 %r0, 0fC0200000":                        0xFFFFFFFD, // -2.5
		"cvt.rpi.s32.f32 %r0, TINY":                              1,
		"cvt.rpi.ftz.s32.f32 %r0, TINY":                          0,
		"cvt.rzi.u32.f32 %r0, 0fC0200000":                        0,
		"cvt.rzi.s32.f32 %r0, 0f7F800000":                        0x7FFFFFFF,
		"cvt.rzi.s32.f32 %r0, NAN":                               0,
		"cvt.rz.f32.s32 %r0, 16777219":                           0x4B800001,
		"cvt.rn.f32.s32 %r0, 16777219":                           0x4B800002,
		"cvt.rp.f32.s32 %r0, 16777217":                           0x4B800001,
		"cvt.rp.f32.s32 %r0, -16777217":                          0xCB800000,
		"cvt.rm.f32.s32 %r0, -16777217":                          0xCB800001,
		"cvt.sat.f32.f32 %r0, 0f40200000":                        0x3F800000,
		"cvt.sat.f32.f32 %r0, NAN":                               0,
		"cvt.rn.bf16.f32 %h0, 0f3F818000; cvt.f32.bf16 %r0, %h0": 0x3F820000,
		"cvt.rn.bf16.f32 %h0, 0f3F808000; cvt.f32.bf16 %r0, %h0": 0x3F800000,
		"cvt.rn.bf16.f32 %h0, NAN; cvt.f32.bf16 %r0, %h0":        0x7FFF0000,

		"add.rn.f32 %r0, NAN, ONE":                      0x7FFFFFFF,
		"add.rn.f32 %r0, TINY, TINY":                    2,
		"add.ftz.f32 %r0, TINY, TINY":                   0,
		"max.f32 %r0, NAN, ONE":                         0x3F800000,
		"max.NaN.f32 %r0, NAN, ONE":                     0x7FFFFFFF,
		"min.f32 %r0, 0f00000000, 0f80000000":           0x80000000,
		"setp.eq.ftz.f32 %p, TINY, 0f00000000" + asWord: 1,
		"lg2.approx.f32 %r0, 0f41000000":                0x40400000,
		"rsqrt.approx.f32 %r0, 0f40800000":              0x3F000000,
		"tanh.approx.f32 %r0, 0fFF800000":               0xBF800000,
	} {
		if got := evaluate(t, floats.Replace(body))[0]; got != want {
			t.Errorf("%s gives %#x, want %#x", body, got, want)
		}
	}
}

func TestShuffleModes(t *testing.T) {
	const none = -1
	for _, test := range []struct {
		mode, operands string
		from           func(lane int) int
	}{
		{"bfly", "5, 31", func(lane int) int { return lane ^ 5 }},
		{"idx", "39, 31", func(int) int { return 7 }},
		{"idx", "2, 0x181F", func(lane int) int { return lane/8*8 + 2 }},
		{"up", "3, 0", func(lane int) int { return max(lane-3, none) }},
		{"down", "3, 0x101F", func(lane int) int {
			if lane%16 >= 13 {
				return none
			}
			return lane + 3
		}},
	} {
		// A lane with no source keeps its own value, and the predicate says so: here that adds 100.
		body := fmt.Sprintf("mov.u32 %%r0, %%t; shfl.sync.%s.b32 %%r0|%%p, %%r0, %s, -1; @!%%p add.u32 %%r0, %%r0, 100", test.mode, test.operands)
		for lane, got := range evaluate(t, body) {
			want := test.from(lane)
			if want == none {
				want = lane + 100
			}
			if int(got) != want {
				t.Errorf("%s %s: lane %d has %d, want %d", test.mode, test.operands, lane, got, want)
			}
		}
	}
}

// The witnesses settle ldmatrix in both of its forms, and stmatrix must undo each.
func TestStoreMatricesUndoesLoadMatrices(t *testing.T) {
	for _, form := range []string{"", ".trans"} {
		matrix := "matrix.sync.aligned.m8n8.x1" + form + ".shared.b16"
		body := "mov.u32 %r2, s; mad.lo.u32 %r2, %t, 16, %r2; mad.lo.u32 %r1, %t, 0x10001, 0x4000; st" + matrix + " [%r2+12], {%r1};" +
			" bar.warp.sync -1; ld" + matrix + " {%r0}, [%r2+12]"
		for lane, got := range evaluate(t, body) {
			if want := uint32(lane*0x10001 + 0x4000); got != want {
				t.Errorf("%q: lane %d has %#x, want %#x", form, lane, got, want)
			}
		}
	}
}

// TestFMARoundsOnce aims at products halfway between two float32s, with an addend too small for a float64 sum to keep.
func TestFMARoundsOnce(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 8))
	exact := func(x float32) *big.Float { return big.NewFloat(float64(x)).SetPrec(600) }
	for range 2000 {
		a, b := float32(4097+2*rng.IntN(800)), float32(4097+2*rng.IntN(800))
		c := float32(rng.NormFloat64()) / (1 << 40)
		product := exact(a).Mul(exact(a), exact(b))
		if want, _ := product.Add(product, exact(c)).Float32(); fma32(a, b, c) != want {
			t.Fatalf("%v*%v + %v is %v, want %v", a, b, c, fma32(a, b, c), want)
		}
	}
}
