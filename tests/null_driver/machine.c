/* The machine's GPUs, and how CUDA numbers them.
 *
 * $NULL_DRIVER names a folder. Its file `gpus` has a line with nvmlInit's return code, and then one
 * for each GPU or MIG instance:
 *   uuid load used total capability mode parent rank refused spikes processes [pid memory]... name */
#include "driver.h"

#include <unistd.h>

enum { DRIVER_NOT_LOADED = 9, NO_DEVICE = 100, INVALID_DEVICE = 101 };

int is_asked(const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("NULL_DRIVER") ?: "", name);
  return !access(path, F_OK);
}

int read_machine(Machine *machine) {
  char path[4096];
  snprintf(path, sizeof path, "%s/gpus", getenv("NULL_DRIVER") ?: "");
  FILE *file = getenv("NULL_DRIVER") ? fopen(path, "r") : NULL;
  int status;
  machine->count = 0;
  if (!file) return DRIVER_NOT_LOADED;
  if (fscanf(file, "%d", &status) != 1) abort();
  for (Gpu *g = machine->gpus; machine->count < MAX_GPUS; g++) {
    if (fscanf(file, "%95s %lld %lld %lld %d %d %d %d %d %d %d", g->uuid, &g->load, &g->used, &g->total,
               &g->capability, &g->mode, &g->parent, &g->rank, &g->refused, &g->spikes, &g->processes) != 11)
      break;
    for (int i = 0; i < g->processes; i++)
      if (fscanf(file, "%d %lld", &g->pid[i], &g->memory[i]) != 2) abort();
    if (fscanf(file, " %95[^\n]", g->name) != 1) abort();
    g->line = machine->count++;
  }
  fclose(file);
  return status;
}

Machine visible;
__thread int current_gpu;
static int contexts[MAX_GPUS]; /* whether each is open; a context's handle is its address here */
static __thread int has_context;

/* CUDA reads the environment once. Its list holds whole GPUs only. */
static void list_visible(void) {
  static Machine all;
  read_machine(&all);
  const char *order = getenv("CUDA_DEVICE_ORDER"), *fence = getenv("CUDA_VISIBLE_DEVICES");
  int by_bus = order && !strcmp(order, "PCI_BUS_ID"), n = 0;
  Gpu *sorted[MAX_GPUS];
  for (int rank = 0; rank < MAX_GPUS; rank++)
    for (Gpu *g = all.gpus; g < all.gpus + all.count; g++)
      if ((by_bus ? 0 : g->rank) == rank && !g->refused && g->parent < 0) sorted[n++] = g;
  for (int i = 0; !fence && i < n; i++) visible.gpus[visible.count++] = *sorted[i];
  char entries[4096];
  snprintf(entries, sizeof entries, "%s", fence ?: "");
  for (char *entry = strtok(entries, ","); entry; entry = strtok(NULL, ",")) {
    char *end;
    long i = strtol(entry, &end, 10);
    if (end == entry)
      for (i = 0; i < n && strncmp(sorted[i]->uuid, entry, strlen(entry));) i++;
    if (i < 0 || i >= n) break;
    visible.gpus[visible.count++] = *sorted[i];
  }
}

int cuInit(void) {
  static int listed;
  if (!listed++) list_visible();
  return visible.count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *out) { return *out = visible.count, 0; }
int cudaGetDeviceCount(int *out) { return cuInit() ?: cuDeviceGetCount(out); }
int cuDeviceGet(int *out, int gpu) { return *out = gpu, gpu < visible.count ? 0 : INVALID_DEVICE; }

int cuDeviceGetUuid_v2(unsigned char *out, int gpu) {
  const char *text = visible.gpus[gpu].uuid + 4;
  for (int i = 0; i < 16; i++, text += 2) sscanf(text += *text == '-', "%2hhx", out + i);
  return 0;
}

/* $NULL_CONTEXTS pretends that the process has opened every GPU. */
int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *active) {
  return *flags = 0, *active = contexts[gpu] || getenv("NULL_CONTEXTS"), 0;
}

int cuDevicePrimaryCtxRetain(int **out, int gpu) { return *out = &contexts[gpu], **out = 1, 0; }
int cudaSetDevice(int gpu) { return current_gpu = gpu, has_context = 1, 0; }
int cuCtxSetCurrent(int *context) { return context ? cudaSetDevice(context - contexts) : (has_context = 0); }
GIVES(cuCtxGetCurrent, int *, has_context ? &contexts[current_gpu] : NULL)
GIVES(cuCtxGetDevice, int, current_gpu)
GIVES(cudaGetDevice, int, current_gpu)

int cuStreamGetCtx(Stream *stream, int **out) {
  return *out = &contexts[(uintptr_t)stream > 2 ? stream->gpu : current_gpu], 0;
}

int cuPointerGetAttribute(void *out, int which) {
  enum { CONTEXT = 1, ORDINAL = 9, DEVICE_MEMORY = 2 };
  if (which == CONTEXT) return *(int **)out = &contexts[current_gpu], 0;
  return *(int *)out = which == ORDINAL ? current_gpu : DEVICE_MEMORY, 0;
}
