/* A null CUDA driver, runtime and NCCL. Its NULL_GPUS devices look like H100s, their memory is host
   memory, and their kernels and collectives do nothing. Copies are real. TensorFlow then places,
   rewrites, clusters, autotunes and compiles as it does on a GPU. Contexts, allocations, CUDA
   graphs and Horovod's calls are appended to the file NULL_LOG.

   For tests of faults, NULL_COMPUTE_CAPABILITY (90) and NULL_CUDNN_VERSION (91002) change what it
   reports, and NULL_LAUNCH_ERROR and NULL_NCCL_ERROR are returned to Horovod.

   Functions take only the leading arguments that they use. Those that are missing return 0. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define NAME "Null H100"
#define MEMORY (80UL << 30)
#define PAGE (2UL << 20)
#define MAX_GPUS 64
#define FIRST_CONTEXT 0x100
#define VERSION 12090
enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101 };

static int visible[MAX_GPUS], visible_count;
static size_t used[MAX_GPUS];
static __thread intptr_t context;

static int setting(const char *name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

#define CAPABILITY setting("NULL_COMPUTE_CAPABILITY", 90)

/* Devices */

int cuInit(void) {
  static int is_done;
  if (!is_done) {
    const char *shown = getenv("CUDA_VISIBLE_DEVICES");
    int count = setting("NULL_GPUS", 1), gpu, length;
    while (!shown && visible_count < count) visible[visible_count] = visible_count, visible_count++;
    while (shown && sscanf(shown, "%d%n", &gpu, &length) == 1 && gpu >= 0 && gpu < count) {
      visible[visible_count++] = gpu;
      shown += length + (shown[length] == ',');
    }
    is_done = 1;
  }
  return visible_count ? OK : NO_DEVICE;
}

static int current(void) { return context ? context - FIRST_CONTEXT : 0; }

static void note(const char *event, int device, size_t bytes) {
  FILE *log = getenv("NULL_LOG") ? fopen(getenv("NULL_LOG"), "a") : NULL;
  if (!log) return;
  fprintf(log, "%d %s %d %zu\n", getpid(), event, visible[device], bytes);
  fclose(log);
}

int cuDriverGetVersion(int *version) { return *version = VERSION, OK; }
int cudaDriverGetVersion(int *version) { return *version = VERSION, OK; }
int cudaRuntimeGetVersion(int *version) { return *version = VERSION, OK; }
int cuDeviceGetCount(int *count) { return cuInit(), *count = visible_count, OK; }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cuDeviceGet(int *device, int n) { return *device = n, n < visible_count ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int size) { return snprintf(name, size, NAME), OK; }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = MEMORY, OK; }
int cuDeviceCanAccessPeer(int *can) { return *can = 0, OK; }

int cuDeviceGetPCIBusId(char *id, int size, int device) {
  return snprintf(id, size, "0000:%02x:00.0", 0x80 + visible[device]), OK;
}

int cuDeviceGetAttribute(int *value, int attribute) {
  static const int values[256] = {
      [cudaDevAttrMaxThreadsPerBlock] = 1024,
      [cudaDevAttrMaxBlockDimX] = 1024,
      [cudaDevAttrMaxBlockDimY] = 1024,
      [cudaDevAttrMaxBlockDimZ] = 64,
      [cudaDevAttrMaxGridDimX] = INT32_MAX,
      [cudaDevAttrMaxGridDimY] = 65535,
      [cudaDevAttrMaxGridDimZ] = 65535,
      [cudaDevAttrMaxSharedMemoryPerBlock] = 49152,
      [cudaDevAttrTotalConstantMemory] = 65536,
      [cudaDevAttrWarpSize] = 32,
      [cudaDevAttrMaxRegistersPerBlock] = 65536,
      [cudaDevAttrClockRate] = 1980000,
      [cudaDevAttrMultiProcessorCount] = 132,
      [cudaDevAttrMemoryClockRate] = 2619000,
      [cudaDevAttrGlobalMemoryBusWidth] = 5120,
      [cudaDevAttrL2CacheSize] = 52428800,
      [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
      [cudaDevAttrUnifiedAddressing] = 1,
      [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = 233472,
      [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
      [cudaDevAttrMaxSharedMemoryPerBlockOptin] = 232448,
      [102] = 1, /* Virtual memory management, which only the driver's header names. */
      [cudaDevAttrMaxBlocksPerMultiprocessor] = 32,
  };
  if (attribute == cudaDevAttrComputeCapabilityMajor) return *value = CAPABILITY / 10, OK;
  if (attribute == cudaDevAttrComputeCapabilityMinor) return *value = CAPABILITY % 10, OK;
  return *value = attribute < 256 ? values[attribute] : 0, OK;
}

int cudaDeviceGetAttribute(int *value, int which) { return cuDeviceGetAttribute(value, which); }

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties) {
  *properties = (struct cudaDeviceProp){
      .name = NAME, .major = CAPABILITY / 10, .minor = CAPABILITY % 10,
      .totalGlobalMem = MEMORY, .multiProcessorCount = 132,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .warpSize = 32,
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448,
      .sharedMemPerMultiprocessor = 233472, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
      .clockRate = 1980000, .memoryClockRate = 2619000, .memoryBusWidth = 5120,
      .l2CacheSize = 52428800, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535}};
  return OK;
}

/* Contexts */

int cuDevicePrimaryCtxRetain(intptr_t *handle, int device) {
  note("context", device, 0);
  return *handle = FIRST_CONTEXT + device, OK;
}

int cuDevicePrimaryCtxGetState(int device, int *flags, int *on) { return *flags = *on = 0, OK; }
int cuCtxGetCurrent(intptr_t *handle) { return *handle = context, OK; }
int cuCtxSetCurrent(intptr_t handle) { return context = handle, OK; }
int cuCtxGetDevice(int *device) { return *device = current(), OK; }
int cudaGetDevice(int *device) { return *device = current(), OK; }
int cudaSetDevice(int device) { return context = FIRST_CONTEXT + device, OK; }

int cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return OK;
}

