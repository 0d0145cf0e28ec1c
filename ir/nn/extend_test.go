package nn

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

func tripler(t *testing.T) *ir.Module {
	return built(t)(Build(0, func(b *Builder) {
		b.Output("y", b.Mul(b.Input("x", ir.F32, 2), b.Param("w", Constant(3), 2)))
	}))
}

func TestExtend(t *testing.T) {
	model := tripler(t)
	before := model.String()
	extended := built(t)(Extend(model, 0, func(b *Builder, base Base) {
		y := b.Add(base.Output("y"), b.Param("shift", Constant(100), 2))
		b.Output("loss", b.Total(b.Add(b.Mul(y, base.Input("x")), b.Shared("w"))))
		b.Output("shifted", y)
	}))
	if diff := cmp.Diff([]float64{103*1 + 3 + 106*2 + 3}, run(t, extended, 1, 2)); diff != "" {
		t.Error(diff)
	}
	var outputs []string
	for _, g := range extended.WithRole(ir.Output) {
		outputs = append(outputs, g.Name)
	}
	if diff := cmp.Diff([]string{"loss", "shifted", "y"}, outputs); diff != "" {
		t.Error(diff)
	}
	if model.String() != before {
		t.Error("Extend changed the model that it was given")
	}
}

func TestExtendMistakes(t *testing.T) {
	model := tripler(t)
	refused := func(m *ir.Module, phrase string, define func(*Builder, Base)) {
		t.Helper()
		if _, err := Extend(m, 0, define); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want %q", err, phrase)
		}
	}
	refused(model, `no output "logits"; it has ["y"]`, func(_ *Builder, base Base) { base.Output("logits") })
	refused(model, `no input "y"; it has ["x"]`, func(_ *Builder, base Base) { base.Input("y") })
	refused(model, "call Output", func(*Builder, Base) {})
	refused(model, `already a param "w"`, func(b *Builder, _ Base) { b.Param("w", Constant(0), 2) })
	refused(nil, "only a model", nil)
	refused(&ir.Module{}, "only a model", nil)
}
