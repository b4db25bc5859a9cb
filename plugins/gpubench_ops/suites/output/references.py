"""The logits that a build's output is held to. They are files on the measuring machine, within a size limit."""

import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from gpubench_ops.home import draft_of, state_folder
from gpubench_ops.records import content_id
from gpubench_ops.suites.output.logits import Digest

LIMIT_BYTES = 2 * 2**30  # about 500 references
_STANDING, _SPARE = "standing", "spare"
_PASSES, _NOTES = ("batch", "decode"), ("label", "floor", "frame", "origin", "acceptances")


@dataclass(frozen=True)
class Reference:
    label: str  # whose output it is
    floor: float  # the divergence between its own two passes, which is what harmless rounding comes to here
    batch: Digest
    decode: Digest
    # The files of release 0.2.0 have none of these.
    frame: str = ""  # what came before the text
    origin: str = ""  # this and the next are as in GoodOutput
    acceptances: int = 0


class References:
    """Those of one model file, text and size of pass, by name.

    A standing one is what some case is held to now. A spare one is only kept in case a backfill, or somebody's
    accepting an alert, asks for it, so spare ones are deleted first.
    """

    def __init__(self, *circumstances: object) -> None:
        self._circumstances = circumstances

    def _path(self, name: str, kind: str) -> Path:
        return state_folder("references", kind) / f"{content_id(name, self._circumstances)}.npz"

    def read(self, name: str) -> Reference | None:
        """Returns None for a damaged file too, which is as lost as one that is missing."""
        for path in (self._path(name, kind) for kind in (_STANDING, _SPARE)):
            with (
                suppress(OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile),
                np.load(path) as stored,
            ):
                batch, decode = (
                    Digest(*(stored[f"{one}_{field.name}"][()] for field in fields(Digest)))
                    for one in _PASSES
                )
                os.utime(path)  # the least recently used goes first
                notes = {note: stored[note].item() for note in _NOTES if note in stored}
                return Reference(batch=batch, decode=decode, **notes)
        return None

    def write(self, name: str, reference: Reference, *, standing: bool) -> None:
        arrays = {f"{one}_{k}": v for one in _PASSES for k, v in vars(getattr(reference, one)).items()}
        with draft_of(self._path(name, _STANDING if standing else _SPARE)) as draft, draft.open("wb") as file:
            np.savez(file, **{note: getattr(reference, note) for note in _NOTES}, **arrays)
        _trim()


def _trim() -> None:
    found = []
    for path in state_folder("references").glob("*/*.npz"):
        with suppress(FileNotFoundError):  # another GPU's job may be trimming too
            facts = path.stat()
            found.append((path.parent.name == _STANDING, facts.st_mtime, facts.st_size, path))
    excess = sum(size for _, _, size, _ in found) - LIMIT_BYTES
    for _, _, size, path in sorted(found):
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= size
