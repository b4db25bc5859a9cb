"""Runs the real product, a night at a time, in a world, and has the oracle check each night."""

import copy
import os
import random
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import yaml

from gpubench_ops.alerts import triage
from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.alerts.view import AlertView
from gpubench_ops.config import load_config
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.importers import ImportOptions
from gpubench_ops.importers.importing import import_paths
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Purpose
from gpubench_ops.warehouse import open_warehouse
from tests.lab.rules import Oracle, culprit_of
from tests.lab.seams import Seams
from tests.lab.world import Setup, World

HOST, ENVIRONMENT = "box", "main"
_MEMORY_FOLDER = Path("/dev/shm")


class ProductFault(Exception):
    """The product, or a seam, raised an error that the product turned into a result."""


@dataclass(frozen=True)
class Saved:
    home: Path
    oracle: Oracle


def _smallest_model(name: str) -> bytes:
    """Returns a GGUF file with one key and one tensor, since planning reads every model each night."""

    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value)) + value.encode()

    key = text("general.architecture") + struct.pack("<I", 8) + text("llama")
    tensor = text("output.weight") + struct.pack("<IQIQ", 1, 8, 0, 0)
    return (b"GGUF" + struct.pack("<IQQ", 3, 1, 1) + key + tensor).ljust(192, b"\0") + text(name).ljust(64)


def _summary(alert: AlertView) -> str:
    lines = [
        f"{view.model}/{view.test} {view.status or f'{view.change_pct or 0:+.0f}%'}"
        + " unverified" * (not view.verified)
        + f" {view.resolution}" * bool(view.resolved_date)
        + f" {view.lapsed}" * bool(view.lapsed)
        for view in alert.series
    ]
    cause = (culprit_of(alert) or alert.cause)[:12]
    kind = "provisional " * alert.provisional + alert.kind
    return f"alert {alert.id}: {alert.state} {kind}, {cause}: {', '.join(lines)}"


