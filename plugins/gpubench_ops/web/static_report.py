"""The site: Last night, the matrix, a page for each model and the data, as files that need no server."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from sqlalchemy.orm import Session

from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.errors import InputError
from gpubench_ops.home import write_atomically
from gpubench_ops.records import content_id, utc_now
from gpubench_ops.reports.links import dashboard_link
from gpubench_ops.reports.matrix import Contest, Matrix, read_contests, read_matrix
from gpubench_ops.warehouse.catalogue import read_fingerprints
from gpubench_ops.warehouse.export import spreadsheet_text
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.web.curves import Placed, depth_curves, history_curves
from gpubench_ops.web.last_night import last_night, read_overview
from gpubench_ops.web.rendering import STATIC, render, stylesheet

_COLUMNS = "date,machine,environment,model,test,metric,value,unit,status,build,driver"
_MODEL_PAGES = "model-*.html"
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
    folder: Path,
    night: date | None = None,
    *,
    private: bool = False,
) -> list[Path]:
    """Only with `private` does it hold host names, notes, failures' messages and links to the dashboard."""
    files = {folder / name: content for name, content in _Site(session, settings, private).files(night)}
    for path in files:
        if (path.exists() or path.is_symlink()) and not _is_ours(path):
            raise InputError.at(
                path, None, "gpubench did not write it, and will not replace it; choose another --out"
            )
    for path, content in files.items():
        write_atomically(path, content)
    for path in folder.glob(_MODEL_PAGES):
        if path not in files and _is_ours(path):
            path.unlink()
    return list(files)


class _Site:
    def __init__(self, session: Session, settings: AlertSettings, private: bool) -> None:
        self.session, self.settings, self.private = session, settings, private
        self.contests = read_contests(session, older_too=True)
        hosts = sorted({series.host for contest in self.contests for series in contest.series})
        self.hosts = {host: f"machine {number}" for number, host in enumerate(hosts, 1)}
        models = sorted({model for contest in self.contests for model in contest.models}, key=str.casefold)
        self.pages = {model: _MODEL_PAGES.replace("*", content_id(model)[:12]) for model in models}
        self.common: dict[str, Any] = {
            "root": dashboard_link("", settings.base_url) if private and settings.base_url else None,
            "stylesheet": stylesheet(),
            "written_at": utc_now(),
            "pages": self.pages,
        }

    def _host(self, host: str) -> str:
        return host if self.private else self.hosts.setdefault(host, f"machine {len(self.hosts) + 1}")

    def _placed(self, contests: Sequence[Contest], *, with_history: bool = False) -> list[Placed]:
        matrices = (
            read_matrix(self.session, one, one.models, self.settings.metric, with_history=with_history)
            for one in contests
        )
        return [(self._place(matrix), matrix) for matrix in matrices]

    def _place(self, matrix: Matrix) -> str:
        if self.private:
            return matrix.contest.place
        own = matrix.contest.series[0]
        gpus = (fields.get("gpu_name") or fields.get("device") for fields in matrix.fingerprints.values())
        gpu = min(filter(None, gpus), key=len, default=None if own.gpu == "unknown" else own.gpu)
        return f"{self._host(own.host)} ({gpu})" if gpu else self._host(own.host)

    def files(self, night: date | None) -> Iterator[tuple[str, str]]:
        yield "index.html", self._night(night)
        current = self._placed(read_contests(self.session))
        yield (
            "matrix.html",
            render(
                "all_matrices.html",
                **self.common,
                matrices=current,
                environments=sorted({name for _, matrix in current for name in matrix.environments}),
                has_sizes=any(matrix.sizes_gib for _, matrix in current),
                script=(STATIC / "site.js").read_text(),
            ),
        )
        everything = self._placed(self.contests, with_history=True)
        yield "results.csv", self._data(everything)
        of_model: dict[str, list[Placed]] = defaultdict(list)
        for placed in everything:
            for model in placed[1].rows:
                of_model[model].append(placed)
        for model, own in of_model.items():
            size_gib = next(filter(None, (matrix.sizes_gib.get(model) for _, matrix in own)), None)
            curves = {"histories": list(history_curves(model, own)), "depths": list(depth_curves(model, own))}
            yield (
                self.pages[model],
                render("model.html", **self.common, **curves, model=model, size_gib=size_gib),
            )

    def _night(self, night: date | None) -> str:
        values = last_night(self.session, self.settings.metric, night, whole=True)
        if self.private:  # how messages are routed is still nothing to pass on
            return render("last_night.html", **self.common, **values | {"undelivered": []})
        if values["outcome"]:
            values["overview"], _ = read_overview(self.session, values["outcome"], None, self._host)
        return render("public_night.html", **self.common, **values)

    def _data(self, matrices: Sequence[Placed]) -> str:
        """Returns every watched value of every night. It has fewer columns than `export`, and none that is private."""
        text = io.StringIO()
        text.write(f"{_COLUMNS}\r\n")
        table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        for place, matrix in matrices:
            histories = read_histories(self.session, [series.id for series in matrix.contest.series])
            fingerprints = read_fingerprints(
                self.session, (n.fingerprint_id for h in histories.values() for n in h)
            )
            for series in matrix.contest.series:
                names = (place, series.environment_label, series.model, series.test_label, series.metric)
                for one in histories[series.id]:
                    setup = (fingerprints[one.fingerprint_id].get(name, "") for name in ("build", "driver"))
                    rest = (series.unit, "quarantined" if one.quarantine else one.status, *setup)
                    value = one.value if one.valid else ""
                    table.writerow(
                        [str(one.night), *map(spreadsheet_text, names), value, *map(spreadsheet_text, rest)]
                    )
        return text.getvalue()
