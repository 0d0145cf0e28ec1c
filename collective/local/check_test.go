package local_test

import (
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/ir"
)

func buffers(sizes ...int) (list [][]byte) {
	for _, size := range sizes {
		list = append(list, make([]byte, size))
	}
	return list
}

func TestMismatchFailsEveryRank(t *testing.T) {
	for phrase, change := range map[string]func(*collective.Call){
		"the kind is reduce_scatter on rank 2 and shift":     func(c *collective.Call) { c.Kind = collective.Shift },
		"the element type is f32 on rank 2 and i32":          func(c *collective.Call) { c.DType = ir.I32 },
		"the distance is 0 on rank 2 and 1":                  func(c *collective.Call) { c.Distance = 1 },
		"the root is 0 on rank 2 and 1":                      func(c *collective.Call) { c.Root = 1 },
		"the number of inputs is 1 on rank 2 and 0":          func(c *collective.Call) { c.In = nil },
		"the number of outputs is 1 on rank 2 and 2":         func(c *collective.Call) { c.Out = buffers(8, 8) },
		"the size in bytes of input 0 is 16 on rank 2 and 4": func(c *collective.Call) { c.In = buffers(4) },
		"the size in bytes of output 0 is 8 on rank 2 and 4": func(c *collective.Call) { c.Out = buffers(4) },
	} {
		g := newGroup(t, 3, local.Options{})
		a, b := subgroup(t, g[2], 2, 1), subgroup(t, g[1], 2, 1)
		call := collective.Call{Kind: collective.ReduceScatter, DType: ir.F32, In: buffers(16), Out: buffers(8)}
		other := call
		change(&other)
		h, bystander := start(t, a, &call), start(t, g[0], allReduce())
		_, err := b.Start(&other)
		for _, err := range []error{err, a.Wait(t.Context(), h), g[0].Wait(t.Context(), bystander)} {
			wantError(t, err, collective.ErrMismatch, phrase+" on rank 1")
		}
	}
}

func TestMalformedCallFailsEveryRank(t *testing.T) {
	for _, c := range []struct {
		kind    collective.Kind
		dtype   ir.DType
		in, out [][]byte
		err     error
		phrase  string
	}{
		{collective.ReduceScatter, ir.F32, buffers(12), buffers(4), collective.ErrMismatch, "2 shards of 4 bytes cannot cover a whole of 12"},
		{collective.AllGather, ir.F32, buffers(4, 0), buffers(8, 4), collective.ErrMismatch, "buffer 1 of all_gather"},
		{collective.Shift, ir.F32, buffers(4), buffers(8), collective.ErrMismatch, "4 bytes are sent and 8 received"},
		{collective.AllGather, ir.F32, buffers(4), nil, nil, "needs 1 outputs, not 0"},
		{collective.AllReduce, ir.F32, buffers(4), buffers(4), nil, "needs 0 outputs, not 1"},
		{collective.AllGather, ir.F32, buffers(4), buffers(6), nil, "6 bytes are not a whole number of f32"},
		{collective.Broadcast, ir.Void, buffers(4), nil, nil, "whole number of void"},
		{"scan", ir.F32, buffers(4), buffers(4), nil, `"scan" is not a kind`},
	} {
		g := newGroup(t, 2, local.Options{})
		for _, m := range g {
			_, err := m.Start(&collective.Call{Kind: c.kind, DType: c.dtype, In: c.in, Out: c.out})
			wantError(t, err, c.err, c.phrase)
		}
	}
}

func TestRootMustBeInTheGroup(t *testing.T) {
	for phrase, root := range map[string]int{"has no rank 2 to be the root": 2, "has no rank -1 to be the root": -1} {
		_, err := newGroup(t, 2, local.Options{})[0].Start(&collective.Call{Kind: collective.Broadcast, DType: ir.F32, In: buffers(4), Root: root})
		wantError(t, err, nil, phrase)
	}
}

func TestBadSubgroup(t *testing.T) {
	for phrase, ranks := range map[string][]int{
		"has no rank 2": {0, 2}, "has no rank -1": {-1, 0}, "rank 0 is listed twice": {0, 1, 0}, "not among them": {1},
	} {
		_, err := newGroup(t, 2, local.Options{})[0].Subgroup(ranks)
		wantError(t, err, nil, phrase)
	}
}
