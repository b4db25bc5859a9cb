"""Checks the form of the server's chat replies. What a model says in them plays no part."""

import base64
import json
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpubench_ops.runner.server_client import BadAnswer, Client, Refused, Unreachable

_QUESTION = "Name a colour."
_ASKED = {"temperature": 0, "seed": 1, "max_tokens": 8, "cache_prompt": False}
# A weak model may answer with nothing, or with half a character, so a second try puts the words in its mouth.
_TRIES: Sequence[Mapping[str, object]] = ({}, {"grammar": 'root ::= "Blue."'})
_TOOL, _COLOURS = "paint", ("red", "blue")
_PARAMETERS = {
    "type": "object",
    "properties": {"colour": {"type": "string", "enum": _COLOURS}},
    "required": ["colour"],
    "additionalProperties": False,
}
_CALLING = {
    "tools": [
        {"type": "function", "function": {"name": _TOOL, "description": "Paints.", "parameters": _PARAMETERS}}
    ],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "chat_template_kwargs": {"enable_thinking": False},
    "max_tokens": 64,
}
_DIALOGUE = (
    ("user", "Which bird is that?"),
    ("assistant", "It is a heron."),
    ("user", "Where does it nest?"),
)
_IMAGE_PIXELS = 64


class Malformed(BadAnswer):
    """It answered, but not as a chat client expects."""


class Untold(Exception):
    """The model did not get far enough for the server to be judged."""


def _request(content: object, *more: Mapping[str, object]) -> dict[str, object]:
    given = {name: value for one in more for name, value in one.items()}
    return {**_ASKED, "messages": [{"role": "user", "content": content}], **given}


def _need(holds: object, lack: str) -> None:
    if not holds:
        raise Malformed(lack)


def _any_passes(check: Callable[[Any], None], tries: Sequence[object]) -> None:
    """Raises the first try's fault only if all have one."""
    faults: list[BadAnswer] = []
    for one in tries:
        try:
            return check(one)
        except Unreachable:
            raise
        except BadAnswer as fault:
            faults.append(fault)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            faults.append(Malformed(f"its reply is not a chat completion: {error!r}"))
    raise faults[0]


def _check_parts(parts: Sequence[Any], finish_reason: object) -> None:
    text = "".join(part.get(key) or "" for part in parts for key in ("reasoning_content", "content"))
    _need(text, "its reply has no text")
    _need(finish_reason in ("stop", "length"), f"its reply's finish_reason is {finish_reason!r}")


def _prompt_tokens(client: Client, request: Mapping[str, object]) -> int:
    reply = client.chat(request)
    choice = reply["choices"][0]
    _need(choice["message"]["role"] == "assistant", "its reply is not the assistant's")
    _check_parts([choice["message"]], choice["finish_reason"])
    return int(reply["usage"]["prompt_tokens"])


def check_whole(client: Client) -> None:
    def check(more: Mapping[str, object]) -> None:
        _need(_prompt_tokens(client, _request(_QUESTION, more)), "its prompt has no tokens")

    _any_passes(check, _TRIES)


def check_streamed(client: Client) -> None:
    def check(more: Mapping[str, object]) -> None:
        events = client.chat_events(_request(_QUESTION, more))
        _need(events[-1:] == ["[DONE]"], "its stream does not end with [DONE]")
        choices = [choice for event in events[:-1] for choice in json.loads(event)["choices"]]
        _check_parts([choice["delta"] for choice in choices], choices[-1]["finish_reason"])

    _any_passes(check, _TRIES)


def check_template(client: Client, template: str) -> None:
    """A prompt can be wrong and still get a fluent reply. `template` is the model's, if the server is to use that."""

    def check(dialogue: Sequence[tuple[str, str]]) -> None:
        prompt = rest = client.apply_template([{"role": role, "content": text} for role, text in dialogue])
        gaps = []
        for role, text in dialogue:
            gap, found, rest = rest.partition(text)
            _need(found, f"its prompt lacks a message of the {role}, or has it out of order")
            gaps.append(gap.lower())
        _need(gaps[1].strip() or gaps[2].strip(), "its prompt does not mark the turns")
        for name in (name for name in ("assistant", "model") if name in gaps[1]):
            _need(name in rest.lower(), "its prompt does not open the assistant's turn")
        is_chatml = "<|im_start|>" in prompt
        _need(
            not (template and is_chatml) or "im_start" in template, "it uses ChatML, not the model's template"
        )

    _any_passes(check, [_DIALOGUE])


def check_tool_call(client: Client) -> None:
    def check(colour: str) -> None:
        choice = client.chat(_request(f"Call {_TOOL} with the colour {colour}.", _CALLING))["choices"][0]
        if choice["finish_reason"] == "length":
            raise Untold("the model did not finish its reply")
        _need(
            calls := choice["message"].get("tool_calls"),
            "its reply has no tool call, though one was required",
        )
        called = calls[0]["function"]
        _need(called["name"] == _TOOL, "it calls a tool that was not offered")
        _need(json.loads(called["arguments"])["colour"] in _COLOURS, "its arguments do not fit the tool")
        _need(choice["finish_reason"] == "tool_calls", f"its finish_reason is {choice['finish_reason']!r}")

    _any_passes(check, _COLOURS)


def _png() -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    size = _IMAGE_PIXELS
    rows = b"".join(b"\0" + bytes([4 * y, 0, 255 - 4 * y]) * size for y in range(size))
    header = chunk(b"IHDR", struct.pack(">2I5B", size, size, 8, 2, 0, 0, 0))  # 8-bit RGB
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def check_image(client: Client) -> None:
    text = {"type": "text", "text": _QUESTION}
    url = f"data:image/png;base64,{base64.b64encode(_png()).decode()}"

    def check(more: Mapping[str, object]) -> None:
        without, with_image = (
            _prompt_tokens(client, _request(content, more))
            for content in ([text], [{"type": "image_url", "image_url": {"url": url}}, text])
        )
        _need(with_image > without, "the image added nothing to its prompt")

    _any_passes(check, _TRIES)


def may_be_innocent(fault: BadAnswer) -> bool:
    """Tells whether a weak model, or a build that lacks the feature, could be the cause."""
    is_not_offered = isinstance(fault, Refused) and (fault.status < 500 or fault.status == 501)
    return is_not_offered or fault.blames_the_model
