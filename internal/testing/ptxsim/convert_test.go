package ptxsim

import "testing"

// The expected values are worked out from the PTX ISA manual.
func TestNarrowFloats(t *testing.T) {
	const asWord = "; cvt.u32.u16 %r0, %h0"
	for body, want := range map[string]uint32{
		"cvt.rn.f16.f32 %h0, 0f477FEFFF" + asWord:   0x7BFF, // just below 65520
		"cvt.rn.f16.f32 %h0, 0fC77FF000" + asWord:   0xFC00,
		"cvt.rn.f16.f32 %h0, 0f33C00000" + asWord:   2, // 3·2⁻²⁵
		"cvt.rn.f16.f32 %h0, 0fFFC00000" + asWord:   0x7FFF,
		"mov.b16 %h0, 0x8001; cvt.f32.f16 %r0, %h0": 0xB3800000,

		"cvt.rn.satfinite.e4m3x2.f32 %h0, 0f3F800000, 0fFF800000" + asWord: 0x38FE, // 1, -∞
		"cvt.rn.satfinite.e4m3x2.f32 %h0, 0f3F880000, 0f3F980000" + asWord: 0x383A, // two ties
		"cvt.rn.satfinite.e5m2x2.f32 %h0, 0fFFC00000, 0f7F800000" + asWord: 0x7F7B,
		"mov.b16 %h0, 0xFE01; cvt.rn.f16x2.e4m3x2 %r0, %h0":                0xDF001800, // -448, 2⁻⁹
		"mov.b16 %h0, 0xFF78; cvt.rn.f16x2.e4m3x2 %r0, %h0":                0x7FFF5C00,
		"mov.b16 %h0, 0xFC7D; cvt.rn.f16x2.e5m2x2 %r0, %h0":                0xFC007FFF,
	} {
		if got := evaluate(t, body)[0]; got != want {
			t.Errorf("%s gives %#x, want %#x", body, got, want)
		}
	}
	_, err := Parse(wrap("cvt.rn.e4m3x2.f32 %h0, %r0, %r1;"))
	expect(t, err, "needs one of .satfinite")
}
