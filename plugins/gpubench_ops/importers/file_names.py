"""What a log's name and folders say: `<date>/<model>__<environment>[__<variant>...].log`."""

import datetime as dt
import os
import re
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.llama.gguf.model_files import model_name

_SUFFIX = re.compile(r"(?:\.(?:stderr|stdout|log|txt|md|csv|tsv|jsonl?|ndjson|out|err))+$", re.IGNORECASE)
_COPY = re.compile(r"(?: \(\d+\)|(?: -)? copy(?: \d+)?| \(copy\))+$", re.IGNORECASE)
_DATE = re.compile(
    r"(?<![0-9A-Za-z])(20\d\d)([-_.]?)(\d\d)\2(\d\d)"
    r"(?:[T_ -]?([01]\d|2[0-3])[-:.]?([0-5]\d)(?:[-:.]?([0-5]\d))?Z?)?(?![0-9A-Za-z])"
)
_DATE_FOLDERS = re.compile(r"/(20\d\d)/(\d\d)/(\d\d)$")
_GPU_WORD = re.compile(r"(?<![a-z])(?:vulkan|radv|amdvlk|cuda|rocm|hip|therock|sycl|metal|gpu)(?![a-z])")
# These only repeat what each row says. As variants they would keep a log from its live series.
_RESTATED = re.compile(r"(?:(?:fa[01]|ub\d+|longctx\d*|depth\d+|curve|prefill|generation|ubatch)(?:-|$))+")


@dataclass(frozen=True)
class FileName:
    stem: str
    model: str | None = None
    environment: str | None = None
    labels: tuple[str, ...] = ()

    @property
    def variant(self) -> str:
        return "+".join(label for label in self.labels if not _RESTATED.fullmatch(label))


def storable(name: Path | str) -> str:
    """A file's name can hold bytes that are not UTF-8, which no database takes."""
    return os.fsencode(name).decode(errors="replace")


def names_a_gpu(name: str) -> bool:
    return "cpu" not in name.lower() and bool(_GPU_WORD.search(name.lower()))


def parse_file_name(path: Path, model_in_contents: str | None = None) -> FileName:
    stem = _COPY.sub("", _SUFFIX.sub("", storable(path.name)))
    parts = [part.strip() for part in stem.split("__") if part.strip() and not _DATE.fullmatch(part)]
    if len(parts) < 2:
        return FileName(stem)
    models = [model_name(part) for part in parts]
    start = models.index(model_in_contents) if model_in_contents in models[:-1] else 0
    if model_in_contents not in models and names_a_gpu(parts[0]) and not names_a_gpu(parts[1]):
        return FileName(stem, None, parts[0], tuple(parts[1:]))
    # A date stuck to the last name would start a new series every night.
    rest = [_DATE.sub("", part).strip("-_. ") if _is_stamped(part) else part for part in parts[start + 1 :]]
    return FileName(stem, models[start], rest[0], tuple(rest[1:]))


def _is_stamped(part: str) -> bool:
    match = _DATE.search(part)
    return match is not None and bool(match[2] or match[5])


def moment_in_path(path: Path) -> dt.datetime | None:
    """The year-first date nearest to the file. One inside a model's or environment's name is a version."""
    path = Path(os.path.normpath(path.absolute()))
    parts = _SUFFIX.sub("", path.name).split("__")
    own = [part for part in parts[1:] if _DATE.fullmatch(part) or _is_stamped(part)]
    if _DATE.match(parts[0]) or (len(parts) == 1 and _DATE.search(parts[0])):
        own.append(parts[0])
    folders = [
        "-".join(nested.groups()) if (nested := _DATE_FOLDERS.search(folder.as_posix())) else folder.name
        for folder in path.parents
    ]
    for name in [*own, *folders]:
        for match in _DATE.finditer(name):
            year, month, day, hour, minute, second = (int(n or 0) for n in match.group(1, 3, 4, 5, 6, 7))
            try:
                return dt.datetime(year, month, day, hour, minute, second, tzinfo=dt.UTC)
            except ValueError:
                continue
    return None
