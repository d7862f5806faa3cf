"""The `chats` source: conversations in JSON Lines, tokenized through a language model's chat template."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fei.data.chat_format import ChatFormat, Row, check_messages, describe_language_model, predicts_tokens
from fei.data.dataset import SOURCES
from fei.data.next_tokens import NextTokenDataset
from fei.data.sources.common import Like, preprocessing_of
from fei.data.tables import json_lines
from fei.data.tokenizer import with_max_length
from fei.errors import BadArgument, DataError

_TEXTS = ("content", "text", "prompt", "completion")  # where a number stands for its digits


@SOURCES.register("chats")
def chats(
    path: Path | str,
    *,
    tokenizer: Any = None,
    max_length: int | None = None,
    like: Like = None,
    encoding: str | None = None,
    batch_size: int = 4,
    shuffle: bool = False,
    seed: int = 0,
) -> NextTokenDataset:
    """A dataset of conversations, in which a language model learns the assistant's turns.

    docs/text-data.md has the details.

    Args:
        path: JSON Lines of `{"messages": [{"role", "content"}, ...]}` or `{"prompt", "completion"}`.
        tokenizer: A net from `load_pretrained` or `lora`, a Hugging Face name, a folder or a tokenizer.json.
        max_length: The most tokens in a row. A longer row loses its end. By default, the model's own limit.
        like: A dataset from `chats` or its `preprocessing`, whose tokenizer and `max_length` are used.
        encoding: As for `csv`.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "input_ids", "attention_mask" and "label", each int64 (N, the batch's longest row). "label" is
        the next token's id where that token is the assistant's or ends its turn, and -1 elsewhere.

    Example:
        >>> import pathlib, tokenizers
        >>> words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "a": 1, "b": 2}))
        >>> words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        >>> words.save("tokenizer.json")
        >>> _ = pathlib.Path("tokenizer_config.json").write_text('{"eos_token": "<end>"}')
        >>> _ = pathlib.Path("chats.jsonl").write_text('{"prompt": "a a", "completion": " b"}')
        >>> batch = next(fei.data.chats("chats.jsonl", tokenizer="tokenizer.json").batches())
        >>> batch["input_ids"].tolist(), batch["label"].tolist()
        ([[1, 1, 2, 0]], [[-1, 2, 0, -1]])
    """
    if not isinstance(path, str | Path):
        raise BadArgument(f"chats takes a file's path, not {type(path).__name__}.")
    saved = {key: value for key, value in preprocessing_of(like).items() if key != "transforms"}
    if like is not None and not predicts_tokens(saved):
        raise BadArgument(f"like takes a dataset from chats, or its preprocessing, not {like!r:.80}.")
    if tokenizer is None and not saved:
        raise BadArgument("chats needs tokenizer=: a pretrained language model, or its name or folder.")
    if not saved and "pooled" in getattr(tokenizer, "outputs", ()):
        raise BadArgument(
            "chats are for a language model, such as HuggingFaceTB/SmolLM2-135M-Instruct, not an encoder."
        )
    fitted = with_max_length(saved, max_length) if saved else describe_language_model(tokenizer, max_length)
    fitted, path = fitted | {"source": "chats"}, Path(path).expanduser()
    dataset = NextTokenDataset(path, _rows(path, encoding, ChatFormat(fitted)), fitted)
    return dataset.rebatch(batch_size, shuffle=shuffle, seed=seed)


def _rows(path: Path, encoding: str | None, chat_format: ChatFormat) -> Iterator[tuple[int, Row]]:
    for line, row in json_lines.read_objects(path, encoding):
        try:
            yield line, _tokenized(_decoded(row), chat_format)
        except BadArgument as error:
            raise DataError(f"{path}, line {line}: {error.message}") from None
        except RecursionError:
            raise DataError(f"{path}, line {line}: this is nested too deeply.") from None


def _tokenized(row: dict[str, Any], chat_format: ChatFormat) -> Row:
    prompt, completion, first = row.get("prompt"), row.get("completion"), 0
    if row.get("messages") is not None:
        messages = row["messages"]
    elif isinstance(prompt, list) and isinstance(completion, list):
        messages, first = prompt + completion, len(prompt)
    elif not isinstance(prompt, str) or not isinstance(completion, str):
        found = {key: "text" if isinstance(value, str) else json.dumps(value)[:20] for key, value in row.items()}
        raise BadArgument(f'a row needs "messages", or a "prompt" and a "completion" of text, not {found!s:.200}.')
    elif not chat_format.has_template:
        return chat_format.completion(prompt, completion)
    else:
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
    messages = check_messages(messages)
    if all(message["role"] != "assistant" for message in messages[first:]):
        raise BadArgument(
            "no message has the role assistant, so there is nothing to learn. Add one, or remove the row."
        )
    return chat_format.conversation(messages, row.get("tools"), first)


def _decoded(value: Any, key: str = "") -> Any:
    """A row with valid Unicode, and with numbers as numbers except in texts: a template may write a tool's call."""
    if isinstance(value, dict):
        return {json_lines.valid_text(name): _decoded(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if isinstance(value, json_lines.Number) and key not in _TEXTS:
        return json.loads(value) if len(value) < 4000 else str(value)  # Python refuses longer integers
    return json_lines.valid_text(value) if isinstance(value, str) else value
