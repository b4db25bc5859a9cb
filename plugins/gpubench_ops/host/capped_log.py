"""Keeps a command's output within a size: the start names the build and device, and the end the fault."""

from pathlib import Path

LOG_LIMIT_BYTES = 4 * 2**20
_GAP = "[gpubench left out "


def is_capped(text: str) -> bool:
    """Tells whether some of the output was left out of this text."""
    return _GAP in text


class CappedLog:
    def __init__(self, path: Path | None = None, limit: int = LOG_LIMIT_BYTES) -> None:
        self._path = path
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self._dropped = 0
        if path:
            path.write_bytes(b"")

    def write(self, chunk: bytes) -> None:
        room = self._half - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        if (excess := len(self._tail) - self._half) > 0:
            del self._tail[:excess]
            self._dropped += excess
        self._append(chunk[:room])

    def close(self) -> None:
        self._append(self._ending())

    def text(self) -> str:
        return (bytes(self._head) + self._ending()).decode(errors="replace")

    def _ending(self) -> bytes:
        note = f"\n{_GAP}{self._dropped} bytes here]\n" if self._dropped else ""
        return note.encode() + bytes(self._tail)

    def _append(self, chunk: bytes) -> None:
        if not (self._path and chunk):
            return
        try:
            with self._path.open("ab") as file:
                file.write(chunk)
        except OSError:
            self._path = None  # on a full disk the pipe must still be drained, or the job would hang