int cudaDeviceGetStreamPriorityRange(int *a, int *b) { return cuCtxGetStreamPriorityRange(a, b); }

/* Memory. Pages that no copy touches cost nothing. */

static int map(void **start, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *found = mmap(NULL, bytes + 2 * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
  *start = (void *)(((uintptr_t)found + PAGE - 1) & ~(PAGE - 1));
  return found == MAP_FAILED ? OUT_OF_MEMORY : OK;
}

static void *new_handle(void) {
  static intptr_t last = 0x1000;
  return (void *)__sync_add_and_fetch(&last, 16);
}

static void reserve(int device, size_t bytes) {
  note("memory", device, bytes);
  used[device] += bytes;
}

int cuMemAlloc_v2(void **start, size_t n) { return reserve(current(), n), map(start, n); }
int cuMemHostAlloc(void **start, size_t bytes) { return map(start, bytes); }
int cuMemAddressReserve(void **start, size_t bytes) { return map(start, bytes); }
int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = PAGE, OK; }

int cuMemCreate(void **handle, size_t bytes, const int *properties) {
  reserve(properties[3] /* location.id */ % MAX_GPUS, bytes);
  return *handle = new_handle(), OK;
}

int cuMemGetInfo_v2(size_t *left, size_t *total) {
  return *total = MEMORY, *left = MEMORY - used[current()], OK;
}

int cuPointerGetAttribute(void *value, int attribute) {
  enum { CONTEXT = 1, MEMORY_TYPE = 2, ORDINAL = 9 };
  if (attribute == CONTEXT) return *(intptr_t *)value = FIRST_CONTEXT + current(), OK;
  if (attribute == MEMORY_TYPE) return *(int *)value = cudaMemoryTypeDevice, OK;
  if (attribute == ORDINAL) return *(int *)value = current(), OK;
  return INVALID_VALUE;
}

#define COPY(name) \
  int name(void *to, const void *from, size_t bytes) { return memmove(to, from, bytes), OK; }
COPY(cuMemcpyHtoD_v2) COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyDtoD_v2) COPY(cuMemcpyDtoDAsync_v2)
COPY(cuMemcpyAsync) COPY(cudaMemcpy) COPY(cudaMemcpyAsync)

/* A single byte is a condition that no kernel computed. As false, it ends every loop. With
   NULL_CONDITIONS=1 it is true, and so a train op takes the branch that applies its update. */
int cuMemcpyDtoH_v2(char *to, const char *from, size_t bytes) {
  return bytes == 1 ? memset(to, setting("NULL_CONDITIONS", 0), 1) : memmove(to, from, bytes), OK;
}

int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t n) { return cuMemcpyDtoH_v2(to, from, n); }

/* Streams, modules and kernels */

#define CREATE(name) \
  int name(void **handle) { return *handle = new_handle(), OK; }
CREATE(cuStreamCreate) CREATE(cuStreamCreateWithPriority) CREATE(cudaStreamCreateWithPriority)
CREATE(cuEventCreate) CREATE(cudaEventCreateWithFlags) CREATE(cuModuleLoadFatBinary)
CREATE(cuModuleLoadData) CREATE(cuModuleLoadDataEx) CREATE(cuModuleGetFunction)
CREATE(cudaGetFuncBySymbol) CREATE(cublasCreate_v2) CREATE(cublasLtCreate) CREATE(cudnnCreate)

