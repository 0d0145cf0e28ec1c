package ir_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/ir"
)

// scratch is a builder that can make an operand of any type.
type scratch struct{ *ir.Builder }

func (b scratch) of(dtype ir.DType, shape ...int) *ir.Value {
	return b.Load(b.Module.Declare(ir.Input, fmt.Sprint(len(b.Module.Globals)), ir.TypeOf(dtype, shape...)))
}

func (b scratch) f32(shape ...int) *ir.Value { return b.of(ir.F32, shape...) }

func newScratch() scratch { return scratch{(&ir.Module{}).NewFunc("f")} }

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got the error %v, want one with %q", err, want)
	}
}

func TestBuilderInfersTypes(t *testing.T) {
	b := newScratch()
	for i, c := range []struct {
		v    *ir.Value
		want string
	}{
		{b.Add(b.f32(2, 1, 4), b.f32(3, 1)), "f32[2,3,4]"},
		{b.Add(b.f32(1), b.f32(0)), "f32[0]"},
		{b.Op(ir.OpLt, b.f32(2), b.f32()), "bool[2]"},
		{b.Where(b.of(ir.Bool, 3, 1), b.of(ir.I64, 2)), "i64[3,2]"},
		{b.SwapAxes(b.f32(2, 3, 4), 0, -1), "f32[4,3,2]"},
		{b.Narrow(b.f32(2, 5), -1, 1, 3), "f32[2,3]"},
		{b.Concat(-1, b.f32(2, 1), b.f32(2, 0), b.f32(2, 3)), "f32[2,4]"},
		{b.Gather(b.f32(9, 4), b.of(ir.I32, 2, 3)), "f32[2,3,4]"},
		{b.Sum(b.f32(2, 3, 4), -1, 0), "f32[1,3,1]"},
		{b.Total(b.f32(2, 3)), "f32[]"},
		{b.MatMul(b.f32(3), b.f32(3)), "f32[]"},
		{b.MatMul(b.f32(3), b.f32(5, 3, 4)), "f32[5,4]"},
		{b.MatMul(b.f32(5, 2, 3), b.f32(3)), "f32[5,2]"},
		{b.MatMul(b.f32(7, 1, 2, 3), b.f32(5, 3, 4)), "f32[7,5,2,4]"},
		{b.MatMul(b.of(ir.BF16, 5, 2, 3), b.of(ir.BF16, 3, 4)), "f32[5,2,4]"},
		{b.CrossEntropy(b.f32(2, 3, 9), b.of(ir.I64, 2, 3)), "f32[2,3]"},
		{b.Attention(b.f32(2, 3, 4), b.f32(2, 5, 4), b.f32(2, 5, 6), b.f32(5), ir.Attrs{}), "f32[2,3,6]"},
	} {
		if got := fmt.Sprint(c.v.Type); got != c.want {
			t.Errorf("case %d, %v: got %s, want %s", i, c.v.Op, got, c.want)
		}
	}
	checkRoundTrip(t, b.Module)
}

