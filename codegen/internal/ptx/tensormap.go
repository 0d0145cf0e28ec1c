package ptx

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// The limits of cuTensorMapEncodeTiled. Coordinates are signed 32-bit integers, which bounds extents more tightly than it does.
const (
	tensorMapBytes     = 128
	tensorMapAlignment = 64
	maxMapRank         = 5
	maxBoxSide         = 256
	maxMapStride       = 1<<40 - 1
	maxMapExtent       = math.MaxInt32 - maxBoxSide
	mapUnit            = 16 // the bytes that its start and its strides are multiples of
)

// tensorMap lets the tensor memory accelerator (TMA) copy boxes of a batch of matrices to shared memory. A box is some
// lines of 128 bytes, which land as the swizzled rows of a stage. It begins at a multiple of its own size, and
// is zero where it crosses the matrix's edge. A box that lies wholly outside the matrix may hold anything.
type tensorMap struct {
	program.TensorMap
	digits [3][]digit // of an item of the batch, a line, and a position along the line
}

// digit is a mode of a [layout] as a map sees it: each step of it is some steps along one of the map's axes, or none if it is broadcast.
type digit struct{ size, axis, steps int }

// mapOf describes v, whose lines are its rows or else its columns, for boxes of some lines. It is nil if TMA cannot copy them.
func (k *kernel) mapOf(v *ir.Value, ofRows bool, lines int) *tensorMap {
	l := layoutOf(v)
	if l == nil || !k.HasWarpGroups || lines > maxBoxSide {
		return nil
	}
	rank, size := v.Rank(), v.DType.Size()
	parts := [3][]mode{coalesced(slices.Concat(l.axes[:rank-2]...)), l.axes[rank-2], l.axes[rank-1]}
	if !ofRows {
		parts[1], parts[2] = parts[2], parts[1]
	}

	// Each mode is an axis of the map, but for those that share a padding. The driver wants them in the order of their strides.
	var axes []*padding
	axisOf := map[mode]*padding{}
	for _, m := range slices.Concat(parts[:]...) {
		if axisOf[m] = cmp.Or(m.padding, &padding{m.size, m.stride}); m.stride > 0 && !slices.Contains(axes, axisOf[m]) {
			axes = append(axes, axisOf[m])
		}
	}
	slices.SortFunc(axes, func(a, b *padding) int { return cmp.Compare(a.stride, b.stride) })
	t := &tensorMap{TensorMap: program.TensorMap{
		Buffer: slices.Index(k.Func.Args(), l.argument), Offset: l.offset * size, ElementBytes: size, Swizzle: rowBytes,
	}}
	for _, axis := range axes {
		t.Extents, t.Strides, t.Box = append(t.Extents, axis.extent), append(t.Strides, axis.stride*size), append(t.Box, 1)
	}
	for i, modes := range parts {
		for _, m := range modes {
			t.digits[i] = append(t.digits[i], digit{m.size, max(slices.Index(axes, axisOf[m]), 0), m.stride / max(axisOf[m].stride, 1)})
		}
	}
	if !t.setBox(parts[1], t.digits[1], lines) || !t.setBox(parts[2], t.digits[2], rowBytes/size) ||
		t.digits[2][len(t.digits[2])-1].axis != 0 || !t.isEncodable() {
		return nil
	}
	t.Strides = t.Strides[1:]
	return t
}

// setBox gives the box one of its sides, which must lie within the innermost of some modes.
func (t *tensorMap) setBox(modes []mode, digits []digit, side int) bool {
	last := len(modes) - 1
	if last < 0 || digits[last].steps != 1 || t.Box[digits[last].axis] != 1 {
		return false
	}
	t.Box[digits[last].axis] = side
	return modes[last].size%side == 0 || last == 0 && modes[last].endsInZeros()
}

