"""Marks a command's processes a second way, to find one that leaves its session and clears its environment.

The limit on file locks is inherited, readable by all, and ignored by Linux, so it can carry a number.
"""

import functools
import os
import re
import shutil
import subprocess

_MARKER = re.compile(r"GPUBENCH_RUN_([0-9a-f]{9})[0-9a-f]*(?:_(\d+)_)?")


def _digits(marker: str) -> str:
    """Turns a marker into a number. A lock holder's number is a prefix of its commands', as its marker is."""
    parts = _MARKER.fullmatch(marker)
    assert parts, marker
    return f"1{int(parts[1], 16):011}" + (f"{int(parts[2]) % 10**6:06}" if parts[2] else "")


def _prefix(prlimit: str, marker: str) -> list[str]:
    return [prlimit, f"--locks={_digits(marker)}:"]


def is_tagged(limits: bytes, marker: str) -> bool:
    """Tests whether `limits`, the text of /proc/PID/limits, carries the marker."""
    return re.search(rb"^Max file locks +" + _digits(marker).encode(), limits, re.MULTILINE) is not None


@functools.cache
def _working_prlimit() -> str | None:
    marker = "GPUBENCH_RUN_fffffffff_0_"
    if not (prlimit := shutil.which("prlimit", path=os.defpath)):
        return None
    shown = subprocess.run([*_prefix(prlimit, marker), "/bin/cat", "/proc/self/limits"], capture_output=True)
    return prlimit if is_tagged(shown.stdout, marker) else None


def tagging(marker: str) -> list[str]:
    """Returns the words that tag a command: none where util-linux is absent, or a sandbox forbids the limit."""
    prlimit = _working_prlimit()
    return _prefix(prlimit, marker) if prlimit else []
