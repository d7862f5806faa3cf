"""How a language model reads text: its tokenizer, chat template and end tokens, and which tokens are answers."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Preprocessing
from fei.data.tokenizer import TokenizerFiles, describe_tokenizer, load_tokenizer
from fei.errors import BadArgument, FeiError, ModelFileError, suggest

IGNORE_LABEL = -1

Message = dict[str, Any]
Row = tuple[list[int], NDArray[np.bool_]]  # token ids, and whether each is one to learn

_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
_MARK = "80417392650918273645"  # stands in for a message's text. Trimming, escaping and upper case leave digits alone.
_LANGUAGE_FAMILIES = ("gpt2", "llama", "qwen2", "qwen3")


def is_language_model(source: Any) -> bool:
    """Whether a config.json's content, a net, a name, a folder or a tokenizer.json is that of a language model."""
    config = source if isinstance(source, Mapping) else getattr(source, "config", None) or TokenizerFiles(source).config
    is_causal = any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
    return is_causal or config.get("model_type") in _LANGUAGE_FAMILIES


def predicts_tokens(preprocessing: Mapping[str, Any] | None) -> bool:
    """Whether a `preprocessing` is that of a language model's data."""
    return "end_ids" in (preprocessing or {})


def describe_language_model(source: Any, max_length: int | None = None) -> Preprocessing:
    """`describe_tokenizer`'s result, with the chat template, its special tokens, and the ids that end a text."""
    files = TokenizerFiles(source)
    settings = files.json("special_tokens_map.json") | {
        k: v for k, v in files.json("tokenizer_config.json").items() if v
    }
    named = {
        key: x.get("content") if isinstance(x, dict) else x for key, x in settings.items() if key.endswith("_token")
    }
    template = settings.get("chat_template")
    if file := files.file("chat_template.jinja"):
        template = file.read_text("utf-8-sig", "replace")
    elif isinstance(template, list):
        template = {item.get("name"): item.get("template") for item in template if isinstance(item, dict)}
    if isinstance(template, dict) and "default" not in template:
        raise ModelFileError(f"{files.name} has the chat templates {list(template)!s:.200}, but none named default.")
    template = template if isinstance(template, dict) else {"default": template}
    if not all(isinstance(text, str | None) for text in template.values()):
        raise ModelFileError(f"the chat_template in the tokenizer_config.json of {files.name} is not text.")
    ends = [config.get("eos_token_id") for config in (files.config, files.json("generation_config.json"))]
    return describe_tokenizer(source, max_length) | {
        "inputs": ["input_ids", "attention_mask"],
        "chat_template": template["default"],
        "tool_template": template.get("tool_use"),
        "special_tokens": {key: text for key, text in named.items() if isinstance(text, str)},
        "end_ids": [x for ids in ends for x in (ids if isinstance(ids, list) else [ids]) if isinstance(x, int)],
        "ignore_label": IGNORE_LABEL,
    }


