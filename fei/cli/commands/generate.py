"""`fei generate`: streams a language model's answer."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from fei.cli.model_loading import find_checkpoint, is_pretrained, load_trained
from fei.cli.options import Best
from fei.errors import BadArgument
from fei.formats.from_pretrained import load_pretrained
from fei.generation.generate import generator_for
from fei.generation.sampling import Sampler
from fei.graph.validation import check_int
from fei.terminal_text import printable
from fei.train.module import Module

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # the last ones reorder text


def generate(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A run, a checkpoint, or a pretrained model.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message, or text to continue.")],
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The most tokens to write.")] = 128,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest token, 1 samples.")] = 0,
    top_p: Annotated[float, typer.Option(metavar="P", help="Sample from the likeliest tokens that sum to P.")] = 1,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed for sampling.")] = 0,
    weights: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Quantize a pretrained model's weights: int8 or int4.")
    ] = None,
    best: Best = False,
) -> None:
    """Write a language model's answer to a prompt."""
    max_tokens, sample = check_int(max_tokens, "--max-tokens", 0), Sampler(temperature, top_p, seed)
    generator = generator_for(_load(model, weights, best))
    # A model that was tuned on plain text continues it, even if its base has a chat template.
    is_chat = generator.format.has_template and generator.format.preprocessing.get("source") != "texts"
    for piece in generator.text([{"role": "user", "content": prompt}] if is_chat else prompt, max_tokens, sample):
        print(_harmless(piece), end="", flush=True)
    print()


def _load(model: Path, weights: str | None, best: bool) -> Module:
    is_bare_name = not model.exists() and model.name == str(model) and not model.suffix  # such as gpt2
    if not is_pretrained(model) and not is_bare_name:
        if weights:
            raise BadArgument(f"--weights is for a pretrained model. {model} keeps the weights that it trained with.")
        return load_trained(find_checkpoint(model, best))
    if best:
        raise BadArgument(f"--best picks from a run's folder, but {model} is a pretrained model.")
    options: dict[str, Any] = {"weights": weights} if weights else {}
    net = load_pretrained(model if model.is_dir() else model.as_posix(), **options)
    return Module(net.outputs, data=net.inputs, params=net.params, fixed=list(net.params))


def _harmless(text: str) -> str:
    """Escape the control characters. `printable` alone would also escape the tabs and joiners of ordinary text."""
    return _CONTROL.sub(lambda match: printable(match[0]), text)
