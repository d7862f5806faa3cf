"""`Module`: the public interface for training, evaluating, saving and exporting a graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike

from fei.backend.device import Device
from fei.errors import BadArgument, NoGradient, warn
from fei.filesystem import PathLike
from fei.formats import checkpoint, onnx_writer
from fei.formats.from_onnx.node import OnnxNode
from fei.graph.core import Symbol
from fei.graph.graph import Outputs, as_outputs
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.init import InitializerLike
from fei.keywords import suggests_keywords
from fei.optim import Optimizer
from fei.runtime.binding import Binding
from fei.runtime.export_trace import Shapes
from fei.runtime.inputs import InputShapes
from fei.runtime.name_patterns import Patterns, select
from fei.runtime.tied_weights import tie_weights
from fei.train import batches, checkpointing
from fei.train.batches import MakeBinding, epoch_batches, inference_batches, prepare_batch
from fei.train.export import files, graphs
from fei.train.export.past import predictions_with_past
from fei.train.feature_cache import CACHE_BYTES
from fei.train.fit_loop import CallbacksLike, FitLoop, train_on
from fei.train.run.history import History
from fei.train.state import ModuleState
from fei.train.step.metric_totals import MetricsLike
from fei.viz import notebook_svg

Contexts = str | Sequence[str]

if TYPE_CHECKING:
    from builtins import classmethod as _constructor  # type checkers special-case the built-in
else:

    class _constructor(classmethod):
        """A class method that raises when called on an instance, whose caller would keep the old weights."""

        def __get__(self, instance, owner=None):
            return super().__get__(None, owner) if instance is None else _reject_load_on_instance


@suggests_keywords
class Module(ModuleState):
    """A graph with its loss, parameters and optimizer state. It is ready for use once constructed.

    A batch is a dict of arrays by name, or a tuple in the order of `data` then `labels`.

    Args:
        outputs: The predictions: a symbol, a list of symbols, or a dict of them by name.
        loss: The symbol that training minimizes. A loss that is not a scalar is averaged.
        data: The data inputs, as a dict of name to shape, with None for a dimension that varies.
        labels: The label inputs, as names or as a dict like `data`.
        params: Initial values by parameter name.
        initializers: Initializers by name or glob.
        default_initializer: The initializer of weights that have no other.
        fixed: Names, layers or globs of the frozen parameters.
        freeze_statistics: Whether a batch norm whose parameters are all frozen also keeps its running statistics,
            and a frozen pretrained model runs without its dropout.
        share: A module whose parameters this one uses, for the same variables or the same explicit names.
        context: A device, such as "cpu" or "cuda:0", or a list of devices that each take a shard of every batch.
        seed: The seed for initialization and dropout.
        threads: The number of CPU threads.
        cuda_graphs: Whether to capture each step on a GPU and replay it as one launch.
        precision: "tf32" lets a GPU round the operands of matmuls and convolutions to 10 bits. A CPU ignores it.

    Example:
        >>> logits = sym.fully_connected(sym.variable("x"), 3, name="fc")
        >>> loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
        >>> module = fei.Module(logits, loss, data={"x": (None, 4)}, labels=["label"])
        >>> module.predict(np.ones((5, 4))).shape
        (5, 3)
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
        context: Contexts = "cpu",
        seed: int = 0,
        threads: int | None = None,
        cuda_graphs: bool = False,
        precision: str = "float32",
    ) -> None:
        outputs = as_outputs(outputs)
        if loss is not None and not isinstance(loss, Symbol):
            raise BadArgument(f"loss must be one symbol, not {loss!r:.80}.", location=user_line())
        if loss is not None and outputs.get("loss", loss) is not loss:
            raise BadArgument("an output cannot be named 'loss' unless it is the loss.", location=user_line())
        if share is not None and not isinstance(share, Module):
            raise BadArgument(f"share must be another Module, not {share!r:.80}.", location=user_line())
        devices = Device.from_contexts(context, threads, cuda_graphs, precision)
        symbols, fixed = tie_weights(outputs | ({} if loss is None else {"loss": loss}), data, labels, params, fixed)
        outputs, loss = {name: symbols[name] for name in outputs}, None if loss is None else symbols["loss"]
        binding = Binding(
            symbols.values(),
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
        if params is None and share is None and not initializers and default_initializer is None:
            _warn_if_onnx_weights_unused(binding)
        if share is not None and binding.parameters and not binding.shared:
            warn(
                "share= shares nothing: the modules have no variable in common, and none that you named alike. "
                "Give the layers names, or build both graphs from the same symbols."
            )
        super().__init__(binding, outputs, loss, devices)

    def train_step(self, batch: Any, optimizer: Optimizer, metrics: MetricsLike = ()) -> dict[str, float]:
        """Runs the forward pass, the backward pass and the update as one compiled step. Also named `fit_and_eval`.

        Args:
            batch: The data and the labels.
            optimizer: The update rule. Its state is kept in the module.
            metrics: Metrics, or their names, to compute on the batch.

        Returns:
            "loss" and each metric, as they were before the update.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> [module.train_step({"x": [1.0]}, fei.optim.SGD(0.25)) for _ in range(2)]
            [{'loss': 1.0}, {'loss': 0.25}]
        """
        inputs = self.binding.inputs
        arrays = inputs.prepare(batch, inputs.names)
        if metrics == () and self.objective and optimizer is not None:  # running totals would slow a small model
            outputs = self.step_runner.train(arrays, optimizer, accumulate=False, with_outputs=False)
            self.scores = {"loss": self.objective.result(self.objective.measure(outputs, 1))}
        else:
            train_on(self, arrays, optimizer, scorer := self.steps.scorer(metrics))
            self.scores = scorer.scores()
        return dict(self.scores)

    def forward_backward(self, batch: Any, *, accumulate: bool = False) -> dict[str, Array]:
        """Computes and stores the gradients of one batch, with no update. Also named `fit`.

        Args:
            batch: The data and the labels.
            accumulate: Whether to add the gradients to those stored since the last update.

        Returns:
            The outputs by name, and the scalar "loss".

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.forward_backward({"x": [1.0, 3.0]})
            {'y': array([1., 3.], dtype=float32), 'loss': array(5., dtype=float32)}
        """
        accumulate = bool(accumulate) and self.steps.gradient_state == "summing"
        outputs = self.step_runner.train(prepare_batch(self.binding.inputs, batch), None, accumulate, with_outputs=True)
        return {name: outputs[name] for name in self.outputs} | {"loss": outputs[self.objective]}

    def update(self, optimizer: Optimizer, *, skip: Patterns = ()) -> None:
        """Applies the stored gradients.

        Args:
            optimizer: The update rule.
            skip: Names, layers or globs of parameters to leave unchanged, along with their optimizer state.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> _ = module.forward_backward({"x": [1.0]})
            >>> module.update(fei.optim.SGD(0.25))
            >>> module.get_params()
            {'w': array([0.5], dtype=float32)}
        """
        binding = self.binding
        with binding.lock:
            self._require_gradients("update")
            skipped = select(skip, binding.parameters, binding.graph, "skip") & binding.trained.keys()
            self.steps.update(optimizer, frozenset(skipped))

    def predict_batch(self, batch: Any) -> dict[str, Array]:
        """Runs one batch in inference mode. Also named `forward_only`.

        Args:
            batch: The inputs that the outputs depend on. Labels are not needed.

        Returns:
            The outputs by name.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.predict_batch({"x": [1.0, 3.0]})
            {'y': array([1., 3.], dtype=float32)}
        """
        outputs = self.step_runner.predict(self.binding.inputs.prepare(batch, self.steps.predict_splitter.needed))
        return {name: outputs[name] for name in self.outputs}

    # Plain aliases. Forwarding methods would recurse in a subclass whose own `train_step` calls `fit_and_eval`.
    fit_and_eval, fit, forward_only = train_step, forward_backward, predict_batch

    def predict(self, data: Any, *, make_binding: MakeBinding | None = None) -> Any:
        """Computes the outputs for every sample, in inference mode.

        Each batch goes through `self.forward_only`, which is the name for a subclass to override.

        Args:
            data: A dataset, a dict or tuple of arrays, or one array, with the samples on axis 0.
            make_binding: A function `(names, item)` that turns an item of `data` into a batch.

        Returns:
            The output, concatenated along axis 0. With several outputs, a dict of them by name.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.predict(np.ones(1000)).shape
            (1000,)
        """
        if make_binding is None and batches.is_one_batch(data):  # a dataset's checks take longer than a small model
            outputs = self.forward_only(data)
        else:
            items = epoch_batches(inference_batches(data, self.steps.predict_splitter, make_binding), 0, "the data")
            named = (batches.by_name(self.binding.inputs, item, make_binding) for item in items)
            outputs = batches.concatenate_outputs([self.forward_only(batch) for batch in named])
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def score(
        self, dataset: Any, metrics: MetricsLike = (), *, make_binding: MakeBinding | None = None
    ) -> dict[str, float]:
        """Computes the loss and the metrics over every sample, in inference mode.

        Args:
            dataset: A dataset, or a dict or tuple of arrays, with data and labels.
            metrics: Metrics, or their names.
            make_binding: A function `(names, item)` that turns an item of `dataset` into a batch.

        Returns:
            "loss", if the module has one, and each metric.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.score({"x": [1.0, 3.0]})
            {'loss': 5.0}
        """
        scorer = self.steps.scorer(metrics)
        items = inference_batches(dataset, self.steps.score_splitter, make_binding)
        for batch in epoch_batches(items, 0, "the data to score"):
            arrays = prepare_batch(self.binding.inputs, batch, make_binding)
            scorer.add(arrays, self.step_runner.score(arrays, bool(scorer.metrics) or self.objective is None))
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
        accumulate: int = 1,
        cache_bytes: int = CACHE_BYTES,
    ) -> History:
        """Trains for a number of epochs. Ctrl-C and SIGTERM first finish the step and save.

        Args:
            train: The training data: any re-iterable of batches.
            val: The validation data, which is evaluated after each epoch.
            optimizer: The update rule.
            epochs: The total number of epochs, including those of a resumed run.
            metrics: Metrics, or their names.
            make_binding: A function `(names, item)` that turns an item of the data into a batch.
            callbacks: Callbacks and trackers, or their names.
            progress: Whether to print a progress bar and a line for each epoch.
            run_dir: A folder that gets metrics.jsonl and a checkpoint after each epoch.
            resume: Whether to continue from the checkpoint in `run_dir`, if there is one.
            accumulate: The number of batches for each update, which equals that of one batch of all their rows.
            cache_bytes: The memory for a frozen backbone's features, which are computed once for each row. 0 is off.

        Returns:
            The history: one dict of metric values for each epoch.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.fit_dataset([{"x": [1.0]}], optimizer=fei.optim.SGD(0.25), epochs=2, progress=False)
            [{'epoch': 1, 'train_loss': 1.0}, {'epoch': 2, 'train_loss': 0.25}]
        """
        loop = FitLoop(self, train, val, optimizer, metrics, make_binding, accumulate, cache_bytes)
        return loop.fit(epochs, callbacks, progress, run_dir, resume)

    def get_gradients(self) -> dict[str, Array]:
        """Returns copies of the stored gradients by name, each in its parameter's shape.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> _ = module.forward_backward({"x": [1.0]})
            >>> module.get_gradients()
            {'w': array([2.], dtype=float32)}
        """
        with self.binding.lock:
            self._require_gradients("get_gradients")
            return {name: param.gradient_buffer.read() for name, param in self.binding.trained.items()}

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint with the graph, the parameters, the optimizer state and the RNG state.

        Args:
            path: The file. An existing one is replaced atomically.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.save("model.fei")
            >>> list(fei.Module.load("model.fei").outputs)
            ['y']
        """
        with self.binding.lock:
            checkpoint.write(path, checkpointing.capture(self))

    @_constructor
    @suggests_keywords
    def load(
        cls,
        path: PathLike,
        *,
        context: Contexts = "cpu",
        threads: int | None = None,
        cuda_graphs: bool = False,
        precision: str = "float32",
        base: PathLike | None = None,
    ) -> Self:
        """Creates a module from a checkpoint. To fill an existing module, use `restore` or `load_params`.

        Args:
            path: A checkpoint, or a run's folder.
            context: The device or devices, as in the constructor.
            threads: The number of CPU threads.
            cuda_graphs: Whether to replay each step on a GPU as one launch.
            precision: "float32" or "tf32", as in the constructor.
            base: Where the base model is now, for a checkpoint that names one which has moved.

        Example:
            >>> fei.Module(sym.variable("x") * 2, data={"x": (None,)}).save("model.fei")
            >>> fei.Module.load("model.fei").predict([3.0])
            array([6.], dtype=float32)
        """
        contents = checkpointing.read(path)
        arguments = checkpointing.arguments(contents, base)
        module = cls(**arguments, context=context, threads=threads, cuda_graphs=cuda_graphs, precision=precision)
        checkpointing.restore(module, contents, {})
        return module

    def restore(self, path: PathLike) -> None:
        """Restores the parameters, the optimizer state and the RNG state from a checkpoint.

        Args:
            path: A checkpoint of the same model, or a run's folder.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.save("start.fei")
            >>> _ = module.train_step({"x": [1.0]}, fei.optim.SGD(0.25))
            >>> module.restore("start.fei")
            >>> module.num_updates, module.get_params()
            (0, {'w': array([1.], dtype=float32)})
        """
        contents = checkpointing.read(path)
        checkpointing.restore(self, contents, checkpointing.matching_params(self, contents, path))

    def load_params(self, path: PathLike, *, ignore: Patterns = ()) -> None:
        """Loads only the parameters from a checkpoint. Missing, extra and mismatched names are an error.

        Args:
            path: A checkpoint, or a run's folder.
            ignore: Names, layers or globs of parameters that are neither loaded nor checked.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> fei.Module(y, data={"x": (None,)}, params={"w": [3.0]}).save("other.fei")
            >>> module.load_params("other.fei")
            >>> module.get_params()
            {'w': array([3.], dtype=float32)}
        """
        self.set_params(checkpointing.matching_params(self, checkpointing.read(path), path, ignore))

    def export_onnx(
        self,
        path: PathLike,
        *,
        data: Shapes | None = None,
        external_data: bool | None = None,
        raw: bool = False,
        past: bool = False,
    ) -> None:
        """Writes the predictions as standard ONNX, with no labels, loss or dropout.

        Args:
            path: The file.
            data: Input shapes by name. By default every None is dynamic, and so is axis 0 where the graph allows.
            external_data: Whether the weights go to `<path>.data`. By default they do above 1 GiB.
            raw: Whether the file also prepares images or a table's columns as `preprocessing` says, and gives `label`
                and `probabilities`, or `prediction`. For texts, tokenizer.json is written beside it.
            past: For a language model, whether the file takes `position_ids` and `past_key_values.*`, and also gives
                `present.*`, for generation. tokenizer.json is written beside it.

        Example:
            >>> import onnx
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.export_onnx("model.onnx")
            >>> [output.name for output in onnx.load("model.onnx").graph.output]
            ['y']
        """
        if past and (raw or data):
            raise BadArgument("past cannot be combined with raw or data.", location=user_line())
        with self.binding.lock:
            graph = predictions_with_past(self) if past else graphs.predictions(self, data)
            files.write_model(path, onnx_writer.build(graph), self, raw, external_data, past)

    def export_gradients(
        self, path: PathLike, wrt: Patterns | None = None, *, train: bool = False, data: Shapes | None = None
    ) -> None:
        """Writes an ONNX graph of the outputs, "loss", and `grad/<name>` for each of `wrt`.

        Without a loss, the cotangent of each output is the input `head/<name>`.

        Args:
            path: The file.
            wrt: Names, layers or globs of parameters or inputs. By default, all trained parameters.
            train: Whether dropout and batch norm run in training mode.
            data: Input shapes by name, as in `export_onnx`.

        Example:
            >>> import onnx
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.export_gradients("gradients.onnx", wrt=["x"])
            >>> [output.name for output in onnx.load("gradients.onnx").graph.output]
            ['y', 'loss', 'grad/x']
        """
        with self.binding.lock:
            onnx_writer.write(path, graphs.with_gradients(self, wrt, train, data))

    def export_training_step(self, path: PathLike, optimizer: Optimizer, *, data: Shapes | None = None) -> None:
        """Writes one training step as ONNX, so that ONNX Runtime alone can continue training.

        Feed each output `next/<name>` to the input `<name>` of the next run.

        Args:
            path: The file.
            optimizer: The update rule.
            data: Input shapes by name, as in `export_onnx`.

        Example:
            >>> import onnx
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.export_training_step("step.onnx", fei.optim.SGD(0.1))
            >>> [output.name for output in onnx.load("step.onnx").graph.output]
            ['y', 'loss', 'next/w', 'next/count']
        """
        with self.binding.lock:
            onnx_writer.write(path, graphs.training_step(self, optimizer, data))

    def _repr_svg_(self) -> str | None:
        return notebook_svg(self)

    def _require_gradients(self, method: str) -> None:
        if self.steps.gradient_state == "missing":
            raise NoGradient(f"{method} needs gradients. Call fit first.", location=user_line())


def _warn_if_onnx_weights_unused(binding: Binding) -> None:
    graph = binding.graph
    operands = (graph.names[x.node] for node in graph.nodes if isinstance(node.op, OnnxNode) for x in node.inputs)
    if any(name in binding.parameters and not graph.variable(name).initializer for name in operands):
        message = "the ONNX model starts from new weights. Pass params=net.params for the file's own, or params={}."
        warn(message)


def _reject_load_on_instance(*_: object, **__: object) -> None:
    message = "fei.Module.load(path) makes a new module. To fill this one, call its restore or load_params."
    raise BadArgument(message, location=user_line())
