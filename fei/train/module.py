"""A network with its loss, its values and its optimizer state."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike

from fei.backend.device import Device
from fei.errors import BadArgument, NoGradient, suggest
from fei.filesystem import PathLike
from fei.formats import checkpoint, onnx_writer
from fei.formats.from_onnx.node import OnnxNode
from fei.graph.core import Symbol
from fei.graph.graph import Outputs, as_outputs
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.init import InitializerLike
from fei.optim import Optimizer
from fei.runtime.binding import Binding
from fei.runtime.export_trace import Shapes
from fei.runtime.inputs import InputShapes
from fei.runtime.name_patterns import Patterns, select
from fei.train import checkpointing
from fei.train.batches import MakeBinding, by_name, epoch_batches, every_row, is_one_batch, joined, prepared
from fei.train.distributed.data_parallel import Team
from fei.train.export import graphs
from fei.train.fit_loop import CallbacksLike, Loop, train_on
from fei.train.run.history import History
from fei.train.step.metric_totals import MetricsLike
from fei.train.step.objective import Objective
from fei.train.step.optimizer_state import Updater
from fei.viz import notebook_svg


class Module:
    """Trains and runs a graph. It is ready for use once constructed.

    `outputs` are the predictions, and `loss` is what training makes smaller. The other arguments are those of
    `fei.bind`. `share` uses another module's parameters for the same variables or the same explicit names.
    With a list of contexts, each takes a share of every batch. `cuda_graphs` replays each step on a GPU as one launch.

    A batch is a dict by name, or a tuple in the order of `data` then `labels`.
    """

    def __init__(
        self,
        outputs: Outputs,
        loss: Symbol | None = None,
        *,
        data: InputShapes,
        labels: InputShapes = (),
        params: Mapping[str, ArrayLike] | None = None,
        initializers: Mapping[str, InitializerLike] | None = None,
        default_initializer: InitializerLike | None = None,
        fixed: Patterns = (),
        freeze_statistics: bool = True,
        share: "Module | None" = None,
        context: str | Sequence[str] = "cpu",
        seed: int = 0,
        threads: int | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        self.outputs, self.loss = as_outputs(outputs), loss
        if loss is not None and not isinstance(loss, Symbol):
            raise BadArgument(f"loss must be one symbol, not {loss!r:.80}.", location=user_line())
        if loss is not None and self.outputs.get("loss", loss) is not loss:
            raise BadArgument("an output cannot be named 'loss' unless it is the loss.", location=user_line())
        if share is not None and not isinstance(share, Module):
            raise BadArgument(f"share must be another Module, not {share!r:.80}.", location=user_line())
        devices = Device.from_contexts(context, threads, cuda_graphs)
        self.binding: Binding = Binding(
            [*self.outputs.values(), *([] if loss is None else [loss])],
            data=data,
            labels=labels,
            params=params,
            initializers=initializers,
            default_initializer=default_initializer,
            fixed=fixed,
            freeze_statistics=freeze_statistics,
            share=share.binding if share else None,
            device=devices[0],
            seed=seed,
        )
        binding = self.binding
        if params is None and share is None and not initializers and default_initializer is None:
            _warn_of_lost_weights(binding)
        if share is not None and binding.parameters and not binding.shared:
            warnings.warn(
                "share= shares nothing: the modules have no variable in common, and none that you named alike. "
                "Give the layers names, or build both graphs from the same symbols.",
                stacklevel=2,
            )
        label_symbols = {name: binding.graph.variables[name].outputs[0] for name in binding.inputs.labels}
        self.objective = None if loss is None else Objective(loss, self.outputs, label_symbols)
        self.updater = Updater(binding)
        self.steps: Team = Team(binding, self.outputs, self.objective, self.updater, devices)
        self.scores: dict[str, float] = {}  # of the latest step or epoch
        self.preprocessing: dict[str, Any] | None = None  # that of the training data, which checkpoints keep
        vars(self)["load"] = _refuse_load

    @property
    def contexts(self) -> list[str]:
        """The devices in use, such as ["cuda:0"]."""
        return [str(each) for each in self.steps.devices]

    @property
    def num_updates(self) -> int:
        """How many times the weights have been updated."""
        return self.updater.num_updates

    @property
    def last_lr(self) -> float | None:
        """The learning rate of the last update."""
        return self.updater.last_lr

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer of the last update. After `load` it is None if it held a function of the user's."""
        return self.updater.optimizer

    def fit(self, batch: Any, *, accumulate: bool = False) -> dict[str, Array]:
        """Forward and backward on one batch, with no update. Returns the outputs and "loss".

        With `accumulate`, the gradients are added to those stored since the last update.
        """
        adds = bool(accumulate) and self.steps.gradients_are == "summing"
        found = self.steps.train(prepared(self.binding.inputs, batch), None, adds)
        return {name: found[name] for name in self.outputs} | {"loss": found[self.objective]}

    def update(self, optimizer: Optimizer, *, skip: Patterns = ()) -> None:
        """Apply the stored gradients, except to the parameters in `skip`, whose slots stay as they are too."""
        binding = self.binding
        with binding.lock:
            self._require_gradients("update")
            skipped = select(skip, binding.parameters, binding.graph, "skip") & binding.trained.keys()
            self.steps.update(optimizer, frozenset(skipped))

    def fit_and_eval(self, batch: Any, optimizer: Optimizer, metrics: MetricsLike = ()) -> dict[str, float]:
        """`fit` and `update` as one compiled step. Returns the batch's scores before the update, "loss" among them."""
        scorer = self.steps.scorer(metrics)
        train_on(self, prepared(self.binding.inputs, batch), optimizer, scorer)
        self.scores = scorer.scores()
        return dict(self.scores)

    def forward_only(self, batch: Any) -> dict[str, Array]:
        """The outputs in inference mode. Labels are not needed."""
        arrays = self.binding.inputs.prepare(batch, self.steps.rows_to_predict.needed)
        found = self.steps.predict(arrays)
        return {name: found[name] for name in self.outputs}

    train_step, forward_backward, predict_batch = fit_and_eval, fit, forward_only

    def predict(self, data: Any, *, make_binding: MakeBinding | None = None) -> Any:
        """The outputs for every row of a dataset, a dict of arrays or one array: an array, or a dict for several."""
        if make_binding is None and is_one_batch(data):  # a small model takes less time than a dataset's checks
            found = self.forward_only(data)
        else:
            batches = epoch_batches(every_row(data, self.steps.rows_to_predict, make_binding), 0, "the data")
            found = joined([self.forward_only(by_name(self.binding.inputs, each, make_binding)) for each in batches])
        return found if len(found) > 1 else next(iter(found.values()))

    def score(
        self, dataset: Any, metrics: MetricsLike = (), *, make_binding: MakeBinding | None = None
    ) -> dict[str, float]:
        """The loss and the metrics over every row, in inference mode."""
        scorer = self.steps.scorer(metrics)
        batches = every_row(dataset, self.steps.rows_to_score, make_binding)
        for batch in epoch_batches(batches, 0, "the data to score"):
            arrays = prepared(self.binding.inputs, batch, make_binding)
            scorer.add(arrays, self.steps.score(arrays))
        return scorer.scores()

    def fit_dataset(
        self,
        train: Iterable[Any],
        val: Iterable[Any] | None = None,
        *,
        optimizer: Optimizer,
        epochs: int,
        metrics: MetricsLike = (),
        make_binding: MakeBinding | None = None,
        callbacks: CallbacksLike = (),
        progress: bool = True,
        run_dir: PathLike | None = None,
        resume: bool = False,
    ) -> History:
        """Train until `epochs` are done, scoring `val` after each. Returns one dict of scores for each epoch.

        A dataset is any re-iterable of batches. `make_binding(names, item)` turns other items into batches.
        `run_dir` gets metrics.jsonl and a checkpoint after each epoch. `resume` goes on from that checkpoint, if
        there is one. Ctrl-C and SIGTERM finish the step and save before they take effect.
        """
        loop = Loop(self, train, val, optimizer, metrics, make_binding)
        return loop.fit(epochs, callbacks, progress, run_dir, resume)

    def get_params(self) -> dict[str, Array]:
        """Copies of all parameters by name, fixed and auxiliary ones included."""
        with self.binding.lock:
            return {name: each.buffer.read() for name, each in self.binding.parameters.items()}

    def set_params(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Replace some parameters. If any name or shape is wrong, none changes."""
        parameters = self.binding.parameters
        for name in arrays:
            if name not in parameters:
                message = f"there is no parameter named {name!r}. {suggest(name, parameters)}"
                raise BadArgument(message, location=user_line())
        checked = {name: parameters[name].checked(values) for name, values in arrays.items()}
        with self.binding.lock:
            for name, values in checked.items():
                parameters[name].buffer.write(values)

    def get_gradients(self) -> dict[str, Array]:
        """Copies of the stored gradients, by name."""
        with self.binding.lock:
            self._require_gradients("get_gradients")
            return {name: each.gradient_buffer.read() for name, each in self.binding.trained.items()}

    def save(self, path: PathLike) -> None:
        """Write a checkpoint: one file with the graph, the values, the optimizer's state and the random state."""
        with self.binding.lock:
            checkpoint.write(path, checkpointing.capture(self))

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        context: str | Sequence[str] = "cpu",
        threads: int | None = None,
        cuda_graphs: bool = False,
    ) -> Self:
        """The module in a checkpoint, or in a run's folder."""
        contents = checkpointing.read(path)
        module = cls(**checkpointing.arguments(contents), context=context, threads=threads, cuda_graphs=cuda_graphs)
        checkpointing.restore(module, contents, {})
        return module

    def restore(self, path: PathLike) -> None:
        """Go back to the whole state in a checkpoint of the same model."""
        contents = checkpointing.read(path)
        checkpointing.restore(self, contents, checkpointing.matching_params(self, contents, path))

    def load_params(self, path: PathLike, *, ignore: Patterns = ()) -> None:
        """Take only the values from a checkpoint. Missing, extra and mismatched names are an error, unless ignored."""
        self.set_params(checkpointing.matching_params(self, checkpointing.read(path), path, ignore))

    def export_onnx(self, path: PathLike, *, data: Shapes | None = None, external_data: bool | None = None) -> None:
        """Write the predictions as standard ONNX, with no labels, loss or dropout.

        Every None in the inputs' shapes is dynamic, and so is axis 0 where the graph allows; `data` gives other shapes.
        With `external_data`, or over 1 GiB, the weights go to `<path>.data`.
        """
        with self.binding.lock:
            onnx_writer.write(path, graphs.predictions(self, data), external_data)

    def export_gradients(
        self, path: PathLike, wrt: Patterns | None = None, *, train: bool = False, data: Shapes | None = None
    ) -> None:
        """Write a graph of the outputs, "loss", and `grad/<name>` for the parameters or inputs in `wrt`.

        `wrt` defaults to all that is trained. Without a loss, each output's head is the input `head/<name>`.
        """
        with self.binding.lock:
            onnx_writer.write(path, graphs.with_gradients(self, wrt, train, data))

    def export_training_step(self, path: PathLike, optimizer: Optimizer, *, data: Shapes | None = None) -> None:
        """Write one whole update, so that any ONNX Runtime can go on training: feed each `next/<name>` to `<name>`."""
        with self.binding.lock:
            onnx_writer.write(path, graphs.training_step(self, optimizer, data))

    def _repr_svg_(self) -> str | None:
        return notebook_svg(self)

    def _require_gradients(self, method: str) -> None:
        if self.steps.gradients_are == "missing":
            raise NoGradient(f"{method} needs gradients. Call fit first.", location=user_line())


def _warn_of_lost_weights(binding: Binding) -> None:
    graph = binding.graph
    read = (graph.names[x.node] for node in graph.nodes if isinstance(node.op, OnnxNode) for x in node.inputs)
    if any(name in binding.parameters and not graph.variable(name).initializer for name in read):
        warnings.warn(
            "the ONNX model starts from new weights. Pass params=net.params for the file's own, or params={}.",
            stacklevel=3,
        )


def _refuse_load(*_: object, **__: object) -> None:
    """On an instance, `load` would make a new module, and leave the caller with the old weights."""
    raise BadArgument(
        "fei.Module.load(path) makes a new module. To fill this one, call its restore or load_params.",
        location=user_line(),
    )
