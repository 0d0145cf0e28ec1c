package emit

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/llir/llvm/ir/constant"
	"github.com/llir/llvm/ir/enum"
	"github.com/llir/llvm/ir/types"
	"github.com/llir/llvm/ir/value"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

func laneType(kind loop.Kind) types.Type {
	return [...]types.Type{types.Void, types.I1, types.I8, types.I16, types.I32, types.I64, types.Float, types.Half, types.I8Ptr}[kind]
}

func llvmType(t loop.Type) types.Type {
	if t.Lanes > 1 {
		return types.NewVector(uint64(t.Lanes), laneType(t.Kind))
	}
	return laneType(t.Kind)
}

// float is a constant that keeps its exact bits, which llir's own may round.
type float float32

func (float) Type() types.Type { return types.Float }
func (float) IsConstant()      {}
func (f float) String() string { return "float " + f.Ident() }

// Ident is the double with the same value, as LLVM wants it.
func (f float) Ident() string { return fmt.Sprintf("0x%016X", math.Float64bits(float64(f))) }

func scalar(kind loop.Kind, bits int64) constant.Constant {
	switch kind {
	case loop.I1:
		return constant.NewBool(bits != 0)
	case loop.F32:
		return float(math.Float32frombits(uint32(bits)))
	}
	unused := 64 - kind.Bits()
	return constant.NewInt(laneType(kind).(*types.IntType), bits<<unused>>unused)
}

func i32(n int) constant.Constant { return scalar(loop.I32, int64(n)) }
func i64(n int) constant.Constant { return scalar(loop.I64, int64(n)) }

// literal is a constant vector that is printed once. llir would print every lane again at each use.
type literal struct {
	typ   types.Type
	ident string
}

func (l literal) Type() types.Type { return l.typ }
func (l literal) String() string   { return l.typ.String() + " " + l.ident }
func (l literal) Ident() string    { return l.ident }

func vector(t loop.Type, lane func(i int) int64) value.Value {
	if t.Lanes == 1 {
		return scalar(t.Kind, lane(0))
	}
	lanes, zero := make([]string, t.Lanes), true
	for i := range lanes {
		if zero = zero && lane(i) == 0; i > 0 && lane(i) == lane(i-1) {
			lanes[i] = lanes[i-1]
		} else {
			lanes[i] = scalar(t.Kind, lane(i)).String()
		}
	}
	if zero {
		return constant.NewZeroInitializer(llvmType(t))
	}
	return literal{llvmType(t), "<" + strings.Join(lanes, ", ") + ">"}
}

var (
	intPredicates   = map[loop.Op]enum.IPred{loop.Eq: enum.IPredEQ, loop.Ne: enum.IPredNE, loop.Lt: enum.IPredSLT, loop.Le: enum.IPredSLE}
	floatPredicates = map[loop.Op]enum.FPred{loop.Eq: enum.FPredOEQ, loop.Ne: enum.FPredUNE, loop.Lt: enum.FPredOLT, loop.Le: enum.FPredOLE}
)

// compute prints an op that touches no memory.
func (p *printer) compute(v *loop.Value, args []value.Value) value.Value {
	switch v.Op {
	case loop.Const:
		return vector(v.Type, func(int) int64 { return v.Imm })
	case loop.Ramp:
		return vector(v.Type, func(i int) int64 { return int64(i) })
	case loop.Call:
		if v.Constraints != "" {
			return p.asm(v, args)[0]
		}
		return p.intrinsic(v, args)
	case loop.Select:
		return p.at.NewSelect(args[0], args[1], args[2])
	case loop.Convert:
		return p.convert(v, args[0])
	case loop.ZeroExtend:
		return p.at.NewZExt(args[0], llvmType(v.Type))
	case loop.Bitcast:
		return p.at.NewBitCast(args[0], llvmType(v.Type))
	case loop.Shuffle:
		return p.shuffle(v, args[0], args[1])
	case loop.Permute: // LLVM knows this pattern for one instruction
		var picked value.Value = constant.NewUndef(llvmType(v.Type))
		for i := range v.Lanes {
			picked = p.at.NewInsertElement(picked, p.at.NewExtractElement(args[0], p.at.NewExtractElement(args[1], i32(i))), i32(i))
		}
		return picked
	}
	if v.Args[0].Kind == loop.F32 {
		return p.floatOp(v.Op, args[0], args[1])
	}
	return p.intOp(v.Op, args[0], args[1])
}

func (p *printer) floatOp(op loop.Op, x, y value.Value) value.Value {
	switch op {
	case loop.Add:
		return p.at.NewFAdd(x, y)
	case loop.Sub:
		return p.at.NewFSub(x, y)
	case loop.Mul:
		return p.at.NewFMul(x, y)
	case loop.Div:
		return p.at.NewFDiv(x, y)
	}
	return p.at.NewFCmp(floatPredicates[op], x, y)
}

func (p *printer) intOp(op loop.Op, x, y value.Value) value.Value {
	switch op {
	case loop.Add:
		return p.at.NewAdd(x, y)
	case loop.Sub:
		return p.at.NewSub(x, y)
	case loop.Mul:
		return p.at.NewMul(x, y)
	case loop.Div:
		return p.at.NewSDiv(x, y)
	case loop.DivUnsigned:
		return p.at.NewUDiv(x, y)
	case loop.Rem:
		return p.at.NewSRem(x, y)
	case loop.And:
		return p.at.NewAnd(x, y)
	case loop.Or:
		return p.at.NewOr(x, y)
	case loop.Xor:
		return p.at.NewXor(x, y)
	case loop.ShiftLeft:
		return p.at.NewShl(x, y)
	case loop.ShiftRight:
		return p.at.NewLShr(x, y)
	}
	return p.at.NewICmp(intPredicates[op], x, y)
}

func (p *printer) convert(v *loop.Value, x value.Value) value.Value {
	from, to := v.Args[0].Kind, llvmType(v.Type)
	switch {
	case from == loop.F16:
		return p.at.NewFPExt(x, to)
	case v.Kind == loop.F16:
		return p.at.NewFPTrunc(x, to)
	case from == loop.F32:
		return p.at.NewFPToSI(x, to)
	case v.Kind == loop.F32:
		return p.at.NewSIToFP(x, to)
	case v.Kind.Bits() < from.Bits():
		return p.at.NewTrunc(x, to)
	}
	return p.at.NewSExt(x, to)
}

// shuffle also takes and gives scalars, which LLVM's does not.
func (p *printer) shuffle(v *loop.Value, x, y value.Value) value.Value {
	lanes := v.Args[0].Lanes
	if lanes == 1 {
		nothing := constant.NewUndef(types.NewVector(1, laneType(v.Kind)))
		if x = p.at.NewInsertElement(nothing, x, i32(0)); slices.Contains(v.Mask, 1) {
			y = p.at.NewInsertElement(nothing, y, i32(0))
		} else {
			y = nothing
		}
	}
	if v.Lanes == 1 {
		return p.at.NewExtractElement([]value.Value{x, y}[v.Mask[0]/lanes], i32(v.Mask[0]%lanes))
	}
	return p.at.NewShuffleVector(x, y, vector(loop.Type{Kind: loop.I32, Lanes: v.Lanes}, func(i int) int64 { return int64(v.Mask[i]) }))
}
