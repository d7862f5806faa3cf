"""MXNet's operators in terms of fei's. Importing a module registers its converters."""

from fei.formats.from_mxnet.converters import conv_pool, elementwise, layers, losses, reduction, rnn, tensors

__all__ = ["conv_pool", "elementwise", "layers", "losses", "reduction", "rnn", "tensors"]
