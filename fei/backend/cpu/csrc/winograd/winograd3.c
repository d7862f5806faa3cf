/* Winograd's method for 3x3 windows, which give 4x4 outputs for each tile. */
#define TAPS 3
#include "winograd/winograd.h"
#include "winograd/weight_grad.h"

void winograd_forward(Call *call) { forward(call); }
void winograd_input_grad(Call *call) { input_grad(call); }
void winograd_weight_grad(Call *call) { weight_grad(call); }
