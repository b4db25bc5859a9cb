"""SIGKILL at random moments of measuring and loading. Is a result lost or doubled, or anything left behind?

python -m benchmarks.warehouse.fault_drill --bin-dir LLAMA_BIN [--warehouse URL_OF_AN_EMPTY_DATABASE]
"""

import argparse
import multiprocessing
import os
import random
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import yaml
from sqlalchemy import event, true

from gpubench_ops.config import load_config
from gpubench_ops.filelock import try_lock
from gpubench_ops.home import home
from gpubench_ops.host.locks import lock_folder
from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model
from gpubench_ops.night.manual import ManualRequest, plan_request
from gpubench_ops.night.running import run_job
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Job, Result, Status, new_id
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.results import StoredResult, read_results

PHASES = ("measuring", "checking", "storing")
_AIMS = ("measuring", "storing", "measuring", "checking")
_CLEAN_UP_LIMIT_S = 60
_SMALL_GDN = {"prompts": [8], "generations": [4], "sweep_ubatches": [], "kernel_prompt": None, "repeats": 2}
# A witness that owes nothing to gpubench's locks. The sleep stands for a process that would keep the GPU.
_WITNESS = """#!/bin/sh
exec 9>> {device}
flock --nonblock 9 || echo shared >> {device}
sleep 600 > /dev/null 2>&1 &
exec {program} "$@"
"""
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Outcome:
    kills: dict[str, int]
    stored_before: int
    finished: int  # seen on disk, or returned to the process that measured
    stored_after: int
    cancelled: int
    faults: dict[str, int]  # all should be 0


class Drill:
    def __init__(self, folder: Path, bin_dir: Path, model: Path, backend: str) -> None:
        self._device, self._ledger = folder / "device", folder / "ledger"
        self._device.touch()
        self._finished: dict[str, Result] = {}
        self._job = self._plan(folder, bin_dir, model, backend)

    def _plan(self, folder: Path, bin_dir: Path, model: Path, backend: str) -> Job:
        (folder / "bin").mkdir()
        for name in ("llama-bench", "llama-completion"):
            paths = {"device": self._device, "program": bin_dir.absolute() / name}
            (folder / "bin" / name).write_text(
                _WITNESS.format(**{k: shlex.quote(str(v)) for k, v in paths.items()})
            )
            (folder / "bin" / name).chmod(0o755)
        environments = {"drill": {"backend": backend, "bin_dir": str(folder / "bin")}}
        host = {"gpus": {"gpu0": {}}, "models": [str(model.absolute())], "environments": environments}
        (folder / "drill.yaml").write_text(
            yaml.safe_dump({"hosts": {"drill": host}, "suites": {"gdn": _SMALL_GDN}})
        )
        return plan_request(load_config(folder / "drill.yaml"), "drill", ManualRequest(["gdn"])).jobs[0]

    def _work(self, enter: Callable[[str], None] = lambda phase: None) -> None:
        """What a task does. Its job is a new one, so two good results of one job would be a double."""
        with closing(open_warehouse()) as warehouse:
            enter("measuring")
            results = run_job(self._job.replace(id=new_id()), spool_folder())
            with self._ledger.open("a") as ledger:
                ledger.write("".join(f"{result.id}\n" for result in results))
            enter("checking")
            event.listen(warehouse.engine, "engine_connect", lambda connection: enter("storing"), once=True)
            load_spool(warehouse)
            enter("done")

    def _start(
        self, aim: str = "", delay_s: float = 0
    ) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        """It kills itself so long into the phase `aim`. On a busy machine, another process would come too late."""
        news, theirs = _FORK.Pipe(duplex=False)

        def enter(phase: str) -> None:
            theirs.send(phase)
            if phase == aim:
                timer = threading.Timer(delay_s, os.kill, [os.getpid(), signal.SIGKILL])
                timer.daemon = True
                timer.start()

        process = _FORK.Process(target=self._work, args=[enter])
        process.start()
        theirs.close()
        return process, news

    def _time_phases(self) -> dict[str, float]:
        process, news = self._start()
        moments = [(news.recv(), time.monotonic())[1] for _ in range(len(PHASES) + 1)]
        process.join()
        return {phase: moments[index + 1] - moments[index] for index, phase in enumerate(PHASES)}

    def _kill_one(self, aim: str, delay_s: float, *, with_rival: bool) -> str:
        """Returns the phase that the signal hit. A rival wants the GPU and the spool at that moment."""
        victim, news = self._start(aim, delay_s)
        while (phase := news.recv()) not in (aim, "done"):
            pass
        rival = _FORK.Process(target=self._work) if with_rival else None
        if rival:
            rival.start()
        victim.join()
        try:
            while news.poll():
                phase = news.recv()
        except EOFError:
            pass
        if rival:
            rival.join()
        if victim.exitcode not in (0, -signal.SIGKILL) or (rival and rival.exitcode):
            raise RuntimeError("a process failed by itself")
        return str(phase)

    def _note_finished(self) -> None:
        for path in (*home().glob("spool/*/result.json"), *home().glob("results/*/result.json")):
            if path.parent.name not in self._finished:
                self._finished[path.parent.name] = Result.model_validate_json(path.read_bytes())

    def _left_behind(self) -> tuple[bool, int]:
        """Whether a process is left, and how many locks. No other job runs that could clear them."""
        deadline = time.monotonic() + _CLEAN_UP_LIMIT_S
        while True:
            locks = sum(
                map(_is_held, [*lock_folder().iterdir(), *home().glob(".*.lock"), *spool_folder().iterdir()])
            )
            left = _is_held(self._device), locks + len(list(lock_folder().glob("GPUBENCH_RUN_*")))
            if not any(left) or time.monotonic() > deadline:
                return left
            time.sleep(0.05)

    def run(self, kills: int, seed: int) -> Outcome:
        chance, hits = random.Random(seed), Counter[str]()
        self._work()  # pays for the imports, which every fork then has
        durations, before = self._time_phases(), _stored()
        if any(stored.result.status is not Status.OK for stored in before):
            raise RuntimeError(f"the job fails with no fault at all: {before[-1].result.detail}")
        processes_left = locks_left = 0
        while (landed := sum(hits[phase] for phase in PHASES)) < kills:
            aim = _AIMS[landed % len(_AIMS)]
            hit = self._kill_one(aim, chance.uniform(0, durations[aim]), with_rival=landed % 8 in (2, 5))
            hits[hit] += 1
            if hit == "done":  # the machine has become faster
                durations[aim] *= 0.9
            process_left, locks = self._left_behind()
            processes_left, locks_left = processes_left + process_left, locks_left + locks
            self._note_finished()
        with closing(open_warehouse()) as warehouse:
            load_spool(warehouse)
        after = {stored.result.id: stored.result for stored in _stored()}
        finished = {id_ for id_, result in self._finished.items() if result.status is Status.OK}
        finished |= set(self._ledger.read_text().split())
        statuses = Counter(result.status for result in after.values())
        faults = {
            "lost": len((finished | self._finished.keys()) - after.keys()),
            "doubled": len(after) - len({result.job.id for result in after.values()}),
            "stored unlike their file": sum(
                after.get(id_, seen) != seen for id_, seen in self._finished.items()
            ),
            "failed": len(after) - statuses[Status.OK] - statuses[Status.CANCELLED],
            "left in the spool": len(list(spool_folder().glob("*/*.json"))),
            "kills that left a process": processes_left,
            "locks left": locks_left,
            "times two jobs shared the device": len(self._device.read_text().split()),
        }
        by_phase = {phase: hits[phase] for phase in PHASES}
        return Outcome(
            by_phase, len(before), len(finished), statuses[Status.OK], statuses[Status.CANCELLED], faults
        )


