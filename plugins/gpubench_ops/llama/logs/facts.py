"""What a llama.cpp log says about its build and the model's load."""

import re
from dataclasses import dataclass
from typing import Literal

from gpubench_ops.llama.logs.text import by_model, decimal, plain
from gpubench_ops.records import Scalar

GdnMode = Literal["chunked", "autoregressive", "both", "disabled", "unknown"]

_COMMIT = r"(?P<commit>[0-9a-f]{7,40}(?:-dirty)?|unknown)"
# A commit has at least seven characters and a build number at most six, so their order tells nothing.
_NUMBER = r"(?P<number>\d{1,6})"
_BUILD_LINES = tuple(
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"\b(?:build|version) *[:=] {_NUMBER} \({_COMMIT}?\)",
        rf"\bbuild: {_COMMIT}? \({_NUMBER}\)",
        rf"\bbuild(?:_info)? *[:=] b{_NUMBER}-{_COMMIT}?(?=\s|$)",
        rf"\bbuild {_NUMBER},? (?:commit |\(){_COMMIT}?\)",
    )
)
_GDN = re.compile(r"fused Gated Delta Net (?:\((chunked|autoregressive)\) )?(enabled|not supported)")


@dataclass(frozen=True)
class BuildLine:
    """A build's commit and number. Without git history it has no commit, or the number 0 or 1: do not order by it."""

    commit: str | None
    number: int


def parse_build(text: str) -> BuildLine | None:
    text = plain(text)
    matches = [match for pattern in _BUILD_LINES if (match := pattern.search(text))]
    if not matches:
        return None
    first = min(matches, key=lambda match: match.start())
    return BuildLine(None if first["commit"] == "unknown" else first["commit"], int(first["number"]))


def offloaded_layers(text: str) -> tuple[int, int] | None:
    """The main model's layers on the GPU, and in all. Some builds print this with no GPU too."""
    found = re.findall(r"offloaded (\d+)/(\d+) layers to GPU", by_model(text)[0])
    return (int(found[-1][0]), int(found[-1][1])) if found else None


def context_settings(text: str) -> dict[str, Scalar]:
    """Returns the flash attention and KV types that a verbose log reports for the main model."""
    text, found = by_model(text)[0], dict[str, Scalar]()
    # For a few architectures llama.cpp itself turns flash attention off.
    if (said := re.findall(r"\bflash_attn += (\w+)", text)) and "forcing off" not in text:
        found["flash_attn"] = {"enabled": 1, "1": 1, "disabled": 0, "0": 0}.get(said[-1], -1)
    if types := re.findall(r"\bK \((\w+)\): +[\d.,]+ MiB, V \((\w+)\)", text):
        found |= {"type_k": types[0][0], "type_v": types[0][1]}
    return found


def reserved_outputs(text: str) -> int | None:
    """Returns the tokens for which logits are reserved. Builds before 9460 do not say, and reserve a ubatch's."""
    found = re.search(r"\bn_outputs_max += (\d+)", text)
    return int(found[1]) if found else None


def load_time_s(text: str) -> float | None:
    """llama.cpp's own load time, which runs to the end of the first evaluation."""
    found = re.findall(r": +load time = +(\d+(?:[.,]\d+)?) ms", plain(text))
    return (decimal(found[-1]) / 1000 or None) if found else None


def gdn_mode(text: str) -> GdnMode:
    """Which fused Gated Delta Net paths are on. Newer builds do not say, which is `unknown`."""
    enabled: dict[str, bool] = {}
    for path, outcome in _GDN.findall(plain(text)):
        enabled |= dict.fromkeys([path] if path else ["chunked", "autoregressive"], outcome == "enabled")
    if enabled.get("chunked"):
        return "both" if enabled.get("autoregressive") else "chunked"
    if enabled.get("autoregressive"):
        return "autoregressive"
    return "disabled" if enabled else "unknown"
