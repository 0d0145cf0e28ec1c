package ir

import (
	"encoding/base64"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// TextVersion is the version of the text form that this package writes. It reads every version up to it.
const TextVersion = 2

// Tensors with more elements than this are printed in base64.
const maxListedElements = 64

// String returns the text form, which [Parse] reads back to an equal module. It reads every first value.
func (m *Module) String() string { return m.text(true) }

// Outline is the text form without the first values of parameters and buffers, which can be huge.
func (m *Module) Outline() string { return m.text(false) }

func (m *Module) text(weights bool) string {
	var w strings.Builder
	fmt.Fprintf(&w, "dscc %d\n", TextVersion)
	m.Mesh.write(&w)
	m.write(&w, weights)
	for i, stage := range m.Stages {
		fmt.Fprintf(&w, "\nstage %d\n", i)
		stage.write(&w, weights)
	}
	return w.String()
}

func (m *Mesh) write(w *strings.Builder) {
	if m == nil {
		return
	}
	axes := make([]string, len(m.Axes))
	for i, axis := range m.Axes {
		axes[i] = fmt.Sprintf("%q = %d", axis.Name, axis.Size)
	}
	fmt.Fprintf(w, "\nmesh [%s]\n", strings.Join(axes, ", "))
	for _, g := range m.Groups {
		fmt.Fprintf(w, "group %q%s\n", g.Name, propertyText(g.properties()))
	}
}

func (f *Facts) text() string {
	var w strings.Builder
	for _, p := range f.properties() {
		if text := p.String(); text != "" {
			w.WriteString("fact" + text + "\n")
		}
	}
	for _, op := range slices.Sorted(maps.Keys(f.Ops)) {
		for _, dtype := range slices.Sorted(maps.Keys(f.Ops[op])) {
			fmt.Fprintf(&w, "fact ops %s : %v = %d\n", symbol(op), dtype, f.Ops[op][dtype])
		}
	}
	return w.String()
}

func (s *Sharding) text() (text string) {
	if s.Sharded() {
		text = " shard of " + s.Whole.String() + propertyText(s.properties())
	}
	return text + property{"partial", &s.Partial}.String()
}

func (g *Global) write(w *strings.Builder, weights bool) {
	fmt.Fprintf(w, "%v%v : %v%s", g, property{"entry", &g.Entry}, g.Type, g.Sharding.text())
	for _, alias := range g.Aliases {
		fmt.Fprintf(w, " alias %q", alias)
	}
	w.WriteString(propertyText(g.properties()))
	if g.Init != nil && (weights || g.Role == Constant) {
		if value, err := ReadAll(g.Init); err != nil {
			fmt.Fprintf(w, " # its first value cannot be read: %q", err)
		} else if value.DType == g.WholeType().DType {
			w.WriteString(" = " + literal(value))
		} else {
			fmt.Fprintf(w, " = %v %s", value.DType, literal(value))
		}
	}
	w.WriteByte('\n')
}

func (m *Module) write(w *strings.Builder, weights bool) {
	if facts := m.Facts.text(); facts != "" {
		w.WriteString("\n" + facts)
	}
	if len(m.Globals)+len(m.Classes) > 0 {
		w.WriteByte('\n')
	}
	for _, path := range slices.Sorted(maps.Keys(m.Classes)) {
		fmt.Fprintf(w, "class %s : %q\n", symbol(path), m.Classes[path])
	}
	for _, g := range m.Globals {
		g.write(w, weights)
	}
	for _, f := range slices.Concat(m.Kernels, m.Funcs) {
		w.WriteString("\n" + f.String())
	}
	for _, s := range m.Schedules {
		w.WriteString("\n" + s.String())
	}
}

func (s Schedule) String() string {
	text := "schedule " + symbol(s.Name) + " {\n"
	for _, loop := range s.Loops {
		names := make([]string, len(loop.Funcs))
		for i, name := range loop.Funcs {
			names[i] = symbol(name)
		}
		text += fmt.Sprintf("  repeat %d: %s\n", loop.Times, strings.Join(names, ", "))
	}
	return text + "}\n"
}

func (g *Global) String() string { return g.Role.String() + " " + symbol(g.Name) }

func (f *Func) String() string {
	var w strings.Builder
	if f.Nest == NestNone {
		fmt.Fprintf(&w, "func %s%s {\n", symbol(f.Name), propertyText(f.properties()))
	} else {
		fmt.Fprintf(&w, "kernel %s %v%v%s {\n", symbol(f.Name), f.Nest, f.Domain, propertyText(f.properties()))
	}
	numbers := make(map[*Value]int, len(f.Values))
	list := func(values []*Value) string {
		words := make([]string, len(values))
		for i, v := range values {
			words[i] = " %" + strconv.Itoa(numbers[v])
		}
		return strings.Join(words, ",")
	}
	for i, v := range f.Values {
		numbers[v] = i
		w.WriteString("  ")
		if v.Op != OpStore && v.Op != OpUnshard {
			fmt.Fprintf(&w, "%%%d = ", i)
		}
		w.WriteString(v.Op.String() + v.subject() + list(v.Args) + v.attrText())
		if v.DType != Void {
			w.WriteString(" : " + v.Type.String())
		}
		if v.Op == OpConst {
			w.WriteString(" = " + literal(v.Data))
		}
		if v.Sharding != nil {
			w.WriteString(" {" + strings.TrimSpace(v.Sharding.text()) + "}")
		}
		if v.Scope != "" {
			w.WriteString(" in " + strconv.Quote(v.Scope))
		}
		w.WriteByte('\n')
	}
	if f.Nest != NestNone {
		w.WriteString("  yield" + list(f.Results) + "\n")
	}
	return w.String() + "}\n"
}

// Signature is equal for two ops exactly when they compute the same from the same operands.
func (v *Value) Signature() string {
	text := v.Op.String() + v.subject() + v.attrText() + v.Type.String()
	if v.Op == OpConst {
		text += string(v.Data.Data)
	}
	return text
}

func (v *Value) subject() string {
	switch {
	case v.Global != nil:
		return " " + v.Global.String()
	case v.Kernel != nil:
		return " " + symbol(v.Kernel.Name)
	}
	return ""
}

func (v *Value) attrText() string {
	if ops[v.Op].attrs == "" {
		return ""
	}
	text := ""
	for name := range strings.FieldsSeq(ops[v.Op].attrs) {
		switch field := attrFields[name](&v.Attrs).(type) {
		case *[]int:
			text += " " + name + "=" + Shape(*field).String()
		case *[]Shape:
			text += " " + name + "=" + strings.ReplaceAll(fmt.Sprint(*field), " ", ",")
		case *[]string:
			if len(*field) > 0 {
				text += " " + name + "=" + quoteAll(*field)
			}
		case *int:
			if name != "stream" && name != "distinct" || *field != 0 {
				text += " " + name + "=" + strconv.Itoa(*field)
			}
		case *float64:
			if *field != 0 {
				text += " " + name + "=" + strconv.FormatFloat(*field, 'g', -1, 64)
			}
		case *bool:
			if *field {
				text += " " + name
			}
		case *string:
			if *field != "" {
				text += " " + name + "=" + strconv.Quote(*field)
			}
		}
	}
	return text
}

func symbol(name string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./"
	if name != "" && strings.Trim(name, plain) == "" {
		return "@" + name
	}
	return "@" + strconv.Quote(name)
}

func literal(t *Tensor) string {
	listable := t.Size() <= maxListedElements
	var words []string
	for i := 0; listable && i < t.Size(); i++ {
		if !t.DType.IsFloat() {
			words = append(words, strconv.FormatInt(t.Int(i), 10))
			continue
		}
		listable = !math.IsNaN(t.Float(i)) // a word would lose the NaN's payload
		words = append(words, strings.ToLower(strconv.FormatFloat(t.Float(i), 'g', -1, max(32, 8*t.DType.Size()))))
	}
	switch {
	case !listable:
		return `"` + base64.StdEncoding.EncodeToString(t.Data) + `"`
	case t.Rank() == 0:
		return words[0]
	}
	return "[" + strings.Join(words, ", ") + "]"
}

// MarshalText gives the name that IR text uses.
func (op Op) MarshalText() ([]byte, error) { return []byte(op.String()), nil }
