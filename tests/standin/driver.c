/* Stands in for the NVIDIA driver's two libraries, NVML and CUDA, with the calls that tfmulti makes.
 *
 * $STANDIN_STATE names a text file, read again at every call so that a test can change it:
 *   a line with nvmlInit's return code, then a line for each card or MIG instance:
 *   uuid load used total capability mode parent rank refused processes [pid memory]... name
 * A negative reading is "not supported". `parent` is the line of a MIG instance's card, or -1,
 * and `rank` is the card's place in CUDA's fastest-first order. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID = 2, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, MAX = 64 };

typedef struct {
  char uuid[96], name[96];
  long long load, used, total, memory[8];
  int capability, mode, parent, rank, refused, processes, pid[8];
} Card;

static __thread Card cards[MAX];
static __thread int total;

static int load(void) {
  const char *path = getenv("STANDIN_STATE");
  FILE *file = path ? fopen(path, "r") : NULL;
  int status = 9; /* the driver is not loaded */
  total = 0;
  if (!file) return status;
  if (fscanf(file, "%d", &status) != 1) abort();
  for (Card *c = cards; total < MAX; c++, total++) {
    if (fscanf(file, "%95s %lld %lld %lld %d %d %d %d %d %d", c->uuid, &c->load, &c->used, &c->total,
               &c->capability, &c->mode, &c->parent, &c->rank, &c->refused, &c->processes) != 10)
      break;
    for (int i = 0; i < c->processes; i++)
      if (fscanf(file, "%d %lld", &c->pid[i], &c->memory[i]) != 2) abort();
    if (fscanf(file, " %95[^\n]", c->name) != 1) abort();
  }
  fclose(file);
  return status;
}

/* A handle is the card's line plus one. */
static Card *at(size_t handle) { return load(), &cards[handle - 1]; }

static int child(int parent, unsigned n, size_t *handle) {
  load();
  for (int i = 0; i < total; i++)
    if (cards[i].parent == parent && n-- == 0)
      return *handle = i + 1, cards[i].refused ? NO_PERMISSION : OK;
  return NOT_FOUND;
}

int nvmlInitWithFlags(unsigned flags) { return load(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "Stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "580.65.06"), OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { return *out = 13000, OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return *out = 13000, OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) { return child(-1, index, handle); }
int nvmlDeviceGetMigDeviceHandleByIndex(size_t h, unsigned n, size_t *out) { return child(h - 1, n, out); }
int nvmlDeviceGetMaxMigDeviceCount(size_t h, unsigned *out) { return *out = 7, OK; }
int nvmlDeviceGetUUID(size_t h, char *out, unsigned size) { return snprintf(out, size, "%s", at(h)->uuid), OK; }
int nvmlDeviceGetName(size_t h, char *out, unsigned size) { return snprintf(out, size, "%s", at(h)->name), OK; }
int nvmlDeviceGetComputeMode(size_t h, int *out) { return *out = at(h)->mode, OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  load();
  *count = 0;
  for (int i = 0; i < total; i++) *count += cards[i].parent < 0;
  return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *handle) {
  load();
  for (int i = 0; i < total; i++)
    if (!strcmp(cards[i].uuid, uuid)) return *handle = i + 1, OK;
  return NOT_FOUND;
}

int nvmlDeviceGetMigMode(size_t h, unsigned *current, unsigned *pending) {
  size_t first;
  return child(h - 1, 0, &first) ? UNSUPPORTED : (*current = *pending = 1, OK);
}

int nvmlDeviceGetMemoryInfo(size_t h, unsigned long long *out) {
  Card *c = at(h);
  if (c->used < 0) return UNSUPPORTED;
  return out[0] = c->total, out[1] = c->total - c->used, out[2] = c->used, OK;
}

int nvmlDeviceGetUtilizationRates(size_t h, unsigned *out) {
  Card *c = at(h);
  return c->load < 0 ? UNSUPPORTED : (out[0] = c->load, out[1] = 0, OK);
}

int nvmlDeviceGetCudaComputeCapability(size_t h, int *major, int *minor) {
  Card *c = at(h);
  return *major = c->capability / 10, *minor = c->capability % 10, OK;
}

typedef struct { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; } Process;

int nvmlDeviceGetComputeRunningProcesses_v3(size_t h, unsigned *count, Process *out) {
  Card *c = at(h);
  unsigned room = *count;
  *count = c->processes;
  if (*count > room) return TOO_SMALL;
  for (int i = 0; i < c->processes; i++) out[i] = (Process){c->pid[i], c->memory[i]};
  return OK;
}

/* CUDA reads the environment once. Its list holds whole cards only. */
static char visible[MAX][96];
static int visible_count = -1;

int cuInit(unsigned flags) {
  if (visible_count >= 0) return visible_count ? OK : 100;
  load();
  const char *order = getenv("CUDA_DEVICE_ORDER"), *fence = getenv("CUDA_VISIBLE_DEVICES");
  int by_bus = order && !strcmp(order, "PCI_BUS_ID"), n = 0;
  Card *sorted[MAX];
  for (int rank = 0; rank < MAX; rank++)
    for (int i = 0; i < total; i++)
      if ((by_bus ? 0 : cards[i].rank) == rank && !cards[i].refused && cards[i].parent < 0)
        sorted[n++] = &cards[i];
  visible_count = 0;
  for (int i = 0; !fence && i < n; i++) strcpy(visible[visible_count++], sorted[i]->uuid);
  char entries[4096];
  snprintf(entries, sizeof entries, "%s", fence ? fence : "");
  for (char *entry = strtok(entries, ","); entry; entry = strtok(NULL, ",")) {
    char *end;
    long i = strtol(entry, &end, 10);
    if (end == entry)
      for (i = 0; i < n && strncmp(sorted[i]->uuid, entry, strlen(entry));) i++;
    if (i < 0 || i >= n) break;
    strcpy(visible[visible_count++], sorted[i]->uuid);
  }
  return visible_count ? OK : 100;
}

int cuDeviceGetCount(int *count) { return *count = visible_count, OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }

int cuDeviceGetUuid_v2(unsigned char *out, int device) {
  const char *text = visible[device] + 4;
  for (int i = 0; i < 16; i++, text += 2) sscanf(text += *text == '-', "%2hhx", out + i);
  return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  return *flags = 0, *active = getenv("STANDIN_CONTEXTS") != NULL, OK;
}
