/* Winograd's method for 5x5 windows, which give 2x2 outputs for each tile. */
#define TAPS 5
#include "winograd/winograd.h"
#include "winograd/weight_grad.h"

void winograd5_forward(Call *call) { forward(call); }
void winograd5_input_grad(Call *call) { input_grad(call); }
void winograd5_weight_grad(Call *call) { weight_grad(call); }

void winograd5_scatter(Call *call) {
  const Window *w = (const Window *)(call->settings + 1);
  Window swapped = *w;
  swapped.channels = w->filters, swapped.filters = w->channels;
  convolve(call, &swapped, SCATTER);
}
