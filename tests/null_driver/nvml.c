/* NVML. Every call reads the machine again, so that a test can change it under a running process.
 * A handle is the GPU's line plus one. */
#include "driver.h"

enum { OK, UNSUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL };

static __thread Machine now;

static Gpu *at(size_t handle) { return read_machine(&now), &now.gpus[handle - 1]; }

static int child(int parent, unsigned n, size_t *handle) {
  read_machine(&now);
  for (int i = 0; i < now.count; i++)
    if (now.gpus[i].parent == parent && n-- == 0)
      return *handle = i + 1, now.gpus[i].refused ? NO_PERMISSION : OK;
  return NOT_FOUND;
}

int nvmlInitWithFlags(void) { return read_machine(&now); }
int nvmlInit_v2(void) { return read_machine(&now); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(void) { return "Null driver error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "580.65.06"), OK; }
GIVES(nvmlSystemGetCudaDriverVersion, int, 13000)
GIVES(nvmlSystemGetCudaDriverVersion_v2, int, 13000)
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *out) { return child(-1, index, out); }
int nvmlDeviceGetMigDeviceHandleByIndex(size_t h, unsigned n, size_t *out) { return child(h - 1, n, out); }
int nvmlDeviceGetMaxMigDeviceCount(size_t h, unsigned *out) { return *out = 7, OK; }
int nvmlDeviceGetUUID(size_t h, char *out, unsigned size) { return snprintf(out, size, "%s", at(h)->uuid), OK; }
int nvmlDeviceGetName(size_t h, char *out, unsigned size) { return snprintf(out, size, "%s", at(h)->name), OK; }
int nvmlDeviceGetComputeMode(size_t h, int *out) { return *out = at(h)->mode, OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  read_machine(&now);
  *count = 0;
  for (int i = 0; i < now.count; i++) *count += now.gpus[i].parent < 0;
  return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *out) {
  read_machine(&now);
  for (int i = 0; i < now.count; i++)
    if (!strcmp(now.gpus[i].uuid, uuid)) return *out = i + 1, OK;
  return NOT_FOUND;
}

int nvmlDeviceGetMigMode(size_t h, unsigned *current, unsigned *pending) {
  size_t first;
  return child(h - 1, 0, &first) ? UNSUPPORTED : (*current = *pending = 1, OK);
}

int nvmlDeviceGetMemoryInfo(size_t h, unsigned long long *out) {
  Gpu *g = at(h);
  if (g->used < 0) return UNSUPPORTED;
  return out[0] = g->total, out[1] = g->total - g->used, out[2] = g->used, OK;
}

int nvmlDeviceGetUtilizationRates(size_t h, unsigned *out) {
  static int readings[MAX_GPUS];
  Gpu *g = at(h);
  if (g->load < 0) return UNSUPPORTED;
  return out[0] = g->spikes && readings[g->line]++ < g->spikes ? 99 : g->load, out[1] = 0, OK;
}

int nvmlDeviceGetCudaComputeCapability(size_t h, int *major, int *minor) {
  Gpu *g = at(h);
  return *major = g->capability / 10, *minor = g->capability % 10, OK;
}

typedef struct { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; } Process;

int nvmlDeviceGetComputeRunningProcesses_v3(size_t h, unsigned *count, Process *out) {
  Gpu *g = at(h);
  unsigned room = *count;
  *count = g->processes;
  if (*count > room) return TOO_SMALL;
  for (int i = 0; i < g->processes; i++) out[i] = (Process){g->pid[i], g->memory[i]};
  return OK;
}

/* XLA asks how the GPUs are linked: by PCIe 4 x16, on the bus that has the handle's number. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, size_t *out) { return *out = strtol(id + 5, NULL, 16), OK; }
int nvmlDeviceGetCurrPcieLinkGeneration(size_t h, unsigned *out) { return *out = 4, OK; }
int nvmlDeviceGetCurrPcieLinkWidth(size_t h, unsigned *out) { return *out = 16, OK; }
int nvmlDeviceGetNvLinkCapability(void) { return UNSUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return UNSUPPORTED; }

typedef struct { char request[24]; int type, status; long long value; } Field;

int nvmlDeviceGetFieldValues(size_t h, int count, Field *fields) {
  enum { UNSIGNED = 1 };
  for (Field *f = fields; f < fields + count; f++) f->type = UNSIGNED, f->status = OK, f->value = 0;
  return OK;
}
