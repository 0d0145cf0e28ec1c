package cpu

import (
	"errors"
	"time"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Peak is the most that one thread does in a second.
type Peak struct {
	F32, BF16 float64 // operations, in a bare loop of the multiply-adds that matmuls use
	Bytes     float64 // read and written, in a sum of two arrays that no cache holds
}

// Of is the peak for matmuls of a type.
func (p Peak) Of(dtype ir.DType) float64 {
	if dtype == ir.BF16 || dtype.IsFP8() {
		return p.BF16
	}
	return p.F32
}

// Peak measures this machine, which takes about a fifth of a second.
func (l *Library) Peak() (p Peak, err error) {
	const arrayBytes = 128 << 20
	memory, err := allocate(2 * arrayBytes)
	if err != nil {
		return p, err
	}
	p.Bytes = 3 * arrayBytes / fastest(3, func() { l.Add(ir.F32, memory.bytes[:arrayBytes], memory.bytes[arrayBytes:]) })
	multiplyAdds := func(dtype ir.DType) float64 {
		const tasks = 100
		kernel, missing := l.symbol(program.PeakKernel(dtype))
		if err = errors.Join(err, missing); missing != nil {
			return 0
		}
		f := new(frame)
		return tasks * program.PeakWork / fastest(30, func() { f.call(kernel, nil, 0, tasks, memory.bytes) })
	}
	p.F32, p.BF16 = multiplyAdds(ir.F32), multiplyAdds(ir.BF16)
	return p, errors.Join(err, memory.free())
}

// fastest is the seconds of the best of n runs.
func fastest(n int, run func()) float64 {
	best := time.Hour
	for range n {
		start := time.Now()
		run()
		best = min(best, time.Since(start))
	}
	return best.Seconds()
}
