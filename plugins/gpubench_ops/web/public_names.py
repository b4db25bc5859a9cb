"""What the public site calls things. A field is published only if it is listed here."""

import logging
from collections.abc import Mapping
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.config.schema import SiteConfig
from gpubench_ops.reports.public_text import PublicText, gpu_products
from gpubench_ops.warehouse.catalogue import read_fingerprints
from gpubench_ops.warehouse.joining import UNKNOWN
from gpubench_ops.warehouse.tables.results import ResultRow, Series

log = logging.getLogger(__name__)


class DisplayNames:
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


class PublicNames(PublicText, DisplayNames):
    def __init__(self, session: Session, settings: SiteConfig) -> None:
        super().__init__(settings.parameters)
        self._settings = settings
        self._gpus = _gpu_names(session)
        hosts = sorted({host for host, _ in self._gpus})
        for host in sorted(settings.hosts.keys() - hosts):
            log.warning("site.hosts names %r, which has no results; the hosts are %s", host, ", ".join(hosts))
        for host in hosts:
            self.host(host)
        # Oldest first, so that a number means the same on tomorrow's site.
        for series in session.scalars(select(Series).where(Series.watched).order_by(Series.id)):
            self.series(series)

    def host(self, host: str) -> str:
        wanted = self._settings.hosts.get(host) or f"machine {len(self._given['host']) + 1}"
        return self._give("host", host, wanted)

    def _place(self, host: str, gpu: str) -> str:
        name = self._gpus.get((host, gpu))
        return self._give("place", (host, gpu), f"{self.host(host)} ({name})" if name else self.host(host))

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
        names[host, gpu] = gpu_products(stated) or names.get((host, gpu))
    return names
