// A stand-in for libcuda.so.1. It includes NVIDIA's header, so the compiler checks each signature.

#define _GNU_SOURCE
#include <cuda.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include "call.h"

#define FAILURE CUDA_ERROR_UNKNOWN

static void require(int ok, const char *what) {
	if (!ok) {
		perror(what);
		abort();
	}
}

// Each thread has a connection of its own, as it has a current context of its own.
static int connection(void) {
	static __thread int fd = -1;
	if (fd < 0) {
		struct sockaddr_un address = {AF_UNIX};
		require(getenv("CUDASIM") != NULL, "the stand-in driver needs a command that cudasim runs");
		snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", getenv("CUDASIM"));
		fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
		require(connect(fd, (struct sockaddr *)&address, sizeof address) == 0, "connecting to cudasim");
	}
	return fd;
}

static void transfer(int sending, void *data, size_t size) {
	for (char *at = data, *end = at + size; at < end;) {
		ssize_t n = TEMP_FAILURE_RETRY(sending ? write(connection(), at, end - at) : read(connection(), at, end - at));
		require(n > 0, "talking to cudasim");
		at += n;
	}
}

struct reply cudasim_call(const char *function, struct request request, const void *data, unsigned failure) {
	struct reply reply = {failure};
	const char *failing = getenv("CUDASIM_FAIL");
	memcpy(request.function, function, strcspn(function, "_")); // without _v2
	if (failing == NULL || strcmp(failing, request.function) != 0) {
		request.process = getpid();
		transfer(1, &request, sizeof request);
		transfer(1, (void *)data, request.bytes);
		transfer(0, &reply, sizeof reply);
	}
	return reply;
}

CUresult cuInit(unsigned flags) FORWARD(flags)
CUresult cuDriverGetVersion(int *version) FETCH(version)
CUresult cuDeviceGetCount(int *count) FETCH(count)
CUresult cuDeviceGet(CUdevice *device, int ordinal) FETCH(device, ordinal)
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) FETCH(bytes, device)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) FETCH(value, attribute, device)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) FETCH(context, device)
CUresult cuDevicePrimaryCtxRelease(CUdevice device) FORWARD(device)
CUresult cuCtxSetCurrent(CUcontext context) FORWARD(WORD(context))
CUresult cuCtxSynchronize(void) FORWARD()

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
	snprintf(name, size, "cudasim");
	return CALL(device).status;
}

#define NAME(error) case error: *name = #error; return CUDA_SUCCESS;

CUresult cuGetErrorName(CUresult error, const char **name) {
	switch (error) {
	NAME(CUDA_ERROR_INVALID_VALUE)
	NAME(CUDA_ERROR_INVALID_PTX)
	NAME(CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
	NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
	NAME(CUDA_ERROR_UNKNOWN)
	default: return CUDA_ERROR_INVALID_VALUE;
	}
}

// GPU memory has addresses that the process holds but cannot touch, as with the real driver.
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
	void *reserved = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (reserved == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
	*address = WORD(reserved);
	return CALL(*address, size).status;
}

CUresult cuMemFree(CUdeviceptr address) FORWARD(address)

CUresult cuMemGetInfo(size_t *free, size_t *total) {
	struct reply reply = CALL();
	*free = reply.value;
	return reply.status ? reply.status : cuDeviceTotalMem(total, 0);
}

// Pinned memory is a file that both processes map. share puts one in place of some pages, and keeps their contents.
static CUresult share(const char *function, void *memory, size_t size) {
	char path[256];
	size_t page = getpagesize(), pages = (size + page - 1) / page * page;
	snprintf(path, sizeof path, "%s/pinned-XXXXXX", getenv("CUDASIM"));
	int fd = mkstemp(path);
	require(fd >= 0 && write(fd, memory, pages) == (ssize_t)pages, "writing pinned memory");
	require(mmap(memory, pages, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == memory, "mapping pinned memory");
	CUresult status = cudasim_call(function, (struct request){.bytes = strlen(path), .args = {WORD(memory), size}}, path, FAILURE).status;
	close(fd);
	unlink(path);
	return status;
}

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
	*memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (*memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
	memset(*memory, 0xA5, size);
	return share(__func__, *memory, size);
}

CUresult cuMemFreeHost(void *memory) {
	struct reply reply = CALL(WORD(memory));
	if (reply.status == CUDA_SUCCESS) munmap(memory, reply.value);
	return reply.status;
}

CUresult cuMemHostRegister(void *memory, size_t size, unsigned flags) { return share(__func__, memory, size); }
CUresult cuMemHostUnregister(void *memory) FORWARD(WORD(memory))

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream s) FORWARD(WORD(s), to, WORD(from), size)
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream s) FORWARD(WORD(s), WORD(to), from, size)
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s) FORWARD(WORD(s), to, from, size)
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream s) FORWARD(WORD(s), to, value, size)

