/* NCCL. A collective returns the rank's own input, and adds a line to the rank's record:
 *   operation elements type launches
 * where the last is how many kernels its GPU has launched so far. The records lie in $NULL_DRIVER as
 * COMMUNICATOR.RANK.SIZE.rank, so they cover several processes too. */
#include "driver.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

enum { INVALID_USAGE = 5, FLOAT32 = 7 };

typedef struct { char text[128]; } Id;
typedef struct { int gpu, rank, size, record; } Communicator;

static const struct { const char *name; int bytes; } TYPES[] = {
    {"int8", 1},   {"uint8", 1},   {"int32", 4},   {"uint32", 4},  {"int64", 8},
    {"uint64", 8}, {"float16", 2}, {"float32", 4}, {"float64", 8}, {"bfloat16", 2}};

GIVES(ncclGetVersion, int, 22700)
const char *ncclGetErrorString(int code) { return code == INVALID_USAGE ? "invalid usage: two ranks on one GPU" : "null driver"; }
const char *ncclGetLastError(void) { return "null driver"; }
int ncclCommCount(Communicator *c, int *out) { return *out = c->size, 0; }
int ncclCommUserRank(Communicator *c, int *out) { return *out = c->rank, 0; }
int ncclCommGetAsyncError(Communicator *c, int *out) { return *out = 0; }

int ncclGetUniqueId(Id *id) {
  *id = (Id){0};
  return snprintf(id->text, sizeof id->text, "%d-%p", getpid(), new_handle()), 0;
}

static int join(Communicator **out, Id *id, int gpu, int rank, int size) {
  char path[4096];
  while (is_asked("nccl-stuck")) sleep(1); /* a test asks for a start that never ends */
  snprintf(path, sizeof path, "%s/%s.%s", getenv("NULL_DRIVER"), id->text, visible.gpus[gpu].uuid);
  int seat = open(path, O_CREAT | O_EXCL, 0600);
  if (seat < 0) return INVALID_USAGE;
  close(seat);
  snprintf(path, sizeof path, "%s/%s.%d.%d.rank", getenv("NULL_DRIVER"), id->text, rank, size);
  *out = malloc(sizeof **out);
  **out = (Communicator){gpu, rank, size, open(path, O_CREAT | O_WRONLY | O_APPEND, 0600)};
  return 0;
}

int ncclCommInitRank(Communicator **out, int size, Id id, int rank) { return join(out, &id, current_gpu, rank, size); }
int ncclCommInitRankConfig(Communicator **out, int size, Id id, int rank) { return ncclCommInitRank(out, size, id, rank); }

int ncclCommInitAll(Communicator **out, int size, int *gpus) {
  Id id;
  int status = ncclGetUniqueId(&id);
  for (int rank = 0; rank < size && !status; rank++) status = join(out + rank, &id, gpus[rank], rank, size);
  return status;
}

/* The real result of a collective over float32, for one communicator at a time. */
static void compute(const char *name, float *from, float *to, size_t n, Communicator *c) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static pthread_barrier_t all;
  static float *sent[MAX_GPUS];
  static int ranks;
  pthread_mutex_lock(&lock);
  if (ranks != c->size) pthread_barrier_init(&all, NULL, ranks = c->size);
  pthread_mutex_unlock(&lock);
  int gathers = !strcmp(name, "all-gather"), scatters = !strcmp(name, "reduce-scatter");
  size_t length = gathers ? n * c->size : n;
  float *result = calloc(length, sizeof *result);
  sent[c->rank] = from;
  pthread_barrier_wait(&all);
  for (int rank = 0; rank < c->size; rank++)
    for (size_t i = 0; i < n; i++) result[gathers ? rank * n + i : i] += sent[rank][scatters ? c->rank * n + i : i];
  pthread_barrier_wait(&all);
  memcpy(to, result, length * sizeof *result);
  free(result);
}

static int collective(const char *name, void *from, void *to, size_t elements, int type, Communicator *c, Stream *s) {
  long *counts = null_counts[c->gpu];
  long launches = counts[KERNELS] + counts[BLAS] + counts[DNN] + counts[GRAPHS];
  dprintf(c->record, "%s %zu %s %ld\n", name, elements, TYPES[type].name, launches);
  if (keeps_values() && type == FLOAT32) compute(name, from, to, elements, c);
  else copy_if_small(to, from, elements * TYPES[type].bytes);
  tally(s, COLLECTIVE_BYTES, elements * TYPES[type].bytes);
  return tally(s, COLLECTIVES, 1);
}

int ncclAllReduce(void *from, void *to, size_t n, int type, int op, Communicator *c, Stream *s) { return collective("all-reduce", from, to, n, type, c, s); }
int ncclReduceScatter(void *from, void *to, size_t n, int type, int op, Communicator *c, Stream *s) { return collective("reduce-scatter", from, to, n, type, c, s); }
int ncclReduce(void *from, void *to, size_t n, int type, int op, int root, Communicator *c, Stream *s) { return collective("reduce", from, to, n, type, c, s); }
int ncclAllGather(void *from, void *to, size_t n, int type, Communicator *c, Stream *s) { return collective("all-gather", from, to, n, type, c, s); }
int ncclBroadcast(void *from, void *to, size_t n, int type, int root, Communicator *c, Stream *s) { return collective("broadcast", from, to, n, type, c, s); }
