// All that nccl.h needs of CUDA's runtime, whose own header comes only with the compiler.

#include <stddef.h>

typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
