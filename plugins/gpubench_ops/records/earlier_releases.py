"""Brings the documents of releases 0.1.0 and 0.2.0 into today's form.

A warehouse's are rewritten once, by its upgrade. A file may turn up at any time, so `from_file` reads those.
Release 0.1.0 left out of a job what had its default, as did the imports of 0.2.0. Never edit a value here: it says
what an old document meant, whatever the default is today.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PurePath
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, TypeAdapter

from gpubench_ops.records.base import Record

Kind = TypeVar("Kind", bound=Record)

_TASKS = ("build", "before", "refresh", "after", "host")  # these were suites in 0.1.0
_BACKENDS = "vulkan rocm cuda cpu metal mtl sycl musa cann opencl kompute webgpu openai-api"

# The defaults at each path in a job, parents first. `*` stands for every item of a list or a mapping.
Defaults = Mapping[str, dict[str, Any]]

_PLACE: dict[str, Any] = {"kind": "host", "container": None, "image": None}
_PLACE |= {"options": [], "prefix": [], "variables": {}}
_SOURCE = {"git": None, "ref": "HEAD", "path": None, "archive": None, "sha256": None}
_POINT = {"params": {}, "watched": True}
_JOB: Defaults = {
    "": {"suite_version": 1, "gpu": {}, "part": "", "revision": None, "source_error": None, "points": []}
    | {
        "settings": {},
        "repeats": 1,
        "warm_up": True,
        "timeout_s": 1800,
        "pinned": False,
        "known_failures": [],
    }
    | {"expected_s": None, "expected_mib": None, "deadline": None},
    "gpu": {"name": "cpu", "device": None, "idle_mib": 512},
    "environment": {"variant": "", "place": {}, "backend": "cpu", "device": None, "bin_dir": None}
    | {"build": False, "recipe": None, "python": None, "refresh": []},
    "environment place": _PLACE,
    "environment recipe": {"cmake": {}, "build_in": None, "jobs": None, "timeout_s": 7200},
    "environment recipe build_in": _PLACE,
    "environment recipe source": _SOURCE,
    "model": {"path": None},
    "revision": {"subject": None, "committed_at": None},
    "revision source": _SOURCE,
    "points *": _POINT,
    "known_failures *": _POINT,
}
_EVERY_SUITE = {"hosts": ["*"], "environments": ["*"], "models": ["*"], "pinned": [], "every_days": None}
_SUITES: dict[str, Defaults] = {
    "conv": {
        "settings": {"repeats": 3, "timeout_s": 1800, "mode": None, "model_configs": [], "out": None}
        | {"allow_shrink": False, "miopen": False, "gpus": [], "jobs": None}
    },
    "gdn": {
        "settings": {"repeats": 3, "timeout_s": 1800, "prompts": [512, 1024, 2048], "generations": [128]}
        | {"depths": [0], "ubatch": 512, "sweep_ubatches": [256, 512, 1024, 2048], "sweep_prompt": 2048}
        | {"kernel_prompt": 512, "other_prompts": [512], "samples": 5, "threads": None}
    },
    "llama_memory": {
        "settings": {"repeats": 1, "timeout_s": 1800, "contexts": None, "ubatch": 512}
        | {"sweep_ubatches": None, "kv_types": ["q8_0", "q4_0"]}
    },
    "load_time": {"settings": {"repeats": 3, "timeout_s": 1800, "context": 4096, "states": ["cold", "warm"]}},
    "quantization": {
        "settings": {"repeats": 3, "timeout_s": 600, "workloads": {"tft": {}}, "budgets": {}}
        | {"inferences": 10, "reference_f32_mib": 2952},
        "settings workloads *": dict.fromkeys(["model", "f32_command", "int8_command", "folder", "setup"]),
        "settings budgets": dict.fromkeys(["int8_mib", "reduction", "steady_mib"]),
    },
    "vram_sweep": {
        "settings": {"repeats": 1, "timeout_s": 600, "workloads": {"mamba2": {}}, "budgets_mib": []},
        "settings workloads *": dict.fromkeys(["command", "folder", "setup", "observe_s", "data"])
        | {"batch_sizes": [32, 64, 96, 128, 144, 160, 180, 200, 220], "declared_mib": {}},
    },
}


def from_file(kind: type[Kind], text: str | bytes) -> Kind:
    """Reads a result, a job or a plan that any release may have written. Raises ValidationError."""
    read: Kind = _reader(kind).validate_json(text)
    return read


@cache
def _reader(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[kind, BeforeValidator(upgraded)])


def upgraded(document: Any) -> Any:
    """Returns a JSON document with every job and result in it upgraded. Today's come back as they are."""
    if isinstance(document, list):
        return list(map(upgraded, document))
    if not isinstance(document, dict):
        return document
    if {"host", "night", "environment", "purpose"} <= document.keys():
        return document if "task" in document else _whole_job(document)
    if isinstance(document.get("facts"), dict) and "job" in document:
        return document | {"job": upgraded(document["job"]), "facts": _facts(document)}
    return {key: upgraded(value) for key, value in document.items()}


def _facts(result: dict[str, Any]) -> dict[str, Any]:
    facts = dict(result["facts"])
    if isinstance(layout := facts.get("memory_layout"), dict) and "activation_bytes" in layout:
        # Bytes for each token of a ubatch, with the logits and without.
        layout = dict(layout)
        logits, hidden = layout.pop("activation_bytes"), layout.pop("hidden_bytes", None)
        facts["memory_layout"] = layout | {
            "graph": {"widest": (hidden or logits) // 4, "vocabulary": logits // 4}
        }
    if "imported_from" in facts and "named_by_backend" not in facts and result.get("runs"):
        # A log's environment was a part of its file's name, or else its backend.
        environment, name = result["job"]["environment"]["name"], PurePath(facts["imported_from"]).name
        if environment in _BACKENDS.split():
            facts["named_by_backend"] = "__" not in name or environment not in re.split(r"__|[. ]", name)
    return facts


def _whole_job(stored: dict[str, Any]) -> Any:
    tables = list(_JOB.items())
    # An import ran with no settings of ours.
    if stored.get("purpose") != "imported" and (own := _SUITES.get(str(stored.get("suite")))):
        tables += [("settings", _EVERY_SUITE), *own.items()]
    job: Any = stored
    for path, defaults in tables:
        job = _filled(job, path.split(), defaults)
    return job | ({"task": job["suite"], "suite": ""} if job.get("suite") in _TASKS else {"task": "measure"})


def _filled(value: Any, path: Sequence[str], defaults: dict[str, Any]) -> Any:
    """Returns a copy with the defaults added at the path. What has another shape is left to validation."""
    if isinstance(value, list) and path and path[0] == "*":
        return [_filled(item, path[1:], defaults) for item in value]
    if not isinstance(value, dict):
        return value
    if not path:
        return defaults | value
    return value | {key: _filled(value[key], path[1:], defaults) for key in value if path[0] in (key, "*")}
