package runtime

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file is the part of Validate that only a GPU's program needs.

func (v *validator) hostSpan(s program.Span) error {
	if offset, size := s.Offset-program.HostBase, v.program.HostBytes; s.Bytes < 0 || s.Bytes > size-offset || offset%program.Alignment != 0 || size == 0 {
		return fmt.Errorf("%d bytes at %d are not an aligned part of the host arena of %d", s.Bytes, offset, size)
	}
	return nil
}

// spaces checks that each buffer of a valid instruction is on the side that works on it.
func (v *validator) spaces(in program.Instr) error {
	for i, span := range in.Buffers {
		want := false
		switch {
		case in.Op == ir.OpCall:
			want = v.program.Kernels[in.Kernel].Host
		case in.Op == ir.OpCopy:
			want = in.Buffers[0].OnHost()
		case in.Op.IsTransfer():
			want = (in.Op == ir.OpToHost) == (i >= len(in.Buffers)/2)
		}
		if span.OnHost() != want {
			return fmt.Errorf("buffer %d of a %s is in the wrong arena", i, in.Op)
		}
	}
	return nil
}

func validateTransfer(sizes []int) error {
	if half := len(sizes) / 2; half == 0 || !slices.Equal(sizes[:half], sizes[half:]) {
		return fmt.Errorf("buffers of %v bytes are not tensors and their copies", sizes)
	}
	return nil
}

func validateGPU(p *program.Program) error {
	if p.HostBytes < 0 || p.HostBytes > maxBytes || p.HostBytes > 0 && !p.Target.IsGPU() {
		return fmt.Errorf("a program for %v cannot have a host arena of %d bytes", p.Target, p.HostBytes)
	}
	for _, r := range p.Routines {
		for _, in := range r.Instrs {
			adds := (in.Op == ir.OpAllReduce || in.Op == ir.OpReduceScatter) && in.DType.IsFP8()
			if adds && p.Target.IsGPU() && !isAdder(p.Routine(program.SumRoutine(in.Group, in.DType)), p.Mesh.Size(in.Group)) {
				return errors.New("a sum of 8-bit floats has no kernel to add them")
			}
		}
	}
	return nil
}

func isAdder(r *program.Routine, ranks int) bool {
	if r == nil || len(r.Instrs) != 1 || r.Instrs[0].Op != ir.OpCall || len(r.Instrs[0].Buffers) != 2 {
		return false
	}
	terms, sums := r.Instrs[0].Buffers[0], r.Instrs[0].Buffers[1]
	return sums.Bytes > 0 && terms.Bytes == ranks*sums.Bytes && !terms.OnHost()
}
