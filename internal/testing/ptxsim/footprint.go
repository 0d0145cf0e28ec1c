package ptxsim

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
)

// Run is the bytes of some memory from Begin up to End.
type Run struct{ Begin, End int }

// Parameters is how many a kernel takes, if there is one of that name.
func (m *Module) Parameters(kernel string) (n int, found bool) {
	_, found = m.kernels[kernel]
	return len(m.ParameterSizes(kernel)), found
}

// ParameterSizes returns the bytes of each of a kernel's parameters.
func (m *Module) ParameterSizes(kernel string) (sizes []int) {
	if k := m.kernels[kernel]; k != nil {
		for _, p := range k.params {
			sizes = append(sizes, p.size)
		}
	}
	return sizes
}

// LaunchIn is [Module.LaunchKernel] as a driver sees it, which knows where in some memory each buffer starts but
// not where it ends. Each tensor map's Offset counts from the start of that memory, and its Buffer is not used.
// It returns the parts of the memory that the kernel touched, in order.
func (m *Module) LaunchIn(memory []byte, kernel string, grid Grid, offsets []int, maps ...program.TensorMap) (read, written []Run, err error) {
	var args []any
	for _, offset := range offsets {
		args = append(args, memory[offset:])
	}
	for _, tensorMap := range maps {
		args, offsets = append(args, TensorMap{tensorMap, memory}), append(slices.Clip(offsets), 0)
	}
	l, err := m.run(kernel, grid, args)
	if err != nil {
		return nil, nil, err
	}
	base := slices.Min(offsets) // the buffers all overlap, so they share a history that starts there
	for n, p := range l.buffers[slices.Index(offsets, base)].history.pages {
		for i, c := range p.cells {
			begin := base + n*pageSize + i<<p.shift
			read, written = c.read.extend(read, begin, 1<<p.shift), c.write.extend(written, begin, 1<<p.shift)
		}
	}
	return read, written, nil
}

// extend adds some bytes to runs, if there has been a visit to them.
func (v visit) extend(runs []Run, begin, size int) []Run {
	switch last := len(runs) - 1; {
	case v.block == 0:
	case last >= 0 && runs[last].End == begin:
		runs[last].End += size
	default:
		runs = append(runs, Run{begin, begin + size})
	}
	return runs
}
