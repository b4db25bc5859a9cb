"""Validates part of a document, and words the errors for the person who typed it."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gpubench_ops.config.document import Document, Location
from gpubench_ops.errors import InputError

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

_MOST_ERRORS = 10


def suggestion(typed: str, known: Iterable[str]) -> str:
    names = sorted(known)
    return _did_you_mean(typed, names) or (f"known: {', '.join(names)}" if names else "none is defined")


def _did_you_mean(typed: str, known: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(typed.lower(), by_lower_case, n=1, cutoff=0.6)
    return f"did you mean {by_lower_case[near[0]]!r}?" if near else None


def validated(model: type[M], values: Any, document: Document, at: Location = ()) -> M:
    """Relative paths start at the document's folder."""
    while True:
        try:
            return _anchored(model.model_validate(values), document.path.parent.absolute())
        except ValidationError as failure:
            errors = failure.errors()
        if not [error for error in errors if _wrap_in_list(values, error)]:
            break
    # A misspelt key also makes the right one missing; the misspelling is the news.
    misspelt = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    errors = [error for error in errors if error["type"] != "missing" or error["loc"][:-1] not in misspelt]
    messages = [str(document.error((*at, *error["loc"]), _cause(model, error))) for error in errors]
    raise InputError("\n".join(messages[:_MOST_ERRORS]))


def _wrap_in_list(values: Any, error: ErrorDetails) -> bool:
    """One item may stand for a list of one."""
    if (
        error["type"] not in ("tuple_type", "list_type")
        or not isinstance(error["input"], str)
        or not error["loc"]
    ):
        return False
    try:
        for part in error["loc"][:-1]:
            values = values[part]
        if not isinstance(error["loc"][-1], str) or not isinstance(values[error["loc"][-1]], str):
            return False
    except (KeyError, IndexError, TypeError):
        return False
    values[error["loc"][-1]] = [error["input"]]
    return True


def _cause(model: type[BaseModel], error: ErrorDetails) -> str:
    if error["type"] == "extra_forbidden":
        return f"unknown key; {suggestion(str(error['loc'][-1]), _keys_at(model, error['loc'][:-1]))}"
    if error["type"] == "missing":
        return "this key is required"
    if error["type"] in ("model_type", "dict_type"):
        return "should hold keys and values"
    message = re.sub(r"^(Value error, |Input )", "", error["msg"])
    if error["input"] == {} and error["type"].endswith("_type"):
        return "has no value"
    if error["type"] in ("literal_error", "enum") and isinstance(error["input"], str):
        near = _did_you_mean(error["input"], re.findall(r"'([^']+)'", message))
        return f"{message}, not {error['input']!r}" + (f"; {near}" if near else "")
    return message


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _models_in(argument)]


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    is_users_name = False
    for part in location:
        if is_users_name or part not in model.model_fields:
            is_users_name = False
            continue
        annotation = model.model_fields[str(part)].annotation
        is_users_name = getattr(annotation, "__origin__", None) is dict
        model = next(iter(_models_in(annotation)), model)
    return list(model.model_fields)


def anchored_path(path: Path | str, folder: Path) -> Path:
    return folder / os.path.expanduser(path)  # noqa: PTH111 (Path's own raises for an unknown ~user)


def _anchored(value: T, folder: Path) -> T:
    result: Any = value
    if isinstance(value, Path):
        result = anchored_path(value, folder)
    elif isinstance(value, BaseModel):
        result = value.model_copy(
            update={name: _anchored(getattr(value, name), folder) for name in value.model_fields_set}
        )
    elif isinstance(value, dict):
        result = {name: _anchored(item, folder) for name, item in value.items()}
    elif isinstance(value, tuple | list):
        result = type(value)(_anchored(item, folder) for item in value)
    return result  # type: ignore[no-any-return]