CUresult cuModuleLoadDataEx(CUmodule *module, const void *ptx, unsigned n, CUjit_option *options, void **values) {
	struct reply reply = CALL_WITH(ptx, strlen(ptx));
	for (unsigned i = 0; i + 1 < n; i++) {
		if (options[i] == CU_JIT_ERROR_LOG_BUFFER && options[i + 1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) {
			snprintf(values[i], WORD(values[i + 1]), "%s", reply.text);
		}
	}
	*module = (CUmodule)reply.value;
	return reply.status;
}

CUresult cuModuleUnload(CUmodule module) FORWARD(WORD(module))

// The high half of a function's handle counts its pointers, and above them its tensor maps.
CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) {
	struct reply reply = CALL_WITH(name, strlen(name), WORD(module));
	*f = (CUfunction)reply.value;
	return reply.status;
}

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) FORWARD((uint32_t)WORD(f), attribute, value)

// The data is the parameters, and then the value of CUDASIM_KERNEL.
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
	unsigned shared, CUstream s, void **parameters, void **extra) {
	const char *defect = getenv("CUDASIM_KERNEL") ?: "";
	size_t pointers = (uint16_t)(WORD(f) >> 32), maps = WORD(f) >> 48;
	char data[pointers * sizeof(CUdeviceptr) + maps * sizeof(CUtensorMap) + strlen(defect) + 1], *end = data;
	if (gy * gz * by * bz != 1 || extra != NULL) return CUDA_ERROR_NOT_SUPPORTED;
	for (size_t i = 0; i < pointers + maps; i++) end = mempcpy(end, parameters[i], i < pointers ? sizeof(CUdeviceptr) : sizeof(CUtensorMap));
	end = stpcpy(end, defect);
	return CALL_WITH(data, end - data, WORD(s), (uint32_t)WORD(f), gx, bx, shared).status;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *extents,
	const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
	CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
	static const int sizes[] = {
		[CU_TENSOR_MAP_DATA_TYPE_UINT8] = 1, [CU_TENSOR_MAP_DATA_TYPE_UINT16] = 2, [CU_TENSOR_MAP_DATA_TYPE_UINT32] = 4, [CU_TENSOR_MAP_DATA_TYPE_UINT64] = 8,
	}, spans[] = {[CU_TENSOR_MAP_SWIZZLE_32B] = 32, [CU_TENSOR_MAP_SWIZZLE_64B] = 64, [CU_TENSOR_MAP_SWIZZLE_128B] = 128};
	if (WORD(map) % 64 != 0 || rank < 1 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
	if (type > CU_TENSOR_MAP_DATA_TYPE_UINT64 || swizzle > CU_TENSOR_MAP_SWIZZLE_128B) return CUDA_ERROR_NOT_SUPPORTED;
	if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) return CUDA_ERROR_NOT_SUPPORTED;
	uint64_t axes[rank][3];
	for (unsigned i = 0; i < rank; i++) {
		if (steps[i] != 1) return CUDA_ERROR_NOT_SUPPORTED;
		axes[i][0] = extents[i], axes[i][1] = box[i], axes[i][2] = i > 0 ? strides[i - 1] : 0;
	}
	struct reply reply = CALL_WITH(axes, sizeof axes, WORD(address), sizes[type], spans[swizzle]);
	memcpy(map, reply.text, sizeof *map);
	return reply.status;
}

CUresult cuStreamCreateWithPriority(CUstream *s, unsigned flags, int priority) FETCH(s, flags)
CUresult cuStreamDestroy(CUstream s) FORWARD(WORD(s))
CUresult cuStreamQuery(CUstream s) FORWARD(WORD(s))
CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned flags) FORWARD(WORD(s), WORD(e))
CUresult cuEventCreate(CUevent *e, unsigned flags) FETCH(e, flags)
CUresult cuEventDestroy(CUevent e) FORWARD(WORD(e))
CUresult cuEventRecord(CUevent e, CUstream s) FORWARD(WORD(s), WORD(e))
CUresult cuEventQuery(CUevent e) FORWARD(WORD(e))

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
	struct reply reply = CALL(WORD(start), WORD(end));
	*milliseconds = (int64_t)reply.value / 1e6;
	return reply.status;
}

CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode mode) FORWARD(WORD(s))
CUresult cuStreamEndCapture(CUstream s, CUgraph *graph) FETCH(graph, WORD(s))
CUresult cuGraphInstantiateWithFlags(CUgraphExec *exec, CUgraph graph, unsigned long long flags) FETCH(exec, WORD(graph))
CUresult cuGraphUpload(CUgraphExec exec, CUstream s) FORWARD(WORD(s), WORD(exec))
CUresult cuGraphLaunch(CUgraphExec exec, CUstream s) FORWARD(WORD(s), WORD(exec))
CUresult cuGraphDestroy(CUgraph graph) FORWARD(WORD(graph))
CUresult cuGraphExecDestroy(CUgraphExec exec) FORWARD(WORD(exec))

// The library is also the profiler that NVTX_INJECTION64_PATH names.

static int rangePush(const char *name) { return CALL_WITH(name, strlen(name)).status; }
static int rangePop(void) FORWARD()

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t exports) {
	const NvtxExportTableCallbacks *callbacks = exports(NVTX_ETID_CALLBACKS);
	NvtxFunctionTable table;
	unsigned size;
	callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
	*table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)rangePush;
	*table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)rangePop;
	return 1;
}