#define ANSWER(name, type, value) \
  int name(type *answer) { return *answer = value, OK; }
ANSWER(cuFuncGetAttribute, int, 32)
ANSWER(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)

/* Each kernel takes a millisecond, give or take 2%, and no two processes measure the same. */
int cuEventElapsedTime(float *milliseconds) {
  unsigned short noise = 0;
  if (getentropy(&noise, sizeof noise)) return INVALID_VALUE;
  return *milliseconds = 0.98 + 0.04 * noise / USHRT_MAX, OK;
}

int cuEventElapsedTime_v2(float *milliseconds) { return cuEventElapsedTime(milliseconds); }

void *__cudaRegisterFatBinary(void) { return new_handle(); }
int cuStreamIsCapturing(void *stream, int *status) { return *status = 0, OK; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, OK; }
int cuLaunchHostFunc(void *stream, void (*call)(void *), void *data) { return call(data), OK; }

int cuStreamAddCallback(void *stream, void (*call)(void *, int, void *), void *data) {
  return call(stream, OK, data), OK;
}

int cuModuleGetGlobal_v2(void **start, size_t *bytes) {
  if (bytes) *bytes = 8 * PAGE;
  return start ? map(start, 8 * PAGE) : OK;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  memset(attributes, 0, offsetof(struct cudaFuncAttributes, cacheModeCA));
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return OK;
}

/* CUDA graphs. Every one reports a single node, and launching it does nothing. */

CREATE(cuGraphCreate) CREATE(cuGraphClone) CREATE(cuGraphInstantiate)
CREATE(cuGraphInstantiateWithFlags) CREATE(cuGraphAddKernelNode) CREATE(cuGraphAddKernelNode_v2)
CREATE(cuGraphAddChildGraphNode) CREATE(cuGraphAddEmptyNode) CREATE(cuGraphAddMemcpyNode)
CREATE(cuGraphAddMemsetNode) CREATE(cuGraphAddNode) CREATE(cuGraphAddNode_v2)

static __thread void *captured;

int cuStreamBeginCaptureToGraph(void *stream, void *graph) { return captured = graph, OK; }
int cuStreamEndCapture(void *stream, void **graph) { return *graph = captured, OK; }
int cuGraphLaunch(void) { return note("graph", current(), 0), OK; }

int cuGraphGetNodes(void *graph, void **nodes, size_t *count) {
  if (nodes) *nodes = graph;
  return *count = 1, OK;
}

int cuGraphGetRootNodes(void *graph, void **to, size_t *n) { return cuGraphGetNodes(graph, to, n); }

/* Errors, and the other libraries */

const char *cudaGetErrorString(void) { return "null CUDA error"; }
int cuGetErrorName(int error, const char **text) { return *text = "NULL_CUDA_ERROR", OK; }
int cuGetErrorString(int error, const char **text) { return *text = cudaGetErrorString(), OK; }
int cuGetExportTable(void) { return cudaErrorNotSupported; }
int nvmlDeviceGetHandleByPciBusId_v2(void) { return 3; /* Not supported. */ }
size_t cudnnGetVersion(void) { return setting("NULL_CUDNN_VERSION", 91002); }

int cudnnGetProperty(int part, int *value) {
  return *value = cudnnGetVersion() / (int[]){10000, 100, 1}[part] % 100, OK;
}

/* One algorithm, which needs no workspace. A result has 96 bytes. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *count) {
  return memset(results, 0, 96), *count = 1, OK;
}

/* Horovod's kernels, which nvcc launches through the runtime, and NCCL */

static __thread int last_error;

int cudaGetLastError(void) {
  int error = last_error;
  return last_error = OK, error;
}

int cudaLaunchKernel(void *kernel) {
  Dl_info library;
  if (!dladdr(kernel, &library) || !strstr(library.dli_fname, "horovod")) return OK;
  note("launch", current(), 0);
  return last_error = setting("NULL_LAUNCH_ERROR", OK);
}

int __cudaLaunchKernel(void *kernel) { return cudaLaunchKernel(kernel); }
int __cudaGetKernel(void **kernel, void *function) { return *kernel = function, OK; }
int ncclCommGetAsyncError(void *communicator, int *error) { return *error = OK, OK; }
const char *ncclGetErrorString(void) { return "null NCCL error"; }

int ncclCommInitRank(void **communicator) {
  return *communicator = new_handle(), setting("NULL_NCCL_ERROR", OK);
}

int ncclAllReduce(void *from, void *to, size_t n) { return note("allreduce", current(), n), OK; }
int ncclBroadcast(void *from, void *to, size_t n) { return note("broadcast", current(), n), OK; }
