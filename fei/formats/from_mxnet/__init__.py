"""Imports MXNet's `-symbol.json` and `.params` files.

`symbol_file.py` and `params_file.py` parse them, `upgrade.py` normalizes old graphs, and `load.py` builds one `MXNetOp`
(`node.py`) for each node. At trace time, that expands into fei's operators through `converters/`.
"""

from fei.formats.from_mxnet.load import load_mxnet

__all__ = ["load_mxnet"]
