"""Inputs that fit, for each row of the operator table and for each ONNX and MXNet converter."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import fei
from fei import sym
from fei.formats.from_mxnet import node as mxnet
from fei.formats.from_onnx import dispatch
from tests.formats.from_mxnet.test_converters import CASES
from tests.formats.from_onnx.converters import test_layers as layers
from tests.formats.from_onnx.converters.test_layers import case, floats, ints
from tests.ops import test_table

X, IDS = (2, 4, 3, 6), np.array([[1, 0, 1], [0, 1, 1]])
FLAGS = IDS > 0
NIBBLES = np.arange(0, 240, 5, dtype="uint8").reshape(3, 16)  # three rows of 32 four-bit codes


class Subject(NamedTuple):
    """`build(arrays)` gives the outputs by name. `reference(arrays)` gives their values, or None if it has none."""

    arrays: dict
    build: Callable
    reference: Callable = lambda arrays: None
    train: bool = False


def filled(inputs):
    """A shape stands for random floats, and None for an input that is left out."""
    rng = np.random.default_rng(0)
    given = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    return {k: rng.uniform(0.1, 0.9, x).astype("float32") if isinstance(x, tuple) else x for k, x in given.items()}


def numbered(subjects):
    """A name seeds its subject's cases, so it must not change when another operator is added."""
    counters = defaultdict(itertools.count)
    return {f"{name} {next(counters[name])}": subject for name, subject in subjects}


def applied(function, names):
    def build(arrays):
        results = function(*(sym.variable(name, dtype=arrays[name].dtype) for name in names))
        return {f"y{i}": y for i, y in enumerate(test_table.as_list(results))}

    return build


def from_row(name):
    row, arrays = test_table.ROWS[name], test_table.case(name).arrays
    arrays = {key: x.astype("float32") if x.dtype.kind == "f" else x for key, x in arrays.items()}
    return Subject(arrays, applied(row.build, list(arrays)[: len(row.inputs)]), train=row.train)


def quantized(*shape):
    """Bytes, their scale and their zero point."""
    return np.resize(np.arange(7, dtype="uint8"), shape), np.array(0.5, "float32"), np.array(2, "uint8")


def tree(prefix):
    """One test of the third feature, with two leaves."""
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [2, 0, 0], "values": [0.5, 0.0, 0.0]}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 1], "weights": [0.3, 0.8]}
    return {f"nodes_{key}": x for key, x in nodes.items()} | {f"{prefix}_{key}": x for key, x in leaves.items()}


def classical(op_type, *others, **attributes):
    return case(f"ai.onnx.ml.{op_type}", 18, (4, 3), *others, outputs=1 + ("Classifier" in op_type), **attributes)


