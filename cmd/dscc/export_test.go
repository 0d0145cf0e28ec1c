package main

import (
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

func TestTiedWeightsGoBackUnderEveryName(t *testing.T) {
	const stored, alias = "lm_head.weight", "transformer.wte.weight"
	c, output := loadCase(t, "gpt2-ddp"), filepath.Join(t.TempDir(), "trained.onnx")
	train, _, weights := c.train(t, c.Model, "--steps", "1")
	expect(t, train, exitOK)
	saved := readTensors(t, weights)
	if saved[alias] == nil || !saved[alias].Equal(saved[stored]) {
		t.Fatalf("%s was not saved with the value of %s", alias, stored)
	}

	asTransformers := edited(t, weights, func(w map[string]*ir.Tensor) { delete(w, stored) })
	expect(t, command(t, "compile", c.Model, c.job(), "--weights", asTransformers, "-o", t.TempDir()), exitOK)
	untied := edited(t, weights, func(w map[string]*ir.Tensor) { w[alias] = ir.NewTensor(w[alias].Type) })
	expect(t, command(t, "compile", c.Model, c.job(), "--weights", untied, "-o", t.TempDir()), exitBadInput, "the model ties them")
	asT5 := edited(t, weights, func(w map[string]*ir.Tensor) { w["shared.weight"] = w[alias] })
	expect(t, command(t, "export", c.Model, "--weights", asT5, "-o", output), exitOK)
	another := edited(t, weights, func(w map[string]*ir.Tensor) { w["shared.weight"] = ir.NewTensor(w[alias].Type) })
	expect(t, command(t, "export", c.Model, "--weights", another, "-o", output), exitBadInput, `no place for "shared.weight"`)

	expect(t, command(t, "export", c.Model, "--weights", asTransformers, "-o", output), exitOK)
	m, err := onnx.Load(output, onnx.Options{MicroBatch: 1})
	check(t, err)
	for _, p := range m.WithRole(ir.Param) {
		if got, err := ir.ReadAll(p.Init); err != nil || !got.Equal(saved[p.Name]) {
			t.Errorf("the exported %s is not the trained one", p.Name)
		}
	}
	expect(t, command(t, "export", output, "--weights", weights, "-o", output), exitBadInput, "would overwrite")
}
