"""Takes a host for benchmarking and gives it back: `before`, `refresh`, and `after`."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from gpubench_ops.config import Config
from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.night import gpu_health
from gpubench_ops.night.cases import is_pinned_on
from gpubench_ops.night.environments import run_on_host
from gpubench_ops.night.host_state import Holder, changing_host_state, read_host_state
from gpubench_ops.night.model_names import remember_models
from gpubench_ops.night.running import gpu_check_job
from gpubench_ops.records import Environment, Job, Purpose, Result, Task, new_id, utc_now
from gpubench_ops.runner.attempt import attempt

log = logging.getLogger(__name__)

_GRACE = timedelta(hours=1)


@dataclass
class HostSession:
    """Runs may overlap, as a backfill and the night do: the first runs `before`, and the last `after`.

    A run of several processes makes a session with the same `user` in each. A run of one gives its `pid`.
    """

    config: Config
    host: str
    user: str
    night: date
    purpose: Purpose
    folder: Path  # for the commands' results
    pid: int | None = None
    results: list[Result] = field(default_factory=list)

    def open(self) -> None:
        self._resume_if_alive()
        if read_host_state(self.host).refusal and self.purpose is not Purpose.MANUAL:
            return
        now = utc_now()
        until = now + timedelta(hours=self.config.hosts[self.host].window_hours) + _GRACE
        with self._handing_over():
            with changing_host_state(self.host) as state:
                holders = state.live_holders
                ours = Holder(purpose=self.purpose, since=now, until=until, pid=self.pid)
                state.holders = {**holders, self.user: ours}
            if not holders:
                self._run(Task.BEFORE, self.config.hosts[self.host].before)

    def begin_night(self) -> None:
        """Notes the night, refreshes the environments, and remembers the models' names."""
        with changing_host_state(self.host) as state:
            state.note_night(self.night)
        if state.refusal or state.is_old_night(self.night):
            return
        for environment in self.config.environments(self.host):
            if not environment.variant:
                self._run(Task.REFRESH, environment.refresh, environment)
        remember_models(
            self.host, self.config.hosts[self.host].models, partial(is_pinned_on, self.config, self.host)
        )

    def close(self) -> None:
        with self._handing_over():
            with changing_host_state(self.host) as state:
                was_held = bool(state.holders)
                state.holders = {user: h for user, h in state.live_holders.items() if user != self.user}
            if was_held and not state.holders:
                was_cancelled = cancelled.is_set()
                cancelled.clear()  # `after` runs even then
                self._run(Task.AFTER, self.config.hosts[self.host].after)
                if was_cancelled:
                    cancelled.set()

    def _handing_over(self) -> AbstractContextManager[None]:
        """One run's `after` must not follow the next one's `before`."""
        return lock(state_folder("hosts") / f"{self.host}.hand-over")

    def _resume_if_alive(self) -> None:
        job = read_host_state(self.host).stopped_by
        if job and gpu_health.probe(job) is None:
            log.info("GPU %s answers again", job.gpu.name)
            with changing_host_state(self.host) as state:
                state.stopped = state.stopped_by = None
            with attempt(gpu_check_job(job, self.night), self.folder) as this:
                pass
            self.results.append(this.result)

    def _run(self, task: Task, command: tuple[str, ...], environment: Environment | None = None) -> None:
        if not command:
            return
        log.info("Running the `%s` command%s", task, f" of {environment.name}" if environment else "")
        is_rerun = self.purpose is Purpose.NIGHTLY and read_host_state(self.host).is_old_night(self.night)
        job = Job(
            task=task,
            purpose=Purpose.BACKFILL if is_rerun else self.purpose,
            night=self.night,
            host=self.host,
            environment=environment or Environment(name="host"),
        )
        self.results.append(run_on_host(job, command, self.folder))
        if detail := self.results[-1].detail:
            log.warning("  %s", detail)


@contextmanager
def host_taken(config: Config, host: str, purpose: Purpose, results: Path) -> Iterator[HostSession]:
    night = config.night_of(utc_now())
    session = HostSession(config, host, new_id(), night, purpose, results, pid=os.getpid())
    try:
        session.open()
        yield session
    finally:
        session.close()


def host_held_for(config: Config, job: Job, user: str, results: Path) -> AbstractContextManager[object]:
    """Takes the host for one job whose run no longer holds it, as when a finished task is run again."""
    is_too_late = job.deadline and job.deadline <= utc_now()
    if is_too_late or user in read_host_state(job.host).live_holders:
        return nullcontext()
    return host_taken(config, job.host, job.purpose, results)


def give_back(config: Config, host: str, results: Path) -> None:
    """For when Airflow stops: its runs, which are not one process, cannot give the host back themselves."""
    for user, holder in read_host_state(host).holders.items():
        if holder.pid is None or not holder.alive:
            HostSession(config, host, user, config.night_of(holder.since), holder.purpose, results).close()
