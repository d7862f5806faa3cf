/* The kernels of a sparse update: merging the rows of a repeated id, and overwriting some rows of tables. */
#include "simd/copy.h"

typedef struct {
  int64_t count, width;
} MergeParams;

typedef struct {
  const Call *call;
  const int64_t *first; /* for each id, the position where it first occurs */
} Merge;

/* Each task owns some rows of the result and goes through the later ids, so the order of a sum never changes. */
static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const Merge *job = data;
  const MergeParams s = *(const MergeParams *)job->call->params;
  const float *rows = job->call->in[0];
  float *sums = job->call->out[0], *is_first = job->call->out[1];
  const int64_t low = shard(s.count, task, tasks), high = shard(s.count, task + 1, tasks);
  for (int64_t i = low; i < s.count; i++) {
    const int64_t first = job->first[i];
    if (i < high) {
      if ((is_first[i] = first == i)) copy(sums + i * s.width, rows + i * s.width, s.width);
      else clear(sums + i * s.width, s.width);
    }
    if (first != i && low <= first && first < high) add_to(sums + first * s.width, rows + i * s.width, s.width);
  }
}

void merge_rows(Call *call) {
  const MergeParams s = *(const MergeParams *)call->params;
  const int bits = 66 - __builtin_clzll(s.count); /* a hash table with linear probing, at most a quarter full */
  const int64_t size = (int64_t)1 << bits;
  int64_t *first = get_scratch(call, s.count + size, 0).tables;
  if (!first) return;
  int64_t *positions = __builtin_memset(first + s.count, -1, size * sizeof(int64_t));
  const int64_t *ids = call->in[1];
  for (int64_t i = 0; i < s.count; i++) {
    int64_t slot = (uint64_t)ids[i] * 0x9E3779B97F4A7C15u >> (64 - bits);
    while (positions[slot] >= 0 && ids[positions[slot]] != ids[i]) slot = (slot + 1) & (size - 1);
    if (positions[slot] < 0) positions[slot] = i;
    first[i] = positions[slot];
  }
  call->parallel(call, merge_task, &(Merge){call, first}, task_count(call, s.count * (s.width / 4 + 2)));
}

/* One for each table. The inputs are the guard, and then each table with its ids and its new rows. */
typedef struct {
  int64_t rows, width, count;
} Table;

static void write_task(const void *data, int64_t task, int64_t tasks) {
  const Call *call = data;
  for (int64_t t = 0; t < call->params[0]; t++) {
    const Table s = ((const Table *)(call->params + 1))[t];
    float *table = (float *)call->in[1 + 3 * t];
    const int64_t *ids = call->in[2 + 3 * t];
    const float *rows = call->in[3 + 3 * t];
    FOR_SHARD(i, s.count, task, tasks)
      if (0 <= ids[i] && ids[i] < s.rows) copy(table + ids[i] * s.width, rows + i * s.width, s.width);
  }
}

/* Does nothing if the guard is 0, and passes it on. A negative id is skipped, and no other may repeat. */
void write_rows(Call *call) {
  if (!(*call->out[0] = *(const float *)call->in[0])) return;
  const Table *tables = (const Table *)(call->params + 1);
  int64_t cycles = 0;
  for (int64_t t = 0; t < call->params[0]; t++) cycles += tables[t].count * (tables[t].width / 2 + 20);
  call->parallel(call, write_task, call, task_count(call, cycles));
}
