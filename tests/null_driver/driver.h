/* What the parts of the null driver share. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GPUS = 64 };

/* A GPU or a MIG instance. A negative reading is "not supported". */
typedef struct {
  char uuid[96], name[96];
  long long load, used, total, memory[8];
  int capability, mode, refused, processes, pid[8];
  int parent; /* the line of a MIG instance's GPU, or -1 */
  int rank;   /* its place in CUDA's fastest-first order */
  int spikes; /* how many of the first readings of its load say 99% */
  int line;
} Gpu;

typedef struct {
  Gpu gpus[MAX_GPUS];
  int count;
} Machine;

/* machine.c. `read_machine` returns nvmlInit's code. */
int read_machine(Machine *machine);
int is_asked(const char *name); /* whether a test has put this file in the machine's folder */
extern Machine visible; /* in CUDA's order, from cuInit on */
extern __thread int current_gpu;

/* cuda.c. `record.py` reads the counts by these names. */
enum { KERNELS, BLAS, DNN, GRAPHS, COLLECTIVES, COLLECTIVE_BYTES, TO_GPU, TO_GPU_BYTES, TO_HOST,
       ON_GPU, MEMSETS, WAITS, KINDS };
typedef struct { int gpu, capturing; } Stream;
extern long null_counts[MAX_GPUS][KINDS];
int tally(Stream *stream, int kind, long amount);
int keeps_values(void);
void copy_if_small(void *to, const void *from, size_t bytes);
void *new_handle(void);

#define CREATES(name) int name(void **out) { return *out = new_handle(), 0; }
#define GIVES(name, type, value) int name(type *out) { return *out = value, 0; }
