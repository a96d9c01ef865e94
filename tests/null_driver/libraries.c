/* cuBLAS, cuSOLVER and cuDNN. Every problem has one algorithm, which needs no workspace.
 * `build.py` adds the calls that compute, which are only counted. */
#include "driver.h"

static __thread Stream *blas_stream;

CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatrixLayoutCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cusolverDnCreate)
int cublasSetStream_v2(void *handle, Stream *stream) { return blas_stream = stream, 0; }
int cublasGetStream_v2(void *handle, Stream **out) { return *out = blas_stream, 0; }
int cublasGetProperty(int which, int *out) { return *out = which ? 8 : 12, 0; }
int cublasGetVersion_v2(void *handle, int *out) { return *out = 120800, 0; }
size_t cublasLtGetVersion(void) { return 120800; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *op, void *a, void *b, void *c, void *d,
                                   void *preference, int asked, char (*results)[96], int *found) {
  return memset(results, 0, sizeof *results), *found = 1, 0;
}

CREATES(cudnnCreate)
CREATES(cudnnCreateFilterDescriptor)
CREATES(cudnnCreateConvolutionDescriptor)
CREATES(cudnnCreatePoolingDescriptor)
CREATES(cudnnCreateActivationDescriptor)
CREATES(cudnnCreateDropoutDescriptor)
CREATES(cudnnCreateRNNDataDescriptor)
size_t cudnnGetVersion(void) { return 92000; }
size_t cudnnGetCudartVersion(void) { return 12080; }
int cudnnGetProperty(int which, int *out) { return *out = which == 0 ? 9 : which == 1 ? 20 : 0, 0; }
const char *cudnnGetErrorString(void) { return "null driver"; }
int cudnnBackendCreateDescriptor(int type, void **out) { return *out = new_handle(), 0; }

int cudnnBackendGetAttribute(void *descriptor, int name, int type, long asked, long *found, void *out) {
  enum { INT64 = 3, HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, PLAN_CONFIG = 401, ENGINE_COUNT = 802 };
  if (found) *found = name == HEURISTIC_RESULTS || name == CONFIG_ENGINE || name == PLAN_CONFIG || type == INT64;
  if (out && type == INT64 && asked) *(long *)out = name == ENGINE_COUNT;
  return 0;
}

typedef void *Any;
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Any h, int mode, int ops, Any x, Any z, Any y, Any scale, Any activation, size_t *out) { return *out = 0; }
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Any h, int mode, int ops, Any activation, Any x, size_t *out) { return *out = 0; }
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Any h, int mode, int ops, Any x, Any y, Any dy, Any dz, Any dx, Any scale, Any activation, size_t *out) { return *out = 0; }

/* RNNs. TensorFlow checks its packed weights against the sizes that cuDNN works out. */

typedef struct { int type, rows, columns; } Tensor;
typedef struct { int cell, directions, type, inputs, units, layers; } Rnn;

static int gates(Rnn *rnn) { return (int[]){1, 1, 4, 3}[rnn->cell]; } /* ReLU, tanh, LSTM, GRU */
static int element_bytes(int type) { return type == 0 ? 4 : type == 1 ? 8 : 2; }

/* A layer has a matrix for each gate's input, then one for each gate's state, and a bias for each. */
static Tensor matrix(Rnn *rnn, int layer, int number) {
  int inputs = layer < rnn->directions ? rnn->inputs : rnn->units * rnn->directions;
  return (Tensor){rnn->type, rnn->units, number < gates(rnn) ? inputs : rnn->units};
}

static size_t bytes_before(Rnn *rnn, int layer, int number) {
  size_t elements = 0;
  for (int i = 0, each = 2 * gates(rnn); i < layer * each + number; i++)
    elements += (size_t)rnn->units * (matrix(rnn, i / each, i % each).columns + 1);
  return elements * element_bytes(rnn->type);
}

int cudnnCreateTensorDescriptor(Tensor **out) { return *out = calloc(1, sizeof **out), 0; }
int cudnnDestroyTensorDescriptor(Tensor *tensor) { return free(tensor), 0; }
int cudnnCreateRNNDescriptor(Rnn **out) { return *out = calloc(1, sizeof **out), 0; }
int cudnnDestroyRNNDescriptor(Rnn *rnn) { return free(rnn), 0; }
int cudnnDropoutGetStatesSize(Any h, size_t *out) { return *out = 256, 0; }

int cudnnGetTensorNdDescriptor(Tensor *tensor, int asked, int *type, int *rank, int *sizes) {
  return *type = tensor->type, *rank = 3, sizes[0] = 1, sizes[1] = tensor->rows, sizes[2] = tensor->columns, 0;
}

int cudnnSetRNNDescriptor_v8(Rnn *rnn, int algorithm, int cell, int bias, int both_ways, int input_mode, int type,
                             int precision, int math, int inputs, int units, int projected, int layers) {
  return *rnn = (Rnn){cell, 1 + both_ways, type, inputs, units, layers}, 0;
}

int cudnnGetRNNDescriptor_v8(Rnn *rnn, int *algorithm, int *cell, int *bias, int *both_ways, int *input_mode,
                             int *type, int *precision, int *math, int *inputs, int *units, int *projected) {
  return *units = *projected = rnn->units, 0;
}

int cudnnGetRNNWeightSpaceSize(Any h, Rnn *rnn, size_t *out) {
  return *out = bytes_before(rnn, rnn->layers * rnn->directions, 0), 0;
}

int cudnnGetRNNWeightParams(Any h, Rnn *rnn, int layer, size_t size, char *space, int number,
                            Tensor *weights, char **weights_at, Tensor *bias, char **bias_at) {
  if (weights) *weights = matrix(rnn, layer, number), *weights_at = space + bytes_before(rnn, layer, number);
  if (bias) *bias = (Tensor){rnn->type, rnn->units, 1};
  if (bias) *bias_at = space + bytes_before(rnn, layer, number + 1) - rnn->units * element_bytes(rnn->type);
  return 0;
}

int cudnnGetRNNTempSpaceSizes(Any h, Rnn *rnn, int training, Any x, size_t *work, size_t *reserve) {
  if (work) *work = 256;
  if (reserve) *reserve = training ? 256 : 0;
  return 0;
}
