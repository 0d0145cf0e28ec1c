package plan

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/roofline"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Roofline is the least time that a GPU's kernels could take in a step, at its peak rates. No card reaches it.
// For a pipeline it covers one rank of every stage.
type Roofline struct {
	Card           roofline.Card `json:"card"`
	Seconds        float64       `json:"seconds"`
	ProductSeconds float64       `json:"product_seconds"` // of its matmuls and attention alone
	Kernels        []KernelBound `json:"kernels"`         // those that take the most of the step come first
}

// KernelBound is one kernel's part of a [Roofline].
type KernelBound struct {
	Name     string `json:"name"`
	Scope    string `json:"scope"` // the module of its first launch
	Launches int    `json:"launches"`
	roofline.Bound
}

// StepSeconds is the time of all its launches.
func (k KernelBound) StepSeconds() float64 { return float64(k.Launches) * k.Seconds }

// RooflineOf takes a program for a GPU.
func RooflineOf(p *driver.Program) (*Roofline, error) {
	r, launched := &Roofline{Card: roofline.CardOf(p.Target())}, p.Layout().Kernels
	kernels := make([]KernelBound, len(launched))
	for _, part := range p.Layout().Parts() {
		routines, err := runtime.StepRoutines(part)
		if err != nil {
			return nil, err
		}
		for _, routine := range routines {
			for _, in := range routine.Instrs {
				if in.Op == ir.OpCall {
					k := &kernels[in.Kernel]
					k.Launches, k.Scope = k.Launches+1, cmp.Or(k.Scope, in.Scope)
				}
			}
		}
	}
	shares := filled(p)
	for i, k := range kernels {
		if k.Launches == 0 || launched[i].Host {
			continue
		}
		k.Name, k.Bound = launched[i].Name, r.Card.Bound(p.Final().Kernels[i], launched[i], cmp.Or(shares[i], 1))
		r.Kernels = append(r.Kernels, k)
		r.Seconds += k.StepSeconds()
		r.ProductSeconds += float64(k.Launches) * k.ProductSeconds
	}
	slices.SortStableFunc(r.Kernels, func(a, b KernelBound) int { return cmp.Compare(b.StepSeconds(), a.StepSeconds()) })
	return r, nil
}
