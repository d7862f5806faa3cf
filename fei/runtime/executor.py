"""Forward and backward passes over a bound graph."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fei.backend.device import Device
from fei.errors import BadArgument, BadInput, NoGradient, ShapeError, suggest
from fei.graph.graph import Outputs, as_outputs
from fei.graph.naming import user_line
from fei.graph.symbolic_dim import is_known
from fei.graph.types import Array, TensorType
from fei.init import InitializerLike
from fei.keywords import suggests_keywords
from fei.passes.autodiff import gradients
from fei.runtime.binding import Binding
from fei.runtime.inputs import InputShapes
from fei.runtime.name_patterns import Patterns, select
from fei.runtime.parameter import Parameter, Placeholder
from fei.runtime.step_builder import StepBuilder
from fei.runtime.step_cache import EXTRA


class _ForwardPass(NamedTuple):
    """What `backward` needs to repeat the last forward pass."""

    arrays: dict[str, Array]
    train: bool
    rng_step: int
    types: dict[str, TensorType]


@suggests_keywords
class Executor:
    """A bound graph that runs forward and backward. `fei.bind` makes one. `parameters` holds every variable."""

    def __init__(self, outputs: Outputs, binding: Binding, input_grads: Patterns = ()) -> None:
        self._outputs = as_outputs(outputs)
        self._binding = binding
        self._placeholders = {name: Placeholder(name) for name in binding.inputs.names}
        chosen = select(input_grads, self._placeholders, binding.graph, "input_grads")
        self._input_grads = [name for name in self._placeholders if name in chosen]
        binding.differentiated = chosen
        binding.inputs.exact -= chosen  # only floats have gradients
        self._last: _ForwardPass | None = None
        variables = {**binding.parameters, **self._placeholders}
        self.parameters: Mapping[str, Parameter] = {name: variables[name] for name in binding.graph.variables}

    def forward(self, inputs: Any = None, train: bool = False) -> dict[str, Array]:
        """Compute the outputs.

        Args:
            inputs: A batch: arrays by name, or a tuple in the order of `data` then `labels`.
            train: Apply dropout, and update the running statistics once.

        Returns:
            The outputs by name.
        """
        binding, self._last = self._binding, None
        prepared = binding.inputs.prepare({} if inputs is None else inputs, binding.inputs.names)
        arrays = {name: array.copy() for name, array in prepared.items()}  # the caller may reuse theirs before backward
        rng_step = binding.rng_steps["train" if train else "eval"]

        def build(step: StepBuilder) -> None:
            step.output_symbols(self._outputs)
            step.update_statistics()

        results, _ = binding.run("forward", self._outputs.values(), arrays, build, train=bool(train))
        self._last = _ForwardPass(
            arrays, bool(train), rng_step, {name: TensorType(x.shape, x.dtype) for name, x in results.items()}
        )
        for name, array in arrays.items():
            self._placeholders[name].last_value = array
        return {name: results[name] for name in self._outputs}

    def backward(self, heads: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
        """Compute the gradient of sum(output * cotangent) at the last forward pass.

        The forward pass is recomputed with the same random numbers, so `forward` keeps no activations.

        Args:
            heads: The cotangent of each output, by name and of its shape. An output without one adds nothing.
                By default each scalar output gets 1.

        Returns:
            The gradients by name, of the parameters that train and of `input_grads`.
        """
        binding, last = self._binding, self._last
        if last is None:
            raise BadInput("backward needs a forward pass before it.", location=user_line())
        if not binding.trained and not self._input_grads:
            raise NoGradient("there is no gradient parameter, and no input in input_grads.", location=user_line())
        cotangents = self._check_cotangents(heads, last.types)
        feeds = {name: EXTRA + name for name in cotangents}

        def build(step: StepBuilder) -> None:
            seeds: dict[Any, Any] = {}
            for name, feed in feeds.items():
                y = step[self._outputs[name]]
                if not (is_sized := all(map(is_known, y.shape))):
                    step.require_static_sizes()
                cotangent = step.tracer.input(feed, TensorType(y.shape, y.dtype) if is_sized else last.types[name])
                seeds[y] = seeds[y] + cotangent if y in seeds else cotangent
            names = [*binding.trained, *self._input_grads]
            wrt = [step[binding.graph.variables[name].outputs[0]] for name in names]
            for name, x in zip(names, wrt, strict=True):
                if x.dtype.kind != "f":
                    raise NoGradient(f"{name} holds whole numbers, so it has no gradient.", location=user_line())
            for name, gradient in zip(names, gradients(seeds, wrt), strict=True):
                if name in binding.trained:
                    step.store(binding.trained[name].gradient_buffer, gradient)
                else:
                    step.output(name, gradient)

        arrays = last.arrays | {feeds[name]: cotangent for name, cotangent in cotangents.items()}
        results, _ = binding.run(
            ("backward", *cotangents), self._outputs.values(), arrays, build, train=last.train, rng_step=last.rng_step
        )
        for name in self._input_grads:
            self._placeholders[name].last_gradient = results[name].copy()
        return {name: param.gradient_buffer.read() for name, param in binding.trained.items()} | results

    def _check_cotangents(self, heads: Any, types: Mapping[str, TensorType]) -> dict[str, Array]:
        if heads is None:
            heads = {name: 1 for name, typed in types.items() if typed.shape == () and typed.dtype.kind == "f"}
            if not heads:
                shapes = ", ".join(f"{name} {typed.shape}" for name, typed in types.items())
                raise NoGradient(f"no output is a scalar ({shapes}), so backward needs heads.", location=user_line())
        if not isinstance(heads, Mapping):
            raise BadArgument(f"heads must map the names of outputs, {list(types)}, to arrays.", location=user_line())
        arrays = {}
        for name, cotangent in heads.items():
            if name not in types:
                raise BadArgument(f"there is no output named {name!r}. {suggest(name, types)}", location=user_line())
            if types[name].dtype.kind != "f":
                raise NoGradient(f"{name} holds whole numbers, so it has no gradient.", location=user_line())
            try:
                arrays[name] = np.asarray(cotangent, types[name].dtype, order="C")
            except (ValueError, TypeError):
                raise BadInput(f"heads[{name!r}] is not an array of numbers.", location=user_line()) from None
            if arrays[name].shape != types[name].shape:
                message = f"{name} has the shape {types[name].shape}, but heads[{name!r}] has {arrays[name].shape}."
                raise ShapeError(message, location=user_line())
        return arrays


@suggests_keywords
def bind(
    outputs: Outputs,
    data: InputShapes = (),
    labels: InputShapes = (),
    params: Mapping[str, ArrayLike] | None = None,
    initializers: Mapping[str, InitializerLike] | None = None,
    default_initializer: InitializerLike | None = None,
    fixed: Patterns = (),
    input_grads: str | Iterable[str] = (),
    trainable: bool = True,
    context: str = "cpu",
    seed: int = 0,
    *,
    freeze_statistics: bool = True,
    threads: int | None = None,
    precision: str = "float32",
) -> Executor:
    """Bind a graph to values. The variables in `data` and `labels` are inputs, and all others are parameters.

    An initial value comes from the first of `params`, the variable's own `__init__`, `initializers`,
    `default_initializer` and the layer's default.

    Args:
        outputs: A symbol, or symbols by name.
        data: The inputs' shapes by name, with None for a size that varies. They determine the parameters' shapes.
        labels: The labels' names, or their shapes by name.
        params: Initial values by name.
        initializers: Initializers by name or glob.
        default_initializer: The initializer of the remaining weights.
        fixed: The parameters to freeze: names, globs, or symbols, which freeze everything upstream of them.
        input_grads: The inputs whose gradients `backward` also returns.
        trainable: False freezes every parameter.
        context: The device: "cpu", "cuda", "cuda:1" or "auto".
        seed: Seeds the initializers and the random operators.
        freeze_statistics: Whether a batch norm whose parameters are all frozen keeps its running statistics.
        threads: The number of CPU threads. By default, all usable cores.
        precision: "tf32" lets a GPU round the operands of matmuls and convolutions to 10 bits. A CPU ignores it.

    Example:
        >>> y = sym.sum(sym.variable("w", shape=(2,), init=[1, 2]) * sym.variable("x"))
        >>> executor = fei.bind({"y": y}, data={"x": (2,)})
        >>> float(executor.forward({"x": [3, 4]})["y"]), executor.backward()["w"].tolist()
        (11.0, [3.0, 4.0])
    """
    binding = Binding(
        as_outputs(outputs).values(),
        data=data,
        labels=labels,
        params=params,
        initializers=initializers,
        default_initializer=default_initializer,
        fixed=fixed,
        freeze_statistics=freeze_statistics,
        trainable=trainable,
        device=Device.named(context, threads, precision),
        seed=seed,
    )
    return Executor(outputs, binding, input_grads)
