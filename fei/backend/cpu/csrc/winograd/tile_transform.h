/* Winograd's input and output transforms, between image tiles and the 36 transform points.

   A tile is 6x6 inputs, or the square of outputs that they give. A transformed block of tiles is a batch of 36
   matrices, each with a row per tile. */
#pragma once
#include "winograd/batched_gemm.h"
#include "conv/window.h"

enum { HEIGHT = 2, STRIP_TILES = 4, STRIP_COLUMNS = (STRIP_TILES - 1) * OUTPUTS + INPUTS };

/* The position of a tile's first output. */
typedef struct {
  int64_t image, top, left;
} Tile;

INLINE int64_t tile_count(const Window *w) {
  return w->output[0] * ceil_div(w->output[HEIGHT], OUTPUTS) * ceil_div(w->output[WIDTH], OUTPUTS);
}

INLINE Tile tile_at(const Window *w, int64_t index) {
  const int64_t down = ceil_div(w->output[HEIGHT], OUTPUTS), across = ceil_div(w->output[WIDTH], OUTPUTS);
  return (Tile){index / across / down, index / across % down * OUTPUTS, index % across * OUTPUTS};
}

/* The steps go no further than the end of the row. */
INLINE void advance(const Window *w, Tile *tile, int64_t steps) {
  if ((tile->left += steps * OUTPUTS) < w->output[WIDTH]) return;
  tile->left = 0;
  if ((tile->top += OUTPUTS) >= w->output[HEIGHT]) tile->top = 0, tile->image++;
}

/* Some channels of a batch of images. */
typedef struct {
  float *at;
  const int64_t *size;
  int64_t pixel, channels; /* pixel: the stride */
} Images;

INLINE float *line_of(const Images *x, int64_t image, int64_t row) {
  return x->at + (image * x->size[HEIGHT] + row) * x->size[WIDTH] * x->pixel;
}

/* Tiles that lie side by side. They share columns, of which those from `first` to `end` are in the image. */
typedef struct {
  int64_t tiles, columns, first, end;
  const float *lines[INPUTS]; /* at column `first` */
} Strip;

/* Transforms n channels of the strip's squares of `side` pixels: down each column, and then along each tile's rows. */
INLINE void read_strip(Batched to, const Strip *strip, int64_t pixel, const int side, int64_t channel, int64_t n) {
  vec half[STRIP_COLUMNS][INPUTS], line[INPUTS], v[INPUTS];
  for (int64_t j = 0, at = channel; j < strip->columns; j++) {
    if (j >= strip->first && j < strip->end) {
      OPAQUE(at);
      UNROLL for (int i = 0; i < side; i++) line[i] = in_register(load_part(strip->lines[i] + at, n));
      (side == INPUTS ? from_inputs : from_outputs)(half[j], line);
      at += pixel;
    } else {
      UNROLL for (int i = 0; i < INPUTS; i++) half[j][i] = in_register(splat(0));
    }
  }
  for (int64_t tile = 0; tile < strip->tiles; tile++) {
    float *at = to.at + tile * to.row + channel;
    for (int i = 0; i < INPUTS; i++) {
      UNROLL for (int j = 0; j < side; j++) line[j] = in_register(half[tile * OUTPUTS + j][i]);
      (side == INPUTS ? from_inputs : from_outputs)(v, line);
      UNROLL for (int j = 0; j < INPUTS; j++, at += to.point) {
        OPAQUE(at);
        store(at, v[j]);
      }
    }
  }
}

/* `zeros` stands in for the lines above and below the image. */
INLINE void read_tiles(Batched to, Images x, const float *zeros, const Window *w, Tile tile, int64_t count,
                       const int side) {
  while (count) {
    const int64_t top = tile.top - (side == INPUTS ? w->pad[HEIGHT] : 0);
    const int64_t left = tile.left - (side == INPUTS ? w->pad[WIDTH] : 0);
    Strip strip = {.first = max(-left, 0), .end = x.size[WIDTH] - left};
    strip.tiles = min(min(count, STRIP_TILES), ceil_div(w->output[WIDTH] - tile.left, OUTPUTS));
    strip.columns = (strip.tiles - 1) * OUTPUTS + side;
    UNROLL for (int i = 0; i < side; i++) {
      const bool inside = top + i >= 0 && top + i < x.size[HEIGHT] && strip.end > 0;
      strip.lines[i] = inside ? line_of(&x, tile.image, top + i) + (left + strip.first) * x.pixel : zeros;
    }
    int64_t c = 0;
    for (; c + LANES <= x.channels; c += LANES) read_strip(to, &strip, x.pixel, side, c, LANES);
    if (c < x.channels) read_strip(to, &strip, x.pixel, side, c, x.channels - c);
    advance(w, &tile, strip.tiles), to.at += strip.tiles * to.row, count -= strip.tiles;
  }
}

static void read_inputs(Batched to, Images x, const float *zeros, const Window *w, Tile tile, int64_t count) {
  read_tiles(to, x, zeros, w, tile, count, INPUTS);
}

static void read_outputs(Batched to, Images y, const float *zeros, const Window *w, Tile tile, int64_t count) {
  read_tiles(to, y, zeros, w, tile, count, OUTPUTS);
}

