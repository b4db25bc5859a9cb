"""llama.cpp's settings, each under one name and with one spelling of its value, however it was typed.

The names are those of llama-bench's JSON, so that a live series and an imported one agree. A flag that is not listed
here keeps the name that it was given.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gpubench_ops.records import Scalar

Settings = Mapping[str, Scalar]

DEFAULT_BATCH = 2048
ALL_LAYERS = 99  # or more: people write 99 or 999 to mean all
SWITCH_WORDS = {"true": 1, "on": 1, "yes": 1, "1": 1, "false": 0, "off": 0, "no": 0, "0": 0}


@dataclass(frozen=True)
class Setting:
    name: str
    flags: tuple[str, ...]  # the first is llama-server's
    kind: Literal["number", "switch", "word", "list"]
    defaults: tuple[Scalar, ...] = ()  # llama.cpp's, which name no series; none if it differs among builds

    def is_default(self, value: Scalar) -> bool:
        return (value.lower() if isinstance(value, str) else value) in self.defaults


SETTINGS = {
    setting.name: setting
    for setting in (
        Setting("rpc", ("--rpc", "-rpc"), "list"),
        Setting("n_batch", ("--batch-size", "-b"), "number", (DEFAULT_BATCH,)),
        Setting("n_ubatch", ("--ubatch-size", "-ub"), "number"),
        Setting("context", ("--ctx-size", "-c"), "number"),
        Setting("type_k", ("--cache-type-k", "-ctk"), "word", ("f16",)),
        Setting("type_v", ("--cache-type-v", "-ctv"), "word", ("f16",)),
        Setting("n_threads", ("--threads", "-t"), "number"),
        Setting("cpu_mask", ("--cpu-mask", "-C"), "word", ("0x0",)),
        Setting("cpu_strict", ("--cpu-strict",), "switch", (0,)),
        Setting("poll", ("--poll",), "number", (50,)),
        Setting("flash_attn", ("--flash-attn", "-fa"), "switch"),
        Setting("load_mode", ("--load-mode", "-lm"), "word"),
        Setting("use_mmap", ("--mmap", "-mmp"), "switch"),
        Setting("n_gpu_layers", ("--n-gpu-layers", "--gpu-layers", "-ngl"), "number"),
        Setting("n_cpu_moe", ("--n-cpu-moe", "-ncmoe"), "number", (0,)),
        Setting("split_mode", ("--split-mode", "-sm"), "word", ("layer",)),
        Setting("main_gpu", ("--main-gpu", "-mg"), "number", (0,)),
        Setting("devices", ("--device", "-dev"), "list", ("auto",)),
        Setting("tensor_split", ("--tensor-split", "-ts"), "list", ("0.00", "0,00", "0", "0.0")),
        Setting(
            "tensor_buft_overrides", ("--override-tensor", "--override-tensors", "-ot"), "list", ("none",)
        ),
        Setting("no_kv_offload", ("--no-kv-offload", "-nkvo"), "switch", (0,)),
        Setting("no_op_offload", ("--no-op-offload", "-nopo"), "switch", (0,)),
        Setting("no_host", ("--no-host",), "switch", (0,)),
        Setting("embeddings", ("--embeddings", "-embd"), "switch", (0,)),
        Setting("fit_target", ("--fit-target", "-fitt"), "number", (0,)),
        Setting("fit_min_ctx", ("--fit-ctx", "-fitc"), "number", (0,)),
    )
}
# What gpubench runs with, unless a preset says otherwise.
OUR_DEFAULTS: Settings = {"flash_attn": 1, "load_mode": "none"}
# Series that ran under no preset have these among their parameters too.
SUITE_PARAMS = frozenset({"n_ubatch", "flash_attn", "n_threads", "context"})

_NAMES = {
    spelling.lstrip("-").replace("-", "_"): setting.name
    for setting in SETTINGS.values()
    for spelling in (setting.name, *setting.flags)
}
# llama-bench has none of these, so they are no Setting.
_SERVER_NAMES = {"np": "parallel", "kvu": "kv_unified"}
_SEPARATORS = {"tensor_buft_overrides": ";", "rpc": ","}
_NOT_SETTINGS = {
    "the suite's own keys choose the tests": "p n_prompt prompt n n_gen n_predict predict pg d n_depth r repetitions",
    "the host's `models` choose the model": "m model mu model_url hf hfr hf_repo hff hf_file dr docker_repo",
    "gpubench reads the output, and sets its form": "o output oe output_err v verbose progress log_disable log_file",
    "gpubench chooses where its server listens, and under which name": "port alias a",
    "it would end the program before it measures": "h help usage version list_devices",
    "a series' name would give the secret away": "hft hf_token api_key",
}


def parse_setting(flag: str, text: str) -> tuple[str, Scalar]:
    """Returns the name and value of a flag as somebody typed it, with or without dashes. Raises ValueError."""
    name, text = flag.strip().lstrip("-").replace("-", "_"), text.strip()
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII):
        raise ValueError(f"{flag!r} is not the name of a flag; write it as NAME: VALUE, as in `ncmoe: 10`")
    if why := next((why for why, names in _NOT_SETTINGS.items() if name in names.split()), None):
        raise ValueError(f"{flag} cannot be set: {why}")
    if not text:
        raise ValueError(f"{flag} has no value; a switch takes true or false")
    opposite = _NAMES.get(name.removeprefix("no_") if name.startswith("no_") else f"no_{name}")
    if name not in _NAMES and opposite and SETTINGS[opposite].kind == "switch":
        name, text = opposite, str(1 - _switch(flag, text))
    name = _SERVER_NAMES.get(name, name)
    if name in ("no_kv_unified", "no_kvu"):
        name, text = "kv_unified", "false" if _switch(flag, text) else "true"
    if name in ("cmoe", "cpu_moe"):
        name, text = "n_cpu_moe", str(999 * _switch(flag, text))
    if name not in _NAMES:
        if text.lower() in ("true", "false"):
            return name, SWITCH_WORDS[text.lower()]
        return name, int(text) if re.fullmatch(r"-?[1-9]\d{0,17}|0", text, re.ASCII) else text
    setting = SETTINGS[_NAMES[name]]
    value = _value(setting, flag, text)
    return ("load_mode", "mmap" if value else "none") if setting.name == "use_mmap" else (setting.name, value)


def _switch(flag: str, text: str) -> int:
    if text.lower() not in SWITCH_WORDS:
        raise ValueError(f"{flag} takes true or false, not {text!r}")
    return SWITCH_WORDS[text.lower()]


def _value(setting: Setting, flag: str, text: str) -> Scalar:
    if setting.name == "flash_attn" and text.lower() in ("auto", "-1"):
        return -1
    if setting.name == "n_gpu_layers" and text.lower() in ("all", "-1"):
        return ALL_LAYERS
    if setting.kind == "switch":
        return _switch(flag, text)
    if setting.kind == "list":
        items = items_of(setting.name, text)
        if setting.name == "tensor_split":
            if not all(re.fullmatch(r"\d{1,9}(\.\d{1,2})?", item, re.ASCII) for item in items):
                raise ValueError(f"{flag} takes shares of two decimals at most, such as 3/1, not {text!r}")
            # As llama-bench prints them.
            return re.sub(r"(/0\.00)+$", "", "/".join(f"{float(item):.2f}" for item in items))
        return _SEPARATORS.get(setting.name, "/").join(items)
    if not re.fullmatch(r"\d{1,9}" if setting.kind == "number" else r"[\w+]+", text, re.ASCII):
        one = "a whole number" if setting.kind == "number" else "one word"
        raise ValueError(f"{flag} takes {one}, not {text!r}; give several values as a list")
    return int(text) if setting.kind == "number" else text.lower()


def items_of(name: str, value: Scalar) -> list[str]:
    """Splits a setting that is a list. llama-bench and the other programs separate its items differently."""
    return [item.strip() for item in re.split(f"[,{_SEPARATORS.get(name, '/')}]", str(value))]


def is_default(name: str, value: Scalar) -> bool:
    """Tells whether a run with this setting is the same as one of ours without it."""
    if name == "n_gpu_layers":
        return isinstance(value, int) and not 0 <= value < ALL_LAYERS
    return OUR_DEFAULTS.get(name) == value or (name in SETTINGS and SETTINGS[name].is_default(value))


def with_batch_for_ubatch(settings: Settings) -> dict[str, Scalar]:
    """Raises an unstated batch size to the ubatch, which llama.cpp would otherwise quietly lower."""
    whole = dict(settings)
    if int(whole.get("n_ubatch", 0)) > DEFAULT_BATCH:
        whole.setdefault("n_batch", whole["n_ubatch"])
    return whole


def naming_settings(settings: Settings) -> dict[str, Scalar]:
    """Returns the settings that make a run another than the default one, in the order of their names."""
    kept = {name: value for name, value in settings.items() if not is_default(name, value)}
    return dict(sorted(with_batch_for_ubatch(kept).items()))


def default_of(name: str) -> Scalar:
    """Returns what a series that does not state a setting ran with, for showing."""
    defaults = SETTINGS[name].defaults if name in SETTINGS else ()
    return "all" if name == "n_gpu_layers" else OUR_DEFAULTS.get(name, defaults[0] if defaults else "default")


def fits_itself(settings: Settings) -> bool:
    """Tells whether llama.cpp is left to choose how much goes on the GPU."""
    return bool(settings.keys() & {"fit_target", "fit_min_ctx"} or SWITCH_WORDS.get(str(settings.get("fit"))))


def speculates(settings: Settings) -> bool:
    """Tells whether the settings turn on speculative decoding."""
    drafting = {
        "md",
        "model_draft",
        "spec_draft_model",
        "hfd",
        "hf_repo_draft",
        "spec_draft_hf",
        "spec_default",
    }
    return settings.get("spec_type", "none") != "none" or any(settings.get(name) for name in drafting)


def contradiction(asked: Settings, reported: Settings) -> str | None:
    """Says where llama.cpp reports another setting than it was given, or than a series' name implies."""
    for name, value in reported.items():
        if name not in SETTINGS or name in ("rpc", "devices"):
            continue
        if name == "n_gpu_layers" and is_default(name, asked.get(name, 0)):
            agrees = is_default(name, value)
        elif name in asked:
            # Shares are printed with the locale's decimal mark.
            agrees = str(value).replace(",", ".").lower() == str(asked[name]).lower()
        else:
            agrees = not SETTINGS[name].defaults or SETTINGS[name].is_default(value)
        if not agrees:
            return f"llama.cpp reports {name}={value}, not {asked.get(name, default_of(name))}"
    return None
