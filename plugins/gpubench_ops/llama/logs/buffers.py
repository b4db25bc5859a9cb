"""The memory that llama.cpp says it allocated."""

import re
from dataclasses import dataclass

from gpubench_ops.llama.logs.text import decimal, plain_lines

_BUFFER = re.compile(r"(\w+): +(\S+) +(?:(model|KV|RS|compute|output) )?buffer size = +(\d+(?:[.,]\d+)?) MiB")
_KINDS = {None: "model", "KV": "kv", "RS": "recurrent"}


@dataclass(frozen=True)
class BufferLine:
    device: str
    kind: str
    mib: float


def is_host(device: str) -> bool:
    return device.startswith(("CPU", "BLAS", "AMX")) or device.endswith("_Host")


def buffer_lines(text: str) -> list[BufferLine]:
    """The buffers of the log's last load and last context, so a dry run before them does not count."""
    kept: list[BufferLine] = []
    for line in plain_lines(text):
        if "buffer size" not in line or not (match := _BUFFER.search(line)):
            continue
        if match[3] is None and not match[1].endswith("load_tensors"):
            continue
        new = BufferLine(match[2], _KINDS.get(match[3], match[3]), decimal(match[4]))
        kept = [*_still_allocated(kept, new), new]
    return kept


def _still_allocated(earlier: list[BufferLine], new: BufferLine) -> list[BufferLine]:
    """Returns the earlier buffers that a new one does not replace.

    A load prints its weights and then its context; the compute buffers can be reserved again.
    """
    if new.kind == "model":
        return earlier if all(old.kind == "model" for old in earlier) else []
    if new.kind == "compute":
        return [old for old in earlier if (old.kind, old.device) != (new.kind, new.device)]
    if any(old.kind == "compute" for old in earlier):
        return [old for old in earlier if old.kind == "model"]
    return earlier


def parse_buffers(text: str) -> dict[str, float]:
    """Returns the sizes that the log states, summed over GPUs (`kv_mib`), with the host's apart (`host_kv_mib`)."""
    lines = buffer_lines(text)
    weights = [line.mib for line in lines if line.kind == "model"]
    if weights and not any(weights):
        return {}  # the log ends after a dry run
    sizes: dict[str, float] = {}
    for line in lines:
        name = f"{'host_' if is_host(line.device) else ''}{line.kind}_mib"
        sizes[name] = round(sizes.get(name, 0.0) + line.mib, 2)
    return sizes