def check_messages(messages: Any) -> list[Message]:
    """The messages with their content as text, or `BadArgument`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise BadArgument(f'messages must be a list of {{"role": ..., "content": ...}}, not {messages!r:.60}.')
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or "role" not in message:
            raise BadArgument(f'message {number} must have a "role" and a "content", but it is {message!r:.60}.')
        if (role := message["role"]) not in _ROLES:
            raise BadArgument(f"message {number} has the role {role!r:.40}. {suggest(str(role), _ROLES[:4])}")
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) and (content is not None or not message.get("tool_calls")):
            raise BadArgument(f'the "content" of message {number} must be text, not {content!r:.60}.')
        checked.append({**message, "content": content or ""})
    return checked


class ChatFormat:
    """Turns prompts, texts and conversations into ids. It is made from `describe_language_model`'s result."""

    def __init__(self, preprocessing: Mapping[str, Any]) -> None:
        from tokenizers import processors

        self.preprocessing, self.tokenizer = preprocessing, load_tokenizer(preprocessing)
        self.has_template = preprocessing["chat_template"] is not None
        probe = self.tokenizer.encode("a")
        self._start: list[int] = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        self.tokenizer.post_processor = processors.Sequence([])  # it may trim the offsets
        self._templates: dict[str, Any] = {}

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The tokens at which generation stops: those that end a text, and the one that ends the assistant's turn."""
        ids = self._text_ends
        if self.has_template:
            added = self.tokenizer.get_added_tokens_decoder()
            closing = self._ids(self._probe(["user", "assistant"], prompt=False))
            ids = ids + [number for number in closing if number in added and added[number].content.strip()][:1]
        return list(dict.fromkeys(ids))

    def prompt_ids(self, prompt: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of a text to continue, or of messages followed by the header of the assistant's turn."""
        if isinstance(prompt, str):
            return self._start + self._ids(prompt)
        return self._ids(self._render(check_messages(prompt), prompt=True))

    def completion(self, prompt: str, completion: str) -> Row:
        """Two texts joined, with the end token. The tokens of the prompt do not count."""
        if not self._text_ends:
            raise ModelFileError("the model names no end token. Set eos_token in its tokenizer_config.json.")
        ids, counts = self._marked(text := prompt + completion, [(len(prompt), len(text))])
        return [*self._start, *ids, self._text_ends[0]], np.r_[np.zeros(len(self._start), bool), counts, True]

    def conversation(self, messages: list[Message], tools: Any = None, first: int = 0) -> Row:
        """A conversation, in which the assistant's turns count from message `first` on.

        Templates trim text and rewrite earlier turns, and an answer's text may occur twice. So a turn is found by
        rendering the whole conversation again with a mark in its place: what surrounds the mark surrounds the turn.
        """
        text, mark = self._render(messages, tools), _MARK
        while mark in text:
            mark += _MARK[::-1]
        marked = [message | {"content": f"{mark}{index}{mark}"} for index, message in enumerate(messages)]
        skeleton = self._render(marked, tools).split(mark)  # the template's own text, with a number for each message
        places = {number: 2 * order + 1 for order, number in enumerate(skeleton[1::2])}
        pieces, spans = _filled(skeleton, messages, text), []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index < first:
                continue
            place, span = places.get(str(index), 0), None
            if pieces:  # which saves rendering a long conversation once for each turn
                around = ["".join(pieces[:place]), "".join(pieces[place + 1 :])]
            else:
                around = self._render(
                    [*messages[:index], message | {"content": mark}, *messages[index + 1 :]], tools
                ).split(mark)
            if place and len(around) == 2:
                span = self._turn(text, around, skeleton[place - 1], skeleton[place + 1])
            if span is None:
                raise BadArgument(f"cannot tell where the model's chat template puts message {index + 1}.")
            spans.append(span)
        return self._marked(text, spans)

    def _turn(self, text: str, around: list[str], opening: str, closing: str) -> tuple[int, int] | None:
        """A turn's span. `opening` and `closing` are the template's own text between it and its neighbours."""
        before, after = around
        # What follows the header that generation starts from is the model's to write, such as an empty <think> block.
        if self._header and self._header in opening:
            before = before.removesuffix(opening.rpartition(self._header)[2])
        start = len(before if text.startswith(before) else before.rstrip())  # it may be trimmed with an empty answer
        found = self._end_pattern.search(after, 0, len(closing))
        rest = after[found.end() if found else 0 :]
        is_found = text.startswith(before[:start]) and text.endswith(rest) and start <= len(text) - len(rest)
        return (start, len(text) - len(rest)) if is_found else None

    def _marked(self, text: str, spans: list[tuple[int, int]]) -> Row:
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        counts = np.zeros(len(starts), bool)
        for start, end in spans:
            counts |= (ends > start) & (starts < end) & (start < end)
            for index in np.flatnonzero((starts < start) & (ends > start)):  # a header may swallow the spaces after it
                counts[index] = bool(text[start : ends[index]].strip() or text[starts[index] : start].isspace())
        return encoding.ids, counts

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def _render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        from fei.data.chat_template import ChatTemplate  # Jinja is slow to import

        if not self.has_template:
            raise BadArgument(
                "the model has no chat template, so it cannot read messages. Use its instruct version, or give "
                "plain text: a prompt, and for training its completion."
            )
        source = (tools and self.preprocessing["tool_template"]) or self.preprocessing["chat_template"]
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self.preprocessing["special_tokens"])
        return str(self._templates[source].render(messages, tools, prompt=prompt))

    def _probe(self, roles: list[str], prompt: bool) -> str:
        """What the template writes after the last of these turns, or nothing if it refuses them."""
        try:
            text = self._render([{"role": role, "content": _MARK} for role in roles], prompt=prompt)
        except FeiError:
            return ""
        return text.rpartition(_MARK)[2] if _MARK in text else ""

    @functools.cached_property
    def _header(self) -> str:
        return self._probe(["user"], prompt=True)

    @functools.cached_property
    def _text_ends(self) -> list[int]:
        named = self.tokenizer.token_to_id(self.preprocessing["special_tokens"].get("eos_token", ""))
        ids = [named, *self.preprocessing["end_ids"]]
        return [number for number in ids if number is not None and 0 <= number < self.tokenizer.get_vocab_size()]

    @functools.cached_property
    def _end_pattern(self) -> re.Pattern[str]:
        tokens = filter(None, map(self.tokenizer.id_to_token, self.end_ids))
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _filled(skeleton: list[str], messages: list[Message], text: str) -> list[str] | None:
    """The skeleton with each message's content in place of its number, if that is the text, trimmed or not."""
    for clean in (str, str.strip):
        contents = {str(index): clean(message["content"]) for index, message in enumerate(messages)}
        pieces = [contents.get(piece, "") if place % 2 else piece for place, piece in enumerate(skeleton)]
        if "".join(pieces) == text:
            return pieces
    return None
