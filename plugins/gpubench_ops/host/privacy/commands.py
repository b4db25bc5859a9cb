"""A user's command is stored by its program's name, since any argument may be a password."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import dropwhile

from gpubench_ops.host.privacy.keyed_hash import keyed_hash
from gpubench_ops.host.privacy.variables import shown_value
from gpubench_ops.records.hidden import HIDDEN, is_hidden

_ASSIGNMENT = r"""\w+=(?:'[^']*'|"[^"`$\\]*"|[^\s'"`(\\])*\s+"""
_PROGRAM = re.compile(rf"\s*(?:{_ASSIGNMENT}){{0,50}}+([\w./~+-]+)(?=[\s;]|$)")
_PLACEHOLDER = re.compile(r"\{(?:batch_size|inferences|report)\}")
# The options of podman, docker and toolbox that give a container its devices, folders and limits.
HARMLESS_OPTIONS = re.compile(
    r"-[muvw]|--(?:cap-add|cpus|cpuset-\w+|device|gpus|group-add|ipc|memory|net|network|pid|runtime|security-opt"
    r"|shm-size|ulimit|user|userns|volume|workdir)"
)


def _is_for_the_shell(words: Sequence[str]) -> bool:
    return tuple(words[:-1]) == ("sh", "-c")


def line_of(command: str | Sequence[str]) -> str:
    if isinstance(command, str):
        return command
    return command[2] if _is_for_the_shell(command) else shlex.join(command)


def _name(line: str) -> str:
    program = found[1] if (found := _PROGRAM.match(line)) else "sh"
    return program if program == line.strip() else f"{program} {HIDDEN}"


def by_name(command: str | Sequence[str]) -> str | list[str]:
    """Returns the program and `***`, in the command's own form. Placeholders stay, since a suite requires them."""
    if not command:
        return command if isinstance(command, str) else []
    line = line_of(command)
    if isinstance(command, str) or _is_for_the_shell(command):
        name = _name(line)
    else:
        name = _name(" ".join(dropwhile(lambda word: "=" in word, command)))
    words = [*name.split(), *dict.fromkeys(_PLACEHOLDER.findall(line))]
    return " ".join(words) if isinstance(command, str) else words


def name_and_hash(line: str) -> str:
    """Returns a command as a fingerprint has it."""
    name = _name(line)
    return line if name == line or is_hidden(line) else name.removesuffix(HIDDEN) + keyed_hash(line)


def shown_options(options: Sequence[str], listed: Sequence[str]) -> Iterator[str]:
    """Yields a container's options, with only the values that may be shown."""
    for before, word in zip(["", *options], options, strict=False):
        if flag := re.match(r"--[a-z][a-z-]*(?:=|$)|-[A-Za-z]", word):
            start, option, value = flag[0], flag[0].rstrip("="), word[flag.end() :]
        else:
            start, option, value = "", before, word
        name, _, setting = value.partition("=")
        if not value or HARMLESS_OPTIONS.fullmatch(option):
            yield word
        elif option in ("-e", "--env") and name.isidentifier():
            yield f"{start}{name}={shown_value(name, setting, listed)}" if setting else word
        else:
            yield start + HIDDEN
