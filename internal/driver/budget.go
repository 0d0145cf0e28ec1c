package driver

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
)

// Budget is the memory of one rank.
type Budget struct{ Needed, Allowed int }

// Fits reports whether the rank is allowed what it needs.
func (b Budget) Fits() bool { return b.Needed <= b.Allowed }

// usableShare leaves a part of the free memory to the data, the compiler and other programs.
const usableShare = 0.8

// Budget compares what a rank of p needs with a limit. If that is 0, the ranks share most of what this machine has free.
func (p *Program) Budget(limit int) (Budget, error) {
	b, ranks := Budget{cpu.Footprint(p.Largest(), 1), limit}, p.config.Ranks
	unknown := func(reason string) error {
		return badinput.Errorf("%s; give the memory of a rank with %v", reason, option.MemoryLimit.Taking("BYTES"))
	}
	switch {
	case limit > 0:
	case launch.Several():
		return b, unknown("each of a launcher's processes would find another amount of free memory, and so choose another plan")
	case p.Target().IsGPU():
		cards, err := cuda.Cards()
		if err != nil {
			return b, unknown("there is no GPU here to fit the job to")
		}
		smallest := slices.MinFunc(cards, func(a, b cuda.Card) int { return cmp.Compare(a.Bytes, b.Bytes) })
		b.Allowed = int(usableShare*float64(smallest.Bytes)) / ((ranks + len(cards) - 1) / len(cards))
	default:
		free, known := cpu.AvailableMemory()
		if !known {
			return b, unknown("this system does not say how much memory is free")
		}
		b = Budget{p.hostBytes(RunOptions{}, max(launch.Cores()/ranks, 1)), int(usableShare*float64(free)) / ranks}
	}
	return b, nil
}
