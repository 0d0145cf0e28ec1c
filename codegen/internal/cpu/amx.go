package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// AMX has eight registers of 16 × 16 words. Four hold a tile's sums, two its left operand and two its right,
// so that each one that is loaded is multiplied twice.
const (
	amxSide      = 16
	amxTile      = 2 * amxSide
	amxRegisters = 8
	amxLeft      = 4 // the first register of each operand
	amxRight     = 6
)

// tileUnit is AMX's instructions. A stride is in words.
type tileUnit interface {
	configure()
	release()
	zero(register int)
	load(register int, from loop.Address, stride int)
	store(register int, to loop.Address, stride int)
	dot(sums, left, right int)
}

// amxCores keep the sums in the unit, so their loops carry nothing. The left operand must be packed row by row.
type amxCores struct {
	*loop.Builder
	unit tileUnit
}

// eachQuarter visits the registers of sums.
func (amxCores) eachQuarter(t tile, visit func(register int, address loop.Address, stride int)) {
	for register := range amxLeft {
		visit(register, t.sums(register/2*amxSide, register%2*amxSide), t.sums(1, 0).Offset-t.sums(0, 0).Offset)
	}
}

func (c amxCores) open(t tile) []*loop.Value {
	t.either(c.Builder, func() { c.eachQuarter(t, c.unit.load) }, func() {
		c.eachQuarter(t, func(register int, _ loop.Address, _ int) { c.unit.zero(register) })
	})
	return nil
}

// multiply loads each register just before its first use, since a load must wait for the last use of what was there.
func (c amxCores) multiply(t tile, _ []*loop.Value, first index.Index, n int) []*loop.Value {
	for done := 0; done < n; done += amxSide {
		word := first.Plus(done)
		for i := range 2 {
			c.unit.load(amxLeft+i, t.left(i*amxSide, word), t.left(1, word).Offset-t.left(0, word).Offset)
			for j := range 2 {
				if i == 0 {
					c.unit.load(amxRight+j, t.right(j*amxSide, word), t.right(0, word.Plus(1)).Offset-t.right(0, word).Offset)
				}
				c.unit.dot(2*i+j, amxLeft+i, amxRight+j)
			}
		}
	}
	return nil
}

func (c amxCores) close(t tile, _ []*loop.Value) { c.eachQuarter(t, c.unit.store) }

// spin multiplies registers that it never loads, once for each register of sums in a round.
func (c amxCores) spin(rounds *loop.Value) {
	for register := range amxRegisters {
		c.unit.zero(register)
	}
	c.For(c.Index(0), rounds, 1, func(*loop.Value) {
		for sums := range amxLeft {
			c.unit.dot(sums, amxLeft+sums/2, amxRight+sums%2)
		}
	})
}

// realTiles is the unit itself. Its state is a thread's, and goroutines change threads, so each call of a kernel sets it up anew.
type realTiles struct{ *loop.Builder }

func (u realTiles) register(n int) *loop.Value { return u.Int(loop.I8, int64(n)) }

func (u realTiles) configure() {
	const size, palette, rowBytesAt, rowsAt = 64, 1, 16, 48
	config := u.Buffer(loop.Local, loop.I8, size)
	at := func(offset int) loop.Address { return index.Const(offset).In(u.Builder, config) }
	u.Store(at(0), u.Splat(u.Int(loop.I8, 0), size))
	u.Store(at(0), u.Int(loop.I8, palette))
	u.Store(at(rowBytesAt), u.Splat(u.Int(loop.I16, 4*amxSide), amxRegisters))
	u.Store(at(rowsAt), u.Splat(u.Int(loop.I8, amxSide), amxRegisters))
	u.Do("llvm.x86.ldtilecfg", u.PointTo(at(0)))
}

func (u realTiles) release()          { u.Do("llvm.x86.tilerelease") }
func (u realTiles) zero(register int) { u.Do("llvm.x86.tilezero", u.register(register)) }

// load lets the right operand stream from the second-level cache, past the left one in the first.
func (u realTiles) load(register int, from loop.Address, stride int) {
	name := "llvm.x86.tileloadd64"
	if register >= amxRight {
		name = "llvm.x86.tileloaddt164"
	}
	u.Do(name, u.register(register), u.PointTo(from), u.Index(4*stride))
}

func (u realTiles) store(register int, to loop.Address, stride int) {
	u.Do("llvm.x86.tilestored64", u.register(register), u.PointTo(to), u.Index(4*stride))
}

func (u realTiles) dot(sums, left, right int) {
	u.Do("llvm.x86.tdpbf16ps", u.register(sums), u.register(left), u.register(right))
}