def _is_held(path: Path) -> bool:
    if path.name.startswith("GPUBENCH_RUN_"):  # looking would make it again, once it has gone
        return False
    with try_lock(path) as free:
        return not free


def _stored() -> list[StoredResult]:
    with closing(open_warehouse()) as warehouse, warehouse.reading() as session:
        return read_results(session, true())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin-dir", type=Path, required=True, help="llama.cpp's programs")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--warehouse", default="", help="default: a new SQLite file")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpubench-drill-") as name:
        folder = Path(name)
        os.environ.update(
            GPUBENCH_HOME=f"{folder}/home",
            GPUBENCH_LOCK_DIR=f"{folder}/locks",
            GPUBENCH_WAREHOUSE=arguments.warehouse,
        )
        if _stored():
            parser.error("the warehouse must be empty")
        write_gdn_model("tiny", folder / "tiny.gguf")
        drill = Drill(folder, arguments.bin_dir, folder / "tiny.gguf", arguments.backend)
        outcome = drill.run(arguments.kills, arguments.seed)
    print("SIGKILLs:", ", ".join(f"{count} while {phase}" for phase, count in outcome.kills.items()))
    print(f"good results in the warehouse before: {outcome.stored_before}")
    print(f"finished by the end, those included: {outcome.finished}")
    print(f"good results in the warehouse after: {outcome.stored_after}")
    print(f"killed attempts stored as cancelled: {outcome.cancelled}")
    for fault, count in outcome.faults.items():
        print(f"{fault}: {count}")
    return int(any(outcome.faults.values()) or outcome.finished != outcome.stored_after)


if __name__ == "__main__":
    sys.exit(main())
