"""The architectures that `fei.load_pretrained` reads. Their layers are named as in the published checkpoints."""

from fei.zoo.pretrained import bert, gpt2, llama, resnet, vit
from fei.zoo.pretrained.family import FAMILIES, register_family

__all__ = ["FAMILIES", "bert", "gpt2", "llama", "register_family", "resnet", "vit"]
