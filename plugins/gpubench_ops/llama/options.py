"""The options that a program's `--help` lists, and how it wants a setting spelled."""

import re
from typing import NamedTuple

from gpubench_ops.llama.logs.text import plain_lines
from gpubench_ops.llama.settings import SETTINGS, SWITCH_WORDS, items_of
from gpubench_ops.records import Scalar

# Descriptions are indented further than options, and stand at least two spaces after them.
_OPTION = re.compile(
    r" {0,12}(--?[A-Za-z][\w-]*(?:(?:, *| +)--?[A-Za-z][\w-]*)*)(?: ([^\s(].*?))?(?:\s\s|\s?\(|$)"
)
_SWITCH_CHOICES = {1: ("on", "1"), 0: ("off", "0"), -1: ("auto",)}


class UnsupportedFlag(Exception):
    """This build cannot do what was asked."""


class _Option(NamedTuple):
    long: str  # the flag itself, or the long one that it stands for
    placeholder: str  # empty if it takes no value

    @property
    def choices(self) -> list[str]:
        return re.split("[|,]", self.placeholder.strip("<>[]{}"))


class Options:
    def __init__(self, help_text: str) -> None:
        self._options: dict[str, _Option] = {}
        for match in filter(None, map(_OPTION.match, plain_lines(help_text))):
            flags = re.findall(r"[\w-]+", match[1])
            for at, flag in enumerate(flags):
                long = next((later for later in flags[at:] if later.startswith("--")), flag)
                self._options[flag] = _Option(long, match[2] or "")

    def __contains__(self, flag: str) -> bool:
        return flag in self._options

    def need(self, flag: str, *values: object) -> list[str]:
        if flag not in self:
            raise UnsupportedFlag(f"this build's --help does not list {flag}")
        return [flag, *map(str, values)]

    def if_listed(self, flag: str, *values: object) -> list[str]:
        return self.need(flag, *values) if flag in self else []

    def offers(self, flag: str, value: str) -> bool:
        return flag in self and value in self._options[flag].choices

    def long_name(self, name: str) -> str:
        """Returns the name of the long flag for which a short one stands here. Any other name stays as it is."""
        option = None if name in SETTINGS else self._options.get(f"-{name.replace('_', '-')}")
        return option.long.lstrip("-").replace("-", "_") if option else name

    def _flag_of(self, name: str) -> str | None:
        typed = name.replace("_", "-")
        flags = SETTINGS[name].flags if name in SETTINGS else (f"--{typed}", f"-{typed}", f"--{name}")
        return next((flag for flag in flags if flag in self), None)

    def _opposite_of(self, name: str) -> str | None:
        stem = SETTINGS[name].flags[0][2:] if name in SETTINGS else self.long_name(name).replace("_", "-")
        flag = f"--{stem[3:]}" if stem.startswith("no-") else f"--no-{stem}"
        return flag if flag in self else None

    def knows(self, name: str) -> bool:
        return bool(self._flag_of(name) or self._opposite_of(name))

    def spell(self, name: str, value: Scalar) -> list[str]:
        """Returns the words that give this program a setting. Raises UnsupportedFlag."""
        flag, opposite, setting = self._flag_of(name), self._opposite_of(name), SETTINGS.get(name)
        truth = -1 if value == -1 else SWITCH_WORDS.get(str(value).lower())
        if flag is None and opposite and truth in (0, 1):
            return self._switch(opposite, None, 1 - truth)
        if flag is None:
            wanted = setting.flags[0] if setting else name.replace("_", "-")
            raise UnsupportedFlag(f"this build's --help does not list {wanted}")
        option = self._options[flag]
        if setting and setting.kind == "list":
            separator = next((mark for mark in ";/" if mark in option.placeholder), ",")
            return [flag, separator.join(items_of(name, value))]
        is_switch = not option.placeholder or "on" in option.choices or option.choices == ["0", "1"]
        if not (setting.kind == "switch" if setting else is_switch) or (truth is None and option.placeholder):
            return [flag, str(value)]
        if truth is None:
            raise UnsupportedFlag(
                f"this build's {flag} takes no value, so give it true or false, not {value}"
            )
        return self._switch(flag, opposite, truth)

    def _switch(self, flag: str, opposite: str | None, truth: int) -> list[str]:
        option = self._options[flag]
        if word := next((word for word in _SWITCH_CHOICES[truth] if word in option.choices), None):
            return [flag, word]
        if truth < 0:
            raise UnsupportedFlag(f"this build's {flag} does not take {truth} (auto)")
        if option.placeholder:
            return [flag, str(truth)]
        return [flag] if truth else [opposite] if opposite else []
