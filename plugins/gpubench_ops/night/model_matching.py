"""Tells which of tonight's files is which remembered model: by its contents first, and then by its place."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.home import home
from gpubench_ops.llama.gguf.model_files import (
    Stamp,
    cached_hash,
    content_hash,
    last_hashed,
    model_name,
    named_apart,
    names_of,
    shards,
)
from gpubench_ops.records import Model, Record

log = logging.getLogger(__name__)


def _hashes() -> Path:
    return home() / "cache" / "models"


class RememberedModel(Record):
    """A model's name, and the file that last had it."""

    name: str
    path: Path
    expected: bool = True  # false once it was gone on a night that did not pin it
    stamps: tuple[Stamp, ...] = ()
    contents: str | None = None  # their hash. Measuring takes it, so a model that is never run is not read

    @property
    def model(self) -> Model:
        return Model(name=self.name, path=self.path)

    def with_contents(self) -> "RememberedModel":
        if self.contents:
            return self
        stamps = self.stamps or last_hashed(self.path, _hashes())
        return self.replace(stamps=stamps, contents=cached_hash(stamps, _hashes()))


def place_of(file: Path) -> tuple[str, str]:
    """Is the same for a file that is now found first through a link."""
    return os.path.realpath(file), model_name(file)


@dataclass
class Matching:
    """Each file's entry is in `here`, and the entries that are left over are in `gone`."""

    here: dict[Path, RememberedModel]
    gone: list[RememberedModel]
    _stamps: dict[Path, tuple[Stamp, ...]]

    @classmethod
    def of(
        cls, entries: Sequence[RememberedModel], files: Sequence[Path], unreadable: Sequence[Path]
    ) -> "Matching":
        matching = cls({}, list(entries), {file: _stamps(file) for file in files})
        matching._match_unchanged()
        matching._match_contents()
        matching._match_places([*files, *unreadable])
        matching._match_unread()
        matching._name_the_rest(files)
        return matching

    def name_for_tonight(self, files: Sequence[Path]) -> list[Model]:
        """Returns these files as models, without remembering the names that it has to make up."""
        named = [self.here[file].model for file in files if file in self.here]
        return named + self._with_free_names([file for file in files if file not in self.here])

    def give(self, entry: RememberedModel, file: Path) -> None:
        """Makes a file the model of an entry that is gone."""
        self.gone.remove(entry)
        if earlier := self.here.get(file):
            self.gone.append(earlier.replace(expected=False))
        stamps = self._stamps.get(file) or entry.stamps  # an unreadable file says nothing new
        contents = entry.contents if stamps == entry.stamps else cached_hash(stamps, _hashes())
        self.here[file] = RememberedModel(name=entry.name, path=file, stamps=stamps, contents=contents)

    def _match_unchanged(self) -> None:
        files = {stamps: file for file, stamps in self._stamps.items() if stamps}
        for entry in list(self.gone):
            if entry.contents and (file := files.pop(entry.stamps, None)):
                self.give(entry, file)

    def _match_contents(self) -> None:
        """Reads only the files that have the size of a model which is not where it was."""
        sought = [entry for entry in self.gone if entry.contents]
        sizes = {_size(entry.stamps) for entry in sought}
        contents = {
            file: _contents(file, stamps)
            for file, stamps in self._stamps.items()
            if file not in self.here and _size(stamps) in sizes
        }
        pairs = [(entry, file) for entry in sought for file in contents if contents[file] == entry.contents]
        for entry, file in sorted(pairs, key=lambda pair: _likeness(*pair), reverse=True):
            if entry in self.gone and file not in self.here:
                self.give(entry, file)

    def _match_places(self, files: Sequence[Path]) -> None:
        """A file that was replaced where it stood keeps its history, and its hash tells of the change."""
        free = {place_of(file): file for file in files if file not in self.here}
        for entry in list(self.gone):
            if file := free.pop(place_of(entry.path), None):
                self.give(entry, file)

    def _match_unread(self) -> None:
        """A model that no night has got as far as reading is known by what a rename leaves alone."""
        for entry in [entry for entry in self.gone if entry.stamps and not entry.contents]:
            free = (file for file in self._stamps if file not in self.here)
            if file := next((f for f in free if _unplaced(self._stamps[f]) == _unplaced(entry.stamps)), None):
                self.give(entry, file)

    def _name_the_rest(self, files: Sequence[Path]) -> None:
        for file in files:
            if file not in self.here and (entry := self._moved_from(file, files)):
                self.give(entry, file)
        for model in self._with_free_names([file for file in files if file not in self.here]):
            assert model.path
            stamps = self._stamps[model.path]
            self.here[model.path] = RememberedModel(
                name=model.name, path=model.path, stamps=stamps
            ).with_contents()

    def _moved_from(self, file: Path, files: Sequence[Path]) -> RememberedModel | None:
        """Returns the entry of the file that this one was before it moved: the only namesake that fits."""
        name = model_name(file)
        lost = [entry for entry in self.gone if name in map(model_name, names_of(entry.model))]
        rivals = [other for other in files if other not in self.here and model_name(other) == name]
        if not len(lost) == len(rivals) == 1:
            lost = [entry for entry in lost if entry.path.parent.name == file.parent.name]
            rivals = [other for other in rivals if other.parent.name == file.parent.name]
        return lost[0] if len(lost) == len(rivals) == 1 else None

    def _with_free_names(self, files: Sequence[Path]) -> list[Model]:
        namesakes: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            namesakes[model_name(file)].append(file)
        taken = {entry.name for entry in (*self.here.values(), *self.gone)}
        return [model for name, group in namesakes.items() for model in named_apart(name, group, taken)]


def _likeness(entry: RememberedModel, file: Path) -> tuple[bool, ...]:
    """Ranks the ways to pair several copies of one model."""
    same_name, folder = model_name(entry.path) == model_name(file), entry.path.parent
    return entry.expected, same_name, folder == file.parent, folder.name == file.parent.name


def _size(stamps: Sequence[Stamp]) -> int:
    return sum(stamp.size for stamp in stamps)


def _unplaced(stamps: Sequence[Stamp]) -> list[tuple[int, int]]:
    return [(stamp.size, stamp.mtime_ns) for stamp in stamps]


def _stamps(file: Path) -> tuple[Stamp, ...]:
    with suppress(InputError, OSError):  # it went a moment ago, which measuring will report
        return tuple(map(Stamp.of, shards(file)))
    return ()


def _contents(file: Path, stamps: Sequence[Stamp]) -> str | None:
    if known := cached_hash(stamps, _hashes()):
        return known
    log.info("Reading %s, to see whether it is a model that has moved", file)
    with suppress(InputError):
        return content_hash(file, _hashes())
    return None
