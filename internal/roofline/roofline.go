// Package roofline counts what a kernel must move and compute, and gives the least time in which a card could do so.
package roofline

import (
	"cmp"
	"fmt"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// Card is a GPU's peak rates for each second, from NVIDIA's data sheet. Matrices are dense, and their sums are float32.
type Card struct {
	Name       string  `json:"name"`
	Processors int     `json:"processors"`
	Bandwidth  float64 `json:"bandwidth"` // bytes of its memory
	Flops32    float64 `json:"flops_32"`  // without tensor cores
	Flops16    float64 `json:"flops_16"`
	Flops8     float64 `json:"flops_8"`
}

var cards = map[string]Card{
	"sm_80":  {Name: "A100 SXM 80 GB", Bandwidth: 2039e9, Flops32: 19.5e12, Flops16: 312e12, Flops8: 312e12},
	"sm_89":  {Name: "RTX 4090", Bandwidth: 1008e9, Flops32: 82.6e12, Flops16: 165e12, Flops8: 330e12},
	"sm_90a": {Name: "H100 SXM", Bandwidth: 3350e9, Flops32: 67e12, Flops16: 989e12, Flops8: 1979e12},
}

// CardOf is the usual card of a GPU target, with as many processors as the kernels are tiled for.
func CardOf(t target.Target) Card {
	card := cards[t.SM]
	card.Processors = t.Processors
	return card
}

// Bound is the roofline of one launch.
type Bound struct {
	Shape      string  `json:"shape"`
	Bytes      float64 `json:"bytes"`
	Arithmetic float64 `json:"arithmetic"` // of its matmuls, if it has any
	Seconds    float64 `json:"seconds"`    // for the slower of the two
	// ProductSeconds is the same for its matmul or its attention alone, without what is fused to a matmul.
	ProductSeconds float64 `json:"product_seconds"`

	// A wave gives each processor one tile, and Occupancy is the share of the waves' places that have one.
	Tiles     int     `json:"tiles"`
	Waves     int     `json:"waves"`
	Occupancy float64 `json:"wave_occupancy"`
}

// Bound takes a kernel's definition, how it is launched, and the share of its rows that are in use.
func (c Card) Bound(kernel *ir.Func, launch program.Kernel, filled float64) Bound {
	b := Bound{Shape: Shape(kernel), Bytes: Traffic(kernel), Arithmetic: float64(launch.Work), Tiles: cmp.Or(launch.Tiles, launch.Tasks, 1)}
	b.Waves = (b.Tiles + c.Processors - 1) / c.Processors
	b.Occupancy = float64(b.Tiles) / float64(b.Waves*c.Processors)

	product := kernel.FirstMatMul()
	if product == nil {
		b.Bytes, b.Arithmetic = filled*b.Bytes, filled*b.Arithmetic
		b.Seconds = max(b.Bytes/c.Bandwidth, b.Arithmetic/c.Flops32)
		return b
	}
	left, right := product.Args[0], product.Args[1]
	b.Arithmetic = filled * Arithmetic(kernel) // it reads all its weights, however few its rows
	computing := b.Arithmetic / c.flops(left.DType)
	b.Seconds = max(b.Bytes/c.Bandwidth, computing)
	b.ProductSeconds = b.Seconds
	if kernel.Nest == ir.NestMatMul {
		matrices := bytesOf(left.DType, left.Size()+right.Size()+product.Size())
		b.ProductSeconds = max(min(matrices, b.Bytes)/c.Bandwidth, computing)
	}
	return b
}

func (c Card) flops(operands ir.DType) float64 {
	switch operands.Bits() {
	case 8:
		return c.Flops8
	case 16:
		return c.Flops16
	}
	return c.Flops32
}

// Shape describes a kernel's domain, with the type and the depth of its first matmul.
func Shape(kernel *ir.Func) string {
	if product := kernel.FirstMatMul(); product != nil {
		return fmt.Sprintf("%v%v k=%d", product.Args[0].DType, kernel.Domain, product.Args[0].Dim(-1))
	}
	return kernel.Domain.String()
}
