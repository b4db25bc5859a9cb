"""Takes a host for benchmarking and gives it back: `before`, `refresh`, and `after`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

from gpubench_ops.config import Config
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.records import Environment, Job, Model, Purpose, Result, new_id, utc_now
from gpubench_ops.suites.attempt import attempt
from gpubench_ops.workflow import gpu_health
from gpubench_ops.workflow.environments import chore, run_on_host
from gpubench_ops.workflow.host_state import changing_host_state, read_host_state, update_host_state
from gpubench_ops.workflow.running import HOST_STOPPED

log = logging.getLogger(__name__)

# A run that was killed outright never gives the host back; it must not keep `after` from others.
_FORGET_AFTER = timedelta(hours=20)


class HostSession:
    """Runs may overlap, as a backfill and the night do: the first runs `before`, and the last `after`."""

    def __init__(
        self, config: Config, host: str, user: str, night: date, purpose: Purpose, results: Path
    ) -> None:
        self._config = config
        self._settings = config.hosts[host]
        self._host = host
        self._user = user
        self._night = night
        self._purpose = purpose
        self._folder = results
        self.results: list[Result] = []

    def open(self) -> None:
        self._resume_if_alive()
        if read_host_state(self._host).refusal and self._purpose is not Purpose.MANUAL:
            return
        with changing_host_state(self._host) as (state, changes):
            changes["users"] = {**state.users, self._user: utc_now()}
        self._run("before", self._settings.before)

    def begin_night(self) -> None:
        with changing_host_state(self._host) as (state, changes):
            changes["latest_night"] = max(self._night, state.latest_night or self._night)
        if state.refusal:
            return
        for environment in self._config.environments(self._host):
            if not environment.variant:
                self._run("refresh", environment.refresh, environment)

    def close(self) -> None:
        with changing_host_state(self._host) as (state, changes):
            others = {
                user: since
                for user, since in state.users.items()
                if user != self._user and utc_now() - since < _FORGET_AFTER
            }
            changes["users"] = others
        if self._user in state.users and not others:
            was_cancelled = cancelled.is_set()
            cancelled.clear()  # `after` runs even then
            self._run("after", self._settings.after)
            if was_cancelled:
                cancelled.set()

    def _resume_if_alive(self) -> None:
        job = read_host_state(self._host).stopped_by
        if job and gpu_health.probe(job) is None:
            log.info("GPU %s answers again", job.gpu.name)
            update_host_state(self._host, stopped=None, stopped_by=None)
            tonight = job.model_copy(update={"night": self._night})
            with attempt(chore(tonight, HOST_STOPPED, job.gpu.name), self._folder) as this:
                pass
            self.results.append(this.result)

    def _run(self, name: str, command: tuple[str, ...], environment: Environment | None = None) -> None:
        if not command:
            return
        log.info("Running the `%s` command%s", name, f" of {environment.name}" if environment else "")
        job = Job(
            suite=name,
            purpose=self._purpose,
            night=self._night,
            host=self._host,
            environment=environment or Environment(name="host"),
            model=Model(name=""),
        )
        self.results.append(run_on_host(job, command, self._folder))
        if detail := self.results[-1].detail:
            log.warning("  %s", detail)


@contextmanager
def host_taken(config: Config, host: str, purpose: Purpose, results: Path) -> Iterator[HostSession]:
    session = HostSession(config, host, new_id(), config.night_of(utc_now()), purpose, results)
    try:
        session.open()
        yield session
    finally:
        session.close()
