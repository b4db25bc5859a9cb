"""A YAML file as plain values, with the line of every key."""

import re
from pathlib import Path

import yaml

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import read_text

Location = tuple[str | int, ...]

_MOST_VALUES = 100_000  # anchors can make a small file expand without end
_QUOTE_PATTERNS = "put a value that starts with * or ! in quotes"


def _line(error: yaml.MarkedYAMLError) -> int | None:
    """An open bracket or quote is noticed only further down."""
    is_open = re.search("flow|quoted", error.context or "")
    mark = (error.context_mark if is_open else error.problem_mark) or error.context_mark
    return mark.line + 1 if mark else None


def _hint(error: yaml.MarkedYAMLError, text: str) -> str:
    if "'\\t'" in str(error.problem):
        return "; indent with spaces, not tabs"
    if re.search(r"[-:,\[] *[*!]", "".join(text.split("\n")[(_line(error) or 1) - 1 :][:1])):
        return f"; {_QUOTE_PATTERNS}"
    if "\N{NO-BREAK SPACE}" in text:
        line = text.partition("\N{NO-BREAK SPACE}")[0].count("\n") + 1
        return f"; line {line} has a no-break space, as text copied from a web page may"
    return ""


class Document:
    """Every scalar stays text until its key's type is known.

    YAML's own guesses would turn `ON` into true, `6.40` into 6.4 and `0000:01:00.0` into 60.0.
    """

    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self._lines: dict[Location, int] = {}
        self._count = 0
        self.text = text = read_text(path, limit_mib=1) if text is None else text
        try:
            root = yaml.compose(text, yaml.SafeLoader)
            self.values = self._value(root, ()) if root else {}
        except yaml.MarkedYAMLError as error:
            problem = re.sub(r"(alias|tag handle) '.*", r"\1", str(error.problem))  # it may be a password
            raise InputError.at(path, _line(error), f"not YAML: {problem}{_hint(error, text)}") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError.at(path, None, f"not YAML: {error}") from None

    def line(self, location: Location) -> int:
        """Of this key, or of the nearest one above it."""
        while location and location not in self._lines:
            location = location[:-1]
        return self._lines.get(location, 1)

    def error(self, location: Location, cause: str) -> InputError:
        key = ".".join(str(part) for part in location if part != "[key]")
        return InputError.at(self.path, self.line(location), f"{key}: {cause}" if key else cause)

    def _value(self, node: yaml.Node, location: Location) -> object:
        self._count += 1
        if self._count > _MOST_VALUES or len(location) > 50:
            raise InputError.at(
                self.path, node.start_mark.line + 1, f"more than {_MOST_VALUES} values, or a loop"
            )
        if node.tag.startswith("!"):  # YAML takes the pattern !name for a tag on an empty value
            raise InputError.at(self.path, node.start_mark.line + 1, _QUOTE_PATTERNS)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        if isinstance(node, yaml.SequenceNode):
            self._lines |= {
                (*location, index): item.start_mark.line + 1 for index, item in enumerate(node.value)
            }
            return [self._value(item, (*location, index)) for index, item in enumerate(node.value)]
        if node.tag.endswith(":null"):
            return None if node.value else {}  # `gdn:` alone means "with its defaults"
        return str(node.value)

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                for base in reversed(value.value if isinstance(value, yaml.SequenceNode) else [value]):
                    if not isinstance(base, yaml.MappingNode):
                        raise InputError.at(self.path, key.start_mark.line + 1, "`<<` takes a mapping")
                    merged |= self._value(base, location)  # type: ignore[call-overload]
                continue
            name = str(key.value)
            self._lines[(*location, name)] = key.start_mark.line + 1
            if name in own:
                raise self.error((*location, name), f"given twice; first on line {lines[name]}")
            lines[name] = key.start_mark.line + 1
            own[name] = self._value(value, (*location, name))
        return merged | own
