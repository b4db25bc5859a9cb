"""The errors that are expected, and so are shown or stored without a traceback."""

from pathlib import Path

from gpubench_ops.records.status import Status


class InputError(Exception):
    """Bad usage or input. The message names the file, the place and the cause."""

    @classmethod
    def at(cls, path: Path | str, line: int | None, cause: str) -> "InputError":
        return cls(f"{path}: {cause}" if line is None else f"{path}:{line}: {cause}")


class JobFailed(Exception):
    """Ends a job. The points that it has not measured get this status and reason."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason


class GpuMissing(JobFailed):
    """The driver does not list the GPU that the config names."""

    def __init__(self, reason: str) -> None:
        super().__init__(Status.ENVIRONMENT_ERROR, reason)


class ProcessesWillNotEnd(JobFailed):
    """An earlier job's processes survive being killed, as those that wait on a hung GPU do."""

    def __init__(self, reason: str) -> None:
        super().__init__(Status.ENVIRONMENT_ERROR, reason)


class TemporaryError(Exception):
    """Something outside is out of order. Nothing is lost, and the same call may work later."""
