/* Row gather (embedding lookup) and deterministic scatter-add. A negative id counts from the end.

   Ids are validated earlier. As a safeguard, one that is out of range gathers NaN and scatters nothing. */
#include "simd/copy.h"
#include "simd/prefetch.h"

typedef struct {
  int64_t tables, rows, width, ids; /* every table is given the same ids */
} Params;

INLINE int64_t wrapped(int64_t id, int64_t rows) { return id < 0 ? id + rows : id; }

static void gather_task(const void *data, int64_t task, int64_t tasks) {
  const Call *call = data;
  const Params s = *(const Params *)call->params;
  const int64_t *ids = call->in[1], first = shard(s.tables * s.ids, task, tasks);
  const float *table = (const float *)call->in[0] + first / s.ids * s.rows * s.width;
  const bool is_large = s.rows * s.width > 1 << 18; /* for the L2 cache */
  int64_t i = first % s.ids;
  FOR_SHARD(item, s.tables * s.ids, task, tasks) {
    const int64_t row = wrapped(ids[i], s.rows);
    float *to = call->out[0] + item * s.width;
    if (is_large) prefetch_later_row(table, s.rows, s.width, ids, i, s.ids);
    if (row < 0 || row >= s.rows) for (int64_t j = 0; j < s.width; j++) to[j] = __builtin_nanf("");
    else if (s.width == 1) *to = table[row];
    else copy(to, table + row * s.width, s.width);
    if (++i == s.ids) i = 0, table += s.rows * s.width;
  }
}

/* Each task owns some rows of the result and goes through all the ids, so the order of a sum never changes. */
static void scatter_task(const void *data, int64_t task, int64_t tasks) {
  const Call *call = data;
  const Params s = *(const Params *)call->params;
  const int64_t *ids = call->in[1];
  const int64_t first = shard(s.tables * s.rows, task, tasks), end = shard(s.tables * s.rows, task + 1, tasks);
  for (int64_t table = first / s.rows; table * s.rows < end; table++) {
    const int64_t low = max(first - table * s.rows, 0), high = min(end - table * s.rows, s.rows);
    const float *from = (const float *)call->in[0] + table * s.ids * s.width;
    float *to = call->out[0] + table * s.rows * s.width;
    clear(to + low * s.width, (high - low) * s.width);
    for (int64_t i = 0; i < s.ids; i++, from += s.width) {
      const int64_t row = wrapped(ids[i], s.rows);
      if (row < low || row >= high) continue;
      if (s.width == 1) to[row] += *from;
      else add_to(to + row * s.width, from, s.width);
    }
  }
}

void gather_rows(Call *call) {
  const Params *s = (const Params *)call->params;
  call->parallel(call, gather_task, call, task_count(call, s->tables * s->ids * (s->width / 4 + 2)));
}

void scatter_rows(Call *call) {
  const Params *s = (const Params *)call->params;
  const int64_t cycles = s->tables * (s->rows * s->width / 8 + s->ids * (s->width / 4 + 2));
  call->parallel(call, scatter_task, call, min(task_count(call, cycles), s->tables * s->rows));
}
