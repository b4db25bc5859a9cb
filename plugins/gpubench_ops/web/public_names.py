"""What the public site calls things. A field is published only if it is listed here, and has the form that it should.

Anything else becomes a number, which keeps two series apart and says nothing: a hash could be guessed back.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.config.schema import SiteConfig
from gpubench_ops.llama.gguf.model_files import model_name
from gpubench_ops.llama.settings import SETTINGS
from gpubench_ops.warehouse.catalogue import read_fingerprints
from gpubench_ops.warehouse.joining import UNKNOWN
from gpubench_ops.warehouse.tables.results import ResultRow, Series

log = logging.getLogger(__name__)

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
_VERSION = re.compile(r"[\w .,+()~-]{1,200}")
# llama.cpp lists an RPC server among the GPUs, by its address.
_GPU = re.compile(
    r"(?:AMD|Radeon|RX|Instinct|NVIDIA|GeForce|[GR]TX|Tesla|Quadro|Intel|Arc|Apple|Adreno|Mali|llvmpipe)"
    r"(?:\(\w+\))? [\w ().+-]{1,80}"
)
# A name is its owner's to choose, but a table's column may hold a whole path or command line in its place.
_PATH_OR_ADDRESS = re.compile(
    r"""(?:^|[\s=:,;"'(\[])(?:~|\.*/)|\\|\w@\w+\.|[\w\]]:\d{4,5}\b|(?<![\w.-])(?:\d{1,3}\.){3}\d{1,3}\b"""
)


class Names:
    """Calls everything what the warehouse does, for readers who may see it all."""

    def host(self, host: str) -> str:
        return host

    def name(self, kind: str, name: str) -> str:
        return name

    def params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return dict(params)

    def setup(self, fingerprint: Mapping[str, str]) -> dict[str, str]:
        return dict(fingerprint)

    def series(self, series: Series) -> Series:
        return series


class PublicNames(Names):
    def __init__(self, session: Session, settings: SiteConfig) -> None:
        self._settings = settings
        self._given: dict[str, dict[object, str]] = defaultdict(dict)
        self._taken: set[tuple[str, str]] = set()
        self._gpus = _gpu_names(session)
        hosts = sorted({host for host, _ in self._gpus})
        for host in sorted(settings.hosts.keys() - hosts):
            log.warning("site.hosts names %r, which has no results; the hosts are %s", host, ", ".join(hosts))
        for host in hosts:
            self.host(host)
        # Oldest first, so that a number means the same on tomorrow's site.
        for series in session.scalars(select(Series).where(Series.watched).order_by(Series.id)):
            self.series(series)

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

    def host(self, host: str) -> str:
        wanted = self._settings.hosts.get(host) or f"machine {len(self._given['host']) + 1}"
        return self._give("host", host, wanted)

    def _place(self, host: str, gpu: str) -> str:
        name = self._gpus.get((host, gpu))
        return self._give("place", (host, gpu), f"{self.host(host)} ({name})" if name else self.host(host))

    def name(self, kind: str, name: str) -> str:
        is_path = _PATH_OR_ADDRESS.search(name) or name.count("/") > 1  # org/name is a name
        own = model_name(name) if kind == "model" and is_path else name
        return name and self._give(kind, name, None if _PATH_OR_ADDRESS.search(own) else own)

    def params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        def shown(name: str, value: object) -> object:
            if not isinstance(value, str) or name in self._settings.parameters:
                return value
            is_known = name in _TEXT_PARAMS and re.fullmatch(_TEXT_PARAMS[name], value)
            return value if is_known else self._give(f"value of {name}", value, None)

        return {self.name("parameter", name): shown(name, value) for name, value in params.items()}

    def setup(self, fingerprint: Mapping[str, str]) -> dict[str, str]:
        stated = {name: fingerprint.get(name, "") for name in ("build", "driver")}
        return {name: value for name, value in stated.items() if _VERSION.fullmatch(value)}

    def series(self, series: Series) -> Series:
        """Returns a copy that belongs to no session, and holds nothing else."""
        named = ("environment", "variant", "model", "test", "metric", "unit")
        return Series(
            **{name: getattr(series, name) for name in ("id", "suite_version", "better", "watched")},
            **{kind: self.name(kind, getattr(series, kind)) for kind in named},
            host=self._place(series.host, series.gpu),
            gpu=UNKNOWN,
            params=self.params(series.params),
        )


def _gpu_names(session: Session) -> dict[tuple[str, str], str | None]:
    """Returns the product name that each host's GPU last gave."""
    columns = ResultRow.host, ResultRow.gpu, ResultRow.fingerprint_id
    seen = session.execute(select(*columns).group_by(*columns).order_by(func.max(ResultRow.night))).all()
    fingerprints = read_fingerprints(session, (id_ for _, _, id_ in seen))
    names: dict[tuple[str, str], str | None] = {}
    for host, gpu, id_ in seen:
        stated = fingerprints[id_].get("gpu_name") or fingerprints[id_].get("device") or gpu
        known = ", ".join(one for one in stated.split(", ") if _GPU.fullmatch(one))
        names[host, gpu] = known or names.get((host, gpu))
    return names