// isEncodable checks the driver's rules, while the strides still include the first axis's.
func (t *tensorMap) isEncodable() bool {
	if len(t.Extents) > maxMapRank || t.Strides[0] != t.ElementBytes || t.Offset%mapUnit != 0 || slices.Max(t.Extents) > maxMapExtent {
		return false
	}
	for i, stride := range t.Strides[1:] {
		if stride%mapUnit != 0 || stride > maxMapStride || stride < t.Strides[i]*t.Extents[i] {
			return false
		}
	}
	// Every box must begin at an aligned address too.
	return !slices.ContainsFunc(slices.Concat(t.digits[:]...), func(d digit) bool {
		return d.axis == 0 && d.steps > 1 && d.steps*t.ElementBytes%mapUnit != 0
	})
}

// mapAddress makes a map one of the kernel's parameters, if it is not yet, and returns its generic address.
// LLVM would copy a parameter whose address is taken, and TMA cannot read the copy, so only assembly names it.
func (k *kernel) mapAddress(t *tensorMap) *loop.Value {
	if !slices.Contains(k.maps, t) {
		k.maps = append(k.maps, t)
	}
	parameter := len(k.Func.Args()) + len(k.Func.Results) + slices.Index(k.maps, t)
	text := fmt.Sprintf("mov.b64 $0, %s_param_%d;\n\tcvta.param.u64 $0, $0;", k.Func.Name, parameter)
	return k.Asm(text, "=l", loop.I64, 1)[0]
}

// prefetchMap starts fetching a map itself, which the first copy would otherwise wait for.
func (k *kernel) prefetchMap(t *tensorMap) { k.asm("prefetch.tensormap [$0];", 0, k.mapAddress(t)) }

// loadBox starts copying the box at a line, and a position along it, of one matrix. Its bytes count towards an mbarrier.
func (k *kernel) loadBox(t *tensorMap, to, mbarrier *loop.Value, item, line, position index.Index) {
	coordinates := make([]index.Index, len(t.Extents))
	for i, rest := range []index.Index{item, line, position} {
		for n, d := range slices.Backward(t.digits[i]) {
			value := rest
			if n > 0 {
				rest, value = rest.DivMod(k.Builder, d.size)
			}
			coordinates[d.axis] = coordinates[d.axis].Add(value.Times(d.steps))
		}
	}
	operands := []*loop.Value{to, k.mapAddress(t), mbarrier}
	for _, c := range coordinates {
		operands = append(operands, k.int32(c))
	}
	k.asm(fmt.Sprintf("cp.async.bulk.tensor.%dd.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, %s], [$2];",
		len(coordinates), registers(3, len(coordinates))), 0, operands...)
}

// tensorMap describes the operand for its tile, or is nil if TMA cannot stage it. Rows that run along k are one box, and others a box for each square.
func (o *operand) tensorMap() *tensorMap {
	if o.dtype != o.value.DType || o.triangle() != ir.Whole {
		return nil
	}
	if o.alongK {
		return o.mapOf(o.value, o.side == 0, o.tile)
	}
	return o.mapOf(o.value, o.side == 1, o.kTile)
}

// load starts copying a k-tile to a stage, through the operand's map. All its bytes arrive, whatever edges it crosses.
// Only one thread calls it.
func (o *operand) load(t *tensorMap, kTile, stage index.Index, mbarrier *loop.Value) {
	item, k := o.item.Add(o.group.Index), kTile.Times(o.kTile)
	rowAt := func(row int) *loop.Value {
		return o.Op(loop.Add, o.Start(o.shared), o.int32(stage.Times(o.pitch).Add(o.origin).Plus(row).Times(rowBytes)))
	}
	if o.alongK {
		o.loadBox(t, rowAt(0), mbarrier, item, o.first, k)
		return
	}
	width := rowBytes / o.dtype.Size()
	for square := range o.tile / width {
		o.loadBox(t, rowAt(square*o.kTile), mbarrier, item, k, o.first.Plus(square*width))
	}
}
