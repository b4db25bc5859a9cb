"""Finds MIOpenDriver commands in logs, scripts and pasted text, and accounts for every one."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.host.files.text import open_text
from gpubench_ops.suites.conv.geometry import UnusableError
from gpubench_ops.suites.conv.miopen import PRECISIONS, parse_command
from gpubench_ops.suites.conv.records import ConvCollection, ConvSource, ConvUse

LOG_LIMIT_MIB = 16 * 1024
MAX_LINE_CHARS = 1 << 20

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_DRIVER = re.compile(r"MIOpenDriver(?:\.exe)?(?:[\"']?(?=\s)|$)", re.IGNORECASE)
# Lists of configurations, such as rocMLIR's, leave the program out.
_BARE = re.compile(
    r"""^[\s#"']*(?=(?:conv|bnorm|pool|activ|softmax|gemm|CBAInfer)(?:(?:b?fp|int)\d\w*)?\s+--?[A-Za-z_!@#^$%])"""
)
# Processes that share a log can start a message in the middle of another's line.
_MESSAGE = re.compile(r"(?=MIOpen(?:\(\w+\))?: )")
# A pipe, redirection or comment, a closing backtick, or the newline of a log kept as JSON.
_END = re.compile(r"\s[0-9]?[<>]|\s#|[|;&`]|\\[rn](?:\\n)?\"")
_QUOTING = str.maketrans("", "", "'\"\\")


@dataclass
class FoundConvolutions:
    uses: set[ConvUse] = field(default_factory=set)
    commands: int = 0  # usable ones, repeats included
    other_operators: int = 0  # such as batch norm
    left_out: list[str] = field(default_factory=list)

    def source(self, name: str, error: str | None = None) -> ConvSource:
        shapes = len({use.shape for use in self.uses})
        return ConvSource(
            name=name,
            shapes=shapes,
            error=error,
            left_out=tuple(self.left_out),
            commands=self.commands,
            other_operators=self.other_operators,
        )


def read_logs(paths: Sequence[Path]) -> ConvCollection:
    """Collects the convolutions in log files. Each file stands for one model, named after it."""
    uses: set[ConvUse] = set()
    sources = []
    for path in dict.fromkeys(paths):
        found = read_lines(_file_lines(path), path.stem, str(path))
        uses |= found.uses
        sources.append(found.source(str(path)))
        if not found.uses and not found.left_out:
            cause = "holds no MIOpenDriver convolution command; record one with MIOPEN_ENABLE_LOGGING_CMD=1"
            raise InputError.at(path, None, cause)
    if not uses:
        problems = [problem for source in sources for problem in source.left_out]
        raise InputError("\n".join([f"none of the {len(problems)} commands can be used", *problems[:20]]))
    return ConvCollection(method="log", sources=tuple(sources), uses=tuple(sorted(uses)))


def read_lines(lines: Iterable[str], model: str, place: str) -> FoundConvolutions:
    found = FoundConvolutions()
    for number, line in _joined(lines):
        for before, text in _commands(line):
            try:
                uses = _read_command(text, model, "[LogCmd" in before)
                if uses and before.lstrip().startswith("#"):
                    raise UnusableError("it is commented out")
            except UnusableError as error:
                found.left_out.append(f"{place}:{number}: {error}")
                continue
            found.uses.update(uses)
            found.commands += bool(uses)
            found.other_operators += not uses
    return found


def _commands(line: str) -> Iterator[tuple[str, str]]:
    """Yields each command in a line, with the text before it."""
    if "miopen" not in line.lower():
        return
    for message in _MESSAGE.split(line):
        before, *commands = _DRIVER.split(message)
        if not commands and "[LogCmd" in before and "Convolution]" in before:
            commands = [""]
        for command in commands:
            yield before, _END.split(command, maxsplit=1)[0]


@lru_cache(maxsize=4096)  # a training log repeats the same few hundred commands
def _read_command(text: str, model: str, logged: bool) -> tuple[ConvUse, ...]:
    """Returns a command's convolutions, which are none for any other operator."""
    words = text.translate(_QUOTING).split()
    if not words or (logged and len(words) == 1 and words[0] not in PRECISIONS):
        if logged:
            raise UnusableError("the line is cut off")
        return ()
    if words[0].startswith("CBAInfer"):
        raise UnusableError("fused operators (CBAInfer) are not read")
    if words[0].startswith("-"):
        raise UnusableError("the operator, such as conv, is missing")
    return tuple(parse_command(words, model, logged=logged)) if words[0].lower().startswith("conv") else ()


def _joined(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields numbered lines, and joins a command that a script continues with backslashes."""
    first, parts = 0, list[str]()
    for number, line in enumerate(lines, 1):
        line = _COLOUR.sub("", line).rstrip()
        if not parts:
            first, line = number, _BARE.sub(r"\g<0>MIOpenDriver ", line)
        parts.append(line.removesuffix("\\"))
        if not (line.endswith("\\") and _DRIVER.search(parts[0])):
            yield first, " ".join(parts)
            parts = []
    if parts:
        yield first, " ".join(parts)


def _file_lines(path: Path) -> Iterator[str]:
    with open_text(path, limit_mib=LOG_LIMIT_MIB) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARS:
                raise InputError.at(path, number, f"the line is over {MAX_LINE_CHARS:,} characters long")
            yield line
