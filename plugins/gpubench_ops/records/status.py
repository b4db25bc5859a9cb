"""How a run ended, and why it was made."""

from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    OUT_OF_MEMORY = "out_of_memory"
    DEVICE_LOST = "device_lost"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    CPU_FALLBACK = "cpu_fallback"
    UNSUPPORTED = "unsupported"
    ENVIRONMENT_ERROR = "environment_error"
    BUILD_FAILED = "build_failed"
    CANCELLED = "cancelled"
    DEFERRED = "deferred"
    NO_RESULT = "no_result"
    WRONG_OUTPUT = "wrong_output"

    @property
    def is_failure(self) -> bool:
        return self not in (Status.OK, Status.DEFERRED)


class Purpose(StrEnum):
    NIGHTLY = "nightly"
    CONTROL = "control"
    MANUAL = "manual"
    CONFIRMATION = "confirmation"
    BISECTION = "bisection"
    BACKFILL = "backfill"
    IMPORTED = "imported"
    UNDONE = "undone"  # an import that was taken back


WATCHED_PURPOSES = (Purpose.NIGHTLY, Purpose.IMPORTED)
