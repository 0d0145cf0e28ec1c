// Package interpreter is the device that needs no generated code: it evaluates each kernel's IR.
// It is hundreds of times slower than the CPU device.
package interpreter

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

type device struct {
	runtime.HostMemory
	program *program.Program
	final   *ir.Module
}

// New returns a device for one rank of a valid program, whose kernels are defined in final.
func New(p *program.Program, final *ir.Module) runtime.HostDevice {
	return &device{make([]byte, p.ArenaBytes), p, final}
}

func (d *device) Close() error { return nil }

func (d *device) Bind(launches ...program.Instr) (runtime.Launch, error) {
	runs := make([]func(), len(launches))
	for i, launch := range launches {
		var err error
		if runs[i], err = d.bind(launch); err != nil {
			return nil, err
		}
	}
	return func() error {
		return ir.Try(func() {
			for _, run := range runs {
				run()
			}
		})
	}, nil
}

func (d *device) bind(launch program.Instr) (func(), error) {
	name := d.program.Kernels[launch.Kernel].Name
	index := slices.IndexFunc(d.final.Kernels, func(k *ir.Func) bool { return k.Name == name })
	if index < 0 {
		return nil, fmt.Errorf("the IR does not define kernel %q", name)
	}
	kernel := d.final.Kernels[index]
	var args []*ir.Tensor
	for i, arg := range kernel.Args() {
		args = append(args, &ir.Tensor{Type: arg.Type, Data: runtime.Bytes(d.Arena(), launch.Buffers[i])})
	}
	return func() {
		// A result may be a view of an argument that another result overwrites, so all are read first.
		var results [][]byte
		for _, t := range interp.Call(kernel, args) {
			results = append(results, bytes.Clone(t.Data))
		}
		for i, span := range launch.Buffers[len(args):] {
			copy(runtime.Bytes(d.Arena(), span), results[i])
		}
	}, nil
}
