"""Finds passwords by their form: in URLs, and in text from elsewhere. Our own are known: see `privacy`."""

import base64
import re
import urllib.parse
import urllib.request
from collections.abc import Sequence

from gpubench_ops.records.hidden import HIDDEN

_NAME = "TOKEN(?!IZER|S)|SECRET|PASSW|CREDENTIAL|KEY"
# People paste passwords that hold an @ or a slash. Digits after the colon are a port.
_USER_AND_PASSWORD = re.compile(r"(?<=://)(?:[^/\s:]+:(?!\d+/)\S*@|[^/\s]*@)")
_SECRET_PARAMETER = re.compile(
    r"(?:(?<=token=)|(?<=signature=)|(?<=sig=)|(?<=key=)|(?<=password=))[^&\s'\"]+", re.IGNORECASE
)
_URL_QUERY = re.compile(r"(://[^\s'\"?]*\?)([^\s'\"]+)")
_OTHER_PARAMETER = re.compile(r"(?<![^&])(?!(?:ref|sha|format|download|raw|path)=)([^&=]*=)?[^&]+")
_BEFORE_A_SECRET = rf"(?:{_NAME})[\w-]{{0,60}}[=:] *|--[\w-]{{0,60}}(?:{_NAME}|CREDS)[\w-]{{0,60}} +|Bearer +"
_IN_A_COMMAND = re.compile(rf"({_BEFORE_A_SECRET})(?:'[^']*'|\"[^\"]*\"|\S+)", re.IGNORECASE)


def without_password(text: str) -> str:
    """Takes the login out of each URL, and the values of all but a few harmless parameters."""
    text = _SECRET_PARAMETER.sub(HIDDEN, _USER_AND_PASSWORD.sub("", text))
    return _URL_QUERY.sub(lambda url: url[1] + _OTHER_PARAMETER.sub(rf"\1{HIDDEN}", url[2]), text)


def hide_in_command(words: Sequence[str]) -> list[str]:
    """Hides what follows a name such as HF_TOKEN= or --api-key, also inside a shell's one long word."""
    return [
        HIDDEN
        if re.fullmatch(r"--[\w-]+", before) and _IN_A_COMMAND.search(f"{before} x")
        else _IN_A_COMMAND.sub(rf"\1{HIDDEN}", without_password(word))
        for before, word in zip(["", *words], words, strict=False)
    ]


def request_for(url: str) -> urllib.request.Request:
    """Returns a request with the URL's login in a header, since urllib would take it for part of the host's name."""
    parts = urllib.parse.urlsplit(url)
    login, _, server = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=server).geturl())
    if login:
        secret = base64.b64encode(urllib.parse.unquote_to_bytes(login if ":" in login else f"{login}:"))
        request.add_unredirected_header("Authorization", f"Basic {secret.decode()}")
    return request
