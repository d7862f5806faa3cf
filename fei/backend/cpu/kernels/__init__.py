"""The hand-written C kernels' dispatch rules and parameters. Importing a module registers its rules.

Tensors are contiguous float32. Images are channels-last, `(batch, *spatial, channels)`, with one to three spatial axes.
Convolution weights are `(filters, channels / groups, *kernel)`. `pads` holds `(before, after)` for each spatial axis.
"""
