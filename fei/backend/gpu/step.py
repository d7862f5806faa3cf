"""Runs a program on a GPU. The state stays on the device: only the batch, a few scalars and the outputs are copied."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from fei.backend import cuda, lower_onnx
from fei.backend.buffers import Buffer, GpuBuffer, commit
from fei.backend.device import Device
from fei.backend.gpu.rewrites import rewrite
from fei.backend.ort import explained, open_session, runtime, session_options
from fei.backend.program import Lowered, Program
from fei.errors import BackendError
from fei.forking import ThreadOwner
from fei.graph.core import Symbol
from fei.graph.types import Array, TensorType, is_static, static_shape

_MAX_GRAPHS = 16
_UNCAPTURED = -1
# The host must read a value to run these, to branch or to size the result.
_UNCAPTURABLE = {"Loop", "Scan", "NonMaxSuppression", "NonZero", "Compress", "Unique"}


class GpuStep(ThreadOwner):
    """A compiled program on a GPU, with the interface of `CpuStep`. Host buffers get a staging buffer on the GPU."""

    def __init__(
        self, program: Program, state: Mapping[Symbol, Buffer], stores: Mapping[Hashable, Buffer], device: Device
    ) -> None:
        super().__init__()
        lowered, self._device = lower_onnx.lower(program, device.graphs, rewrite), device
        with self.busy:
            self._session = _open(lowered, device)
            self._binding = self._session.io_binding()
        self.reads = set(lowered.emitter.inputs.values())

        self._inputs: dict[str, GpuBuffer] = {}
        self._feeds: list[tuple[GpuBuffer, str]] = []
        self._uploads: list[tuple[GpuBuffer, Buffer]] = []
        for name, symbol in lowered.emitter.inputs.items():
            buffer = self._inputs[name] = self._on_gpu(state.get(symbol), symbol.type)
            if symbol not in state:
                self._feeds.append((buffer, symbol.node.op.name))  # type: ignore[attr-defined]
            elif buffer is not state[symbol]:
                self._uploads.append((buffer, state[symbol]))

        names = {key: name for key, name in lowered.outputs.items() if is_static(lowered.types[name].shape)}
        self._outputs = {name: self._on_gpu(stores.get(key), lowered.types[name]) for key, name in names.items()}
        self._returned = {key: self._outputs[name] for key, name in names.items() if key not in stores}
        stored = [(self._outputs[names[key]], buffer) for key, buffer in stores.items()]
        self._downloads = [(local, buffer) for local, buffer in stored if local is not buffer]
        # Their shapes depend on values, so the runtime allocates them. Results come in the order they are bound.
        self._unsized = {key: name for key, name in lowered.outputs.items() if key not in names}
        if self._unsized and device.graphs:
            raise BackendError("an output's shape depends on values, so cuda_graphs cannot be used.")
        self._guard = None
        if lowered.guard is not None:
            self._guard = self._outputs[lowered.guard] = self._on_gpu(None, lowered.types[lowered.guard])
        self._updates = {name: self._on_gpu(state[symbol], symbol.type) for symbol, name in lowered.updates.items()}
        assert all(self._updates[name] is state[symbol] for symbol, name in lowered.updates.items())
        self._row_updates = [(state[table], names) for table, names in lowered.row_updates.items()]
        self._outputs |= {name: self._on_gpu(None, lowered.types[name]) for _, x in self._row_updates for name in x}
        self._graph_ids: dict[tuple[int, ...], int] = {}

    def _on_gpu(self, buffer: Buffer | None, type: TensorType) -> GpuBuffer:
        """That buffer if it is on this GPU, and otherwise a new one."""
        assert self._device.gpu is not None
        if isinstance(buffer, GpuBuffer) and buffer.gpu == self._device.gpu:
            return buffer
        return GpuBuffer(static_shape(type.shape), type.dtype, None, self._device.gpu)

    def run(self, arrays: Mapping[str, Array]) -> tuple[dict[Any, Array], bool]:
        """Runs the step. Returns the outputs, and whether the updates were applied."""
        if self.is_inherited:
            raise BackendError("CUDA does not work in a forked child. Start it with multiprocessing's 'spawn' method.")
        for buffer, feed in self._feeds:
            buffer.write(arrays[feed])
        for buffer, source in self._uploads:
            buffer.write(source.view())
        with self.busy, explained("the runtime failed"):
            self._session.run_with_iobinding(self._binding, self._bind())
            self._binding.synchronize_outputs()
        passed = self._guard is None or bool(self._guard.view())
        if passed:
            changes = [partial(_assign, buffer, buffer.spare, buffer.value) for buffer in self._updates.values()]
            for table, names in self._row_updates:
                changes.append(partial(table.write_rows, *(self._outputs[name].view() for name in names)))
            commit(changes)
        for buffer, target in self._downloads:
            target.write(buffer.view())
        outputs = {key: buffer.read() for key, buffer in self._returned.items()}
        if self._unsized:
            outputs |= {
                key: x.numpy().copy() for key, x in zip(self._unsized, self._binding.get_outputs(), strict=False)
            }
        return outputs, passed

    def _bind(self) -> Any:
        """Binds all buffers and returns the run options.

        Each run must bind again, because double buffers swap, and an input of a CPU node is copied when it is bound.
        """
        inputs = {name: buffer.value for name, buffer in self._inputs.items()}
        outputs = {name: buffer.value for name, buffer in self._outputs.items()}
        outputs |= {name: buffer.spare for name, buffer in self._updates.items()}
        for name, value in inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name in self._unsized.values():
            self._binding.bind_output(name)
        for name, value in outputs.items():
            self._binding.bind_ortvalue_output(name, value)
        self._binding.synchronize_inputs()
        options = runtime().RunOptions()
        graph_id = self._graph_id([*inputs.values(), *outputs.values()]) if self._device.graphs else _UNCAPTURED
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        return options

    def _graph_id(self, values: list[Any]) -> int:
        """The CUDA graph for these buffers. A graph captures addresses, so each arrangement needs one: usually two."""
        addresses = tuple(value.data_ptr() for value in values)
        if len(self._graph_ids) < _MAX_GRAPHS:
            self._graph_ids.setdefault(addresses, len(self._graph_ids) + 1)
        return self._graph_ids.get(addresses, _UNCAPTURED)


def _assign(buffer: GpuBuffer, value: Any, spare: Any) -> None:
    buffer.value, buffer.spare = value, spare


def _open(lowered: Lowered, device: Device) -> Any:
    model, options = lowered.model().SerializeToString(), session_options(device.threads)
    provider_options = {
        "device_id": str(device.gpu),
        "use_tf32": str(int(device.precision == "tf32")),
        "cudnn_conv_algo_search": "HEURISTIC",  # timing every algorithm would make each new shape slow
    }
    if not device.graphs:
        return open_session(model, options, cuda.PROVIDER, provider_options)
    if found := _UNCAPTURABLE & {node.op_type for node in lowered.emitter.nodes}:
        raise BackendError(f"cuda_graphs cannot capture {min(found)}, which waits for the host, so turn it off.")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")  # a replay would skip the CPU's nodes
    try:
        return open_session(model, options, cuda.PROVIDER, provider_options | {"enable_cuda_graph": "1"})
    except BackendError as error:
        cause = _cpu_operators(model, provider_options) or error.message
        raise BackendError(f"cuda_graphs needs every operator on the GPU, so turn it off: {cause}") from None


def _cpu_operators(model: bytes, provider_options: Mapping[str, str]) -> str:
    """A sentence that names the operators which the runtime places on the CPU, or "" if there are none."""
    options = session_options(1)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = open_session(model, options, cuda.PROVIDER, provider_options)
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != cuda.PROVIDER]
    names = ", ".join(sorted({node.op_type for part in parts for node in part.get_nodes()}))
    return names and f"the CPU would run {names}."
