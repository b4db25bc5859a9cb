"""The site: Last night, the matrix, a page for each model and the data, as files that need no server."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy.orm import Session

from gpubench_ops.alerts.view import AlertView
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.config.schema import SiteConfig
from gpubench_ops.errors import InputError
from gpubench_ops.home import write_atomically
from gpubench_ops.records import content_id, utc_now
from gpubench_ops.reports.contributed import by_gpu
from gpubench_ops.reports.links import dashboard_link
from gpubench_ops.reports.matrix import Contest, Matrix, natural, read_contests, read_matrix
from gpubench_ops.warehouse.bundles import read_contributions
from gpubench_ops.warehouse.catalogue import read_fingerprints
from gpubench_ops.warehouse.export import spreadsheet_text
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.joining import UNKNOWN
from gpubench_ops.warehouse.tables.results import Series
from gpubench_ops.web.curves import depth_curves, history_curves
from gpubench_ops.web.last_night import last_night, read_overview
from gpubench_ops.web.public_names import DisplayNames, PublicNames
from gpubench_ops.web.rendering import STATIC, render, stylesheet

_COLUMNS = "date,machine,environment,model,test,metric,value,unit,status,build,driver"
_MODEL_PAGES, _CONTRIBUTED = "model-*.html", "contributed.html"
# How each file of ours begins. Release 0.1.0's pages had only their title to know them by.
_OURS = re.compile(rf"\A{_COLUMNS}\r?\n|<title>[^<]* · gpubench</title>".encode())


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_OURS.search(file.read(4096)))


def write_report(
    session: Session,
    settings: AlertSettings,
    site: SiteConfig,
    folder: Path,
    night: date | None = None,
    *,
    private: bool = False,
) -> list[Path]:
    """Only with `private` does it hold host names, notes, failures' messages and links to the dashboard."""
    files = {folder / name: content for name, content in _Site(session, settings, site, private).files(night)}
    for path in files:
        if (path.exists() or path.is_symlink()) and not _is_ours(path):
            raise InputError.at(
                path, None, "gpubench did not write it, and will not replace it; choose another --out"
            )
    for path, content in files.items():
        write_atomically(path, content)
    for path in (*folder.glob(_MODEL_PAGES), folder / _CONTRIBUTED):
        if path not in files and _is_ours(path):
            path.unlink()
    return list(files)


class _Regression(NamedTuple):
    """All that the public is told of an alert."""

    model: str
    environment: str
    test: str
    change_pct: float | None
    since: date
    state: str
    cause: str
    changed: dict[str, tuple[str, str]]
    others: int


class _Site:
    def __init__(self, session: Session, settings: AlertSettings, site: SiteConfig, private: bool) -> None:
        self.session, self.settings, self.site, self.private = session, settings, site, private
        self.names = DisplayNames() if private else PublicNames(session, site)
        contests, self.guessed = read_contests(session)
        self.matrices = [m for m in map(self._matrix, contests) if m.rows]
        models = sorted({model for matrix in self.matrices for model in matrix.rows}, key=natural)
        self.pages = {model: _MODEL_PAGES.replace("*", content_id(model)[:12]) for model in models}
        self.contributed = by_gpu(read_contributions(session))
        self.common: dict[str, Any] = {
            "root": dashboard_link("", settings.base_url) if private and settings.base_url else None,
            "stylesheet": stylesheet(),
            "written_at": utc_now(),
            "pages": self.pages,
            "has_contributed": bool(self.contributed),
            "site_title": site.title,
            "introduction": site.introduction,
        }

    def _matrix(self, contest: Contest) -> Matrix:
        """Every name in it, and so every id and file name, is already the one to be shown."""
        contest = replace(contest, series=tuple(map(self.names.series, contest.series)))
        matrix = read_matrix(self.session, contest, contest.models, self.settings.metric, with_history=True)
        return replace(matrix, fingerprints={k: self.names.setup(v) for k, v in matrix.fingerprints.items()})

    def files(self, night: date | None) -> Iterator[tuple[str, str]]:
        yield "index.html", self._night(night)
        yield (
            "matrix.html",
            render(
                "all_matrices.html",
                **self.common,
                matrices=self.matrices,
                has_sizes=any(row.size_gib for matrix in self.matrices for row in matrix.rows.values()),
                guessed=self.guessed,
                script=(STATIC / "site.js").read_text(),
            ),
        )
        yield "results.csv", self._data()
        if self.contributed:
            yield _CONTRIBUTED, render("contributed.html", **self.common, tables=self.contributed)
        for model, page in self.pages.items():
            own = [matrix for matrix in self.matrices if model in matrix.rows]
            size_gib = next(filter(None, (matrix.rows[model].size_gib for matrix in own)), None)
            curves = {"histories": list(history_curves(model, own)), "depths": list(depth_curves(model, own))}
            yield (
                page,
                render("model.html", **self.common, **curves, model=model, matrices=own, size_gib=size_gib),
            )

    def _night(self, night: date | None) -> str:
        values = last_night(self.session, self.settings.metric, night, whole=True)
        if self.private:  # how messages are routed is still nothing to pass on
            return render("last_night.html", **self.common, **values | {"undelivered": []})
        if not (outcome := values["outcome"]):
            return render("public_night.html", **self.common, night=None)
        named = replace(outcome, results=[row for row in outcome.results if row.model != UNKNOWN])
        return render(
            "public_night.html",
            **self.common,
            **{name: values[name] for name in ("headline", "measured", "is_latest", "age_days")},
            night=outcome.night,
            jobs=len(outcome.results),
            overview=read_overview(self.session, named, None, self.names)[0],
            regressions=[
                self._regression(a) for a in values["alerts"] if a.kind == "regression" and a.series
            ],
        )

    def _regression(self, alert: AlertView) -> _Regression:
        lead = self.names.series(self.session.get_one(Series, alert.series[0].series_id))
        old, new = (self.names.setup({k: both[at] for k, both in alert.changed.items()}) for at in (0, 1))
        return _Regression(
            model=lead.model,
            environment=lead.environment_label,
            test=f"{lead.test_label} {lead.metric}",
            change_pct=alert.series[0].change_pct,
            since=alert.series[0].first_bad_date,
            state=alert.state,
            cause=alert.cause,
            changed={name: (old[name], new[name]) for name in old if name in new},
            others=len(alert.series) - 1,
        )

    def _data(self) -> str:
        """Returns every watched value of every night. It has fewer columns than `export`, and none that is private."""
        text = io.StringIO()
        text.write(f"{_COLUMNS}\r\n")
        table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        for contest in (matrix.contest for matrix in self.matrices):
            histories = read_histories(self.session, [series.id for series in contest.series])
            found = read_fingerprints(self.session, (n.fingerprint_id for h in histories.values() for n in h))
            setups = {id_: self.names.setup(fields) for id_, fields in found.items()}
            for series in contest.series:
                names = (
                    contest.place,
                    series.environment_label,
                    series.model,
                    series.test_label,
                    series.metric,
                )
                for one in histories[series.id]:
                    setup = (setups[one.fingerprint_id].get(name, "") for name in ("build", "driver"))
                    rest = (series.unit, "quarantined" if one.quarantine else one.status, *setup)
                    value = one.value if one.valid else ""
                    table.writerow(
                        [str(one.night), *map(spreadsheet_text, names), value, *map(spreadsheet_text, rest)]
                    )
        return text.getvalue()
