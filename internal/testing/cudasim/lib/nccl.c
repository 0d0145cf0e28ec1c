// A stand-in for libnccl.so.2. It includes NVIDIA's header and then dscc's own, so the compiler checks the
// signatures below, and every signature and constant that package nccl relies on.

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../../../collective/nccl/abi.h"
#include "call.h"

#define FAILURE ncclSystemError

_Static_assert(CUDASIM_IN_PROGRESS == ncclInProgress, "InProgress");

ncclResult_t ncclGetVersion(int *version) FETCH(version)

const char *ncclGetErrorString(ncclResult_t result) {
	static __thread char text[32];
	snprintf(text, sizeof text, "ncclResult_t %d", result);
	return text;
}

// An id is sixteen words that count up from its number, so that one which arrives damaged is noticed.
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
	struct reply reply = CALL();
	for (uint64_t i = 0, word = reply.value; i < sizeof *id; i += sizeof word, word++) memcpy(id->internal + i, &word, sizeof word);
	return reply.status;
}

static int isOne(const char *variable) { return strcmp(getenv(variable) ?: "", "1") == 0; }

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *given) {
	static _Atomic int implicit = -1; // NCCL reads a variable once
	ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
	memcpy(&config, given, given->size < sizeof config ? given->size : sizeof config);
	if (config.magic != NCCL_API_MAGIC || config.version < NCCL_VERSION(2, 14, 0)) return ncclInvalidArgument;
	if (implicit < 0) implicit = isOne("NCCL_LAUNCH_ORDER_IMPLICIT");
	struct reply reply = CALL_WITH(&id, sizeof id, size, rank, config.blocking != 0, implicit, isOne("CUDASIM_LAX"));
	*comm = (ncclComm_t)reply.value;
	return reply.status;
}

// A failure that is asked for here is an asynchronous one.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
	*error = CALL(WORD(comm)).status;
	return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *count) FETCH(count, WORD(comm))
ncclResult_t ncclCommFinalize(ncclComm_t comm) FORWARD(WORD(comm))
ncclResult_t ncclCommDestroy(ncclComm_t comm) FORWARD(WORD(comm))
ncclResult_t ncclCommAbort(ncclComm_t comm) FORWARD(WORD(comm))
ncclResult_t ncclGroupStart(void) FORWARD()
ncclResult_t ncclGroupEnd(void) FORWARD()

static uint64_t letters(const char *name) {
	uint64_t word = 0;
	memcpy(&word, name, strlen(name));
	return word;
}

// Types and operators go by name, so that only NVIDIA's header gives them numbers.
static uint64_t typeName(ncclDataType_t type) {
	static const char *const names[ncclNumTypes] = {
		[ncclUint8] = "bool", [ncclInt32] = "i32", [ncclInt64] = "i64",
		[ncclFloat16] = "f16", [ncclBfloat16] = "bf16", [ncclFloat32] = "f32", [ncclFloat64] = "f64",
	};
	return type < ncclNumTypes && names[type] ? letters(names[type]) : 0;
}

static uint64_t opName(ncclRedOp_t op) { return op == ncclSum ? letters("sum") : op == ncclMax ? letters("max") : 0; }

#define COLLECTIVE(in, out, op, peer) FORWARD(WORD(s), WORD(comm), WORD(in), WORD(out), n, typeName(type), opName(op), peer)

ncclResult_t ncclAllReduce(const void *in, void *out, size_t n, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t s)
	COLLECTIVE(in, out, op, 0)
ncclResult_t ncclReduceScatter(const void *in, void *out, size_t n, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t s)
	COLLECTIVE(in, out, op, 0)
ncclResult_t ncclReduce(const void *in, void *out, size_t n, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t s)
	COLLECTIVE(in, out, op, root)
ncclResult_t ncclAllGather(const void *in, void *out, size_t n, ncclDataType_t type, ncclComm_t comm, cudaStream_t s)
	COLLECTIVE(in, out, ncclSum, 0)
ncclResult_t ncclBroadcast(const void *in, void *out, size_t n, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t s)
	COLLECTIVE(in, out, ncclSum, root)
ncclResult_t ncclSend(const void *in, size_t n, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t s)
	COLLECTIVE(in, NULL, ncclSum, peer)
ncclResult_t ncclRecv(void *out, size_t n, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t s)
	COLLECTIVE(NULL, out, ncclSum, peer)
