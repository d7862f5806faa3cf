"""Reads MXNet's `-symbol.json` and `.params` files. MXNet's quirks stay inside this package."""

from fei.formats.from_mxnet.load import load_mxnet

__all__ = ["load_mxnet"]