INLINE vec sum_of(const vec *v, const int n) {
  vec sum = v[0];
  UNROLL for (int i = 1; i < n; i++) sum += v[i];
  return sum;
}

/* The epilogue, applied as outputs are stored. */
typedef struct {
  const float *bias;    /* or NULL */
  const Bounds *bounds; /* or NULL */
  bool add;             /* accumulate into the output, before the clamp */
} Epilogue;

/* Returns a sum that is finite only if all the outputs were. */
INLINE vec write_vector(float *y, int64_t line, int64_t pixel, int64_t rows, int64_t columns, const float *from,
                        int64_t point, Epilogue epilogue, int64_t channel, int64_t n) {
  const vec bias = epilogue.bias ? load_part(epilogue.bias + channel, n) : splat(0);
  vec half[INPUTS][OUTPUTS], m[INPUTS], v[OUTPUTS], total = {0};
  from += channel, y += channel;
  for (int i = 0; i < INPUTS; i++) {
    UNROLL for (int j = 0; j < INPUTS; j++, from += point) {
      OPAQUE(from);
      m[j] = in_register(load(from));
    }
    to_outputs(half[i], m);
  }
  for (int64_t j = 0; j < columns; j++, y += pixel) {
    UNROLL for (int i = 0; i < INPUTS; i++) m[i] = in_register(half[i][j]);
    to_outputs(v, m);
    total += sum_of(v, OUTPUTS);
    UNROLL for (int i = 0; i < OUTPUTS; i++) {
      if (i >= rows) break;
      v[i] += epilogue.add ? load_part(y + i * line, n) : bias;
      store_part(y + i * line, clip(v[i], epilogue.bounds), n);
    }
  }
  return total;
}

/* Returns whether all the outputs were finite. */
static __attribute__((noinline)) bool write_outputs(Images y, Batched from, Epilogue epilogue, const Window *w,
                                                    Tile tile, int64_t count) {
  const int64_t line = y.size[WIDTH] * y.pixel;
  const bool is_plain = !epilogue.bias && !epilogue.add && !epilogue.bounds;
  vec total = {0};
  for (; count--; advance(w, &tile, 1), from.at += from.row) {
    const int64_t rows = y.size[HEIGHT] - tile.top, columns = min(y.size[WIDTH] - tile.left, OUTPUTS);
    float *to = line_of(&y, tile.image, tile.top) + tile.left * y.pixel;
    int64_t c = 0;
    if (is_plain && rows >= OUTPUTS && columns == OUTPUTS) /* the usual case, compiled without any tests */
      for (; c + LANES <= y.channels; c += LANES)
        total += write_vector(to, line, y.pixel, OUTPUTS, OUTPUTS, from.at, from.point, (Epilogue){0}, c, LANES);
    for (; c + LANES <= y.channels; c += LANES)
      total += write_vector(to, line, y.pixel, rows, columns, from.at, from.point, epilogue, c, LANES);
    if (c < y.channels)
      total += write_vector(to, line, y.pixel, rows, columns, from.at, from.point, epilogue, c, y.channels - c);
  }
  return __builtin_isfinite(lane_sum(total));
}

/* Adds each tile's 6x6 inputs to x. Unless `add` is set, the first tile to reach a pixel overwrites it, so the tiles of
   an image must come in order. Returns whether all that it added was finite. */
static __attribute__((unused)) bool add_inputs(Images x, Batched from, bool add, const Window *w, Tile tile,
                                               int64_t count) {
  vec total = {0}, half[INPUTS][INPUTS], m[INPUTS], v[INPUTS];
  for (; count--; advance(w, &tile, 1), from.at += from.row) {
    const int64_t top = tile.top - w->pad[HEIGHT], left = tile.left - w->pad[WIDTH];
    const int64_t first = max(-left, 0), end = x.size[WIDTH] - left;
    const int64_t old_rows = add ? INPUTS : tile.top ? TAPS - 1 : 0, old_columns = tile.left ? TAPS - 1 : 0;
    for (int64_t c = 0; c < x.channels; c += LANES) {
      const int64_t n = min(x.channels - c, LANES);
      for (int j = 0; j < INPUTS; j++) {
        UNROLL for (int i = 0; i < INPUTS; i++) m[i] = load(from.at + (i * INPUTS + j) * from.point + c);
        to_inputs(half[j], m);
      }
      for (int64_t i = max(-top, 0); i < min(INPUTS, x.size[HEIGHT] - top); i++) {
        float *line = line_of(&x, tile.image, top + i) + c;
        UNROLL for (int j = 0; j < INPUTS; j++) m[j] = half[j][i];
        to_inputs(v, m);
        total += sum_of(v, INPUTS);
        UNROLL for (int j = 0; j < INPUTS; j++) {
          if (j < first || j >= end) continue;
          float *to = line + (left + j) * x.pixel;
          store_part(to, i < old_rows || j < old_columns ? v[j] + load_part(to, n) : v[j], n);
        }
      }
    }
  }
  return __builtin_isfinite(lane_sum(total));
}
