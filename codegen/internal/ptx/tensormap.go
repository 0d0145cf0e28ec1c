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

const (
	tensorMapBytes     = 128
	tensorMapAlignment = 64
	maxMapExtent       = math.MaxInt32 - maxTile // coordinates are signed 32-bit integers
)

// tensorMap lets the tensor memory accelerator (TMA) copy boxes of a batch of matrices to shared memory. A box is some
// lines of 128 bytes, which land as the swizzled rows of a stage. It begins at a multiple of its own size, and
// is zero where it crosses the matrix's edge. A box that lies wholly outside the matrix may hold anything.
type tensorMap struct {
	program.TensorMap
	*layout         // with three axes: an item of the batch, a line, and a position along the line
	inMemory []mode // the map's axes
}

// mapOf describes v, whose lines are its rows or else its columns, for boxes of some lines. It is nil if TMA cannot copy them.
func (k *kernel) mapOf(v *ir.Value, ofRows bool, lines int) *tensorMap {
	l := layoutOf(v)
	if l == nil || !k.HasWarpGroups {
		return nil
	}
	rank, size := v.Rank(), v.DType.Size()
	l.axes = [][]mode{coalesced(slices.Concat(l.axes[:rank-2]...)), l.axes[rank-2], l.axes[rank-1]}
	if !ofRows {
		l.axes[1], l.axes[2] = l.axes[2], l.axes[1]
	}

	// Each mode that steps through memory is an axis of the map. The driver wants them in the order of their strides.
	t := &tensorMap{layout: l, TensorMap: program.TensorMap{
		Buffer: slices.Index(k.Func.Args(), l.argument), Offset: l.offset * size, ElementBytes: size, Swizzle: rowBytes,
	}}
	t.inMemory = slices.DeleteFunc(l.modes(), func(m mode) bool { return m.of != nil || m.stride == 0 })
	slices.SortFunc(t.inMemory, func(a, b mode) int { return cmp.Compare(a.stride, b.stride) })
	for _, m := range t.inMemory {
		t.Extents, t.Strides, t.Box = append(t.Extents, m.size), append(t.Strides, m.stride*size), append(t.Box, 1)
	}
	if t.setBox(l.axes[2], rowBytes/size) != 0 || t.setBox(l.axes[1], lines) <= 0 || !t.isNested() {
		return nil
	}
	if t.Strides = t.Strides[1:]; t.Check(l.argument.Bytes()) != nil || slices.Max(t.Extents) > maxMapExtent {
		return nil
	}
	return t
}

// setBox gives the box one of its sides, which must lie within the innermost of some modes. It returns that axis of the map, or -1.
func (t *tensorMap) setBox(modes []mode, side int) int {
	if len(modes) == 0 {
		return -1
	}
	inner := modes[len(modes)-1]
	if inner.size%side != 0 && (len(modes) > 1 || !inner.endsInZeros()) {
		return -1
	}
	if j := inner.of; j != nil {
		misaligns := func(m mode) bool { return m.of == j && m != inner && m.stride%side != 0 }
		if inner.stride != 1 || j.start%side != 0 || slices.ContainsFunc(t.modes(), misaligns) {
			return -1
		}
		return t.setBox(j.modes, side)
	}
	axis := slices.Index(t.inMemory, inner)
	if axis >= 0 {
		t.Box[axis] = side
	}
	return axis
}

// isNested reports whether the first axis is dense, and each other steps past all of the one before. The strides still include the first's.
func (t *tensorMap) isNested() bool {
	for i, stride := range t.Strides[1:] {
		if stride < t.Strides[i]*t.Extents[i] {
			return false
		}
	}
	return t.Strides[0] == t.ElementBytes
}

// coordinates finds a position on each of the layout's axes in the map.
func (t *tensorMap) coordinates(b *loop.Builder, positions ...index.Index) []index.Index {
	coordinates, onJoin := make([]index.Index, len(t.inMemory)), map[*join]index.Index{}
	takeApart := func(position index.Index, modes []mode) {
		for i, m := range slices.Backward(modes) {
			digit := position
			if i > 0 {
				position, digit = position.DivMod(b, m.size)
			}
			if m.of != nil {
				onJoin[m.of] = onJoin[m.of].Add(digit.Times(m.stride))
			} else if m.stride > 0 {
				coordinates[slices.Index(t.inMemory, m)] = digit
			}
		}
	}
	for axis, position := range positions {
		takeApart(position, t.axes[axis])
	}
	for _, j := range slices.Backward(t.joins) {
		takeApart(onJoin[j].Plus(j.start), j.modes)
	}
	return coordinates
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
	coordinates := t.coordinates(k.Builder, item, line, position)
	operands := []*loop.Value{to, k.mapAddress(t), mbarrier}
	for _, c := range coordinates {
		operands = append(operands, k.int32(c))
	}
	k.asm(fmt.Sprintf("cp.async.bulk.tensor.%dd.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, %s], [$2];",
		len(coordinates), registers(3, len(coordinates))), 0, operands...)
}

// tensorMap describes the operand for its tile, or is nil if TMA cannot stage it. Each band of a stage is one box.
func (o *operand) tensorMap() *tensorMap {
	if o.dtype != o.value.DType || o.triangle() != ir.Whole {
		return nil
	}
	if o.side == 0 && o.product.Grouped == ir.Rows && !o.hasEvenRows() {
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
	line, position := o.first, kTile.Times(o.kTile)
	if !o.alongK {
		line, position = position, line
	}
	for band := range o.stageRows() / o.lines() {
		row := stage.Times(o.pitch).Add(o.origin).Plus(band * o.lines())
		to := o.Op(loop.Add, o.Start(o.shared), o.int32(row.Times(rowBytes)))
		o.loadBox(t, to, mbarrier, o.item.Add(o.group.Index), line, position.Plus(band*o.perRow()))
	}
}
