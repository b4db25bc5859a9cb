"""Natural text for a model to read: a passage of gpubench's own, or a file of the user's."""

from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.host.files.text import read_text

_OWN = Path(__file__).with_name("passage.txt")
_MOST_CHARACTERS_A_TOKEN = 6  # English has about four


def passage(path: Path | None, tokens: int) -> str:
    """Returns the user's text as it is, or else our own, repeated until it has at least this many tokens."""
    if path is None:
        text = _OWN.read_text()
        return "\n".join([text] * (1 + tokens * _MOST_CHARACTERS_A_TOKEN // len(text)))
    if not (text := read_text(path)).strip():
        raise InputError.at(path, None, "holds no text")
    return text


def passage_params(path: Path | None) -> dict[str, str]:
    """Returns the parameters that keep the series of a user's text apart from those of our own."""
    return {"text": path.name} if path else {}
