//go:build cuda

package cuda

// gorgonia.org/cu passes a kernel only parameters of 8 bytes, and a tensor map has 128.

// #include <cuda.h>
// #include <string.h>
//
// // The driver wants a tensor map aligned, which Go's memory need not be. So both of these use the stack.
//
// static CUresult encode(void *out, CUtensorMapDataType type, unsigned rank, CUdeviceptr address, const cuuint64_t *extents,
// 	const cuuint64_t *strides, const cuuint32_t *box, CUtensorMapSwizzle swizzle) {
// 	const cuuint32_t steps[] = {1, 1, 1, 1, 1};
// 	CUtensorMap map = {0};
// 	CUresult result = cuTensorMapEncodeTiled(&map, type, rank, (void *)address, extents, strides, box, steps,
// 		CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
// 	memcpy(out, &map, sizeof map);
// 	return result;
// }
//
// static CUresult launch(CUfunction f, unsigned blocks, unsigned threads, unsigned shared, CUstream s,
// 	CUdeviceptr *pointers, int nPointers, const char *encoded, int nMaps) {
// 	void *parameters[nPointers + nMaps + 1];
// 	CUtensorMap maps[nMaps + 1];
// 	for (int i = 0; i < nPointers; i++) parameters[i] = &pointers[i];
// 	for (int i = 0; i < nMaps; i++) parameters[nPointers + i] = memcpy(&maps[i], encoded + i * sizeof *maps, sizeof *maps);
// 	return cuLaunchKernel(f, blocks, 1, 1, threads, 1, 1, shared, s, parameters, NULL);
// }
import "C"

import (
	"context"
	"fmt"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/internal/program"
)

// tensorMap is a CUtensorMap.
type tensorMap [C.sizeof_CUtensorMap]byte

// A copy converts nothing, so an element's type is only its size.
var elementTypes = map[int]C.CUtensorMapDataType{
	1: C.CU_TENSOR_MAP_DATA_TYPE_UINT8, 2: C.CU_TENSOR_MAP_DATA_TYPE_UINT16, 4: C.CU_TENSOR_MAP_DATA_TYPE_UINT32, 8: C.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}

var swizzles = map[int]C.CUtensorMapSwizzle{
	0: C.CU_TENSOR_MAP_SWIZZLE_NONE, 32: C.CU_TENSOR_MAP_SWIZZLE_32B, 64: C.CU_TENSOR_MAP_SWIZZLE_64B, 128: C.CU_TENSOR_MAP_SWIZZLE_128B,
}

// encode describes part of the buffer at an address. A driver that has loaded a kernel with tensor maps has the function,
// and with any other it is never bound.
func (out *tensorMap) encode(m program.TensorMap, buffer C.CUdeviceptr) error {
	var extents, strides [program.MaxTensorMapRank]C.cuuint64_t
	var box [program.MaxTensorMapRank]C.cuuint32_t
	for i := range m.Extents {
		extents[i], box[i] = C.cuuint64_t(m.Extents[i]), C.cuuint32_t(m.Box[i])
	}
	for i, stride := range m.Strides {
		strides[i] = C.cuuint64_t(stride)
	}
	return status("cuTensorMapEncodeTiled", C.encode(unsafe.Pointer(out), elementTypes[m.ElementBytes], C.uint(len(m.Extents)),
		buffer+C.CUdeviceptr(m.Offset), &extents[0], &strides[0], &box[0], swizzles[m.Swizzle]))
}

// bindLaunch works out a kernel's parameters once, since its buffers never move. The driver copies them at a launch,
// or into a graph's node.
func (d *device) bindLaunch(index int, buffers []program.Span, on stream) (action, error) {
	k := d.kernel(index)
	if k.Tasks == 0 {
		return func(context.Context) error { return nil }, nil
	}
	pointers := make([]C.CUdeviceptr, len(buffers))
	for i, span := range buffers {
		pointers[i] = C.CUdeviceptr(gpuAddress(d.arena)) + C.CUdeviceptr(span.Offset)
	}
	maps := make([]tensorMap, len(k.TensorMaps))
	for i, m := range k.TensorMaps {
		if err := maps[i].encode(m, pointers[m.Buffer]); err != nil {
			return nil, fmt.Errorf("kernel %q, tensor map %+v: %w", k.Name, m, err)
		}
	}
	blocks := C.uint(k.BlocksOn(d.Card.Processors))
	call, encoded := "launching "+k.Name, (*C.char)(unsafe.Pointer(unsafe.SliceData(maps)))
	return func(context.Context) error {
		return status(call, C.launch(handleOf(k.function), blocks, C.uint(k.Threads), C.uint(k.Shared), C.CUstream(on.Handle()),
			unsafe.SliceData(pointers), C.int(len(pointers)), encoded, C.int(len(maps))))
	}, nil
}

func handleOf(f cu.Function) C.CUfunction { return *(*C.CUfunction)(unsafe.Pointer(&f)) }
