package ir

import (
	"fmt"
	"slices"
)

// Entries lists the entry points, in the order of their first functions. The main one is "".
//
// An entry point is one way to run the model, such as a shorter sequence length. It has functions and data
// of its own, and shares the module's state and its memory.
func (m *Module) Entries() []string {
	entries := []string{""}
	for _, f := range m.Funcs {
		if !slices.Contains(entries, f.Entry) {
			entries = append(entries, f.Entry)
		}
	}
	return entries
}

// AddEntry adds a copy of another model as an entry point. Its parameters and buffers must be some of m's, by name.
// If there is an error, m may have gained some globals.
func (m *Module) AddEntry(entry string, model *Module) error {
	return Try(func() {
		if slices.Contains(m.Entries(), entry) {
			Fail("there is an entry point %q already", entry)
		} else if len(model.Funcs) != 1 || model.Func(Model) == nil {
			Fail("entry point %q needs one function, @%s", entry, Model)
		}
		adopted := map[*Global]*Global{}
		for _, g := range model.Globals {
			adopted[g] = m.adopt(entry, g)
		}
		f := model.Func(Model).Clone(Model)
		for _, v := range f.Values {
			v.Global = adopted[v.Global]
		}
		f.Entry, m.Funcs = entry, append(m.Funcs, f)
	})
}

// adopt returns the global of m's that stands for one of another model's, adding it unless it is shared.
func (m *Module) adopt(entry string, g *Global) *Global {
	own, existing := *g, m.Global(g.Role, g.Name)
	switch shares := existing != nil && existing.Type.Equal(g.Type); {
	case g.Role.IsData():
		own.Entry = entry
	case shares && (g.Role != Constant || existing.Literal().Equal(g.Literal())):
		return existing
	case g.Role == Constant: // such as a table of positions, which follows the length
		for n := 1; m.Global(Constant, own.Name) != nil; n++ {
			own.Name = fmt.Sprint(g.Name, ".", n)
		}
	case g.Role != Control || existing != nil:
		Fail("%v is %v in entry point %q, and not in the main one; entry points must share all their state", g, g.Type, entry)
	}
	return m.Add(&own)
}
