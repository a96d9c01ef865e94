/* CUDA's driver and runtime. Small copies copy, and kernels are counted and compute nothing.
 * All work is finished as soon as it is asked for. Parameters that a function ignores are left off
 * its end. */
#include "driver.h"

#include <sys/mman.h>

#include "driver_types.h"

/* A larger copy would cost host time and memory that a real GPU's copy engine does not. */
enum { SMALL = 1 << 16, VERSION = 12080, PAGE = 2 << 20 };
#define NAME "Null GPU"

long null_counts[MAX_GPUS][KINDS];

static int is_created(Stream *stream) { return (uintptr_t)stream > 2; } /* below are the default ones */

int tally(Stream *stream, int kind, long amount) {
  if (is_created(stream) && stream->capturing) return 0;
  int gpu = is_created(stream) ? stream->gpu : current_gpu;
  return __atomic_add_fetch(&null_counts[gpu][kind], amount, __ATOMIC_RELAXED), 0;
}

void *new_handle(void) {
  static long last = 0x1000;
  return (void *)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

/* With the file `values`, copies of any size copy, and the collectives of one process compute. */
int keeps_values(void) {
  static int asked = -1;
  return asked < 0 ? asked = is_asked("values") : asked;
}

void copy_if_small(void *to, const void *from, size_t bytes) {
  if (to && from && (bytes <= SMALL || keeps_values())) memmove(to, from, bytes);
}

/* Devices: an A100's figures, but for what the machine's file says. */

static struct cudaDeviceProp properties(int gpu) {
  Gpu *g = &visible.gpus[gpu];
  return (struct cudaDeviceProp){
      .name = NAME, .totalGlobalMem = g->total, .major = g->capability / 10, .minor = g->capability % 10,
      .pciBusID = g->line + 1, .multiProcessorCount = 108, .warpSize = 32, .clockRate = 1410000,
      .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
      .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 166912, .sharedMemPerMultiprocessor = 167936,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .totalConstMem = 65536,
      .memoryClockRate = 1215000, .memoryBusWidth = 5120, .l2CacheSize = 40 << 20};
}

static int attribute(int which, struct cudaDeviceProp p) {
  enum { VIRTUAL_MEMORY = 102, FILE_HANDLES = 103, RDMA_WITH_VIRTUAL_MEMORY = 110 };
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrComputeCapabilityMinor: return p.minor;
    case cudaDevAttrPciBusId: return p.pciBusID;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrWarpSize: return p.warpSize;
    case cudaDevAttrClockRate: return p.clockRate;
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ: return p.maxThreadsDim[which - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ: return p.maxGridSize[which - cudaDevAttrMaxGridDimX];
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return p.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return p.regsPerMultiprocessor;
    case cudaDevAttrTotalConstantMemory: return p.totalConstMem;
    case cudaDevAttrMemoryClockRate: return p.memoryClockRate;
    case cudaDevAttrGlobalMemoryBusWidth: return p.memoryBusWidth;
    case cudaDevAttrL2CacheSize: return p.l2CacheSize;
    case cudaDevAttrUnifiedAddressing: case cudaDevAttrGPUDirectRDMASupported:
    case VIRTUAL_MEMORY: case FILE_HANDLES: case RDMA_WITH_VIRTUAL_MEMORY: return 1;
    default: return 0;
  }
}

GIVES(cuDriverGetVersion, int, VERSION)
GIVES(cudaDriverGetVersion, int, VERSION)
GIVES(cudaRuntimeGetVersion, int, VERSION)
/* With the file `dgx-1`, there are links within each four GPUs, and between like places of two fours. */
int cuDeviceCanAccessPeer(int *out, int a, int b) {
  a = visible.gpus[a].line, b = visible.gpus[b].line;
  return *out = !is_asked("dgx-1") || a / 4 == b / 4 || a % 4 == b % 4, 0;
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *out, int gpu) { return *out = properties(gpu), 0; }
int cuDeviceGetAttribute(int *out, int which, int gpu) { return *out = attribute(which, properties(gpu)), 0; }
int cudaDeviceGetAttribute(int *out, int which, int gpu) { return cuDeviceGetAttribute(out, which, gpu); }
int cuDeviceGetName(char *out, int size) { return snprintf(out, size, NAME), 0; }
int cuDeviceGetPCIBusId(char *out, int size, int gpu) { return snprintf(out, size, "0000:%02x:00.0", visible.gpus[gpu].line + 1), 0; }
int cuDeviceTotalMem_v2(size_t *out, int gpu) { return *out = visible.gpus[gpu].total, 0; }
int cuMemGetInfo_v2(size_t *left, size_t *total) { return *left = *total = visible.gpus[current_gpu].total, 0; }
const char *cudaGetErrorString(void) { return "null driver"; }
const char *cudaGetErrorName(void) { return "null driver"; }
int cuGetErrorString(int code, const char **out) { return *out = "null driver", 0; }
int cuGetErrorName(int code, const char **out) { return *out = "null driver", 0; }

/* Memory. Address space that is never touched costs nothing, so none is given back. */

static void *reserve(size_t bytes) {
  return mmap(NULL, bytes ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int copy(void *to, const void *from, size_t bytes, Stream *stream, int kind) {
  copy_if_small(to, from, bytes);
  if (kind == TO_HOST && bytes == 1) *(char *)to = 1; /* every predicate holds, so that runs repeat */
  if (kind == TO_GPU) tally(stream, TO_GPU_BYTES, bytes);
  return tally(stream, kind, 1);
}

static int take(long bytes) {
  static long taken[MAX_GPUS];
  if (__atomic_add_fetch(&taken[current_gpu], bytes, __ATOMIC_RELAXED) <= visible.gpus[current_gpu].total) return 0;
  return take(-bytes), cudaErrorMemoryAllocation;
}

/* A block keeps its size in the page before it. */
int cuMemAlloc_v2(char **out, size_t bytes) {
  if (take(bytes)) return cudaErrorMemoryAllocation;
  size_t *block = reserve(PAGE + bytes);
  return *block = bytes, *out = (char *)block + PAGE, 0;
}

int cuMemFree_v2(char *block) { return block ? take(-*(long *)(block - PAGE)) : 0; }
int cuMemCreate(void **out, size_t bytes) { return *out = new_handle(), take(bytes); }
int cuMemUnmap(void *start, size_t bytes) { return take(-(long)bytes); }
int cudaMalloc(void **out, size_t bytes) { return *out = reserve(bytes), 0; }
int cuMemHostAlloc(void **out, size_t bytes) { return *out = reserve(bytes), 0; }
int cuMemAddressReserve(uintptr_t *out, size_t bytes) { return *out = ((uintptr_t)reserve(bytes + PAGE) + PAGE - 1) & -(long)PAGE, 0; }
GIVES(cuMemGetAllocationGranularity, size_t, PAGE)
CREATES(cuMemRetainAllocationHandle)
int cuMemcpyHtoD_v2(void *to, void *from, size_t n) { return copy(to, from, n, NULL, TO_GPU); }
int cuMemcpyDtoH_v2(void *to, void *from, size_t n) { return copy(to, from, n, NULL, TO_HOST); }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t n, Stream *s) { return copy(to, from, n, s, TO_GPU); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t n, Stream *s) { return copy(to, from, n, s, TO_HOST); }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t n, Stream *s) { return copy(to, from, n, s, ON_GPU); }
int cuMemcpyPeerAsync(void *to, void *there, void *from, void *here, size_t n, Stream *s) { return copy(to, from, n, s, ON_GPU); }

int cudaMemcpyAsync(void *to, void *from, size_t n, int way, Stream *s) {
  return copy(to, from, n, s, way == cudaMemcpyHostToDevice ? TO_GPU : way == cudaMemcpyDeviceToHost ? TO_HOST : ON_GPU);
}

int cuMemsetD8Async(void *to, int value, size_t n, Stream *s) {
  if (n <= SMALL) memset(to, value, n);
  return tally(s, MEMSETS, 1);
}

int cuMemsetD32Async(unsigned *to, unsigned value, size_t n, Stream *s) {
  for (size_t i = 0; n <= SMALL / 4 && i < n; i++) to[i] = value;
  return tally(s, MEMSETS, 1);
}

int cudaMemsetAsync(void *to, int value, size_t n, Stream *s) { return cuMemsetD8Async(to, value, n, s); }

/* Streams and events */

int cuStreamCreate(Stream **out) { return *out = malloc(sizeof **out), **out = (Stream){current_gpu}, 0; }
int cuStreamCreateWithPriority(Stream **out) { return cuStreamCreate(out); }
int cuCtxGetStreamPriorityRange(int *low, int *high) { return *low = 0, *high = -5, 0; }
int cuStreamSynchronize(Stream *s) { return tally(s, WAITS, 1); }
int cudaStreamSynchronize(Stream *s) { return tally(s, WAITS, 1); }
int cuCtxSynchronize(void) { return tally(NULL, WAITS, 1); }
int cuStreamIsCapturing(Stream *s, int *out) { return *out = is_created(s) && s->capturing, 0; }
int cudaStreamIsCapturing(Stream *s, int *out) { return cuStreamIsCapturing(s, out); }
int cuLaunchHostFunc(Stream *s, void (*call)(void *), void *data) { return call(data), 0; }
int cuStreamAddCallback(Stream *s, void (*call)(Stream *, int, void *), void *data) { return call(s, 0, data), 0; }
CREATES(cuEventCreate)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
GIVES(cuEventElapsedTime, float, 0.01f)

/* Kernels */

typedef struct { unsigned x, y, z; } Size;
typedef struct { Size grid, block; unsigned shared; Stream *stream; } Launch;
static __thread Launch pushed;

CREATES(cuModuleLoadFatBinary)
CREATES(cuModuleLoadData)
CREATES(cuModuleLoadDataEx)
CREATES(cuModuleGetFunction)
CREATES(cudaGetFuncBySymbol)
GIVES(cuFuncGetAttribute, int, 32)
GIVES(cudaFuncGetAttributes, struct cudaFuncAttributes,
      ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80}))
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)

