"""Hugging Face checkpoints as ordinary symbols and arrays.

`tensors` maps the safetensors files, `load` builds the family's graph from config.json and matches the two, and
`image_settings` reads how images are prepared. `save` writes a tuned model back in the same form.
"""

from fei.formats.from_pretrained.load import PretrainedNet, load_pretrained

__all__ = ["PretrainedNet", "load_pretrained"]
