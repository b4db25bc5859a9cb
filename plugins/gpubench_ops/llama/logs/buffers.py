"""The memory that llama.cpp says it allocated."""

import re
from dataclasses import dataclass

from gpubench_ops.llama.logs.text import by_model, decimal, plain_lines

_BUFFER = re.compile(r"(\w+): +(\S+) +(?:(model|KV|RS|compute|output) )?buffer size = +(\d+(?:[.,]\d+)?) MiB")
_KINDS = {None: "model", "KV": "kv", "RS": "recurrent"}
META = "Meta("  # under `--split-mode tensor`, one device of this name stands for all the GPUs
_META_HEADING = re.compile(r"creating a Meta device .*?(\d+) devices")


@dataclass(frozen=True)
class BufferLine:
    device: str
    kind: str
    mib: float


def is_host(device: str) -> bool:
    return device.startswith(("CPU", "BLAS", "AMX")) or device.endswith("_Host")


def buffer_lines(text: str) -> list[BufferLine]:
    """The buffers of one model's last load and last context, so a dry run before them does not count."""
    kept: list[BufferLine] = []
    gpus = int(["1", *_META_HEADING.findall(text)][-1])
    for line in plain_lines(text):
        if "buffer size" not in line or not (match := _BUFFER.search(line)):
            continue
        if match[3] is None and not match[1].endswith("load_tensors"):
            continue
        if match[1].endswith("compute_meta"):  # a projector's, which would replace the model's
            continue
        # Of a buffer that is split, only the largest share is printed.
        mib = decimal(match[4]) * (gpus if match[2].startswith(META) else 1)
        new = BufferLine(match[2], _KINDS.get(match[3], match[3]), mib)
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
    """Returns the sizes that the log states, summed over GPUs (`kv_mib`), with the host's apart (`host_kv_mib`).

    A draft's are added to the main model's.
    """
    lines = [line for part in by_model(text) for line in buffer_lines(part)]
    weights = [line.mib for line in lines if line.kind == "model"]
    if weights and not any(weights):
        return {}  # the log ends after a dry run
    sizes: dict[str, float] = {}
    for line in lines:
        name = f"{'host_' if is_host(line.device) else ''}{line.kind}_mib"
        sizes[name] = round(sizes.get(name, 0.0) + line.mib, 2)
    return sizes
