"""What a host remembers between processes without the warehouse: a pause, a dead GPU, its latest night."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, timedelta
from pathlib import Path

import psutil
from pydantic import ConfigDict, ValidationError

from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.records import Job, Purpose, Record, utc_now
from gpubench_ops.records.history import latest_possible_night

log = logging.getLogger(__name__)

_GAP = timedelta(days=2)  # a night this long after the last may come from a wrong clock
_CLOCK_SLACK = timedelta(hours=1)  # a round number, well above a clock's usual corrections


class Holder(Record):
    """A run that is between `before` and `after`. One that was killed outright must not hold on for ever."""

    purpose: Purpose
    since: datetime
    until: datetime
    pid: int | None = None  # if the run is one process

    @property
    def alive(self) -> bool:
        if self.since > utc_now() + _CLOCK_SLACK:  # the clock was ahead, so neither time can be trusted
            return False
        return psutil.pid_exists(self.pid) and self._same_boot() if self.pid else utc_now() < self.until

    def _same_boot(self) -> bool:
        return self.since.timestamp() >= psutil.boot_time()


class HostState(Record):
    model_config = ConfigDict(frozen=False, validate_assignment=True)

    paused_until: datetime | None = None
    stopped: str | None = None  # why no job runs
    stopped_by: Job | None = None
    latest_night: date | None = None
    night_before_gap: date | None = None  # the latest again, if the gap turns out to be a wrong clock
    holders: dict[str, Holder] = {}

    @property
    def paused(self) -> bool:
        return self.paused_until is not None and self.paused_until > utc_now()

    @property
    def refusal(self) -> str | None:
        if self.paused:
            return f"the host is paused until {self.paused_until:%Y-%m-%d %H:%M %Z}"
        return self.stopped and f"the host is stopped: {self.stopped}"

    @property
    def live_holders(self) -> dict[str, Holder]:
        return {user: holder for user, holder in self.holders.items() if holder.alive}

    @property
    def ahead_of_backfills(self) -> Holder | None:
        """Any other run goes first: the night, its confirmations, and whatever somebody waits for."""
        return next((h for h in self.live_holders.values() if h.purpose is not Purpose.BACKFILL), None)

    def note_night(self, night: date) -> None:
        if self.latest_night and night > self.latest_night + _GAP:
            self.night_before_gap = self.latest_night
        self.latest_night = max(night, self.latest_night or night)

    def is_old_night(self, night: date) -> bool:
        return self.latest_night is not None and night < self.latest_night


def _path(host: str) -> Path:
    return state_folder("hosts") / f"{host}.json"


def read_host_state(host: str) -> HostState:
    path = _path(host)
    try:
        state = HostState.model_validate_json(path.read_bytes()) if path.exists() else HostState()
    except ValidationError:
        log.warning("%s cannot be read, so the host counts as neither paused nor stopped", path)
        return HostState()
    nights = (state.latest_night, state.night_before_gap)
    state.latest_night = next((night for night in nights if night and night <= latest_possible_night()), None)
    return state


@contextmanager
def changing_host_state(host: str) -> Iterator[HostState]:
    """Yields the host's state under a lock, and saves what the block assigns to it."""
    with lock(_path(host).with_suffix(".lock")):
        state = read_host_state(host)
        yield state
        write_atomically(_path(host), state.model_dump_json(), mode=0o600)
