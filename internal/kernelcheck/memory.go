package kernelcheck

import (
	"context"

	"github.com/dscc-dev/dscc/internal/program"
)

// InMemory is a device for a rank's program whose arena is in the host's memory, and whose kernels launch runs.
func InMemory(part *program.Program, launch func(k program.Kernel, buffers [][]byte) error) Device {
	return &memory{make([]byte, part.ArenaBytes), part.Kernels, launch}
}

type memory struct {
	arena   []byte
	kernels []program.Kernel
	launch  func(program.Kernel, [][]byte) error
}

func (m *memory) locate(s program.Span) []byte { return m.arena[s.Offset:][:s.Bytes:s.Bytes] }

func (m *memory) Write(offset int, data []byte) { copy(m.arena[offset:], data) }

func (m *memory) Copy(to, from program.Span) error {
	copy(m.locate(to), m.locate(from))
	return nil
}

func (m *memory) Read(_ context.Context, offset int, data []byte) error {
	copy(data, m.arena[offset:])
	return nil
}

func (m *memory) Run(_ context.Context, kernel int, spans []program.Span) error {
	buffers := make([][]byte, len(spans))
	for i, span := range spans {
		buffers[i] = m.locate(span)
	}
	return m.launch(m.kernels[kernel], buffers)
}