func TestBuilderNamesEachMistake(t *testing.T) {
	b := newScratch()
	x, ids, one := b.f32(2, 3), b.of(ir.I64, 2), []int{1}
	for want, build := range map[string]func(){
		"invalid op":                          func() { b.Op(ir.OpInvalid) },
		"add of [f32[2,3]]: needs 2 operands": func() { b.Op(ir.OpAdd, x) },
		"element types differ; cast one":      func() { b.Add(x, b.of(ir.BF16)) },
		"shapes do not broadcast":             func() { b.Add(x, b.f32(2)) },
		"exp of [i64[2]]: needs floats":       func() { b.Op(ir.OpExp, ids) },
		"needs booleans":                      func() { b.Select(x, x, x) },
		"key and position are i64":            func() { b.Op(ir.OpRandom, b.of(ir.I32), b.of(ir.I32)) },
		"counts in integers":                  func() { b.Iota(x.Type, 0) },
		"data does not fill its type":         func() { b.Const(&ir.Tensor{Type: x.Type}) },
		"store defines no tensor":             func() { b.Op(ir.OpNeg, b.Store(x.Global, x)) },
		"declared as both f32[2,3] and i64":   func() { b.Module.Declare(ir.Input, x.Global.Name, ids.Type) },

		"[4] has another number of elements": func() { b.Reshape(x, 4) },
		"has a negative extent":              func() { b.Reshape(x, -2, -3) },
		"13 axes; the limit is 12":           func() { b.Reshape(b.f32(), slices.Repeat(one, 13)...) },
		"[4194304,4194304] is over the":      func() { b.Add(b.f32(1<<22, 1), b.f32(1<<22)) },
		"does not stretch to [3]":            func() { b.Broadcast(x, ir.Shape{3}) },
		"[0 0] is no permutation":            func() { b.Transpose(x, 0, 0) },
		"f32[2,3] has no axis -3":            func() { b.Sum(x, -3) },
		"2 elements from 2 by 1 leave":       func() { b.Narrow(x, 1, 2, 2) },
		"2 elements from 0 by -1 leave":      func() { b.Pad(ids, []int{0}, []int{-1}, ir.Shape{5}) },
		"step 0 is out of range":             func() { b.Slice(ids, one, []int{0}, one) },
		"step 4611686018427387904 is out":    func() { b.Slice(ids, one, []int{1 << 62}, ir.Shape{5}) }, // 4·step wraps to 0
		"a start, step and extent for each":  func() { b.Slice(x, one, one, one) },
		"shapes differ off axis 0":           func() { b.Concat(0, x, b.f32(2, 4)) },
		"needs an operand":                   func() { b.Concat(0) },
		"the table has no rows":              func() { b.Gather(b.f32(0, 3), ids) },

		"floats of 32 bits or more":        func() { b.Sum(b.of(ir.BF16, 2), 0) },
		"axes [1 1] must exist and rise":   func() { b.Sum(x, 1, -1) },
		"needs [...,m,k] and [...,k,n]":    func() { b.MatMul(x, x) },
		"a scalar is no matrix":            func() { b.MatMul(x, b.f32()) },
		"batch axes do not broadcast":      func() { b.MatMul(b.f32(2, 1, 1), b.f32(3, 1, 1)) },
		`unknown triangle "upper_result"`:  func() { b.Triangular("upper_result", x, b.f32(3, 2)) },
		"updates must be f32[2,3]":         func() { b.Op(ir.OpScatterAdd, x, ids, b.f32(3)) },
		"needs rows of f32 or f64":         func() { b.Softmax(b.of(ir.BF16, 2)) },
		"needs one label for each row":     func() { b.CrossEntropy(b.f32(3, 2), ids) },
		"rate 1 is outside [0, 1)":         func() { b.Dropout(x, 1) },
		"[...,s,d] and [...,s,e]":          func() { b.Attention(x, x, b.f32(3, 3), nil, ir.Attrs{}) },
		"bias must stretch to f32[2,2]":    func() { b.Attention(x, x, x, x, ir.Attrs{}) },
		"needs a group":                    func() { b.AllReduce("", x) },
		"load is not a collective":         func() { b.Op(ir.OpWait, x) },
		"wait has no result 1":             func() { b.Result(b.AllReduce(ir.World, x)[0].Args[0], 1) },
		"does not match the arguments of ": func() { b.Emit(ir.Value{Op: ir.OpCall, Args: []*ir.Value{x}, Attrs: ir.Attrs{Kernel: &ir.Func{}}}) },
	} {
		wantError(t, ir.Try(build), want)
	}
}

func TestTryPassesOnOtherPanics(t *testing.T) {
	defer func() {
		if r := recover(); r != "a bug" {
			t.Errorf("recovered %v", r)
		}
	}()
	_ = ir.Try(func() { panic("a bug") })
}

func TestEachDropoutGetsItsOwnStream(t *testing.T) {
	b := newScratch()
	x := b.f32(2, 2)
	got := []int{b.Dropout(x, 0.5).Stream, b.Attention(x, x, x, nil, ir.Attrs{Rate: 0.5}).Stream, b.Dropout(x, 0.5).Stream}
	if diff := cmp.Diff([]int{1, 2, 3}, got); diff != "" {
		t.Error(diff)
	}
}
