package program

import (
	"slices"
	"testing"
)

func TestLossScale(t *testing.T) {
	dynamic := func(initial float64, window, hysteresis int) LossScale {
		return LossScale{Initial: initial, Dynamic: true, Window: window, Hysteresis: hysteresis, Min: 1}
	}
	consecutive := dynamic(256, 100, 2)
	consecutive.Consecutive = true

	for _, test := range []struct {
		name  string
		scale LossScale
		steps string    // x overflows
		want  []float64 // the scale after each step, up to one that ends the run
	}{
		{"none", LossScale{}, "x.x", []float64{1, 1, 1}},
		{"static", LossScale{Initial: 128}, "xx..", []float64{128, 128, 128, 128}},
		{"stays, then halves", dynamic(65536, 1000, 2), "xxx", []float64{65536, 32768, 16384}},
		{"recovers", dynamic(256, 2, 2), "xx...", []float64{256, 128, 128, 128, 256}},
		{"doubles in each window", dynamic(256, 2, 2), ".....", []float64{256, 256, 512, 512, 1024}},
		{"doubling restores the hysteresis", dynamic(256, 1, 2), "x..xx", []float64{256, 256, 512, 512, 256}},
		{"a clean step does not", dynamic(256, 100, 2), "x.x", []float64{256, 256, 128}},
		{"unless it is consecutive", consecutive, "x.xx", []float64{256, 256, 256, 128}},
		{"a tolerated overflow restarts the window", dynamic(256, 2, 2), "..x...", []float64{256, 256, 256, 256, 256, 512}},
		{"fatal at the minimum", dynamic(2, 1000, 2), "xxxx", []float64{2, 1}},
		{"no hysteresis", dynamic(2, 1000, 0), "xxx", []float64{1}},
		{"stays finite", dynamic(MaxLossScale, 1, 2), "...", []float64{MaxLossScale, MaxLossScale, MaxLossScale}},
	} {
		var got []float64
		state, ok := test.scale.Start(), false
		for _, step := range test.steps {
			if state, ok = test.scale.Next(state, step == 'x'); !ok {
				break
			}
			got = append(got, state.Scale)
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: %s gives %v, want %v", test.name, test.steps, got, test.want)
		}
	}
}