SIX = [0.1, -0.2, 0.3, 0.4, 0.5, -0.6]
ONNX_CASES = [
    *layers.CASES,
    *(case(name, 17, (2, 3), (2, 3)) for name in ("Add", "Sub", "Mul", "Div", "Pow", "CastLike")),
    *(case(name, 17, (2, 3), (2, 3)) for name in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")),
    *(case(name, 17, (2, 3), (2, 3), (3,)) for name in ("Max", "Min", "Mean", "Sum")),
    *(case(name, 17, FLAGS, FLAGS) for name in ("And", "Or", "Xor")),
    *(case(f"{name}Window", 17, np.array(5)) for name in ("Blackman", "Hamming", "Hann")),
    *(case(name, 26, X, np.array(2)) for name in ("CumSum", "CumProd", "Trilu")),
    *(case(name, 29, X, X) for name in ("GeGLU", "SwiGLU")),
    *(case(name, 29, X) for name in ("Swish", "Expm1", "Log1p")),
    case("Gelu", 20, X),
    case("DepthToSpace", 17, X, blocksize=2),
    *(case(name, 17, shape=[2, 3]) for name in ("RandomNormal", "RandomUniform")),
    *(case(name, 17, (2, 3)) for name in ("EyeLike", "Multinomial")),
    case("SpaceToDepth", 17, (2, 3, 4, 6), blocksize=2),
    case("Not", 17, FLAGS),
    case("Mod", 17, (2, 3), (2, 3), fmod=1),
    case("BatchNormalization", 15, X, *[(4,)] * 4),
    case("BitShift", 17, IDS.astype("uint8"), IDS.astype("uint8"), direction="LEFT"),
    case("Cast", 17, X, to=TensorProto.INT32),
    case("Clip", 17, X, (), ()),
    case("Compress", 17, (2, 3), FLAGS[0], axis=1),
    case("Concat", 17, (2, 3), (2, 4), axis=1),
    case("Constant", 17, value_floats=[1.0]),
    case("ConstantOfShape", 17, ints(2, 3)),
    case("DequantizeLinear", 19, IDS.astype("int8"), (3,), IDS[0].astype("int8")),
    case("QuantizeLinear", 19, (2, 3), (3,), IDS[0].astype("int8")),
    case("Dropout", 17, X, np.array(0.5, "float32"), np.array(False)),
    case("Einsum", 17, (2, 3, 4), (2, 4, 5), equation="bij,bjk->bik"),
    case("Expand", 17, (3, 1), ints(2, 3, 4)),
    case("Gather", 17, X, IDS, axis=1),
    case("GatherElements", 17, (2, 3), IDS),
    case("GatherND", 17, X, IDS, batch_dims=1),
    case("NegativeLogLikelihoodLoss", 17, (2, 4, 3), IDS, (4,)),
    case("NonZero", 17, IDS),
    case("OneHot", 17, IDS, np.array(4), (2,)),
    case("Pad", 18, (2, 3), ints(1, 2), (), ints(1)),
    case("Pad", 18, (3, 4), ints(1, 2, 0, 1), mode="reflect"),
    case("Range", 17, np.array(1), np.array(7), np.array(2)),
    case("ReduceSum", 17, X, ints(1, 3)),
    case("Reshape", 17, X, ints(0, 12, -1)),
    case("ReverseSequence", 17, (4, 3, 2), ints(4, 1, 2)),
    case("Scatter", 9, (2, 3), ints([1, 0, 1]), (1, 3)),
    case("ScatterElements", 17, (2, 3), IDS, (2, 3), reduction="add"),
    case("ScatterND", 17, X, IDS, (2, 6), reduction="add"),
    case("Slice", 17, X, ints(1, 5), ints(3, 0), ints(1, 3), ints(1, -2)),
    case("Split", 17, X, ints(1, 3), axis=1, outputs=2),
    case("Squeeze", 17, (2, 1, 3), ints(1)),
    case("TensorScatter", 24, X, (2, 4, 2, 6), ints(0, 1)),
    case("Tile", 17, (2, 3), ints(2, 2)),
    case("TopK", 17, X, ints(2), outputs=2),
    case("Transpose", 17, X, perm=[0, 3, 1, 2]),
    case("Unsqueeze", 17, X, ints(1, 5)),
    case("Where", 17, FLAGS, (2, 3), (2, 3)),
    case("com.microsoft.SimplifiedLayerNormalization", 17, X, (6,)),
    case("com.microsoft.MatMulNBits", 17, (2, 32), NIBBLES.reshape(3, 2, 8), (3, 2), K=32, N=3, bits=4, block_size=16),
    case("com.microsoft.GatherBlockQuantized", 17, NIBBLES, IDS, (3, 2), block_size=16),
    case("ConvInteger", 17, quantized(*X)[0], quantized(3, 4, 2, 2)[0], *quantized()[2:] * 2),
    case("MatMulInteger", 17, quantized(2, 3)[0], quantized(3, 4)[0], *quantized()[2:] * 2),
    case("QLinearConv", 17, *quantized(*X), *quantized(3, 4, 2, 2), *quantized()[1:], ints(1, 2, 3, dtype="int32")),
    case("QLinearMatMul", 17, *quantized(2, 3), *quantized(3, 4), *quantized()[1:]),
    classical("ArrayFeatureExtractor", ints(2, 0)),
    classical("Scaler", offset=SIX[:3], scale=SIX[3:]),
    classical("LinearClassifier", coefficients=SIX, intercepts=SIX[:2], classlabels_ints=[0, 1]),
    classical("LinearRegressor", coefficients=SIX, targets=2),
    classical("SVMClassifier", coefficients=SIX, rho=[0.1], kernel_params=SIX[:3], classlabels_ints=[0, 1]),
    classical("SVMRegressor", coefficients=SIX[:3], rho=[0.1], kernel_params=SIX[:3]),
    classical("TreeEnsembleClassifier", classlabels_int64s=[0, 1], **tree("class")),
    classical("TreeEnsembleRegressor", n_targets=2, **tree("target")),
]
SEQUENCE_NODES = [
    helper.make_node("SequenceConstruct", ["x0", "x1"], ["pair"]),
    helper.make_node("SequenceErase", ["pair", "x2"], ["one"]),
    helper.make_node("SplitToSequence", ["x0", "x3"], ["parts"]),
    helper.make_node("SequenceAt", ["parts", "x4"], ["part"]),
    helper.make_node("SequenceInsert", ["one", "part"], ["all"]),
    helper.make_node("ConcatFromSequence", ["all"], ["y0"], axis=0),
    helper.make_node("SequenceEmpty", [], ["none"]),
    helper.make_node("SequenceLength", ["none"], ["y1"]),
]


def is_comparable(op_type, *shapes):
    """Whether ONNX Runtime's answer is the one to give."""
    match op_type:
        case "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" | "GatherND":
            return shapes[0][:1] == shapes[1][:1]  # else it is undefined, and fei broadcasts a batch of 1
        case "Scaler":
            return len(shapes[0]) < 3  # likewise
        case "NonZero":
            return shapes[0] != ()  # the standard gives no rows for a scalar, and the runtime one
        case "MaxPool":
            return 1 not in shapes[0][2:]  # for a window of padding alone it gives the lowest float, and fei -inf
    return not op_type.startswith(("Random", "Bernoulli", "Multinomial"))


def from_nodes(nodes, opset, inputs, output_count):
    """An input that is given as an array is stored in the file, as settings are."""
    stored = [f"x{i}" for i, x in enumerate(inputs) if isinstance(x, np.ndarray)]

    def model(arrays):
        shapes = {name: x.shape for name, x in arrays.items() if name not in stored}
        constants = [layers.constant(name, arrays[name]) for name in stored]
        made = layers.model_of([*constants, *nodes], opset, shapes, [f"y{i}" for i in range(output_count)])
        made.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
        return made

    def reference(arrays):
        if not is_comparable(nodes[0].op_type, *(x.shape for x in arrays.values())):
            return None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        source, feed = model(arrays).SerializeToString(), {name: arrays[name] for name in arrays.keys() - stored}
        try:
            results = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feed)
        except Exception:  # the runtime's errors have no common base
            return None
        return {f"y{i}": y for i, y in enumerate(results)}

    return Subject(
        filled(inputs), lambda arrays: dict(fei.load_onnx(model(arrays), constants=stored).outputs), reference
    )


