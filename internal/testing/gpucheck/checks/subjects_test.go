package main

import "testing"

// Tiny models take other schedules, so only the full size shows this.
func TestGPT2CompilesWithoutTMA(t *testing.T) {
	b := new(suite).gpt2().subject
	b.withoutTMA = true
	p, err := b.compile("sm_90a")
	if err != nil {
		t.Fatal(err)
	}
	for _, k := range p.Layout().Kernels {
		if len(k.TensorMaps) > 0 {
			t.Errorf("%s has tensor maps", k.Name)
		}
	}
}
