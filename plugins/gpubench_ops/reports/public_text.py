"""Which text may leave the machine. A field does only if it has the form that it should.

Anything else becomes a number, which keeps two series apart and says nothing: a hash could be guessed back.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from gpubench_ops.llama.gguf.model_files import model_name
from gpubench_ops.llama.settings import SETTINGS

_WORD = r"[\w+]+"
_DEVICE = r"[A-Za-z]+\d{0,2}(?:_Host)?"
_TEXT_PARAMS = {
    **{name: _WORD for name, setting in SETTINGS.items() if setting.kind != "list"},
    **dict.fromkeys(["kv_type", "lazy_mode", "fit"], _WORD),
    "spec_type": r"[\w,-]+",
    "tensor_split": r"[\d.,/]+",
    "devices": rf"{_DEVICE}(?:/{_DEVICE})*",
    "device": _DEVICE,
    "tensor_buft_overrides": rf"[^=/:;]+={_DEVICE}(?:;[^=/:;]+={_DEVICE})*",
}
VERSION = re.compile(r"[\w .,+()~-]{1,200}")
# llama.cpp lists an RPC server among the GPUs, by its address.
_GPU = re.compile(
    r"(?:AMD|Radeon|RX|Instinct|NVIDIA|GeForce|[GR]TX|Tesla|Quadro|Intel|Arc|Apple|Adreno|Mali|llvmpipe)"
    r"(?:\(\w+\))? [\w ().+-]{1,80}"
)
# A name is its owner's to choose, but a table's column may hold a whole path or command line in its place.
_PATH_OR_ADDRESS = re.compile(
    r"""(?:^|[\s=:,;"'(\[])(?:~|\.*/)|\\|\w@\w+\.|[\w\]]:\d{4,5}\b|(?<![\w.-])(?:\d{1,3}\.){3}\d{1,3}\b"""
)


def gpu_products(stated: str) -> str:
    return ", ".join(one for one in stated.split(", ") if _GPU.fullmatch(one))


class PublicText:
    def __init__(self, parameters: Collection[str] = ()) -> None:
        """The text of these `parameters` is shown, whatever its form."""
        self._parameters = parameters
        self._given: dict[str, dict[object, str]] = defaultdict(dict)
        self._taken: set[tuple[str, str]] = set()

    def _give(self, kind: str, private: object, wanted: str | None) -> str:
        """Returns the same name for the same thing, and never one name for two."""
        given = self._given[kind]
        if private not in given:
            name, number = wanted or "#1", 1
            while (kind, name) in self._taken:
                number += 1
                name = f"{wanted or ''} #{number}".lstrip()
            given[private] = name
            self._taken.add((kind, name))
        return given[private]

    def name(self, kind: str, name: str) -> str:
        is_path = _PATH_OR_ADDRESS.search(name) or name.count("/") > 1  # org/name is a name
        own = model_name(name) if kind == "model" and is_path else name
        return name and self._give(kind, name, None if _PATH_OR_ADDRESS.search(own) else own)

    def params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        def shown(name: str, value: object) -> object:
            if not isinstance(value, str) or name in self._parameters:
                return value
            is_known = name in _TEXT_PARAMS and re.fullmatch(_TEXT_PARAMS[name], value)
            return value if is_known else self._give(f"value of {name}", value, None)

        return {self.name("parameter", name): shown(name, value) for name, value in params.items()}

    def setup(self, fingerprint: Mapping[str, str]) -> dict[str, str]:
        stated = {name: fingerprint.get(name, "") for name in ("build", "driver")}
        return {name: value for name, value in stated.items() if VERSION.fullmatch(value)}
