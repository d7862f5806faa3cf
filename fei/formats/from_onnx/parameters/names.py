"""Patterns that recognize parameters, statistics and buffers by their conventional names."""

import re


def _ending(words: str) -> re.Pattern[str]:
    """A pattern for names that end in one of `words`, with any numeric suffixes that exporters append."""
    return re.compile(rf"(^|[._/])({'|'.join(words.split())})([._:#]?\d+)*$", re.IGNORECASE)


PARAMETER = _ending("weights? bias(es)? gamma beta kernel w b embeddings? embed token logit_scale")
LEARNED_SCALAR = _ending(r"weight bias gamma beta logit_scale [wb]_\d")
STATISTIC = _ending(r"(?<!log_)(mean|std|stddev|var|variance)s? num_batches_tracked")
BUFFER = _ending(
    r"mask masked_bias attn\.bias attention\.bias inv_freq pe (cos|sin)_cached? anchors? anchor_grid strides "
    "relative_coords_table mel_filters"
)
# Names that exporters generate for arrays that they computed.
GENERATED = re.compile(r"^onnx::|_output_\d+$|^(val_|const_fold_opt__|_v_)?\d+$")
