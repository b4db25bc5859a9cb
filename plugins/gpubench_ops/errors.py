"""The errors that a user can mend. Front ends print them without a traceback."""

from pathlib import Path


class InputError(Exception):
    """Bad usage or input. The message names the file, the place and the cause."""

    @classmethod
    def at(cls, path: Path | str, line: int | None, cause: str) -> "InputError":
        return cls(f"{path}: {cause}" if line is None else f"{path}:{line}: {cause}")
