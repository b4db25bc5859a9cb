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


class BuildFailed(JobFailed):
    """llama.cpp's source cannot be fetched, or does not compile."""

    def __init__(self, reason: str) -> None:
        super().__init__(Status.BUILD_FAILED, reason)


class BadEnvironment(JobFailed):
    """The host or the environment lacks something that the job needs."""

    def __init__(self, reason: str) -> None:
        super().__init__(Status.ENVIRONMENT_ERROR, reason)


class GpuMissing(BadEnvironment):
    """The driver does not list the GPU that the config names."""


class ProcessesWillNotEnd(BadEnvironment):
    """An earlier job's processes survive being killed, as those that wait on a hung GPU do."""


class TemporaryError(Exception):
    """Something outside is out of order. Nothing is lost, and the same call may work later."""
