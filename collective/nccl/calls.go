//go:build cuda

package nccl

// #include "abi.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

var numberTypes = map[ir.DType]C.uint{
	ir.I32: C.ncclInt32, ir.I64: C.ncclInt64, ir.F16: C.ncclFloat16, ir.BF16: C.ncclBfloat16, ir.F32: C.ncclFloat32, ir.F64: C.ncclFloat64,
}

// Queue puts a collective on the stream, which may be capturing a graph. The call's buffers are GPU memory,
// and have sizes that suit its kind and are the same on all ranks. The counts of a ragged all-to-all are in host memory.
func (c *Communicator) Queue(ctx context.Context, call *collective.Call) error {
	adds := call.Kind == collective.AllReduce || call.Kind == collective.ReduceScatter
	adder, narrow := c.Adders[call.DType]
	switch _, number := numberTypes[call.DType]; {
	case c.comm == nil:
		return errClosed
	case adds && narrow:
		return c.sumNarrow(ctx, call, adder)
	case (adds || call.Kind == collective.AllMax) && !number:
		return fmt.Errorf("NCCL has no %s of %v", call.Kind, call.DType)
	}
	if err := c.together(ctx, len(call.In), func(i int) error { return c.queueBuffer(call, i) }); err != nil {
		return err
	}
	return c.clearPadding(call)
}

// together makes one launch of the NCCL calls that queue makes, for each i below n.
func (c *Communicator) together(ctx context.Context, n int, queue func(i int) error) error {
	err := c.check("GroupStart", C.callGroupStart(c.groupStart))
	if err != nil {
		return err
	}
	for i := 0; i < n && err == nil; i++ {
		err = queue(i)
	}
	return errors.Join(err, c.settle(ctx, "GroupEnd", C.callGroupEnd(c.groupEnd)))
}

func (c *Communicator) queueBuffer(call *collective.Call, i int) error {
	switch in := call.In[i]; call.Kind {
	case collective.AllReduce:
		return c.combine(in, call.DType, C.ncclSum)
	case collective.AllMax:
		return c.combine(in, call.DType, C.ncclMax)
	case collective.Broadcast:
		return c.give(in, call.Root)
	case collective.ReduceScatter:
		return c.scatter(in, call.Out[i], call.DType)
	case collective.AllGather:
		return c.gather(in, call.Out[i])
	case collective.Shift:
		distance := call.Distance % c.size
		return c.trade(in, (c.rank+distance+c.size)%c.size, call.Out[i], (c.rank-distance+c.size)%c.size)
	case collective.AllToAll:
		return c.tradeBlocks(call, i)
	}
	return fmt.Errorf("%q is not a kind of collective", call.Kind)
}

// tradeBlocks is an all-to-all, which NCCL spells as a group of sends and receives. Empty blocks are
// among them, as in PyTorch, so that every send has its receive whatever the counts are.
func (c *Communicator) tradeBlocks(call *collective.Call, i int) error {
	for peer, block := range call.Sends(i, c.size) {
		if err := c.sendTo(block.Of(call.In[i]), peer); err != nil {
			return err
		}
	}
	for peer, block := range call.Receives(i, c.size) {
		if err := c.receiveFrom(block.Of(call.Out[i]), peer); err != nil {
			return err
		}
	}
	return nil
}

// give is a broadcast, which between two ranks is a send.
func (c *Communicator) give(memory []byte, root int) error {
	switch {
	case c.size != 2:
		return c.spread(memory, memory, root)
	case c.rank == root:
		return c.trade(memory, 1-root, nil, 0)
	}
	return c.trade(nil, 0, memory, root)
}

func (c *Communicator) combine(memory []byte, dtype ir.DType, op C.uint) error {
	return c.check("AllReduce", C.callAllReduce(c.allReduce, at(memory), at(memory), count(memory, dtype), numberTypes[dtype], op, c.comm, c.on()))
}

// spread fills out, on every rank, from the root's in.
func (c *Communicator) spread(in, out []byte, root int) error {
	if len(out) == 0 {
		return nil
	}
	return c.check("Broadcast", C.callBroadcast(c.broadcast, at(in), at(out), C.size_t(len(out)), C.ncclUint8, C.int(root), c.comm, c.on()))
}

// NCCL's shards fill the whole exactly. Where ours reach past its end, each is a collective of its own, cut short.

func (c *Communicator) scatter(whole, shard []byte, dtype ir.DType) error {
	number := numberTypes[dtype]
	if len(whole) == c.size*len(shard) {
		return c.check("ReduceScatter", C.callReduceScatter(c.reduceScatter, at(whole), at(shard), count(shard, dtype), number, C.ncclSum, c.comm, c.on()))
	}
	for root := 0; root*len(shard) < len(whole); root++ {
		part := within(whole, len(shard), root)
		result := C.callReduce(c.reduce, at(part), at(shard), count(part, dtype), number, C.ncclSum, C.int(root), c.comm, c.on())
		if err := c.check("Reduce", result); err != nil {
			return err
		}
	}
	return nil
}

// clearPadding zeroes whatever part of a reduce-scatter's shards lies past the end of the whole, and the rows of a ragged all-to-all that no rank fills.
func (c *Communicator) clearPadding(call *collective.Call) error {
	for i := 0; i < len(call.In) && call.Kind == collective.ReduceScatter; i++ {
		shard := call.Out[i]
		if err := c.Stream.Clear(shard[len(within(call.In[i], len(shard), c.rank)):]); err != nil {
			return err
		}
	}
	return c.Stream.Clear(call.Unused())
}

func (c *Communicator) gather(shard, whole []byte) error {
	if len(whole) == c.size*len(shard) {
		return c.check("AllGather", C.callAllGather(c.allGather, at(shard), at(whole), C.size_t(len(shard)), C.ncclUint8, c.comm, c.on()))
	}
	for root := 0; root*len(shard) < len(whole); root++ {
		if err := c.spread(shard, within(whole, len(shard), root), root); err != nil {
			return err
		}
	}
	return nil
}

// within is where a rank's shard lies in the whole, less whatever is past the end.
func within(whole []byte, shard, rank int) []byte { return cut(whole, rank*shard, (rank+1)*shard) }

func cut(memory []byte, begin, end int) []byte {
	return memory[min(begin, len(memory)):min(end, len(memory))]
}

// trade sends in and receives out. Either may be empty.
func (c *Communicator) trade(in []byte, to int, out []byte, from int) (err error) {
	if len(in) > 0 {
		err = c.sendTo(in, to)
	}
	if len(out) > 0 && err == nil {
		err = c.receiveFrom(out, from)
	}
	return err
}

func (c *Communicator) sendTo(in []byte, peer int) error {
	return c.check("Send", C.callSend(c.send, at(in), C.size_t(len(in)), C.ncclUint8, C.int(peer), c.comm, c.on()))
}

func (c *Communicator) receiveFrom(out []byte, peer int) error {
	return c.check("Recv", C.callRecv(c.recv, at(out), C.size_t(len(out)), C.ncclUint8, C.int(peer), c.comm, c.on()))
}

func (c *Communicator) on() C.nccl_stream { return C.nccl_stream(c.Stream.Handle()) }

func at(memory []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(memory)) }

func count(memory []byte, dtype ir.DType) C.size_t { return C.size_t(len(memory) / dtype.Size()) }
