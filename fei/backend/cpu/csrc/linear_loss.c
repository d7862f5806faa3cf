/* An output layer fused with its softmax cross-entropy. The rows that have a label are gathered, and their logits exist
   only one block at a time. The matrix products are nested calls of a GEMM kernel, so any weight that it reads works. */
#include <string.h>

#include "runtime/nested_call.h"
#include "simd/math.h"

enum { MAX_GEMM_PARAMS = 32, MAX_GEMM_INPUTS = 8 };

typedef struct {
  int64_t rows, classes, width, block_floats, bias;
  int64_t gemms[]; /* two records: a length, where m, n and k are among the parameters, an address, the parameters */
} Params;

typedef struct {
  int64_t m, n, k;
} Sizes;

/* Runs the first or the second GEMM, and returns the scratch bytes that it needs. With no `memory` it only does that. */
static size_t gemm(Call *call, int second, Sizes sizes, const void *const *in, float *out, void *memory) {
  const int64_t *record = ((const Params *)call->params)->gemms;
  if (second) record += 2 + record[0];
  int64_t params[MAX_GEMM_PARAMS];
  memcpy(params, record + 2, record[0] * sizeof *params);
  memcpy(params + 1 + record[1], &sizes, sizeof sizes);
  return call_nested(call, params, in, &out, memory);
}

static bool has_label(const Params *s, float id) { return id >= 0 && id < s->classes; }

/* Counts the rows that have a label, and lists them if there is a `list`. */
static int64_t labelled_rows(const Params *s, const float *ids, int64_t *list) {
  int64_t count = 0;
  for (int64_t row = 0; row < s->rows; row++) {
    if (!has_label(s, ids[row])) continue;
    if (list) list[count] = row;
    count++;
  }
  return count;
}

static void gather(float *to, const float *from, const int64_t *rows, int64_t count, int64_t width) {
  for (int64_t i = 0; i < count; i++) memcpy(to + i * width, from + rows[i] * width, width * sizeof *to);
}

typedef struct {
  const Call *call;
  const int64_t *rows;
  int64_t count;
  float *logits; /* (count, classes) */
} RowBlock;

/* Writes each row's loss and statistics, and turns its logits into the loss's gradient for them. */
static void softmax_task(const void *data, int64_t task, int64_t tasks) {
  const RowBlock *block = data;
  const Call *call = block->call;
  const int64_t classes = ((const Params *)call->params)->classes;
  FOR_SHARD(i, block->count, task, tasks) {
    float *logits = block->logits + i * classes;
    const int64_t row = block->rows[i], label = ((const float *)call->in[1])[row];
    vec maxima = splat(-INF);
    for (int64_t j = 0; j < classes; j += LANES) {
      const int64_t n = min(classes - j, LANES);
      maxima = fast_max(maxima, blend(lane_index() < (int)n, load_part(logits + j, n), maxima));
    }
    const float row_max = lane_max(maxima), chosen = logits[label] - row_max;
    double total = 0; /* of short runs, since float32 would drop the many small terms */
    for (int64_t start = 0; start < classes; start += 16 * LANES) {
      vec sum = {0};
      for (int64_t j = start; j < min(start + 16 * LANES, classes); j += LANES) {
        const int64_t n = min(classes - j, LANES);
        const vec weights = blend(lane_index() < (int)n, vexp(load_part(logits + j, n) - row_max), (vec){0});
        store_part(logits + j, weights, n);
        sum += weights;
      }
      total += lane_sum(sum);
    }
    const float log_total = vlog(splat(total))[0], inverse = 1 / total;
    call->out[0][row] = log_total - chosen, call->out[1][row] = row_max, call->out[2][row] = log_total;
    if (call->outputs < 4) continue;
    for (int64_t j = 0; j < classes; j += LANES) {
      const int64_t n = min(classes - j, LANES);
      store_part(logits + j, load_part(logits + j, n) * inverse, n);
    }
    logits[label] -= 1;
  }
}

/* Inputs: x, ids, the GEMM's weight operands, any bias. Outputs, for each row: the loss, the largest logit, the
   log-sum-exp about that, and optionally the loss's gradient for x. */
