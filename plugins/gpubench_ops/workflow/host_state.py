"""What a host remembers between processes without the warehouse: a pause, a dead GPU, its latest night."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime
from pathlib import Path

from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.records import Job, Record, utc_now


class HostState(Record):
    paused_until: datetime | None = None
    stopped: str | None = None  # why no job runs
    stopped_by: Job | None = None
    latest_night: date | None = None
    users: dict[str, datetime] = {}  # who is between `before` and `after`, and since when

    @property
    def refusal(self) -> str | None:
        if self.paused_until and self.paused_until > utc_now():
            return f"the host is paused until {self.paused_until:%Y-%m-%d %H:%M %Z}"
        return self.stopped and f"the host is stopped: {self.stopped}"


def _path(host: str) -> Path:
    return state_folder("hosts") / f"{host}.json"


def read_host_state(host: str) -> HostState:
    path = _path(host)
    return HostState.model_validate_json(path.read_bytes()) if path.exists() else HostState()


@contextmanager
def changing_host_state(host: str) -> Iterator[tuple[HostState, dict[str, object]]]:
    """Yields the state, and a dict to put the changed fields in."""
    with lock(_path(host).with_suffix(".lock")):
        state = read_host_state(host)
        changes: dict[str, object] = {}
        yield state, changes
        write_atomically(_path(host), state.model_copy(update=changes).model_dump_json(), mode=0o600)


def update_host_state(host: str, **fields: object) -> None:
    with changing_host_state(host) as (_, changes):
        changes |= fields
