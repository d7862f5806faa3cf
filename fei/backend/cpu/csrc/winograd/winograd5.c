/* Winograd convolution F(2x2, 5x5): 5x5 windows, with 2x2 outputs per tile. */
#define TAPS 5
#include "winograd/winograd.h"
#include "winograd/weight_grad.h"

void winograd5_forward(Call *call) { forward(call); }
void winograd5_input_grad(Call *call) { input_grad(call); }
void winograd5_weight_grad(Call *call) { weight_grad(call); }

void winograd5_scatter(Call *call) {
  const Window *w = (const Window *)(call->params + 1);
  Window swapped = *w;
  swapped.channels = w->filters, swapped.filters = w->channels;
  convolve(call, &swapped, SCATTER);
}
