"""Finds the lines in which a command reports a wrong result, and the cases that they name."""

import re
from collections.abc import Collection
from typing import NamedTuple

from gpubench_ops.llama.logs.text import plain
from gpubench_ops.suites.command.output import quoted


class Wrong(NamedTuple):
    cases: dict[str, str]  # each one's reason
    everything: str | None = None  # the reason, if no line names a case: then no number can be trusted

    def reason(self, test: str) -> str | None:
        return self.cases.get(test, self.everything)


def _named_in(line: str, names: Collection[str]) -> list[str]:
    """Finds whole names. The longest wins, so `conv 3x3 grouped` does not name `conv 3x3`."""
    found = []
    for name in sorted((name for name in names if name in line), key=len, reverse=True):
        line, count = re.subn(rf"(?<!\w)(?<!\w[./-]){re.escape(name)}(?![./-]?\w)", "\0", line)
        found += [name] * bool(count)
    return found


def find_wrong(pattern: str | None, text: str, names: Collection[str]) -> Wrong:
    """Where some lines name their cases, the others are taken for a summary."""
    text, cases, unnamed = plain(text), dict[str, str](), None
    for match in re.finditer(pattern, text, re.MULTILINE) if pattern else ():
        end = text.find("\n", max(match.end() - 1, match.start()))
        line = text[text.rfind("\n", 0, match.start()) + 1 : end if end >= 0 else None]
        stated = (match.groupdict().get("test") or "").strip()
        reason = f"it printed {quoted(line)}"
        cases = dict.fromkeys([stated] if stated else _named_in(line, names), reason) | cases
        unnamed = unnamed or reason
    return Wrong(cases, None if cases else unnamed)
