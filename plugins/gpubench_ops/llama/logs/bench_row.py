"""One llama-bench result, spelled the same whichever format and version it came from."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpubench_ops.errors import InputError
from gpubench_ops.host.files.numbers import PLAIN_SIGNS
from gpubench_ops.llama.logs.text import decimal
from gpubench_ops.records import Scalar

_TEST = re.compile(
    r"(?:pp ?(\d{1,10})(?: ?\+ ?tg ?(\d{1,10}))?|tg ?(\d{1,10}))(?: ?@ ?d ?(\d{1,10}))?", re.IGNORECASE
)
# ik_llama.cpp's name for generation at a depth. Its JSON gives the depth as `n_prompt`.
_IK_DEPTH = re.compile(r"tg ?(\d{1,10}) ?@ ?pp ?(\d{1,10})", re.IGNORECASE)
# Before `backends`, a row had one flag for each.
_BACKEND_FLAGS = {
    "cuda": "CUDA",
    "opencl": "OpenCL",
    "vulkan": "Vulkan",
    "kompute": "Kompute",
    "metal": "Metal",
    "sycl": "SYCL",
    "rpc": "RPC",
    "blas": "BLAS",
}
_CPU_BACKENDS = {"cpu", "blas", "openblas", "rpc"}
_NOT_PARAMS = {
    *_BACKEND_FLAGS,
    *("gpu_blas", "backends", "build_commit", "build_number", "cpu_info", "gpu_info"),
    *("model_filename", "model_type", "model_size", "model_n_params"),
    *("test", "n_prompt", "n_gen", "n_depth", "test_time"),
    *("avg_ns", "stddev_ns", "avg_ts", "stddev_ts", "samples_ns", "samples_ts"),
}
_TEXT_PARAMS = {"cpu_mask", "devices", "lazy_mode", "load_mode", "tensor_buft_overrides", "tensor_split"}
_SWITCHES = {"true": 1, "false": 0, "on": 1, "off": 0, "enabled": 1, "disabled": 0, "auto": -1}


@dataclass(frozen=True)
class BenchRow:
    """One test's result, in tokens a second. `params` holds only what the row states; switches are 0 or 1."""

    test: str
    mean: float
    stddev: float | None = None
    samples: tuple[float, ...] = ()
    line: int = 0
    params: dict[str, Scalar] = field(default_factory=dict)
    model_file: str | None = None
    model_type: str | None = None
    backends: str | None = None
    gpu_info: str | None = None
    build_commit: str | None = None
    build_number: int | None = None
    test_time: datetime | None = None
    # Before `backends`, and so in forks such as ik_llama.cpp, `gpu_info` is empty on Vulkan.
    lists_every_gpu: bool = True
    model_size: str | None = None  # in bytes, or as a table rounds it
    table: int = 0  # the line of its Markdown table's header
    tool: str = "llama-bench"
    measured: dict[str, float] = field(default_factory=dict)  # further columns of results, by their headings

    @property
    def gpu_backends(self) -> list[str]:
        names = (name.strip() for name in (self.backends or "").split(","))
        return [name for name in names if name and name.lower() not in _CPU_BACKENDS]


def bench_test_name(n_prompt: int, n_gen: int, depth: int = 0) -> str:
    """llama-bench's own name for a test, such as `pp2048 @ d32768`."""
    if min(n_prompt, n_gen, depth) < 0 or n_prompt == n_gen == 0:
        raise InputError(f"no test has {n_prompt} prompt and {n_gen} generated tokens at depth {depth}")
    name = "+".join(f"{kind}{size}" for kind, size in (("pp", n_prompt), ("tg", n_gen)) if size)
    return f"{name} @ d{depth}" if depth else name


def bench_test_sizes(name: str) -> tuple[int, int, int]:
    """Prompt tokens, generated tokens and depth."""
    if match := _TEST.fullmatch(" ".join(name.split())):
        n_prompt, n_gen = int(match[1] or 0), int(match[2] or match[3] or 0)
        if n_prompt or n_gen:
            return n_prompt, n_gen, int(match[4] or 0)
    raise InputError(f"{name!r} is not a llama-bench test such as pp512, tg128 or 'pp2048 @ d32768'")


def row_from_fields(fields: Mapping[str, object], line: int) -> BenchRow | None:
    """A row from fields under llama-bench's JSON names, or None if they hold no whole result."""
    mean, test = _number(fields.get("avg_ts")), _test(fields)
    if not mean or test is None or fields.get("test_time") == "":  # the last is a spreadsheet's total
        return None
    listed = fields.get("samples_ts")
    samples = [_number(sample) for sample in listed] if isinstance(listed, list) else []
    build_number = _number(fields.get("build_number"))
    return BenchRow(
        test=test,
        mean=mean,
        stddev=_number(fields.get("stddev_ts")),
        samples=tuple(sample for sample in samples if sample) if all(samples) else (),
        line=line,
        params={
            name: _param(name, value)
            for name, value in fields.items()
            if name and name not in _NOT_PARAMS and isinstance(value, Scalar) and value != ""
        },
        model_file=_text(fields.get("model_filename")),
        model_type=_text(fields.get("model_type")),
        backends=_text(fields.get("backends")) or _flagged_backends(fields),
        gpu_info=_text(fields.get("gpu_info")),
        build_commit=_text(fields.get("build_commit")),
        build_number=None if build_number is None else int(build_number),
        test_time=parse_time(fields.get("test_time")),
        lists_every_gpu="cuda" not in fields,
        model_size=_text(fields.get("model_size")),
    )


def _test(fields: Mapping[str, object]) -> str | None:
    try:
        if after_a_prompt := _IK_DEPTH.fullmatch(str(fields.get("test")).strip()):
            return bench_test_name(0, int(after_a_prompt[1]), int(after_a_prompt[2]))
        if "n_prompt" not in fields:
            return bench_test_name(*bench_test_sizes(str(fields.get("test"))))
        sizes = (fields["n_prompt"], fields.get("n_gen"), fields.get("n_depth", 0))
        return bench_test_name(*(int(str(size).removesuffix(".0")) for size in sizes))
    except (InputError, ValueError):
        return None


def _number(value: object) -> float | None:
    """Reads a number, with or without grouped digits. Returns None if a lone comma could be either mark."""
    text = "".join(str(value).split())
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        return None
    if "," in text and "." in text:
        text = text.replace(min(",.", key=text.index), "")
    try:
        number = decimal(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None


def _text(value: object) -> str | None:
    return None if value is None else str(value).strip() or None


def _param(name: str, value: Scalar) -> Scalar:
    text = str(value).strip()
    if name in _TEXT_PARAMS:
        return text
    if text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    if re.fullmatch(r"-?\d{1,18}([.,]\d+)?", digits := text.translate(PLAIN_SIGNS)):
        number = decimal(digits)
        return int(number) if number.is_integer() else number
    return text


def _flagged_backends(fields: Mapping[str, object]) -> str | None:
    if "cuda" not in fields:
        return None
    used = [name for flag, name in _BACKEND_FLAGS.items() if _param(flag, str(fields.get(flag))) == 1]
    return ",".join(used) or "CPU"


def parse_time(value: object) -> datetime | None:
    try:
        moment = datetime.fromisoformat(str(value).strip())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (OverflowError, ValueError):
        return None
