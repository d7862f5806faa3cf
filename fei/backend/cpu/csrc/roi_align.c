/* RoIAlign on channels-last images, forward and backward. SIMD lanes are channels.

   Rows and boxes are validated earlier. As a safeguard, no value of either reaches outside a tensor. */
#include "simd/copy.h"

typedef struct {
  int64_t batch, height, width, channels, boxes, bins_down, bins_across, ratio, aligned;
} Params;

/* One bin along one axis. Of its `count` samples, only those from `first` to `end` can be inside the image. */
typedef struct {
  float start, extent, count;
  int64_t first, end, pixels;
} Bin;

INLINE Bin bin_of(const Params *s, float low, float high, int64_t index, int64_t bins, int64_t pixels) {
  if (s->aligned) low -= 0.5f, high -= 0.5f;
  const float extent = (s->aligned || high - low > 1 ? high - low : 1) / bins;
  Bin bin = {low + index * extent, extent, s->ratio, 0, s->ratio, pixels};
  if (s->ratio) return bin;
  bin.count = __builtin_ceilf(extent);
  if (!(bin.count > 0 && bin.count < 1e18f)) return (Bin){0};
  /* Samples are over half a pixel apart, so the work is bounded by the image, however large the box is. */
  const float skipped = (-1 - bin.start) * (bin.count / extent) - 1;
  bin.first = skipped > bin.count ? bin.count : skipped > 0 ? skipped : 0;
  bin.end = min(bin.count, bin.first + 2 * pixels + 6);
  return bin;
}

/* The two pixels around a sample, and their weights in the bin's mean. */
typedef struct {
  int64_t pixel[2];
  float weight[2];
} Taps;

INLINE bool find_taps(const Bin *bin, int64_t sample, Taps *taps) {
  const float place = bin->start + (sample + 0.5f) * bin->extent / bin->count;
  if (!(place >= -1 && place <= bin->pixels)) return false;
  const int64_t last = bin->pixels - 1, low = clamp(place, 0, last);
  const float part = place > 0 && low < last ? place - low : 0;
  *taps = (Taps){{low, min(low + 1, last)}, {(1 - part) / bin->count, part / bin->count}};
  return true;
}

INLINE void add_scaled(float *to, const float *from, float scale, int64_t count) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) store(to + i, load(to + i) + scale * load(from + i));
  store_part(to + i, load_part(to + i, count - i) + scale * load_part(from + i, count - i), count - i);
}

/* For `count` channels from `channel`, adds a box's pixels to its bins, or backward, its bins to its pixels. */
INLINE void accumulate(const Call *call, int64_t box, int64_t channel, int64_t count, bool backward) {
  const Params *s = (const Params *)call->params;
  const float *from = call->in[0], *corners = (const float *)call->in[1] + 4 * box;
  const int64_t row = ((const int64_t *)call->in[2])[box];
  if (row < 0 || row >= s->batch) return;
  for (int64_t i = 0; i < s->bins_down; i++) {
    const Bin down = bin_of(s, corners[1], corners[3], i, s->bins_down, s->height);
    for (int64_t j = 0; j < s->bins_across; j++) {
      const Bin across = bin_of(s, corners[0], corners[2], j, s->bins_across, s->width);
      const int64_t bin = ((box * s->bins_down + i) * s->bins_across + j) * s->channels + channel;
      Taps y, x;
      for (int64_t v = down.first; v < down.end; v++) {
        if (!find_taps(&down, v, &y)) continue;
        for (int64_t u = across.first; u < across.end; u++) {
          if (!find_taps(&across, u, &x)) continue;
          for (int k = 0; k < 4; k++) {
            const int64_t at = ((row * s->height + y.pixel[k / 2]) * s->width + x.pixel[k % 2]) * s->channels + channel;
            const float weight = y.weight[k / 2] * x.weight[k % 2];
            add_scaled(call->out[0] + (backward ? at : bin), from + (backward ? bin : at), weight, count);
          }
        }
      }
    }
  }
}

static void forward_task(const void *data, int64_t task, int64_t tasks) {
  const Call *call = data;
  const Params *s = (const Params *)call->params;
  const int64_t size = s->bins_down * s->bins_across * s->channels;
  FOR_SHARD(box, s->boxes, task, tasks) {
    clear(call->out[0] + box * size, size);
    accumulate(call, box, 0, s->channels, false);
  }
}

/* Boxes overlap, so each task owns some channels and goes through all the boxes. The order of a sum never changes. */
static void backward_task(const void *data, int64_t task, int64_t tasks) {
  const Call *call = data;
  const Params *s = (const Params *)call->params;
  const int64_t lines = ceil_div(s->channels, LINE), first = shard(lines, task, tasks) * LINE;
  const int64_t count = min(shard(lines, task + 1, tasks) * LINE, s->channels) - first;
  for (int64_t i = 0; i < s->batch * s->height * s->width; i++) clear(call->out[0] + i * s->channels + first, count);
  for (int64_t box = 0; box < s->boxes; box++) accumulate(call, box, first, count, true);
}

static int64_t tasks_for(const Call *call) {
  const Params *s = (const Params *)call->params;
  return task_count(call, s->boxes * s->bins_down * s->bins_across * (2 * s->channels + 100));
}

void roi_align(Call *call) { call->parallel(call, forward_task, call, tasks_for(call)); }

void roi_align_grad(Call *call) {
  const Params *s = (const Params *)call->params;
  call->parallel(call, backward_task, call, min(tasks_for(call), ceil_div(s->channels, LINE)));
}
