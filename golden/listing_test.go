package golden

import (
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// listing prints a program: the place of each tensor, and the instructions of some routines.
// A buffer is written as a range of bytes, or by name if it is exactly some state's.
func listing(p *program.Program, kernels []*ir.Func, shows func(routine string) bool) string {
	var text strings.Builder
	fmt.Fprintf(&text, "arena of %d bytes\n", p.ArenaBytes)
	names, table := map[program.Span]string{}, tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, t := range p.Tensors {
		span, name := program.Span{Offset: t.Offset, Bytes: t.Bytes()}, fmt.Sprintf("%v @%s", t.Role, t.Name)
		if t.Role != ir.Activation { // a temporary may borrow an activation's place
			names[span] = name
		}
		fmt.Fprintf(table, "  %s\t%s : %v%s\n", byteRange(span), name, t.Type, inputRules(t))
	}
	table.Flush()

	list := func(spans []program.Span) string {
		words := make([]string, len(spans))
		for i, span := range spans {
			if words[i] = names[span]; words[i] == "" {
				words[i] = byteRange(span)
			}
		}
		return strings.Join(words, ", ")
	}
	for _, r := range p.Routines {
		if !shows(r.Name) {
			continue
		}
		fmt.Fprintf(&text, "\nroutine %s\n", r.Name)
		for _, in := range r.Instrs {
			switch in.Op {
			case ir.OpCall:
				k := kernels[in.Kernel]
				args := len(k.Args())
				fmt.Fprintf(&text, "  launch %s(%s) -> %s\n", k.Name, list(in.Buffers[:args]), list(in.Buffers[args:]))
			case ir.OpCopy:
				fmt.Fprintf(&text, "  copy %s -> %s\n", list(in.Buffers[:1]), list(in.Buffers[1:]))
			case ir.OpWait:
				fmt.Fprintf(&text, "  wait #%d\n", in.Ticket)
			default:
				fmt.Fprintf(&text, "  %s #%d over %s, %v: %s\n", in.Op, in.Ticket, in.Group, in.DType, list(in.Buffers))
			}
		}
	}
	return text.String()
}

func byteRange(s program.Span) string { return fmt.Sprintf("[%d:%d]", s.Offset, s.Offset+s.Bytes) }

func inputRules(t program.Tensor) (text string) {
	if t.Limit > 0 {
		text += fmt.Sprintf(", in [0, %d)", t.Limit)
	}
	if t.Labels {
		text += fmt.Sprintf(" or %d", ir.IgnoreLabel)
	}
	if t.Default != "" {
		text += ", by default @" + t.Default
	}
	return text
}
