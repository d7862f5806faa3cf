"""Tables of the role of each ONNX operator's inputs."""

from typing import Any

from fei.graph.core import Role, Slot
from fei.ops.nn.normalization import BETA, GAMMA, BatchNorm

_WEIGHT, _BIAS = Slot("weight", Role.WEIGHT), Slot("bias", Role.BIAS)
_INDICES, _TARGET = Slot("indices", Role.INDEX), Slot("target", Role.TARGET)


def _table(rows: dict[str, Any]) -> dict[str, Any]:
    return {op_type: row for op_types, row in rows.items() for op_type in op_types.split()}


SLOTS: dict[str, tuple[Slot | None, ...]] = _table(
    {
        "Conv ConvTranspose Gemm": (None, _WEIGHT, _BIAS),
        "MatMul": (None, _WEIGHT),
        "LSTM GRU RNN": (None, _WEIGHT, _WEIGHT, _BIAS),
        "PRelu": (None, Slot("slope", Role.BIAS, "[0.25]")),
        "BatchNormalization": BatchNorm.slots,
        "LayerNormalization InstanceNormalization GroupNormalization RMSNormalization": (None, GAMMA, BETA),
        "Gather": (_WEIGHT, _INDICES),
        "com.microsoft.MatMulNBits": (None, None, None, None, None, _BIAS),
        "GatherElements GatherND com.microsoft.GatherBlockQuantized": (None, _INDICES),
        "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss": (None, _TARGET),
    }
)

# Inputs that act as attributes, such as shapes and axes. A converter may need their values at trace time.
SETTINGS: dict[str, slice] = _table(
    {
        "ConstantOfShape Range BlackmanWindow HammingWindow HannWindow MelWeightMatrix": slice(None),
        "If": slice(1),
        "Loop": slice(2),
        "Reshape Expand Tile Slice Squeeze Unsqueeze Split Pad Resize Upsample TopK OneHot CumSum CumProd Trilu Clip "
        "Dropout DFT STFT Col2Im CenterCropPad AffineGrid SplitToSequence SequenceAt SequenceErase "
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum "
        "ReduceLogSumExp": slice(1, None),
        "SequenceInsert MaxUnpool NonMaxSuppression": slice(2, None),
    }
)

# Inputs that need not be known at trace time, but must not train.
UNTRAINED: dict[str, slice] = _table(
    {
        "QuantizeLinear DequantizeLinear RoiAlign RotaryEmbedding": slice(1, None),
        "com.microsoft.RotaryEmbedding": slice(1, None),
        "com.microsoft.GroupQueryAttention": slice(5, 10),
        "com.microsoft.MatMulNBits": slice(1, 5),
        "com.microsoft.GatherBlockQuantized": slice(2, None),
        "QLinearConv QLinearMatMul Shape Size Equal Less Greater LessOrEqual GreaterOrEqual": slice(None),
        "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss": slice(2, None),
    }
)
