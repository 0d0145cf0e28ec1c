package ir

import (
	"math"
	"slices"
	"testing"
)

// apply builds op on constants of one type, or returns nil if its type rule refuses them.
func apply(b *Builder, op Op, dtype DType, operands [3]float64) (v *Value) {
	args := make([]*Value, elementwiseOps[op].arity)
	for i := range args {
		args[i] = b.Scalar(dtype, operands[i])
	}
	if op == OpSelect {
		args[0] = b.Scalar(Bool, math.Max(operands[0], 0))
	}
	_ = Try(func() { v = b.Emit(Value{Op: op, Args: args, Type: TypeOf(dtype)}) })
	return v
}

func valueOf(v *Value) *Tensor {
	switch {
	case v == nil:
		return NewTensor(TypeOf(F64))
	case v.Op == OpConst:
		return v.Data
	}
	var operands []*Tensor
	for _, arg := range v.Args {
		operands = append(operands, valueOf(arg))
	}
	return v.Op.Evaluate(v.Type, operands...)
}

func TestEveryElementwiseOpIsFullyDefined(t *testing.T) {
	b := new(Module).NewFunc(Model)
	for op := firstElementwise; op < opCount; op++ {
		e := elementwiseOps[op]
		if e.name == "" || e.arity == 0 || e.infer == nil || e.evaluate == nil {
			t.Fatalf("the op after %v needs a row in elementwiseOps with a name, an arity, a type rule and reference semantics", op-1)
		}
		if first := slices.IndexFunc(ops[:], func(info opInfo) bool { return info.name == e.name }); Op(first) != op {
			t.Errorf("two ops are named %v", op)
		}
		for _, dtype := range DTypes() {
			v := apply(b, op, dtype, [3]float64{1, 1, 1})
			if v == nil {
				continue
			}
			if dtype.IsFloat() && v.DType.IsFloat() && e.gradient == nil {
				t.Fatalf("%v takes floats to floats, and so needs a gradient", op)
			}
			func() {
				defer func() {
					if failure := recover(); failure != nil {
						t.Errorf("%v accepts %v, for which it has no reference semantics: %v", op, dtype, failure)
					}
				}()
				valueOf(v)
			}()
		}
	}
}

func TestElementwiseGradientsMatchFiniteDifferences(t *testing.T) {
	const h, cotangent = 1e-6, 3
	b := new(Module).NewFunc(Model)
	for op := firstElementwise; op < opCount; op++ {
		for _, at := range [][3]float64{{0.3, 0.8, 2}, {1.7, -0.6, 2}, {-0.4, 1.2, 2}} {
			v := apply(b, op, F64, at)
			if v == nil || op.Gradient() == nil || math.IsNaN(valueOf(v).Float(0)) {
				continue
			}
			for i, arg := range v.Args {
				if !arg.DType.IsFloat() {
					continue
				}
				above, below := at, at
				above[i], below[i] = at[i]+h, at[i]-h
				want := cotangent * (valueOf(apply(b, op, F64, above)).Float(0) - valueOf(apply(b, op, F64, below)).Float(0)) / (2 * h)
				if got := valueOf(op.Gradient()(b, v, b.Like(v, cotangent), i)).Float(0); !(math.Abs(got-want) < 1e-7) {
					t.Errorf("%v at %v: the gradient of operand %d is %v, want %v", op, at[:len(v.Args)], i, got, want)
				}
			}
		}
	}
}
