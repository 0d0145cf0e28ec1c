// Package interp runs IR in the plainest way there is. It is the oracle that compiled code is
// tested against, and it folds constants.
//
// Every op computes in float64 or int64 and rounds once, to its own element type.
package interp

import (
	"fmt"

	"github.com/dscc-dev/dscc/ir"
)

// State holds the values of globals. One that is absent has its first value.
type State map[*ir.Global]*ir.Tensor

// Get returns the value of g.
func (s State) Get(g *ir.Global) *ir.Tensor {
	switch {
	case s[g] != nil:
		return s[g]
	case g.Scaled || g.Init == nil: // only an engine knows how to scale a first value
		return ir.NewTensor(g.Type)
	}
	whole, err := ir.ReadAll(g.Init)
	if err != nil {
		ir.Fail("%v: %w", g, err)
	}
	if whole = whole.Convert(g.DType); !g.Sharded() {
		return whole
	}
	t := ir.NewTensor(g.Type)
	copy(t.Data, whole.Data)
	return t
}

// Run calls a function of m, as the only rank of its world, and applies its stores to s.
func (s State) Run(m *ir.Module, name string) error {
	f := m.Func(name)
	if f == nil {
		return fmt.Errorf("there is no function %q", name)
	}
	f = f.Clone(name)
	return ir.Try(func() {
		f.Expand(m, func(*ir.Value) bool { return true })
		values := evaluate(f, s, nil)
		for _, v := range f.Values {
			if v.Op == ir.OpStore {
				s[v.Global] = values[v.Args[0]][0]
			}
		}
	})
}

// Call runs a kernel. Its results may share memory with its arguments.
func Call(kernel *ir.Func, args []*ir.Tensor) []*ir.Tensor {
	values := evaluate(kernel, nil, args)
	results := make([]*ir.Tensor, len(kernel.Results))
	for i, r := range kernel.Results {
		results[i] = values[r][0]
	}
	return results
}

// evaluate returns what each op of f defines: one tensor, or several for a call or a collective.
func evaluate(f *ir.Func, state State, args []*ir.Tensor) map[*ir.Value][]*ir.Tensor {
	values := make(map[*ir.Value][]*ir.Tensor, len(f.Values))
	for _, v := range f.Values {
		var operands []*ir.Tensor
		for _, arg := range v.Args {
			operands = append(operands, values[arg]...)
		}
		switch v.Op {
		case ir.OpArg:
			values[v], args = args[:1], args[1:]
		case ir.OpLoad:
			values[v] = []*ir.Tensor{state.Get(v.Global)}
		case ir.OpStore, ir.OpAllReduce, ir.OpReplicate, ir.OpShift, ir.OpAllMax, ir.OpAllToAll, ir.OpSend, ir.OpRecv, ir.OpToHost, ir.OpToDevice, ir.OpUnshard, ir.OpWait:
			values[v] = operands
		case ir.OpReduceScatter, ir.OpAllGather:
			for i, t := range operands {
				values[v] = append(values[v], ir.NewTensor(ir.Type{DType: t.DType, Shape: v.Shapes[i]}))
				copy(values[v][i].Data, t.Data)
			}
		case ir.OpRaggedAllToAll:
			values[v] = []*ir.Tensor{keepOwnRows(v, operands[0], operands[1], operands[2])}
		case ir.OpCall:
			values[v] = Call(v.Kernel, operands)
		case ir.OpResult:
			values[v] = operands[v.Index : v.Index+1]
		default:
			values[v] = []*ir.Tensor{Apply(v, operands...)}
		}
	}
	return values
}

// keepOwnRows is a ragged all-to-all for a rank that is alone.
func keepOwnRows(v *ir.Value, x, sent, received *ir.Tensor) *ir.Tensor {
	y, rows := ir.NewTensor(ir.Type{DType: x.DType, Shape: v.Shapes[0]}), int(sent.Int(0))
	if rows != int(received.Int(0)) || rows < 0 || rows > min(x.Shape[0], y.Shape[0]) {
		ir.Fail("%v sends %d rows of %v, and receives %d of %v", v.Op, rows, x.Type, received.Int(0), y.Type)
	}
	copy(y.Data, x.Data[:rows*v.RowBytes()])
	return y
}

// Apply computes one primitive op from the values of its operands.
func Apply(v *ir.Value, args ...*ir.Tensor) *ir.Tensor {
	switch v.Op {
	case ir.OpConst:
		return v.Data
	case ir.OpIota:
		out := ir.NewTensor(v.Type)
		walk(v.Shape, func(i int, at []int) { out.SetInt(i, int64(at[v.Axis])) })
		return out
	case ir.OpExtent:
		return ir.TensorOf(v.Type, v.Args[0].Shape[v.Axis])
	case ir.OpRowsLike:
		return args[0]
	case ir.OpMatMul:
		if v.Grouped != "" {
			return groupedMatMul(v, args)
		}
		return matMul(v, args)
	case ir.OpScatterAdd:
		return scatterAdd(args[0], args[1], args[2])
	}
	switch v.Op.Class() {
	case ir.Elementwise:
		return elementwise(v, args)
	case ir.View:
		return view(v, args)
	case ir.Reduction:
		return reduce(v, args[0])
	}
	ir.Fail("%v is not a primitive", v.Op)
	return nil
}
