"""Well-known networks, as plain functions from an input symbol to logits. Configs use them as layers."""

from fei.zoo.feedforward import lenet, mlp, vgg
from fei.zoo.language import gpt, lstm_language_model
from fei.zoo.mobilenet import mobilenet_v2
from fei.zoo.resnet import resnet, resnext
from fei.zoo.tabular import tabm
from fei.zoo.unet import unet

__all__ = ["gpt", "lenet", "lstm_language_model", "mlp", "mobilenet_v2", "resnet", "resnext", "tabm", "unet", "vgg"]
