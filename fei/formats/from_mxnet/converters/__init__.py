"""Converters from MXNet operators to fei's. Importing this package registers them all in `registry.CONVERTERS`."""

from fei.formats.from_mxnet.converters import conv_pool, elementwise, layers, losses, reduction, rnn, tensors

__all__ = ["conv_pool", "elementwise", "layers", "losses", "reduction", "rnn", "tensors"]
