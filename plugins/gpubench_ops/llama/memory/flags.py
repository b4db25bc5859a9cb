"""How llama.cpp's settings change a run's shape."""

from dataclasses import replace

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory_sizes import SERVER_SLOTS, Draft, Offload, Projector, RunShape
from gpubench_ops.llama.settings import SWITCH_WORDS, Settings, items_of, naming_settings
from gpubench_ops.records import Scalar

_TAKE_NO_MEMORY = frozenset(
    """
    n_batch n_threads cpu_mask cpu_strict poll main_gpu prio tb threads_batch jinja metrics
    temp top_k top_p min_p repeat_penalty presence_penalty seed
    chat_template chat_template_file chat_template_kwargs reasoning reasoning_format reasoning_budget
    no_webui cache_reuse image_min_tokens spec_draft_n_min spec_draft_p_min draft_p_min
    """.split()  # noqa: SIM905
)
_MOST_NGRAM_TOKENS = 64


class _Flags:
    """Settings, less those that have been taken."""

    def __init__(self, flags: Settings) -> None:
        self.left = {name: v for name, v in naming_settings(flags).items() if name not in _TAKE_NO_MEMORY}

    def take(self, spellings: str, otherwise: Scalar) -> Scalar:
        return [otherwise, *(self.left.pop(name) for name in spellings.split() if name in self.left)][-1]

    def whole(self, spellings: str, otherwise: int) -> int:
        if not isinstance(value := self.take(spellings, otherwise), int):
            raise InputError(f"{spellings.split()[0]} takes a whole number or a switch, not {value!r}")
        return value

    def drop(self, name: str, *values: Scalar) -> bool:
        """Takes a setting only if it has one of these values."""
        return self.left.get(name) in values and self.left.pop(name) is not None


def asked_run(
    context: int, n_ubatch: int, kv_type: str, parallel: int | None, server: bool, flags: Settings
) -> RunShape:
    """Returns the run that somebody asks about. Told a number of slots, llama-server divides its context."""
    unified = server and parallel is None
    sequences = (SERVER_SLOTS if server else 1) if parallel is None else parallel
    return under_flags(RunShape(context, n_ubatch, kv_type, sequences, server=server, unified=unified), flags)


def under_flags(run: RunShape, settings: Settings) -> RunShape:
    """Returns a run with a preset's flags, which win over its own values."""
    flags = _Flags(settings)
    flags.drop("load_mode", "mmap")  # the same pages, in the page cache
    flags.drop("fit", 0, *(word for word, is_on in SWITCH_WORDS.items() if not is_on))
    keys, values = (
        str(flags.take(name, own)) for name, own in zip(("type_k", "type_v"), run.cache_types, strict=True)
    )
    slots = flags.whole("parallel", -1)
    if slots > 0:
        run = replace(run, sequences=slots, unified=False)
    gpu_layers = flags.whole("n_gpu_layers", -1)
    if flags.drop("devices", "none"):
        gpu_layers = 0
    run = replace(
        run,
        context=flags.whole("context", 0) or run.context,
        n_ubatch=flags.whole("n_ubatch", run.n_ubatch),
        kv_type=keys,
        value_type=None if values == keys else values,
        unified=bool(flags.whole("kv_unified", run.unified)),
        swa_full=bool(flags.whole("swa_full", run.swa_full)),
        offload=Offload(
            None if gpu_layers < 0 else gpu_layers,
            flags.whole("n_cpu_moe", 0),
            bool(flags.whole("no_kv_offload", 0)),
        ),
        split=_split(flags),
        flash_attention=flags.whole("flash_attn", 1) != 0,
        draft=_draft(flags),
        projector=_projector(flags),
        prompt_cache_mib=flags.whole("cache_ram cram", run.prompt_cache_mib),
        checkpoints=max(flags.whole("ctx_checkpoints ctxcp swa_checkpoints", run.checkpoints), 0),
    )
    return replace(run, other_flags=tuple(flags.left.items()))


def _split(flags: _Flags) -> tuple[float, ...]:
    """Several devices with no shares get layers by their free memory, which is not known, and so stay a flag."""
    devices = len(items_of("devices", flags.left.get("devices", "")))
    if flags.drop("split_mode", "none") or ("devices" in flags.left and devices == 1):
        flags.take("devices tensor_split", "")
    if "tensor_split" not in flags.left or "split_mode" in flags.left:
        return ()
    shares = tuple(map(float, items_of("tensor_split", flags.take("tensor_split", ""))))
    shares = (shares + (0,) * devices)[:devices] if flags.take("devices", "") else shares
    if not any(shares):
        raise InputError("tensor_split gives none of these devices a share")
    return shares if len(shares) > 1 else ()


def _draft(flags: _Flags) -> Draft | None:
    """Other kinds of speculation, such as EAGLE, stay flags that only a measurement can size."""
    flags.drop("spec_type", "none")
    kinds = set(str(flags.left.get("spec_type", "draft-simple")).split(","))
    files = "md model_draft spec_draft_model"
    has_file = any(name in flags.left for name in files.split())
    if all(kind.startswith("ngram-") for kind in kinds) and not has_file:
        flags.take("spec_type", "")
        return Draft("ngram", _MOST_NGRAM_TOKENS)
    if kinds != {"draft-simple" if has_file else "draft-mtp"}:
        return None
    flags.take("spec_type", "")
    for name in ("ngld", "spec_draft_ngl", "gpu_layers_draft", "n_gpu_layers_draft"):
        flags.drop(name, 99, 999, -1, "all", "auto")
    keys, values = (
        str(flags.take(f"ct{x}d cache_type_{x}_draft spec_draft_type_{x}", "f16")).lower() for x in "kv"
    )
    tokens = max(flags.whole("spec_draft_n_max", Draft.tokens), 0)
    return Draft("model" if has_file else "mtp", tokens, str(flags.take(files, "")), (keys, values))


def _projector(flags: _Flags) -> Projector | None:
    if not (path := flags.take("mmproj mm", "")):
        return None
    on_gpu = flags.whole("mmproj_offload", 1) and not flags.whole("no_mmproj_offload", 0)
    return Projector(str(path), max(flags.whole("image_max_tokens", 0), 0) or None, bool(on_gpu))


def described(run: RunShape) -> str:
    """Says which run an answer is for."""
    offload, slots = run.offload, f"slots: {run.sequences}{' in one cache' * run.unified}"
    said = {
        f"context {run.context:,}": True,
        f"ubatch {run.n_ubatch}": True,
        f"KV {'/'.join(dict.fromkeys(run.cache_types))}": True,
        f"llama-server, {slots}": run.server,
        f"{run.sequences} sequences": not run.server and run.sequences > 1,
        f"ngl {offload.gpu_layers}": offload.gpu_layers is not None,
        f"ncmoe {offload.cpu_moe_layers}": offload.cpu_moe_layers,
        "KV on the host": offload.kv_on_host,
        "full sliding windows": run.swa_full,
        "no flash attention": not run.flash_attention,
        f"split {'/'.join(f'{share:g}' for share in run.split)}": run.split,
        f"drafts by {run.draft and run.draft.kind}": run.draft,
        "a projector": run.projector,
    }
    others = (f"{name}={value}" for name, value in run.other_flags)
    return ", ".join([*(words for words, applies in said.items() if applies), *others])
