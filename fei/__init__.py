"""fei: a training framework that compiles the whole training step into one ONNX graph."""

import importlib
from typing import TYPE_CHECKING

from fei.errors import FeiError
from fei.formats.from_mxnet import load_mxnet
from fei.formats.from_onnx import load_onnx
from fei.formats.net import Net
from fei.graph.core import Symbol
from fei.graph.graph_methods import GRAPH_FUNCTIONS

# Every operator is imported above, so that any saved graph opens. The rest is imported on first use.
_HOMES = {
    **dict.fromkeys(["Executor", "bind"], "runtime.executor"),
    **dict.fromkeys(["evaluate", "value_and_grad"], "runtime.functional"),
    **dict.fromkeys(["Kind", "Parameter"], "runtime.parameter"),
    **dict.fromkeys(["draw", "summary"], "viz"),
    "generate": "generation.generate",
    "load_pretrained": "formats.from_pretrained",
    "lora": "formats.lora",
    "register_family": "zoo.pretrained",
    "History": "train.run.history",
    "Module": "train.module",
    "Session": "train.session",
    "load_config": "config",
    "profile": "train.profile",
}

if TYPE_CHECKING:
    from fei.config import load_config
    from fei.formats.from_pretrained import load_pretrained
    from fei.formats.lora import lora
    from fei.generation.generate import generate
    from fei.runtime.executor import Executor, bind
    from fei.runtime.functional import evaluate, value_and_grad
    from fei.runtime.parameter import Kind, Parameter
    from fei.train.module import Module
    from fei.train.profile import profile
    from fei.train.run.history import History
    from fei.train.session import Session
    from fei.viz import draw, summary
    from fei.zoo.pretrained import register_family
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'fei' has no attribute {name!r}")
        home = importlib.import_module(f"fei.{_HOMES.get(name, name)}")
        return globals().setdefault(name, getattr(home, name) if name in _HOMES else home)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


GRAPH_FUNCTIONS["notebook_svg"] = lambda graph: importlib.import_module("fei.viz").notebook_svg(graph)

__version__ = "0.2.0"

__all__ = [
    "Executor",
    "FeiError",
    "History",
    "Kind",
    "Module",
    "Net",
    "Parameter",
    "Session",
    "Symbol",
    "bind",
    "callbacks",
    "config",
    "data",
    "draw",
    "errors",
    "evaluate",
    "extend",
    "generate",
    "init",
    "load_config",
    "load_mxnet",
    "load_onnx",
    "load_pretrained",
    "lora",
    "metrics",
    "optim",
    "parallel",
    "profile",
    "register_family",
    "summary",
    "sym",
    "trackers",
    "value_and_grad",
    "zoo",
]