def from_onnx(given):
    domain, _, op_type = given.op_type.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(given.inputs)]
    node = helper.make_node(op_type, names, [f"y{i}" for i in range(given.outputs)], domain=domain, **given.attributes)
    inputs = [tuple(int(str(n).lstrip("?")) for n in x) if isinstance(x, tuple) else x for x in given.inputs]
    return from_nodes([node], given.opset, inputs, given.outputs)


def onnx_subjects():
    """A converter with no case is given one tensor."""
    listed = {given.op_type for given in ONNX_CASES} | {node.op_type for node in SEQUENCE_NODES}
    cases = ONNX_CASES + [case(name, 18, X) for name in sorted(dispatch.CONVERTERS.keys() - listed)]
    sequences = from_nodes(SEQUENCE_NODES, 17, [(2, 3), (4, 3), np.array(0), ints(1, 1), np.array(1)], 2)
    return numbered([*((given.op_type, from_onnx(given)) for given in cases), ("sequences", sequences)])


STEPS, COUNTS, LABELS = (4, 2, 6), floats(4, 2), floats(1, 0)
MXNET_CASES = [
    ("Convolution", [X, (6, 2, 3, 3), (6,)], {"kernel": (3, 3), "num_filter": 6, "num_group": 2, "pad": (1, 1)}),
    ("Deconvolution", [X, (4, 3, 2, 2), (3,)], {"kernel": (2, 2), "num_filter": 3, "no_bias": False}),
    ("UpSampling", [X, (4, 1, 4, 4)], {"scale": 2, "sample_type": "bilinear", "num_filter": 4}),
    ("FullyConnected", [X, (5, 72), (5,)], {"num_hidden": 5}),
    ("Embedding", [IDS, (4, 5)], {"input_dim": 4, "output_dim": 5}),
    ("BatchNorm", [X, *[(4,)] * 4], {"fix_gamma": False}),
    ("LayerNorm", [X, (6,), (6,)], {}),
    ("InstanceNorm", [X, (4,), (4,)], {}),
    ("GroupNorm", [X, (2,), (2,)], {"num_groups": 2}),
    ("SoftmaxOutput", [(2, 3), LABELS, (), ()], {}),
    ("_position_labels", [(2, 3, 4), IDS], {}),
    *((name, [(2, 3), LABELS], {}) for name in ("SVMOutput", "softmax_cross_entropy", "pick", "batch_take")),
    (
        "RNN",
        [STEPS, (264,), (2, 2, 3), (2, 2, 3), COUNTS],
        {"state_size": 3, "num_layers": 1, "mode": "lstm", "bidirectional": 1, "use_sequence_length": 1},
    ),
    *((name, [STEPS, COUNTS], {"use_sequence_length": 1}) for name in ("SequenceMask", "SequenceReverse")),
    *((name, [(2, 3, 4), (2, 4, 5)], {}) for name in ("batch_dot", "linalg_gemm2")),
    ("linalg_slogdet", [(2, 3, 3)], {}),
    ("dot", [(2, 3, 4), (4, 5)], {}),
    *((name, [X, X], {}) for name in ("add_n", "Concat", "stack")),
    ("slice_like", [X, (2, 3, 2, 2)], {}),
    ("broadcast_like", [(2, 1, 3, 1), X], {}),
    ("broadcast_axis", [(2, 1, 3)], {"axis": 1, "size": 4}),
    ("squeeze", [(2, 1, 3)], {"axis": 1}),
    ("clip", [X], {"a_min": 0.2, "a_max": 0.7}),
    ("_arange", [], {"start": 1, "stop": 4}),
]
MXNET_ATTRIBUTES = {"scalar": 2, "dtype": "int32", "act_type": "tanh", "nsize": 3, "shape": X, "value": 1, "axis": 1}
MXNET_ATTRIBUTES |= {
    "newshape": (8, 18),
    "num_outputs": 2,
    "begin": (0, 1),
    "end": (2, 3),
    "reps": (2, 1),
    "repeats": 2,
}
MXNET_ATTRIBUTES |= {"mode": "reflect", "pad_width": (0, 0, 0, 0, 1, 2, 2, 1)}


def mxnet_subjects():
    """A converter with no case is given equal tensors, and the attributes that it needs. Its aliases are left out."""
    cases = MXNET_CASES + [(name, [x.astype("float32") for x in inputs], attrs) for name, inputs, attrs, _ in CASES]
    covered = {mxnet.CONVERTERS[name] for name, *_ in cases}
    for name, converter in mxnet.CONVERTERS.items():
        if converter not in covered:
            covered.add(converter)
            needed = [p for p in inspect.signature(converter.function).parameters.values() if p.default is p.empty]
            attrs = {p.name: MXNET_ATTRIBUTES[p.name] for p in needed if p.kind is p.KEYWORD_ONLY}
            cases.append((name, [X for p in needed if p.kind is p.POSITIONAL_OR_KEYWORD], attrs))
    subjects = []
    for name, inputs, attrs in cases:
        op, arrays = mxnet.MXNetOp(name, tuple((key, str(value)) for key, value in attrs.items())), filled(inputs)
        subjects.append((name, Subject(arrays, applied(op.apply, list(arrays)))))
    return numbered(subjects)


def row_subjects():
    return {name: from_row(name) for name in test_table.ROWS}
