"""Why a build failed, from its log."""

import re

from gpubench_ops.records import Status

# The most telling first. CMake also says "not found" of much that it does not need.
_CAUSES = (
    r"^CMake Error.*(?:\n+  .*)*",
    r"^.*(?:No space left on device|Killed signal|undefined reference to).*",
    r"^.*\b(?:error(?: #\S+|\[\w+\])?|nvcc fatal) *: .*",
    r"^.*(?:\*\*\*|: not found).*",
)


def classify_build(text: str, exit_code: int | None) -> tuple[Status, str | None]:
    if exit_code == 0:
        return Status.OK, None
    cause = next((found for pattern in _CAUSES if (found := re.search(pattern, text, re.MULTILINE))), None)
    return Status.BUILD_FAILED, " ".join(cause[0].split())[:400] if cause else f"exit code {exit_code}"
