package cpu

import (
	"bytes"
	"os"
	"testing"

	"github.com/dscc-dev/dscc/codegen/internal/emit"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	device "github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// The witness has products that a real unit computed, with wide exponents and subnormals.
func TestTilesGiveTheBitsOfARealUnit(t *testing.T) {
	const path = "../../../testdata/data/amx-witness.safetensors"
	tensors := must(safetensors.ParseRaw(path, must(os.ReadFile(path))))
	var arena []byte
	var spans []program.Span
	for _, name := range []string{"a", "b", "c"} {
		spans, arena = append(spans, program.Span{Offset: len(arena), Bytes: len(tensors[name].Data)}), append(arena, tensors[name].Data...)
	}
	t.Setenv("DSCC_CACHE", t.TempDir())
	for _, to := range []target.Target{must(target.Parse("amx-lowered")), target.AMX} {
		const words = amxSide * amxSide
		m, b, products := New(to), loop.NewBuilder("witness"), tensors["c"].Shape[0]
		begin, end := b.Param(), b.Param()
		x, y, sums := b.Buffer(loop.Argument, loop.I32, 0), b.Buffer(loop.Argument, loop.I32, 0), b.Buffer(loop.Output, loop.F32, 0)
		m.withCores(b, ir.BF16, func(c cores) {
			b.For(begin, end, 1, func(i *loop.Value) {
				unit, first := c.(amxCores).unit, index.Of(i, products).Times(words)
				unit.load(0, first.In(b, sums), amxSide)
				unit.load(amxLeft, first.In(b, x), amxSide)
				unit.load(amxRight, first.In(b, y), amxSide)
				unit.dot(0, amxLeft, amxRight)
				unit.store(0, first.In(b, sums), amxSide)
			})
		})
		llvm, units := must(toolchain.Find(to)), []string{emit.Module(m, []*loop.Kernel{b.Kernel}), m.Support()}
		if to.RunsOn(target.Host()) != nil { // it must still assemble
			must(llvm.Objects(t.Context(), to, units))
			continue
		}
		library := must(device.Load(must(os.ReadFile(must(llvm.Build(t.Context(), to, units))))))
		p := &program.Program{ArenaBytes: len(arena), Kernels: []program.Kernel{{Name: "witness", Tasks: products, Scratch: b.Kernel.LocalBytes}}}
		d := must(device.New(library, p, device.Options{}))
		d.Write(0, arena)
		must(0, must(d.Bind(program.Instr{Op: ir.OpCall, Buffers: spans}))())
		if !bytes.Equal(runtime.Bytes(d.Arena(), spans[2]), tensors["result"].Data) {
			t.Errorf("%v does not give the witness's %d results", to, products)
		}
		must(0, d.Close())
		must(0, library.Close())
	}
}
