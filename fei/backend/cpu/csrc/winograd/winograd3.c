/* Winograd convolution F(4x4, 3x3): 3x3 windows, with 4x4 outputs per tile. */
#define TAPS 3
#include "winograd/winograd.h"
#include "winograd/weight_grad.h"

void winograd3_forward(Call *call) { forward(call); }
void winograd3_input_grad(Call *call) { input_grad(call); }
void winograd3_weight_grad(Call *call) { weight_grad(call); }
