package runtime

import (
	"context"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// view is a tensor in the arena. On a host device its Data is that part of the arena. On an accelerator,
// inputs and controls have a copy in host memory, which the engine sends and fetches, and the rest have no Data.
type view struct {
	ir.Tensor
	layout *program.Tensor
}

func (e *Engine) newView(t *program.Tensor) view {
	v := view{ir.Tensor{Type: t.Type}, t}
	if host, ok := e.device.(HostDevice); ok {
		v.Data = Bytes(host.Arena(), program.Span{Offset: t.Offset, Bytes: t.Bytes()})
	} else if t.Role == ir.Input || t.Role == ir.Control {
		v.Data = make([]byte, t.Bytes())
	}
	return v
}

// writeDevice may wait for other ranks, if an accelerator must first finish its routines.
func (e *Engine) writeDevice(offset int, data []byte) {
	if _, behind := e.device.(Accelerator); behind {
		e.block()
		defer e.unblock()
	}
	e.device.Write(offset, data)
}

func (e *Engine) store(v view, data []byte) { e.writeDevice(v.layout.Offset, data) }

// clone returns a tensor as it is stored.
func (e *Engine) clone(ctx context.Context, v view) (*ir.Tensor, error) {
	t := weights.Zeros(v.Type)
	if err := e.readDevice(ctx, v.layout.Offset, t.Data); err != nil {
		return nil, e.fail(err)
	}
	return t, nil
}

// fetch brings some controls up to date. On an accelerator, that waits for the routines that were started.
func (e *Engine) fetch(ctx context.Context, controls ...string) error {
	for _, name := range controls {
		if t, ok := e.tensors[Key{ir.Control, name}]; ok {
			if err := e.readDevice(ctx, t.layout.Offset, t.Data); err != nil {
				return e.fail(err)
			}
		}
	}
	return nil
}

// scalar reads a control scalar that has been fetched. One that the program lacks is zero.
func (e *Engine) scalar(name string) float64 {
	if t, ok := e.tensors[Key{ir.Control, name}]; ok {
		return t.Float(0)
	}
	return 0
}

func (e *Engine) setFloat(name string, value float64) {
	if t, ok := e.tensors[Key{ir.Control, name}]; ok {
		t.SetFloat(0, value)
		e.store(t, t.Data)
	}
}

func (e *Engine) setInt(name string, value int64) {
	if t, ok := e.tensors[Key{ir.Control, name}]; ok {
		t.SetInt(0, value)
		e.store(t, t.Data)
	}
}
