package cpu

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Neighbours lists the valid schedules that are one choice away from s, for a tuner to try. All give the same bits
// as s: they keep its k-tile, and where a triangle is skipped by whole tiles, its tiles too.
func (m Machine) Neighbours(f *ir.Func, s program.KernelSchedule) (near []program.KernelSchedule) {
	if f.Nest != ir.NestMatMul && f.Nest != ir.NestChain {
		return nil
	}
	try := func(change func(n *program.KernelSchedule)) {
		n := s
		change(&n)
		if ir.Try(func() { n = fitted(f, n); m.Check(f, n) }) == nil && n != s && !slices.Contains(near, n) {
			near = append(near, n)
		}
	}
	scale := func(field func(n *program.KernelSchedule) *int) {
		try(func(n *program.KernelSchedule) { *field(n) *= 2 })
		try(func(n *program.KernelSchedule) { *field(n) = index.CeilDiv(*field(n), 2) })
	}
	scale(func(n *program.KernelSchedule) *int { return &n.BlockRows })
	if f.Nest == ir.NestChain {
		return near
	}
	scale(func(n *program.KernelSchedule) *int { return &n.BlockColumns })
	scale(func(n *program.KernelSchedule) *int { return &n.StripRows })
	scale(func(n *program.KernelSchedule) *int { return &n.PrefetchInterval })
	try(func(n *program.KernelSchedule) { n.LeftInPlace = !n.LeftInPlace })
	for vectors := 2; vectors <= 4 && m.newKernel(f).Anchor().Triangle == ir.Whole; vectors++ {
		try(func(n *program.KernelSchedule) {
			n.TileRows, n.TileColumns = min((m.cpu.Registers-vectors-1)/vectors/2*2, 12), vectors*m.cpu.Lanes
		})
	}
	return near
}

// fitted rounds each size of a schedule to what it must be a multiple of, and cuts it to the kernel's extents.
func fitted(f *ir.Func, s program.KernelSchedule) program.KernelSchedule {
	if f.Nest == ir.NestChain {
		s.BlockRows = evenly(f.Domain[1], roundUp(s.BlockRows, s.TileColumns), s.TileColumns)
		return s
	}
	s.StripRows = roundUp(s.StripRows, s.TileRows)
	s.BlockRows = evenly(f.Domain[1], roundUp(s.BlockRows, s.StripRows), s.StripRows)
	s.BlockColumns = evenly(f.Domain[2], roundUp(s.BlockColumns, s.TileColumns), s.TileColumns)
	s.PrefetchInterval = evenly(s.KTile, s.PrefetchInterval, s.Unroll)
	return s
}
