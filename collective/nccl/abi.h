// The part of NCCL's binary interface that dscc uses, so that building needs no nccl.h.
// Where that header comes first, as in internal/testing/cudasim, the compiler checks this one against it.

#include <limits.h>
#include <stddef.h>

// The fields that a config has had since 2.14, and the next in place of padding. NCCL gives the rest their defaults.
struct nccl_config_2_14 {
	size_t size;
	unsigned magic, version;
	int blocking, cgaClusterSize;
};
#define NCCL_CONFIG_2_14(blocking) {sizeof(struct nccl_config_2_14), 0xcafebeef, 21400, (blocking), INT_MIN}

#ifdef NCCL_H_
typedef ncclUniqueId nccl_id;
typedef ncclConfig_t nccl_config;
_Static_assert(offsetof(ncclConfig_t, blocking) == offsetof(struct nccl_config_2_14, blocking), "the layout of a config");
#define NCCL_CONSTANT(name, value) _Static_assert(nccl##name == value, #name);
#define NCCL_FUNCTION(name, parameters, arguments) \
	_Static_assert(__builtin_types_compatible_p(__typeof__(nccl##name), unsigned parameters), #name);
_Static_assert(__builtin_types_compatible_p(__typeof__(ncclGetErrorString), const char *(unsigned)), "GetErrorString");
#else
typedef struct { char internal[128]; } nccl_id;
typedef struct nccl_config_2_14 nccl_config;
#define NCCL_CONSTANT(name, value) enum { nccl##name = value };
#define NCCL_FUNCTION(name, parameters, arguments) \
	static inline unsigned call##name NCCL_WITH_FUNCTION parameters { return ((unsigned(*) parameters)f)arguments; }
#define NCCL_WITH_FUNCTION(...) (void *f, ##__VA_ARGS__)
static inline const char *callGetErrorString(void *f, unsigned result) { return ((const char *(*)(unsigned))f)(result); }
#endif

_Static_assert(sizeof(nccl_id) == 128, "the size of an id");

typedef struct ncclComm *nccl_comm;
typedef struct CUstream_st *nccl_stream;

NCCL_CONSTANT(Success, 0)
NCCL_CONSTANT(InProgress, 7)
NCCL_CONSTANT(Sum, 0)
NCCL_CONSTANT(Max, 2)
NCCL_CONSTANT(Uint8, 1)
NCCL_CONSTANT(Int32, 2)
NCCL_CONSTANT(Int64, 4)
NCCL_CONSTANT(Float16, 6)
NCCL_CONSTANT(Float32, 7)
NCCL_CONSTANT(Float64, 8)
NCCL_CONSTANT(Bfloat16, 9)

NCCL_FUNCTION(GetVersion, (int *version), (version))
NCCL_FUNCTION(GetUniqueId, (nccl_id *id), (id))
NCCL_FUNCTION(CommInitRankConfig, (nccl_comm *comm, int size, nccl_id id, int rank, nccl_config *config), (comm, size, id, rank, config))
NCCL_FUNCTION(CommGetAsyncError, (nccl_comm comm, unsigned *result), (comm, result))
NCCL_FUNCTION(CommCount, (nccl_comm comm, int *count), (comm, count))
NCCL_FUNCTION(CommFinalize, (nccl_comm comm), (comm))
NCCL_FUNCTION(CommDestroy, (nccl_comm comm), (comm))
NCCL_FUNCTION(CommAbort, (nccl_comm comm), (comm))
NCCL_FUNCTION(GroupStart, (), ())
NCCL_FUNCTION(GroupEnd, (), ())
NCCL_FUNCTION(AllReduce, (const void *in, void *out, size_t n, unsigned type, unsigned op, nccl_comm comm, nccl_stream stream),
	(in, out, n, type, op, comm, stream))
NCCL_FUNCTION(ReduceScatter, (const void *in, void *out, size_t n, unsigned type, unsigned op, nccl_comm comm, nccl_stream stream),
	(in, out, n, type, op, comm, stream))
NCCL_FUNCTION(Reduce, (const void *in, void *out, size_t n, unsigned type, unsigned op, int root, nccl_comm comm, nccl_stream stream),
	(in, out, n, type, op, root, comm, stream))
NCCL_FUNCTION(AllGather, (const void *in, void *out, size_t n, unsigned type, nccl_comm comm, nccl_stream stream),
	(in, out, n, type, comm, stream))
NCCL_FUNCTION(Broadcast, (const void *in, void *out, size_t n, unsigned type, int root, nccl_comm comm, nccl_stream stream),
	(in, out, n, type, root, comm, stream))
NCCL_FUNCTION(Send, (const void *in, size_t n, unsigned type, int peer, nccl_comm comm, nccl_stream stream), (in, n, type, peer, comm, stream))
NCCL_FUNCTION(Recv, (void *out, size_t n, unsigned type, int peer, nccl_comm comm, nccl_stream stream), (out, n, type, peer, comm, stream))
