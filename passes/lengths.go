package passes

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

// AddLength gives a model an entry point for shorter sequences, before [Run]. short is the same model, built for them.
func AddLength(m, short *ir.Module) error {
	positions, err := shorterLength(short.WithRole(ir.Input), m.WithRole(ir.Input))
	if err != nil {
		return err
	}
	entry := strconv.Itoa(positions)
	if positions == 0 || slices.Contains(m.Entries(), entry) {
		return badinput.Errorf("a sequence length is given twice; give each once")
	}
	if err := m.AddEntry(entry, short); err != nil {
		return badinput.Errorf("%w", err)
	}
	m.FuncOf(entry, ir.Model).Length = positions
	return nil
}

// checkLength refuses a function that says it is for shorter sequences, and whose inputs are not.
func checkLength(m *ir.Module, f *ir.Func) error {
	if f.Length == 0 {
		return nil
	}
	positions, err := shorterLength(m.WithRoleOf(f.Entry, ir.Input), m.WithRole(ir.Input))
	if err == nil && positions != f.Length {
		return badinput.Errorf("entry point %q is for a length of %d, and its inputs are not the main one's cut to that; correct its length, or remove it", f.Entry, f.Length)
	}
	return err
}

// length is that of the view's entry point, if it is the main one for shorter sequences, and otherwise 0.
func (c *compilation) length() (positions int) {
	for _, f := range c.Funcs {
		if f.Entry == c.entry {
			positions = max(positions, f.Length)
		}
	}
	return positions
}

// shorterLength is the extent to which some inputs cut the second axis of the full ones, or 0 if they are the same.
// It is an error if they differ in another way.
func shorterLength(inputs, full []*ir.Global) (positions int, err error) {
	if len(inputs) != len(full) {
		return 0, badinput.Errorf("the shorter model has %d inputs, and the full one %d; give the same model", len(inputs), len(full))
	}
	for i, g := range inputs {
		switch {
		case full[i].Name != g.Name:
			return 0, badinput.Errorf("the shorter model has %v, which the full one lacks; give the same model", g)
		case g.Type.Equal(full[i].Type):
		case g.Rank() > 1 && g.Rank() == full[i].Rank() && g.DType == full[i].DType && g.Shape[1] < full[i].Shape[1] &&
			cmp.Or(positions, g.Shape[1]) == g.Shape[1] && full[i].Shape.With(1, g.Shape[1]).Equal(g.Shape):
			positions = g.Shape[1]
		default:
			return 0, badinput.Errorf("%v is %v at full length and %v at another; only the second axis may change, and only by shrinking", g, full[i].Type, g.Type)
		}
	}
	return positions, nil
}
