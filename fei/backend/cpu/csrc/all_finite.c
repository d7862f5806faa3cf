/* Checks in one pass that all inputs are finite, by summing x * 0. The parameters are their sizes. Outputs 0 or NaN. */
#include "runtime/parallel.h"
#include "simd/vector.h"

enum { SUMS = 4 };

typedef struct {
  const Call *call;
  float *results;
} Job;

/* x * 0 is 0 for a finite x, and otherwise NaN, which a sum keeps. */
static void finite_task(const void *data, int64_t task, int64_t tasks) {
  const Job *job = data;
  vec totals[SUMS] = {0};
  for (int64_t k = 0; k < job->call->inputs; k++) {
    const float *x = job->call->in[k];
    const int64_t size = job->call->params[k], end = shard(size, task + 1, tasks);
    int64_t i = shard(size, task, tasks);
    for (; i + SUMS * LANES <= end; i += SUMS * LANES)
      UNROLL for (int j = 0; j < SUMS; j++) totals[j] += load(x + i + j * LANES) * 0;
    for (; i < end; i += LANES) totals[0] += load_part(x + i, min(LANES, end - i)) * 0;
  }
  job->results[task] = lane_sum(totals[0] + totals[1] + totals[2] + totals[3]);
}

void finite_probe(Call *call) {
  int64_t size = 0;
  for (int64_t k = 0; k < call->inputs; k++) size += call->params[k];
  const int64_t tasks = task_count(call, size / 4);
  const Job job = {call, get_scratch(call, 0, tasks).floats};
  if (!job.results) return;
  call->parallel(call, finite_task, &job, tasks);
  *call->out[0] = 0;
  for (int64_t task = 0; task < tasks; task++) *call->out[0] += job.results[task];
}