void linear_cross_entropy(Call *call) {
  const Params *s = (const Params *)call->params;
  const int64_t count = labelled_rows(s, call->in[1], NULL), width = s->width, classes = s->classes;
  const bool with_slope = call->outputs > 3;
  for (int64_t i = 0; i < call->outputs; i++) memset(call->out[i], 0, s->rows * (i == 3 ? width : 1) * sizeof(float));
  if (!count) return;

  const int64_t height = even_size(count, max(s->block_floats / classes, 48)), last = (count - 1) % height + 1;
  const void *in[MAX_GEMM_INPUTS] = {NULL};
  for (int64_t i = 2; i < call->inputs; i++) in[i - 1] = call->in[i];
  int64_t gemm_bytes = 0;
  for (int i = 0; i < 2; i++) {
    gemm_bytes = max(gemm_bytes, gemm(call, 0, (Sizes){i ? last : height, classes, width}, in, NULL, NULL));
    gemm_bytes = max(gemm_bytes, gemm(call, 1, (Sizes){i ? last : height, width, classes}, in, NULL, NULL));
  }
  const int64_t x_size = round_up(height * width, LINE), logits_size = round_up(height * classes, LINE);
  const Scratch scratch = get_scratch(call, count, x_size + logits_size + ceil_div(gemm_bytes, sizeof(float)));
  if (!scratch.tables) return;
  float *x = scratch.floats, *logits = x + x_size, *lent = logits + logits_size;
  labelled_rows(s, call->in[1], scratch.tables);

  for (int64_t first = 0; first < count; first += height) {
    const RowBlock block = {call, scratch.tables + first, min(height, count - first), logits};
    gather(x, call->in[0], block.rows, block.count, width);
    in[0] = x;
    gemm(call, 0, (Sizes){block.count, classes, width}, in, logits, lent);
    call->parallel(call, softmax_task, &block, min(block.count, task_count(call, block.count * classes)));
    if (!with_slope) continue;
    in[0] = logits;
    gemm(call, 1, (Sizes){block.count, width, classes}, in, x, lent);
    for (int64_t i = 0; i < block.count; i++)
      memcpy(call->out[3] + block.rows[i] * width, x + i * width, width * sizeof *x);
  }
}

typedef struct {
  const float *ids, *cotangents, *row_maxes, *log_totals; /* of the gathered rows */
  const float *bias;                                      /* or NULL */
  float *logits, *bias_grad;                              /* the logits are (classes, count) */
  int64_t first, classes, count;
} ClassBlock;

/* Turns the logits into the loss's gradient for them, and sums each class's for its bias. */
static void dlogits_task(const void *data, int64_t task, int64_t tasks) {
  const ClassBlock *b = data;
  FOR_SHARD(i, b->classes, task, tasks) {
    float *logits = b->logits + i * b->count;
    const float id = b->first + i, bias = b->bias ? b->bias[b->first + i] : 0;
    vec sum = {0};
    for (int64_t j = 0; j < b->count; j += LANES) {
      const int64_t n = min(b->count - j, LANES);
      const vec shifted = load_part(logits + j, n) + bias - load_part(b->row_maxes + j, n);
      const vec p = vexp(shifted - load_part(b->log_totals + j, n));
      const vec dlogits = blend(load_part(b->ids + j, n) == id, p - 1, p) * load_part(b->cotangents + j, n);
      store_part(logits + j, dlogits, n);
      sum += blend(lane_index() < (int)n, dlogits, (vec){0});
    }
    b->bias_grad[b->first + i] = lane_sum(sum);
  }
}

/* Inputs: x, ids, cotangents, the forward pass's two statistics, the (classes, width) weight, any bias. Outputs:
   dweight and dbias. Its blocks are of classes, so that each part of dweight is written once. */
void linear_cross_entropy_weight_grad(Call *call) {
  const Params *s = (const Params *)call->params;
  const int64_t count = labelled_rows(s, call->in[1], NULL), width = s->width, classes = s->classes;
  if (!count) {
    memset(call->out[0], 0, classes * width * sizeof(float)), memset(call->out[1], 0, classes * sizeof(float));
    return;
  }
  const int64_t height = even_size(classes, max(s->block_floats / count, 48)), last = (classes - 1) % height + 1;
  const void *in[2] = {NULL};
  int64_t gemm_bytes = 0;
  for (int i = 0; i < 2; i++) {
    gemm_bytes = max(gemm_bytes, gemm(call, 0, (Sizes){i ? last : height, count, width}, in, NULL, NULL));
    gemm_bytes = max(gemm_bytes, gemm(call, 1, (Sizes){i ? last : height, width, count}, in, NULL, NULL));
  }
  const int64_t x_size = round_up(count * (width + 4), LINE), logits_size = round_up(height * count, LINE);
  const Scratch scratch = get_scratch(call, count, x_size + logits_size + ceil_div(gemm_bytes, sizeof(float)));
  if (!scratch.tables) return;
  float *x = scratch.floats, *vectors = x + count * width, *logits = x + x_size, *lent = logits + logits_size;
  labelled_rows(s, call->in[1], scratch.tables);
  gather(x, call->in[0], scratch.tables, count, width);
  for (int i = 0; i < 4; i++) gather(vectors + i * count, call->in[1 + i], scratch.tables, count, 1);

  ClassBlock block = {vectors, vectors + count, vectors + 2 * count, vectors + 3 * count,
                      .bias = s->bias ? call->in[6] : NULL, .logits = logits, .bias_grad = call->out[1], .count = count};
  for (in[1] = x; block.first < classes; block.first += height) {
    block.classes = min(height, classes - block.first);
    in[0] = (const float *)call->in[5] + block.first * width;
    gemm(call, 0, (Sizes){block.classes, count, width}, in, logits, lent);
    call->parallel(call, dlogits_task, &block, task_count(call, block.classes * count));
    in[0] = logits;
    gemm(call, 1, (Sizes){block.classes, width, count}, in, call->out[0] + block.first * width, lent);
  }
}
