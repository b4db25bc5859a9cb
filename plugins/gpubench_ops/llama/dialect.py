"""Command lines for any llama.cpp build, chosen from its `--help` text."""

from collections.abc import Iterable, Mapping, Sequence

from gpubench_ops.errors import InputError
from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.llama.options import Options, UnsupportedFlag
from gpubench_ops.llama.settings import (
    OUR_DEFAULTS,
    SETTINGS,
    Settings,
    fits_itself,
    items_of,
    with_batch_for_ubatch,
)
from gpubench_ops.records import Scalar

COMPLETION_PROGRAMS = ("llama-completion", "llama-cli")

_ALL_LAYERS = 999
_AS_MMAP: Mapping[Scalar, int] = {"none": 0, "mmap": 1}  # the load modes that older builds have too


def run_settings(settings: Settings, *, gpu: bool, device: str | None) -> dict[str, Scalar]:
    """Returns these settings with gpubench's own for all that they leave open: the load mode and the devices."""
    whole = with_batch_for_ubatch(settings)
    whole.setdefault("load_mode", OUR_DEFAULTS["load_mode"])
    servers = items_of("rpc", whole["rpc"]) if "rpc" in whole else []
    if not fits_itself(whole):
        whole.setdefault("n_gpu_layers", _ALL_LAYERS if gpu or servers else 0)
    if device:
        whole.setdefault("devices", ",".join([*(f"RPC{n}" for n in range(len(servers))), device]))
    # A server's devices have names only once it is registered.
    return dict(sorted(whole.items(), key=lambda entry: entry[0] != "rpc"))


def _spelled(options: Options, settings: Settings, *, gpu: bool) -> list[str]:
    """Spells the settings, and keeps a run that is meant for the CPU off any GPU."""
    arguments: list[str] = []
    is_cpu_only = not gpu and "rpc" not in settings
    for name, value in settings.items():
        if name == "load_mode" and not options.knows(name) and value in _AS_MMAP:
            arguments += options.spell("use_mmap", _AS_MMAP[value])
        elif options.knows(name) or not (name == "n_gpu_layers" and is_cpu_only):
            arguments += options.spell(name, value)
    if is_cpu_only and "devices" not in settings:
        # With no layers on it, a GPU still gets the large matrix products.
        off_gpu = next((name for name in ("devices", "no_op_offload") if options.knows(name)), None)
        arguments += options.spell(off_gpu, "none" if off_gpu == "devices" else 1) if off_gpu else []
    return arguments


def can_stay_off_gpu(help_text: str) -> bool:
    """Tells whether a build that sees a GPU can be told not to use it at all."""
    return any(map(Options(help_text).knows, ("devices", "no_op_offload")))


def own_settings(help_text: str, other_helps: Iterable[str], flags: Settings) -> dict[str, Scalar]:
    """Returns those of a preset's flags that are for this program. Raises UnsupportedFlag if none knows one."""
    options, others = Options(help_text), [Options(text) for text in other_helps]
    own = {}
    for name, value in flags.items():
        # One program may list a short flag that another has only in its long form.
        names = [name, *(other.long_name(name) for other in others)]
        if known := next(filter(options.knows, names), name if name == "load_mode" else None):
            own[known] = value
        elif not any(other.knows(name) for other in others):
            flag = SETTINGS[name].flags[0] if name in SETTINGS else name.replace("_", "-")
            raise UnsupportedFlag(f"no program's --help lists {flag}")
    return own


def bench_arguments(
    help_text: str,
    *,
    model: str,
    tests: Sequence[str],
    repetitions: int,
    params: Settings,
    gpu: bool,
    device: str | None = None,
    verbose: bool = False,
    progress: bool = False,
    ubatches: Sequence[int] = (),
) -> list[str]:
    """Returns llama-bench's arguments for exactly these tests, which must share one depth.

    With `ubatches`, none of them above DEFAULT_BATCH, the tests run at each in place of the params' own.
    """
    options = Options(help_text)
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
    arguments += _spelled(options, run_settings(params, gpu=gpu, device=device), gpu=gpu)
    arguments += options.if_listed("--progress") if progress else []
    return arguments + (options.need("--verbose") if verbose else [])


def _bench_tests(options: Options, tests: Sequence[str]) -> list[str]:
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


def completion_arguments(
    help_text: str,
    *,
    model: str,
    gpu: bool,
    device: str | None = None,
    context: int,
    params: Settings | None = None,
    prompt: str = "Hello",
) -> list[str]:
    """Returns the arguments for one of COMPLETION_PROGRAMS to load a model, answer once and log its buffers."""
    options = Options(help_text)
    arguments = _loading(options, model, {"context": context, **(params or {})}, gpu=gpu, device=device)
    arguments += options.need("--prompt", prompt)
    arguments += options.if_listed("--n-predict", 1) or options.need("--predict", 1)
    arguments += options.if_listed("--no-conversation") + options.if_listed("--single-turn")
    return arguments + options.need("--verbose")


def _loading(options: Options, model: str, params: Settings, *, gpu: bool, device: str | None) -> list[str]:
    """Returns the arguments that load a model with just these settings, which all but llama-bench share."""
    settings = run_settings({"flash_attn": 1, **params}, gpu=gpu, device=device)
    arguments = options.need("--model", model) + _spelled(options, settings, gpu=gpu)
    if "fit" not in settings and options.knows("fit"):
        arguments += options.spell("fit", int(fits_itself(settings)))
    return arguments


def perplexity_arguments(
    help_text: str, *, model: str, gpu: bool, device: str | None, params: Settings, text: str, logits: str
) -> list[str]:
    """Returns llama-perplexity's arguments to record the logits of one context's worth of a text."""
    options = Options(help_text)
    # A batch above the context would hold several sequences.
    arguments = _loading(options, model, {**params, "n_batch": params["context"]}, gpu=gpu, device=device)
    arguments += options.need("--file", text) + options.need("--chunks", 1)
    arguments += options.need("--kl-divergence-base", logits)
    return arguments + options.if_listed("--no-warmup") + options.need("--verbose")


def serving_arguments(
    help_text: str, *, model: str, gpu: bool, device: str | None, params: Settings, listening: Sequence[str]
) -> list[str]:
    """Returns llama-server's arguments for a measurement. `listening` comes last, so that no preset overrides it."""
    options = Options(help_text)
    arguments = _loading(options, model, params, gpu=gpu, device=device)
    # The builds that have this switch log devices and buffers only from level 4. In older ones that logs each token.
    arguments += options.if_listed("--verbosity", 4) if "--no-log-prefix" in help_text else []
    # A variable or a config.ini that is meant for the user's own server may set these.
    for flag in ("--api-prefix", "--ssl-cert-file"):
        arguments += options.if_listed(flag, "")
    return [*arguments, *options.if_listed("--offline"), *listening]


def server_arguments(
    help_text: str, *, model: str, gpu: bool, device: str | None, params: Settings
) -> list[str]:
    """Returns llama-server's arguments for these settings, from the help of llama-completion, whose flags it shares."""
    options = Options(help_text)
    settings = run_settings(params, gpu=gpu, device=device)
    return options.need("--model", model) + _spelled(options, settings, gpu=gpu)
