"""Jobs and results as they are stored: with no value that may be a secret.

These work on plain documents, so that they serve for those of earlier releases too. A second pass changes nothing.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpubench_ops.host.privacy.commands import by_name, name_and_hash, shown_options
from gpubench_ops.host.privacy.keyed_hash import keyed_hash
from gpubench_ops.host.privacy.mask import (
    Mask,
    mask_of_command,
    mask_of_place,
    mask_of_variables,
    secrets_in_url,
)
from gpubench_ops.host.privacy.variables import fingerprint_value, hidden_options, llama_setting, shown_value
from gpubench_ops.host.secrets import without_password
from gpubench_ops.records import Place
from gpubench_ops.records.hidden import HIDDEN

Document = dict[str, Any]
Keys = tuple[str, ...]

_COMMAND_KEY = re.compile(r"(?:\w+_)?command|setup|build")
_BETWEEN_LLAMA_SETTINGS = re.compile(r" (?=(?:LLAMA_ARG_\w+|GGML_\w+|[a-z][\w-]*)=)")


def with_commands(settings: Any, change: Callable[[Keys, Any], Any], at: Keys = ()) -> Any:
    """Returns a suite's settings, with each of the user's commands replaced by `change(its keys, itself)`."""
    if isinstance(settings, dict):
        return {key: with_commands(value, change, (*at, key)) for key, value in settings.items()}
    is_command = at and _COMMAND_KEY.fullmatch(at[-1]) and isinstance(settings, str | list | tuple)
    return change(at, settings) if is_command and settings else settings


def is_own_command(keys: Keys, workload: str | None) -> bool:
    """A job's settings hold all of its suite's workloads, as in `benchmarks.NAME.command`."""
    return len(keys) != 3 or keys[1] == workload


class Concealer:
    """Knows one job's secrets. `listed` adds to the variables that its environment may show."""

    def __init__(self, job: Document, listed: Sequence[str] = ()) -> None:
        self._job = job
        self._environment: Document = job.get("environment") or {}
        self._recipe: Document = self._environment.get("recipe") or {}
        place = self._environment.get("place") or {}
        self._listed = (*place.get("shown", ()), *listed)
        self._places: list[Document] = [place, self._recipe.get("build_in") or {}]
        self._cmake = hidden_options(self._recipe.get("cmake") or {}, self._listed)
        self._commands: list[Any] = []  # those of its own workload
        with_commands(job.get("settings"), self._note_command)

    def _note_command(self, keys: Keys, command: Any) -> None:
        if is_own_command(keys, self._job.get("model", {}).get("name")):
            self._commands.append(command)

    def job(self) -> Document:
        concealed: Document = self._concealed({**self._job, "settings": None})
        if "settings" in self._job:
            return concealed | {"settings": with_commands(self._job["settings"], lambda _, own: by_name(own))}
        del concealed["settings"]
        return concealed

    def _concealed(self, value: Any, key: str = "") -> Any:
        if key == "variables":
            return {name: shown_value(name, text, self._listed) for name, text in value.items()}
        if key == "cmake":
            return value | dict.fromkeys(self._cmake, HIDDEN)
        if isinstance(value, dict) and key not in ("flags", "params"):
            return {name: self._concealed(item, name) for name, item in value.items()}
        if key == "options":
            return list(shown_options(value, self._listed))
        if key in ("prefix", "refresh", "command"):
            return by_name(value)
        return without_password(value) if value and key in ("git", "archive", "source_error") else value

    def mask(self) -> Mask:
        source = self._recipe.get("source") or {}
        mask = Mask(secrets_in_url(source.get("git") or source.get("archive") or ""))
        for place in self._places:
            mask |= mask_of_place(Place.model_validate(place | {"shown": self._listed}))
        is_measuring = self._job.get("task", self._job.get("suite")) not in ("before", "refresh", "after")
        on_the_host = () if is_measuring else self._environment.get("refresh", ())
        for command in (*self._commands, self._recipe.get("command", ()), on_the_host):
            mask |= mask_of_command(command, self._listed)
        return mask | mask_of_variables(self._cmake, self._listed)

    def _settings(self) -> Iterator[tuple[str, str]]:
        for variables in (*(place.get("variables", {}) for place in self._places), self._cmake):
            for name, value in variables.items():
                if (stored := fingerprint_value(name, value, self._listed)) != value:
                    yield f"{name}={value}", f"{name}={stored}"

    def fingerprint(self, fields: Mapping[str, Any]) -> Document:
        """Takes a Fingerprint's fields, flat or not."""
        found = dict(fields)
        if settings := dict(self._settings()):
            known = "|".join(map(re.escape, sorted(settings, key=len, reverse=True)))
            for name in (name for name in ("variables", "build_options", "toolchain") if found.get(name)):
                found[name] = re.sub(
                    rf"(?<!\S)(?:{known})(?=;? |$)", lambda old: settings[old[0]], found[name]
                )
        if self._recipe.get("command") and found.get("build_options"):
            found["build_options"] = name_and_hash(found["build_options"])
        if self._commands and found.get("model_hash"):  # a plain hash of the command
            found["model_hash"] = keyed_hash(found["model_hash"])
        if "=" in found.get("llama_settings", ""):
            pairs = (one.partition("=") for one in _BETWEEN_LLAMA_SETTINGS.split(found["llama_settings"]))
            found["llama_settings"] = " ".join(llama_setting(name, value) for name, _, value in pairs)
        if "extra" in found:
            found["extra"] = self.fingerprint(found["extra"])
        return found

    def result(self, document: Document, mask: Mask) -> Document:
        """Takes a whole Result, or some of its fields."""

        def masked(owner: Document, key: str) -> Document:
            return owner | {key: mask(owner[key])} if owner.get(key) else owner

        def run(own: Document) -> Document:
            if not (words := own.get("command")):
                return masked(own, "detail")
            is_users = self._commands or self._recipe.get("command")
            return masked(own, "detail") | {"command": by_name(words) if is_users else list(map(mask, words))}

        changes: dict[str, Callable[[Any], Any]] = {
            "job": lambda _: self.job(),
            "fingerprint": self.fingerprint,
            "runs": lambda runs: list(map(run, runs)),
            "measurements": lambda measurements: [masked(one, "reason") for one in measurements],
        }
        own = {key: change(document[key]) for key, change in changes.items() if key in document}
        return masked(document, "detail") | own


def mask_file(path: Path, mask: Mask, *, always: bool = False) -> None:
    """Writes a new file in its place, which whoever still writes to the old one does not reach.

    The old one goes first: on a full disk, it is better lost than kept with its secrets.
    """
    with suppress(OSError):
        content = path.read_bytes()
        if (masked := mask.over_bytes(content)) != content or always:
            path.unlink()
            path.write_bytes(masked)
