"""The names that a host's nights gave its models. A history goes by the name, so a model keeps its own."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gpubench_ops.home import home, write_atomically
from gpubench_ops.llama.gguf.model_files import find_models
from gpubench_ops.night.model_matching import Matching, RememberedModel, place_of
from gpubench_ops.records import Model, Purpose
from gpubench_ops.runner.attempt import RESULT_FILE

log = logging.getLogger(__name__)

_ENTRIES = TypeAdapter(list[RememberedModel])


@dataclass(frozen=True)
class HostModels:
    readable: list[Model]
    lost: list[Model]  # deleted or unreadable, in a folder that the config still lists
    problems: list[str]
    copies: dict[str, str] = field(default_factory=dict)  # for a lost model, another with its contents


def host_models(host: str, folders: Sequence[Path]) -> HostModels:
    """Returns the models under a host's folders, by their remembered names. It remembers nothing."""
    return _look(_read(host), folders)[0]


def remember_models(host: str, folders: Sequence[Path], is_pinned: Callable[[Model], bool]) -> None:
    """Saves the names of tonight's models. A lost one that is not pinned keeps its name, but is not missed."""
    remembered = _read(host)
    models, matching = _look(remembered, folders)
    paths = {entry.name: entry.path for entry in remembered}
    for model in models.readable:
        if paths.get(model.name, model.path) != model.path:
            log.info("The model %s is now the file %s, and keeps its name", model.name, model.path)
    expected = {model.name for model in [*models.readable, *filter(is_pinned, models.lost)]}
    entries = [*matching.here.values(), *matching.gone]
    _write(host, [entry.replace(expected=entry.name in expected) for entry in entries])


def follow_aliases(host: str, folders: Sequence[Path], renamed: Mapping[str, str]) -> None:
    """Lets a copy stand in for a lost model whose history it shares. `renamed` gives old names' current ones.

    A copy that was measured beside its original has a name of its own, so only a person can say that they are one.
    """
    if not renamed:
        return
    models, matching = _look(_read(host), folders)
    missed = [entry for entry in matching.gone if entry.model in models.lost]
    for entry in missed:
        for file, copy in matching.here.items():
            is_joined = renamed.get(entry.name, entry.name) == renamed.get(copy.name, copy.name)
            if is_joined and entry.contents in (None, copy.contents):
                matching.give(entry, file)
                _write(host, [*matching.here.values(), *matching.gone])
                break


def as_it_is_now(host: str, folders: Sequence[Path], model: Model) -> Model:
    """Returns an earlier night's model with the file that it has today."""
    found = host_models(host, folders).readable if model.path else []
    return next((now for now in found if now.name == model.name), model)


def _look(remembered: Sequence[RememberedModel], folders: Sequence[Path]) -> tuple[HostModels, Matching]:
    found = find_models(folders)
    files = [model.path for model in found.models if model.path]
    matching = Matching.of([entry.with_contents() for entry in remembered], files, found.unreadable)
    readable = sorted((matching.here[file] for file in files), key=lambda entry: entry.name)
    tops = [Path(folder).expanduser().absolute() for folder in folders]
    # A model that another was moved over has been replaced on purpose, and its path would measure that other.
    taken = set(map(place_of, matching.here))
    missed = [
        entry
        for entry in matching.gone
        if entry.expected and place_of(entry.path) not in taken and any(map(entry.path.is_relative_to, tops))
    ]
    lost = [*matching.name_for_tonight(found.unreadable), *(entry.model for entry in missed)]
    holders = {entry.contents: entry.name for entry in readable if entry.contents}
    copies = {entry.name: holders[entry.contents] for entry in missed if entry.contents in holders}
    return HostModels([entry.model for entry in readable], lost, found.problems, copies), matching


def _write(host: str, entries: Sequence[RememberedModel]) -> None:
    # Unlike pydantic, json can write a path that is not UTF-8.
    write_atomically(_path(host), json.dumps([entry.model_dump() for entry in entries], default=str))


def _path(host: str) -> Path:
    return home() / "models" / f"{host}.json"


def _read(host: str) -> list[RememberedModel]:
    try:
        return _ENTRIES.validate_python(json.loads(_path(host).read_bytes()))
    except FileNotFoundError:
        pass
    except (ValueError, ValidationError):
        log.warning("%s cannot be read, so the models' names are taken from earlier results", _path(host))
    return _from_results(host)


def _from_results(host: str) -> list[RememberedModel]:
    """Returns the latest name of each file in the nightly results on this machine. Last night's are expected."""
    seen = set()
    for file in (*home().glob(f"results/*/{RESULT_FILE}"), *home().glob(f"spool/*/{RESULT_FILE}")):
        with suppress(OSError, ValueError, LookupError, TypeError):  # the spool reports what is unreadable
            job = json.loads(file.read_bytes())["job"]
            if (job["host"], job["purpose"]) == (host, Purpose.NIGHTLY) and job["model"]["path"]:
                seen.add((job["night"], job["model"]["name"], Path(job["model"]["path"])))
    entries: list[RememberedModel] = []
    latest_first = sorted(seen, reverse=True)
    for night, name, path in latest_first:
        if not any(name == entry.name or path == entry.path for entry in entries):
            entries.append(RememberedModel(name=name, path=path, expected=night == latest_first[0][0]))
    return entries
