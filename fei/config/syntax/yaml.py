"""YAML 1.2 to entries. Only the syntax tree is asked for, so no tag can create an object or run code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.docinfo import DocInfo
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from fei.config.syntax.entry import MAX_DEPTH, TOO_DEEP, Entry, Scalar, check_size, check_text, checked
from fei.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_CONVERTED = {"null", "bool", "int", "float"}
_TEXT = {"str", "timestamp", "merge", "value"}  # the last three belong to YAML 1.1, and are text in 1.2


class _ShallowScanner(Scanner):
    """Each open bracket slows the scanning of all that follows, so it stops at the limit."""

    def fetch_flow_collection_start(self, TokenClass: Any, to_push: str) -> None:
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass, to_push)


def read_yaml(text: str, locate: Callable[[int], str], folder: Path) -> Entry:
    """The value that some text spells. `locate` describes a line, counted from 0."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _ShallowScanner
    try:
        # These are the steps of `yaml.compose`, which would forget the line that it stopped at.
        yaml.doc_infos.append(DocInfo())
        yaml.get_constructor_parser(text)
        yaml.composer.warn_double_anchors = False  # YAML allows them
        root = yaml.composer.get_single_node()
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, locate) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise ConfigError(
            f"YAML does not allow the character {chr(error.character)!r}.", location=locate(line)
        ) from None
    except RecursionError:
        raise ConfigError(TOO_DEEP, location=locate(yaml.reader.line)) from None
    except (AssertionError, ValueError, OverflowError) as error:  # an unknown %YAML version, or an escape past Unicode
        line = 0 if isinstance(error, AssertionError) else yaml.reader.line
        raise ConfigError(f"this is not valid YAML: {error}.", location=locate(line)) from None
    if root is None:
        return Entry(None, locate(0), folder)
    return _Converter(yaml, locate, folder).entry(root, root.start_mark.line, depth=0)


def _syntax_error(error: MarkedYAMLError, text: str, locate: Callable[[int], str]) -> ConfigError:
    mark, context = error.problem_mark, error.context
    if context and error.context_mark and error.context_mark.line != mark.line:
        context += f" from line {error.context_mark.line + 1}"
    reason = ", ".join(filter(None, [context, error.problem]))
    hint = ""
    if text[mark.index : mark.index + 1] == "\t":
        hint = " Indent with spaces, not tabs."
    elif (position := text.find("\N{NO-BREAK SPACE}")) >= 0:  # as pasted from a web page
        line = text.count("\n", 0, position) + 1
        hint = f" Line {line} holds a no-break space, which YAML does not take for a space."
    return ConfigError(f"this is not valid YAML: {reason}.{hint}", location=locate(mark.line))


class _Converter:
    def __init__(self, yaml: YAML, locate: Callable[[int], str], folder: Path) -> None:
        self.yaml, self.locate, self.folder = yaml, locate, folder
        self.count = 0

    def entry(self, node: Node, line: int, depth: int) -> Entry:
        location, tag = self.locate(line), str(node.tag).removeprefix(_TAG)
        self.count += 1
        check_size(self.count, depth, location)
        if isinstance(node, MappingNode) and tag == "map":
            return Entry(self.mapping(node, depth), location, self.folder)
        if isinstance(node, SequenceNode) and tag == "seq":
            items = [self.entry(each, each.start_mark.line, depth + 1) for each in node.value]
            return Entry(items, location, self.folder)
        if isinstance(node, ScalarNode) and tag in _CONVERTED | _TEXT:
            return Entry(self.scalar(node, tag, location), location, self.folder)
        raise ConfigError(f"the tag {tag!r:.80} is not allowed: a config holds only plain values.", location=location)

    def mapping(self, node: MappingNode, depth: int) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line
            if not isinstance(key_node, ScalarNode):
                raise ConfigError("a key must be a name, not a list or a mapping.", location=self.locate(line))
            check_text(key, self.locate(line))
            if key in entries:
                message = f"the key {key!r:.80} is given twice, first on line {lines[key] + 1}."
                raise ConfigError(message, location=self.locate(line))
            entries[key], lines[key] = self.entry(value_node, line, depth + 1), line
        if "<<" in entries:  # YAML 1.1's way to take the keys of other mappings, which is still much used
            for other in entries.pop("<<").as_items():
                entries = other.as_table("what follows <<") | entries
        return entries

    def scalar(self, node: ScalarNode, tag: str, location: str) -> Scalar:
        try:
            value: Scalar = node.value if tag in _TEXT else self.yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            raise ConfigError(f"{node.value!r:.80} is not a valid {tag}.", location=location) from None
        return checked(value, location)
