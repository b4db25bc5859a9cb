"""Makes the text a chat model's own answer. Some, such as Gemma 4, predict bare prose worse than a broken kernel does.

llama-perplexity reads control tokens as plain characters, so the model sees those of its template spelt out.
"""

import re
from contextlib import suppress
from datetime import date

from jinja2.sandbox import ImmutableSandboxedEnvironment

_REQUEST = {"role": "user", "content": "Write a long text."}
_ANSWER = "GPUBENCH-ANSWER"
_DAY = date(2026, 1, 1)  # templates print today's date, and the text must be the same every night
_TRAINING_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")  # not Jinja's, but transformers'


def frame_for(template: object, context: int) -> str:
    """Returns what a model's chat template puts before its answer, or nothing if it has none that renders."""
    if not isinstance(template, str):
        return ""
    finished, found, _ = _render(template, answered=True).partition(_ANSWER)
    finished = finished if found else ""
    # The one may hold an empty thought that a finished turn drops, and the other the channel of a final answer.
    prompt = _render(template, answered=False)
    frame = prompt if prompt.startswith(finished) or not finished else finished
    return frame[-context:]  # at two characters a token or more, it ends before the half that is scored


def _render(template: str, *, answered: bool) -> str:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    with suppress(Exception):  # the template is a program from the model's file, and may raise anything
        return jinja.from_string(_TRAINING_TAG.sub(r"{#\1 \2#}", template)).render(
            messages=[_REQUEST, {"role": "assistant", "content": _ANSWER}][: 1 + answered],
            add_generation_prompt=not answered,
            enable_thinking=False,
            bos_token="",  # llama-perplexity adds it
            eos_token="",
            strftime_now=_DAY.strftime,
        )
    return ""
