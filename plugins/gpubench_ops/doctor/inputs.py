"""Checks what the config points at: models, sources and suites."""

import os
import re
import urllib.request
from collections.abc import Iterator, Sequence
from http.client import HTTPException
from pathlib import Path

from gpubench_ops.config import Config
from gpubench_ops.doctor.check import Check, fine, problem, warning
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.home import state_folder
from gpubench_ops.host.secrets import without_password
from gpubench_ops.llama.build.git_mirror import git
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.gguf.model_files import find_models, names_of
from gpubench_ops.night.cases import Catalogue
from gpubench_ops.records import Job
from gpubench_ops.records.environment import Origin
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.registry import all_suites


def check_models(folder: Path) -> Iterator[Check]:
    subject = f"models {folder}"
    if not os.path.exists(folder):  # noqa: PTH110 (Path.exists raises where there is no permission)
        yield problem(
            subject, "is not there, or cannot be entered", "mount it, or correct the host's `models`"
        )
        return
    found = find_models([folder])
    faults, readable = list(found.problems), 0
    for model in found.models:
        try:
            read_metadata(str(model.path))
            readable += 1
        except InputError as error:
            faults.append(str(error))
    for fault in faults:
        yield problem(subject, fault, "download the model again, make it readable, or move it away")
    if readable:
        yield fine(subject, f"{readable} readable")
    elif not faults:
        yield warning(
            subject, "holds no GGUF language model", "put .gguf files there, or take it off `models`"
        )


def check_source(name: str, source: Origin, *, llama: bool) -> Check:
    """Checks that a source can be reached. The first clone or download is left to the night."""
    subject = f"source {name}"
    if source.git or (source.path and source.ref != "HEAD"):
        return _check_git(subject, source.git or str(source.path), source.ref)
    if source.path:
        if (source.path / "CMakeLists.txt").is_file() or (source.path.is_dir() and not llama):
            return fine(subject, str(source.path))
        if not llama:
            return problem(subject, f"{source.path} is no folder", "set `path` to the top of the project")
        return problem(
            subject, f"{source.path} has no CMakeLists.txt", "set `path` to the top of a llama.cpp tree"
        )
    location = str(source.archive)
    try:
        if "://" in location:
            urllib.request.urlopen(location, timeout=20).close()
        else:
            Path(location).open("rb").close()
    except (OSError, ValueError, HTTPException) as error:
        return problem(subject, without_password(f"{location}: {error}"), "correct `archive`")
    return fine(subject, without_password(location))


def _check_git(subject: str, url: str, ref: str) -> Check:
    shown = without_password(url)
    is_commit = re.fullmatch(r"[0-9a-f]{7,40}", ref)  # a server does not list those
    try:
        listed = git(state_folder(), "ls-remote", "--", url, "HEAD" if is_commit else ref)
    except JobFailed as failure:
        return problem(
            subject, failure.reason, f"install git, and see that `git ls-remote {shown}` asks no password"
        )
    if not listed:
        return problem(subject, f"{shown} has no {ref}", "set `ref` to a branch, tag, commit or pr/NUMBER")
    return fine(subject, f"{shown} answers" + ("" if is_commit else f": {ref} is {listed[:9]}"))


def check_suites(config: Config, catalogue: Catalogue, jobs: Sequence[Job]) -> Iterator[Check]:
    for name, settings in config.suites.items():
        subject = f"suite {name}"
        for suite, fault in catalogue.unplanned:
            if suite == name:
                yield problem(
                    subject, fault, "fix the file that it names, or leave the model out with `!NAME`"
                )
        if matches(settings.hosts, catalogue.host) and not any(job.suite == name for job in jobs):
            needs, fix = (
                all_suites()[name].needs,
                "see that the suite's settings give it something to measure",
            )
            if needs.model:
                fix = "list the host's `models`, and see that the suite's `models` and `environments` match some"
            elif needs.torch:
                fix = "set `python` in an environment that has torch"
            yield warning(subject, "has no job on this host", fix)


def check_presets(config: Config, catalogue: Catalogue, jobs: Sequence[Job]) -> Iterator[Check]:
    cases = [job for job in jobs if all_suites()[job.suite].needs.programs]
    for name, preset in config.presets.items():
        if not any(preset.applies_to(job.suite, job.environment, names_of(job.model)) for job in cases):
            fix = "see that its `models`, `environments` and `suites` match some"
            yield warning(f"preset {name}", f"applies to no job on {catalogue.host}", fix)
