"""Command lines for any llama.cpp build, chosen from its `--help` text."""

import re
from collections.abc import Mapping, Sequence

from gpubench_ops.errors import InputError
from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.llama.logs.text import plain_lines
from gpubench_ops.records import Scalar

COMPLETION_PROGRAMS = ("llama-completion", "llama-cli")

_ALL_LAYERS = "999"
DEFAULT_BATCH = 2048
_OPTION = re.compile(r" {0,4}((?:--?[a-z][\w-]*,? *)+)(?:[<\[]([^>\]]*))?")
_BENCH_FLAGS = {
    "n_batch": "--batch-size",
    "n_ubatch": "--ubatch-size",
    "type_k": "--cache-type-k",
    "type_v": "--cache-type-v",
    "threads": "--threads",
    "n_threads": "--threads",
    "n_cpu_moe": "--n-cpu-moe",
}
_FLASH_ATTENTION = {
    **dict.fromkeys(("1", "true", "on"), "on"),
    **dict.fromkeys(("0", "false", "off"), "off"),
    **dict.fromkeys(("-1", "auto"), "auto"),
}


class UnsupportedFlag(Exception):
    """This build cannot do what was asked."""


class _Help:
    """The options that a program lists, each with the choices in brackets after it."""

    def __init__(self, text: str) -> None:
        self._choices: dict[str, list[str]] = {}
        for line in plain_lines(text):
            if match := _OPTION.match(line):
                self._choices |= dict.fromkeys(re.findall(r"[\w-]+", match[1]), (match[2] or "").split("|"))

    def __contains__(self, flag: str) -> bool:
        return flag in self._choices

    def need(self, flag: str, *values: object) -> list[str]:
        if flag not in self:
            raise UnsupportedFlag(f"this build's --help does not list {flag}")
        return [flag, *map(str, values)]

    def if_listed(self, flag: str, *values: object) -> list[str]:
        return self.need(flag, *values) if flag in self else []

    def offers(self, flag: str, value: str) -> bool:
        return value in self._choices.get(flag, [])


def bench_arguments(
    help_text: str,
    *,
    model: str,
    tests: Sequence[str],
    repetitions: int,
    params: Mapping[str, Scalar],
    gpu: bool,
    device: str | None = None,
    verbose: bool = False,
    progress: bool = False,
    ubatches: Sequence[int] = (),
) -> list[str]:
    """Returns llama-bench's arguments for exactly these tests, which must share one depth.

    With `ubatches`, none of them above DEFAULT_BATCH, the tests run at each in place of the params' own.
    """
    options = _Help(help_text)
    if "," in model:
        raise UnsupportedFlag(f"llama-bench takes a comma in a path for a list of models: rename {model}")
    # Builds from before JSON Lines print an array, which the parser also reads.
    arguments = options.need("--model", model)
    arguments += options.need("--output", "jsonl" if options.offers("--output", "jsonl") else "json")
    arguments += options.need("--repetitions", repetitions)
    arguments += _bench_tests(options, tests)
    if ubatches:
        params = {name: value for name, value in params.items() if name != "n_ubatch"}
        arguments += options.need("--ubatch-size", ",".join(map(str, ubatches)))
    arguments += _bench_params(options, params)
    arguments += options.if_listed("--progress") if progress else []
    arguments += options.if_listed("--load-mode", "none") or options.need("--mmap", 0)
    arguments += _placement(options, gpu=gpu, device=device)
    if not gpu and "--device" not in options:
        # With no layers on it, a GPU still gets the large matrix products.
        arguments += options.need("--no-op-offload", 1)
    return arguments + (options.need("--verbose") if verbose else [])


def _bench_tests(options: _Help, tests: Sequence[str]) -> list[str]:
    sizes = list(dict.fromkeys(map(bench_test_sizes, tests)))
    depths = {depth for _, _, depth in sizes}
    if len(depths) != 1:
        raise InputError(f"one llama-bench process takes tests of one depth, not {list(tests)}")
    prompts = ",".join(str(n_prompt) for n_prompt, n_gen, _ in sizes if not n_gen)
    generations = ",".join(str(n_gen) for n_prompt, n_gen, _ in sizes if not n_prompt)
    arguments = options.need("--n-prompt", prompts or 0) + options.need("--n-gen", generations or 0)
    for n_prompt, n_gen, _ in sizes:
        if n_prompt and n_gen:
            arguments += options.need("-pg", f"{n_prompt},{n_gen}")
    return arguments + (options.need("--n-depth", *depths) if depths != {0} else [])


def _bench_params(options: _Help, params: Mapping[str, Scalar]) -> list[str]:
    wanted = dict(params)
    if int(wanted.get("n_ubatch", 0)) > int(wanted.get("n_batch", DEFAULT_BATCH)):
        wanted["n_batch"] = wanted["n_ubatch"]  # else llama.cpp quietly lowers the ubatch
    arguments: list[str] = []
    for name, value in wanted.items():
        if name == "flash_attn":
            arguments += options.need("--flash-attn", _bench_flash_attention(options, value))
        elif name in _BENCH_FLAGS:
            arguments += options.need(_BENCH_FLAGS[name], value)
        else:
            known = ", ".join(["flash_attn", *_BENCH_FLAGS])
            raise UnsupportedFlag(f"no llama-bench flag is known for {name}; these are: {known}")
    return arguments


def _bench_flash_attention(options: _Help, value: Scalar) -> str:
    word = _FLASH_ATTENTION.get(str(value).lower())
    if word and options.offers("--flash-attn", word):
        return word
    if word not in ("on", "off"):
        raise UnsupportedFlag(f"this build's --flash-attn does not take {value}")
    return "1" if word == "on" else "0"


def _placement(options: _Help, *, gpu: bool, device: str | None) -> list[str]:
    if not gpu:
        return options.if_listed("--n-gpu-layers", 0) + options.if_listed("--device", "none")
    return options.need("--n-gpu-layers", _ALL_LAYERS) + (options.need("--device", device) if device else [])


def completion_arguments(
    help_text: str,
    *,
    model: str,
    gpu: bool,
    device: str | None = None,
    context: int,
    n_ubatch: int | None = None,
    kv_type: str | None = None,
    prompt: str = "Hello",
) -> list[str]:
    """Arguments for one of COMPLETION_PROGRAMS to load a model, answer once and exit, logging its buffers."""
    options = _Help(help_text)
    arguments = options.need("--model", model) + options.need("--ctx-size", context)
    arguments += options.need("--prompt", prompt) + options.need("--n-predict", 1)
    arguments += options.need("--flash-attn", *(["on"] if options.offers("--flash-attn", "on") else []))
    arguments += options.if_listed("--load-mode", "none") or options.need("--no-mmap")
    arguments += _placement(options, gpu=gpu, device=device)
    if n_ubatch is not None:
        arguments += options.need("--batch-size", max(n_ubatch, DEFAULT_BATCH))
        arguments += options.need("--ubatch-size", n_ubatch)
    if kv_type is not None:
        arguments += options.need("--cache-type-k", kv_type) + options.need("--cache-type-v", kv_type)
    arguments += options.if_listed("--no-conversation") + options.if_listed("--single-turn")
    return arguments + options.if_listed("--fit", "off") + options.need("--verbose")
