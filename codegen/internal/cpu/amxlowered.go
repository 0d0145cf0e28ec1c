package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// loweredTiles does what AMX's instructions do, to the bit, with vector code and with registers in scratch.
// It lets any processor check the kernels that are built for them.
type loweredTiles struct {
	*loop.Builder
	registers *loop.Buffer
}

func newLoweredTiles(b *loop.Builder) loweredTiles {
	return loweredTiles{b, b.Buffer(loop.Local, loop.I32, amxRegisters*amxSide*amxSide)}
}

func (loweredTiles) configure() {}
func (loweredTiles) release()   {}

func (u loweredTiles) at(register int, row, column index.Index) loop.Address {
	return row.Plus(register*amxSide).Times(amxSide).Add(column).In(u.Builder, u.registers)
}

// eachRow visits the rows of a register, and where each lies in memory.
func (u loweredTiles) eachRow(register int, first loop.Address, stride int, visit func(inRegister, inMemory loop.Address)) {
	index.Each(u.Builder, amxSide, func(row index.Index) {
		inMemory := first
		inMemory.Base = u.Op(loop.Add, first.Base, row.Times(stride).Value(u.Builder, loop.I64))
		visit(u.at(register, row, index.Const(0)), inMemory)
	})
}

func (u loweredTiles) zero(register int) {
	index.Each(u.Builder, amxSide, func(row index.Index) {
		u.Store(u.at(register, row, index.Const(0)), u.Splat(u.Int(loop.I32, 0), amxSide))
	})
}

func (u loweredTiles) load(register int, from loop.Address, stride int) {
	u.eachRow(register, from, stride, func(inRegister, inMemory loop.Address) { u.Store(inRegister, u.Load(inMemory, amxSide)) })
}

func (u loweredTiles) store(register int, to loop.Address, stride int) {
	u.eachRow(register, to, stride, func(inRegister, inMemory loop.Address) { u.Store(inMemory, u.Load(inRegister, amxSide)) })
}

// dot sums the products of the words' low halves and of their high halves apart, from zero, and then adds both to the sums.
func (u loweredTiles) dot(sums, left, right int) {
	zero := u.Splat(u.Float(0), amxSide)
	add := func(x, y *loop.Value) *loop.Value { return u.flush(u.Op(loop.Add, x, y)) }
	index.Each(u.Builder, amxSide, func(row index.Index) {
		halves := index.Fold(u.Builder, amxSide, []*loop.Value{zero, zero}, func(k index.Index, halves []*loop.Value) []*loop.Value {
			x, y := u.Load(u.at(left, row, k), 1), u.Load(u.at(right, k, index.Const(0)), amxSide)
			term := func(sum *loop.Value, op loop.Op, by int64) *loop.Value {
				return u.flush(u.MulAdd(u.flush(u.Imm(op, x, by)), u.flush(u.Imm(op, y, by)), sum))
			}
			return []*loop.Value{term(halves[0], loop.ShiftLeft, 16), term(halves[1], loop.And, 0xffff0000)}
		})
		address := u.at(sums, row, index.Const(0))
		u.Store(address, add(u.flush(u.Load(address, amxSide)), add(halves[0], halves[1])))
	})
}

// flush reads bits as float32s, with a zero of the same sign for each subnormal.
func (u loweredTiles) flush(v *loop.Value) *loop.Value {
	const sign, exponent = 0x80000000, 0x7f800000
	bits := u.Bitcast(v, loop.I32)
	return u.Bitcast(u.Select(u.Imm(loop.Eq, u.Imm(loop.And, bits, exponent), 0), u.Imm(loop.And, bits, sign), bits), loop.F32)
}
