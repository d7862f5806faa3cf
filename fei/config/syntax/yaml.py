"""YAML 1.2 reader. It only composes the node tree, so no tag can create an object or run code."""

import re
from collections.abc import Callable
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from fei.config.syntax.entry import MAX_DEPTH, TOO_DEEP, ConfigEntry, Scalar, check_scalar, check_size, check_text
from fei.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_CONVERTED = {"null", "bool", "int", "float"}
_TEXT = {"str", "timestamp", "merge", "value"}  # the last three belong to YAML 1.1, and are text in 1.2
_BAD_ESCAPE = re.compile(r"\\U(?!000|0010)[0-9a-fA-F]{8}")


def read_yaml(text: str, locate: Callable[[int], str], folder: Path) -> ConfigEntry:
    """Parse YAML. `locate` describes a line, counted from 0, and relative paths start from `folder`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH + 1  # ruamel counts the root
    yaml.composer.warn_double_anchors = False  # YAML allows them
    try:
        root = yaml.compose(text)
    except MaxDepthExceededError as error:
        raise ConfigError(TOO_DEEP, location=locate(error.problem_mark.line)) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, locate) from None
    except ReaderError as error:
        message = f"YAML does not allow the character {chr(error.character)!r}."
        raise ConfigError(message, location=locate(text.count("\n", 0, error.position))) from None
    except (AssertionError, ValueError, OverflowError) as error:  # an unknown %YAML version, or an escape past Unicode
        line = text.count("\n", 0, escape.start()) if (escape := _BAD_ESCAPE.search(text)) else 0
        raise ConfigError(f"this is not valid YAML: {error}.", location=locate(line)) from None
    if root is None:
        return ConfigEntry(None, locate(0), folder)
    yaml.version = yaml.doc_infos[-1].doc_version  # a %YAML directive also decides how numbers are read
    return _YamlConverter(yaml, locate, folder).entry(root, root.start_mark.line, depth=0)


def _syntax_error(error: MarkedYAMLError, text: str, locate: Callable[[int], str]) -> ConfigError:
    mark, context = error.problem_mark, error.context
    if context and error.context_mark and error.context_mark.line != mark.line:
        context += f" from line {error.context_mark.line + 1}"
    reason = ", ".join(filter(None, [context, error.problem]))
    hint = ""
    if text[mark.index : mark.index + 1] == "\t":
        hint = " Indent with spaces, not tabs."
    elif "escape" in reason:
        hint = " A backslash in double quotes is an escape. Write a Windows path in single quotes, or with /."
    elif (position := text.find("\N{NO-BREAK SPACE}")) >= 0:  # as pasted from a web page
        line = text.count("\n", 0, position) + 1
        hint = f" Line {line} holds a no-break space, which YAML does not take for a space."
    return ConfigError(f"this is not valid YAML: {reason}.{hint}", location=locate(mark.line))


class _YamlConverter:
    """Converts ruamel's nodes to entries, expanding aliases within the size limits."""

    def __init__(self, yaml: YAML, locate: Callable[[int], str], folder: Path) -> None:
        self.yaml, self.locate, self.folder = yaml, locate, folder
        self.count = 0

    def entry(self, node: Node, line: int, depth: int) -> ConfigEntry:
        location, tag = self.locate(line), str(node.tag).removeprefix(_TAG)
        self.count += 1
        check_size(self.count, depth, location)
        if isinstance(node, MappingNode) and tag == "map":
            return ConfigEntry(self.mapping(node, depth), location, self.folder)
        if isinstance(node, SequenceNode) and tag == "seq":
            items = [self.entry(item, item.start_mark.line, depth + 1) for item in node.value]
            return ConfigEntry(items, location, self.folder)
        if isinstance(node, ScalarNode) and tag in _CONVERTED | _TEXT:
            return ConfigEntry(self.scalar(node, tag, location), location, self.folder)
        raise ConfigError(f"the tag {tag!r:.80} is not allowed: a config holds only plain values.", location=location)

    def mapping(self, node: MappingNode, depth: int) -> dict[str, ConfigEntry]:
        entries: dict[str, ConfigEntry] = {}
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
        if "<<" in entries:  # YAML 1.1's merge key, which is still widely used
            for other in entries.pop("<<").as_items():
                entries = other.as_mapping("what follows <<") | entries
        return entries

    def scalar(self, node: ScalarNode, tag: str, location: str) -> Scalar:
        try:
            value: Scalar = node.value if tag in _TEXT else self.yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            raise ConfigError(f"{node.value!r:.80} is not a valid {tag}.", location=location) from None
        return check_scalar(value, location)