class Lab:
    """Serves one world after another, with one engine, so that SQL is compiled only once."""

    world: World
    oracle: Oracle
    alerts: Sequence[AlertView] = ()

    def __init__(self, folder: Path, seams: Seams) -> None:
        self._folder, self._seams = folder, seams
        self._use(Oracle(World(0, Setup())))
        self.warehouse = open_warehouse()
        self._empty = self.save("empty")

    def begin(self, seed: int, setup: Setup | None = None) -> World:
        """Starts again with a new world and an empty state folder."""
        self.restore(Saved(self._empty.home, Oracle(World(seed, setup or Setup()))), seed)
        return self.world

    def save(self, name: str = "saved") -> Saved:
        """Copies the present, for several futures to start from. It replaces an earlier copy of that name."""
        self._copy(self._folder / "home", self._folder / name)
        return Saved(self._folder / name, copy.deepcopy(self.oracle))

    def restore(self, saved: Saved, seed: int) -> None:
        self._copy(saved.home, self._folder / "home")
        self._use(copy.deepcopy(saved.oracle))
        self.world.reseed(seed)
        random.seed(seed)  # for whatever the product shuffles

    def _copy(self, source: Path, target: Path) -> None:
        self.warehouse.close()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)

    def _use(self, oracle: Oracle) -> None:
        self.oracle, self.world, self.alerts = oracle, oracle.world, ()
        self._seams.world = self.world
        self._resting: str | None = None
        self._confirm_minutes: float | None = None
        for model in self.world.setup.load_s:
            (self._folder / f"{model}.gguf").write_bytes(_smallest_model(model))
        self._configure()

    def rest(self, model: str | None) -> None:
        """Leaves one model out of the nights, as when its turn has not come."""
        self._resting = model
        self._configure()

    def allow_re_runs(self, allowed: bool) -> None:
        self._confirm_minutes = None if allowed else 0
        self._configure()

    def edit_the_preset(self) -> None:
        world = self.world
        world.flash_attn, world.preset_since = 1 - world.flash_attn, world.night
        world.say("the preset is edited")
        self._configure()

    def _configure(self) -> None:
        setup = self.world.setup
        environment = {"source": "upstream", **({"bin_dir": "/simulated"} if setup.own_llama else {})}
        host = {
            "models": [f"{model}.gguf" for model in setup.load_s if model != self._resting],
            "window_hours": setup.window_hours,
            "environments": {ENVIRONMENT: environment},
        }
        document = {
            "hosts": {HOST: host},
            "sources": {"upstream": {"git": "simulated"}},
            "suites": {"gdn": {}},
            "presets": {"ours": {"flags": {"fa": self.world.flash_attn}}},
            "alerts": {"routes": {"team": {"url": "simulated://"}}, "confirm_minutes": self._confirm_minutes},
        }
        (self._folder / "gpubench.yaml").write_text(yaml.safe_dump(document))
        self.config = load_config(self._folder / "gpubench.yaml")

    def night(self) -> None:
        """Does what `gpubench run` and the analysis after it do, less the report and pruning."""
        world, config = self.world, self.config
        with host_taken(config, HOST, Purpose.NIGHTLY, spool_folder()) as session:
            session.begin_night()
            plan = plan_night(config, HOST, self.warehouse, as_of=world.now, started=world.now)
            plan.announce()
            results = carry_out(config, plan, spool_folder())
        load_spool(self.warehouse)
        follow_up_night(config, self.warehouse, HOST)
        faults = [r.detail for r in results if "a fault in gpubench itself" in (r.detail or "")]
        if problems := [*faults, *map(str, spool_folder().iterdir())]:
            raise ProductFault(f"seed {world.seed}, {world.night}: not measured or not loaded: {problems}")
        world.say(f"night at {world.head.id[:12]}: {world.tonight.processes} processes")
        self.look()
        self.oracle.check(self.alerts)

    def look(self) -> None:
        shown = set(map(_summary, self.alerts))
        with self.warehouse.reading() as session:
            self.alerts = list_alerts(session, None).alerts
        for line in map(_summary, self.alerts):
            if line not in shown:
                self.world.say(line)

    def quiet_nights(self, count: int, commits: int = 3) -> None:
        for _ in range(count):
            self.world.next_day()
            self.world.push_harmless(commits)
            self.night()

    def triage(self, alert: AlertView, action: str) -> None:
        """Acknowledges an alert, mutes it for five days, accepts it or reopens it."""
        self.world.say(f"{action} alert {alert.id}")
        with self.warehouse.writing() as session:
            if action == "mute":
                triage.mute(session, alert.id, self.world.night + timedelta(days=5))
            else:
                getattr(triage, action)(session, alert.id)
        self.oracle.triaged(alert, action)
        self.look()

    def exclude(self, result_id: str, reason: str | None) -> None:
        """Excludes a result, or with no reason includes it again."""
        self.world.say(f"{'exclude' if reason else 'include'} result {result_id[:8]}")
        with self.warehouse.writing() as session:
            (triage.exclude if reason else triage.include)(session, result_id, reason)
        self.oracle.evidence_changed()

    def rows_by_hand(self) -> list[str]:
        """Returns tonight's rows of a history table that somebody kept before they had gpubench."""
        world = self.world
        self.oracle.note_the_day()
        self.oracle.kept_by_hand_since = min(self.oracle.kept_by_hand_since, world.night)
        return [
            f"{world.night},{HOST},{ENVIRONMENT},{series.model},{series.test},512,1,{world.head.id},"
            f"{world.machine.driver},{world.process_speed(world.head, series):.2f}"
            for series in world.series
        ]

    def import_history(self, rows: Sequence[str]) -> None:
        path = self._folder / "history.csv"
        path.write_text(
            "\n".join(["date,host,env,model,test,n_ubatch,fa,build_commit,driver,ts_mean", *rows])
        )
        (file,) = import_paths([path], ImportOptions(), self.warehouse).files
        if file.measurements != len(rows):
            raise ProductFault(f"the history was not imported: {file}")
        self.world.say(f"import {len(rows)} rows")


@contextmanager
def open_lab() -> Iterator[Lab]:
    """Yields a lab whose files are in memory, where the system has a folder for that."""
    seams = Seams()
    with tempfile.TemporaryDirectory(dir=_MEMORY_FOLDER if _MEMORY_FOLDER.is_dir() else None) as folder:
        variables = {
            "GPUBENCH_HOME": f"{folder}/home",
            "GPUBENCH_LOCK_DIR": f"{folder}/locks",
            "GPUBENCH_WAREHOUSE": "",
        }
        with patch.dict(os.environ, variables), seams.installed():
            lab = Lab(Path(folder), seams)
            try:
                yield lab
            finally:
                lab.warehouse.close()
