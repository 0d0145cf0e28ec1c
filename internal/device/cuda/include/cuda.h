// This comes before NVIDIA's header on the include path. CUDA 13 changed the signatures of five functions that
// gorgonia.org/cu wraps. dscc calls none of them, and the driver still has the old ones, so they get their names back.
// So does cuEventElapsedTime, whose successor a driver before 12.8 lacks.

#include_next <cuda.h>

#if CUDA_VERSION >= 13000 && !defined(DSCC_CUDA_H)
#define DSCC_CUDA_H

#undef cuCtxCreate
#undef cuMemAdvise
#undef cuMemPrefetchAsync
#undef cuGraphGetEdges
#undef cuGraphAddDependencies
#undef cuEventElapsedTime
#define cuCtxCreate cuCtxCreate_v2

CUresult cuCtxCreate(CUcontext *, unsigned, CUdevice);
CUresult cuMemAdvise(CUdeviceptr, size_t, CUmem_advise, CUdevice);
CUresult cuMemPrefetchAsync(CUdeviceptr, size_t, CUdevice, CUstream);
CUresult cuGraphGetEdges(CUgraph, CUgraphNode *, CUgraphNode *, size_t *);
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode *, const CUgraphNode *, size_t);
CUresult cuEventElapsedTime(float *, CUevent, CUevent);

#endif
