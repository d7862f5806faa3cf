"""Converters from MXNet operators to fei's. Importing this package registers them all in `registry.CONVERTERS`."""

from fei.formats.from_mxnet.converters import boxes, conv_pool, elementwise, layers, losses, reduction, rnn, tensors

__all__ = ["boxes", "conv_pool", "elementwise", "layers", "losses", "reduction", "rnn", "tensors"]
