"""The names that a host's nights gave its model files. A history goes by the name, so a file keeps its own."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gpubench_ops.home import home, write_atomically
from gpubench_ops.llama.gguf.model_files import find_models, model_name, named_apart
from gpubench_ops.records import Model, Purpose, Record
from gpubench_ops.runner.attempt import RESULT_FILE

log = logging.getLogger(__name__)


class _Entry(Record):
    name: str
    path: Path
    expected: bool = True  # false once it was gone on a night that did not pin it


_ENTRIES = TypeAdapter(list[_Entry])


@dataclass(frozen=True)
class HostModels:
    readable: list[Model]
    lost: list[Model]  # deleted or unreadable, in a folder that the config still lists
    problems: list[str]


def host_models(host: str, folders: Sequence[Path]) -> HostModels:
    """Returns the models under a host's folders, by their remembered names. It changes nothing."""
    return _look(_read(host), folders)[0]


def remember_models(host: str, folders: Sequence[Path], is_pinned: Callable[[Model], bool]) -> None:
    """Saves the names of tonight's models. A lost one that is not pinned keeps its name, but is not missed."""
    models, entries = _look(_read(host), folders)
    expected = {model.name for model in [*models.readable, *filter(is_pinned, models.lost)]}
    entries = [entry.replace(expected=entry.name in expected) for entry in entries]
    # Unlike pydantic, json can write a path that is not UTF-8.
    write_atomically(_path(host), json.dumps([entry.model_dump() for entry in entries], default=str))


def _look(remembered: Sequence[_Entry], folders: Sequence[Path]) -> tuple[HostModels, list[_Entry]]:
    """Returns the models, and the entries with those of new files added."""
    found = find_models(folders)
    files = [model.path for model in found.models if model.path]
    entries = _with_names(remembered, files, found.unreadable)
    tops = [Path(folder).expanduser().absolute() for folder in folders]
    readable, lost = [], []
    # An unfinished download gets a name for tonight only.
    for entry in _with_names(entries, found.unreadable, files):
        if entry.path in files:
            readable.append(Model(name=entry.name, path=entry.path))
        elif entry.path in found.unreadable or (entry.expected and any(map(entry.path.is_relative_to, tops))):
            lost.append(Model(name=entry.name, path=entry.path))
    return HostModels(sorted(readable, key=lambda model: model.name), lost, found.problems), entries


def _with_names(known: Sequence[_Entry], files: Sequence[Path], others: Sequence[Path]) -> list[_Entry]:
    """Returns the entries with one for each of `files`. `others` are there too, and keep their names."""
    present = {os.path.realpath(file): file for file in (*files, *others)}
    here: dict[Path, _Entry] = {}
    gone = []
    for entry in known:
        # The same file may now be found first through a link.
        file = present.get(os.path.realpath(entry.path))
        if file and model_name(file) == model_name(entry.path):
            here.setdefault(file, entry.replace(path=file))
        else:
            gone.append(entry)
    newcomers: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        if file not in here:
            newcomers[model_name(file)].append(file)
    for name, namesakes in newcomers.items():
        for file in list(namesakes):
            if moved := _moved_from(gone, file, namesakes):
                gone.remove(moved)
                namesakes.remove(file)
                here[file] = _Entry(name=moved.name, path=file)
        taken = {entry.name for entry in (*here.values(), *gone)}
        for model, file in zip(
            named_apart(name, namesakes, taken) if namesakes else (), namesakes, strict=True
        ):
            here[file] = _Entry(name=model.name, path=file)
    return [*here.values(), *gone]


def _moved_from(gone: Sequence[_Entry], file: Path, namesakes: Sequence[Path]) -> _Entry | None:
    """Returns the entry of the file that this one was before it moved: the only namesake that fits."""
    lost = [entry for entry in gone if model_name(entry.path) == model_name(file)]
    if len(lost) == len(namesakes) == 1:
        return lost[0]
    lost = [entry for entry in lost if entry.path.parent.name == file.parent.name]
    rivals = [other for other in namesakes if other.parent.name == file.parent.name]
    return lost[0] if len(lost) == len(rivals) == 1 else None


def _path(host: str) -> Path:
    return home() / "models" / f"{host}.json"


def _read(host: str) -> list[_Entry]:
    try:
        return _ENTRIES.validate_python(json.loads(_path(host).read_bytes()))
    except FileNotFoundError:
        pass
    except (ValueError, ValidationError):
        log.warning("%s cannot be read, so the models' names are taken from earlier results", _path(host))
    return _from_results(host)


def _from_results(host: str) -> list[_Entry]:
    """Returns the latest name of each file in the nightly results on this machine. Last night's are expected."""
    seen = set()
    for file in (*home().glob(f"results/*/{RESULT_FILE}"), *home().glob(f"spool/*/{RESULT_FILE}")):
        with suppress(OSError, ValueError, LookupError, TypeError):  # the spool reports what is unreadable
            job = json.loads(file.read_bytes())["job"]
            if (job["host"], job["purpose"]) == (host, Purpose.NIGHTLY) and job["model"]["path"]:
                seen.add((job["night"], job["model"]["name"], Path(job["model"]["path"])))
    entries: list[_Entry] = []
    latest_first = sorted(seen, reverse=True)
    for night, name, path in latest_first:
        if not any(name == entry.name or path == entry.path for entry in entries):
            entries.append(_Entry(name=name, path=path, expected=night == latest_first[0][0]))
    return entries