int cuModuleGetGlobal_v2(void **out, size_t *bytes) {
  enum { ENOUGH = 1 << 26 };
  if (out) *out = reserve(ENOUGH);
  if (bytes) *bytes = ENOUGH;
  return 0;
}

void **__cudaRegisterFatBinary(void) { return calloc(1, sizeof(void *)); }
int __cudaPushCallConfiguration(Size grid, Size block, size_t shared, Stream *s) { return pushed = (Launch){grid, block, shared, s}, 0; }

int __cudaPopCallConfiguration(Size *grid, Size *block, size_t *shared, Stream **s) {
  return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *s = pushed.stream, 0;
}

int cudaLaunchKernel(void *kernel, Size grid, Size block, void **arguments, size_t shared, Stream *s) { return tally(s, KERNELS, 1); }
int cuLaunchKernel(void *kernel, int gx, int gy, int gz, int bx, int by, int bz, int shared, Stream *s) { return tally(s, KERNELS, 1); }
int cuLaunchKernelEx(Launch *launch) { return tally(launch->stream, KERNELS, 1); }

/* CUDA graphs. A launch of many kernels counts once. */

static __thread void *captured;

CREATES(cuGraphCreate)
CREATES(cuGraphAddKernelNode_v2)
CREATES(cuGraphAddMemcpyNode)
CREATES(cuGraphAddMemsetNode)
CREATES(cuGraphAddEmptyNode)
CREATES(cuGraphAddChildGraphNode)
CREATES(cuGraphInstantiateWithFlags)
int cuStreamBeginCaptureToGraph(Stream *s, void *graph) { return s->capturing = 1, captured = graph, 0; }
int cuStreamBeginCapture_v2(Stream *s) { return cuStreamBeginCaptureToGraph(s, new_handle()); }
int cuStreamEndCapture(Stream *s, void **out) { return s->capturing = 0, *out = captured, 0; }
int cuGraphLaunch(void *graph, Stream *s) { return tally(s, GRAPHS, 1); }

/* A conditional node gets a graph for each branch. */
typedef struct { int type, reserved[3]; uint64_t condition; int kind; unsigned branches; void **graphs; } NodeParameters;

int cuGraphAddNode(void **out, void *graph, void *after, size_t count, NodeParameters *node) {
  enum { CONDITIONAL = 13, MOST = 64 };
  static __thread void *graphs[MOST];
  if (node->type == CONDITIONAL) {
    for (unsigned i = 0; i < node->branches && i < MOST; i++) graphs[i] = new_handle();
    node->graphs = graphs;
  }
  return *out = new_handle(), 0;
}

int cuGraphAddNode_v2(void **out, void *graph, void *after, void *edges, size_t count, NodeParameters *node) {
  return cuGraphAddNode(out, graph, after, count, node);
}

int cuGraphGetNodes(void *graph, void **nodes, size_t *count) {
  if (nodes) *nodes = new_handle();
  return *count = 1, 0;
}

int cuGraphGetRootNodes(void *graph, void **nodes, size_t *count) { return cuGraphGetNodes(graph, nodes, count); }
