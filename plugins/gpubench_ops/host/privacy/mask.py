"""Takes known secrets out of text, since a program may print what it was given."""

import base64
import html
import json
import re
import shlex
import shutil
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from gpubench_ops.host.privacy.commands import HARMLESS_OPTIONS, line_of
from gpubench_ops.host.privacy.variables import is_shown, names_a_credential
from gpubench_ops.records import Place
from gpubench_ops.records.hidden import HIDDEN

# A shorter value is as likely to be an ordinary word of the output.
_SHORTEST, _SHORTEST_CREDENTIAL = 6, 4
_TOKEN = re.compile(r"[\w+/=.-]{32,}")
_PIECE = 12
_NUMBER = re.compile(r"[\d.,:x-]+")
_OPTION = re.compile(r"--?[A-Za-z][\w-]*")
_WITH_ITS_OPTION = re.compile(r"-{0,2}[A-Za-z_][\w-]*=|--[A-Za-z][\w-]*$|-[A-Za-z]")
_NAMED_VALUE = re.compile(r"([\w.@-]+)(?:=|:(?!//)) ?(.+)")  # a variable, a header or a login
_FILE_OR_SIGN = re.compile(r"\.{1,2}/\S*|[\w/-]+\.[a-z]{1,4}|[\W_]+|\$\{?\w+\}?|\{\w+\}")
_MESSAGE = re.compile(r"[A-Za-z .,:!]+")
_SUBCOMMANDS = {"install", "update", "upgrade", "restart", "reload", "refresh", "create", "remove", "status"}
_SUBCOMMANDS |= {"compose", "container", "checkout", "submodule", "configure", "release", "benchmark"}
# In other URLs, a name with no password may be a token.
_ACCOUNT = re.compile(r"(?:postgres[\w+]*|ssh)://[\w.-]+@")
_IN_A_URL = re.compile(r"://([^/\s:]*):(?!\d+(?:/|$))(\S*)@|://([^/\s]+)@|[?&][\w.-]+=([^&\s]+)")


class Mask:
    """Replaces each secret, also where JSON, HTML, Markdown or a URL has escaped it."""

    def __init__(self, secrets: Iterable[str] = (), replacements: Mapping[str, str] | None = None) -> None:
        self.replacements = dict.fromkeys(secrets, HIDDEN) | dict(replacements or {})

    def __bool__(self) -> bool:
        return bool(self.replacements)

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(replacements=self.replacements | other.replacements)

    @cached_property
    def _spelt(self) -> dict[str, str]:
        found = self.replacements.items()
        return {spell(old): spell(new) for old, new in found for spell in _SPELLINGS} | self.replacements

    def __call__(self, text: str) -> str:
        present = sorted((secret for secret in self._spelt if secret in text), key=len, reverse=True)
        if not present:
            return text
        return re.sub("|".join(map(_pattern, present)), lambda found: self._spelt[found[0]], text)

    def over_bytes(self, content: bytes) -> bytes:
        return self(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


_SPELLINGS = (
    lambda text: json.dumps(text)[1:-1],
    lambda text: urllib.parse.quote(text, safe="", errors="replace"),
    html.escape,
    lambda text: html.escape(text).replace("&#x27;", "&#39;").replace("&quot;", "&#34;"),
    lambda text: re.sub(
        r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.replace("&", "&amp;").replace("<", "&lt;")
    ),
)


def _pattern(secret: str) -> str:
    """A short word or number is not taken out of a longer one."""
    if len(secret) >= _PIECE:
        return re.escape(secret)
    if secret.isalpha():
        return rf"{secret}(?![a-z])" if len(secret) >= _SHORTEST else rf"(?<![A-Za-z]){secret}(?![A-Za-z])"
    return rf"(?<![\d.]){secret}(?!\d)" if secret.isdecimal() else re.escape(secret)


def _is_path(value: str) -> bool:
    with suppress(OSError, ValueError):
        return value.startswith("~/") or (value.startswith("/") and Path("/", value.split("/")[1]).is_dir())
    return False


def secrets_in_url(text: str) -> Iterator[str]:
    for user, password, token, parameter in _IN_A_URL.findall(_ACCOUNT.sub("", text)):
        value = password or token or parameter
        if len(value) >= (_SHORTEST if parameter else _SHORTEST_CREDENTIAL):
            yield from (value, urllib.parse.unquote(value))
        if password:
            yield base64.b64encode(urllib.parse.unquote_to_bytes(f"{user}:{password}")).decode()


def _secrets_in_value(value: str, *, is_credential: bool) -> Iterator[str]:
    """Yields a value, and the parts of it that may be printed alone: a header's token, or what a cut line keeps."""
    yield from secrets_in_url(value)
    if _is_path(value) or HIDDEN in value or (not is_credential and _NUMBER.fullmatch(value)):
        return
    if len(value.strip()) >= (_SHORTEST_CREDENTIAL if is_credential else _SHORTEST):
        yield value.strip()
    yield from (word for word in value.split()[1:] if len(word) >= _SHORTEST and is_credential)
    for token in (token for token in _TOKEN.findall(value) if is_credential or "/" not in token):
        yield from (
            token[at : at + _PIECE] for at in (*range(0, len(token) - _PIECE, _PIECE), len(token) - _PIECE)
        )


def mask_of_variables(
    variables: Mapping[str, str], listed: Sequence[str], *, inherited: bool = False
) -> Mask:
    """Of the variables that gpubench itself was given, such as USER, only a credential is masked without its name."""
    secrets, pairs = list[str](), {}
    for name, value in variables.items():
        is_credential = names_a_credential(name)
        secrets += secrets_in_url(value)
        if is_shown(name, value, listed) or HIDDEN in value:
            continue
        if is_credential or not inherited:
            secrets += _secrets_in_value(value, is_credential=is_credential)
        if is_credential or len(value) >= _SHORTEST_CREDENTIAL:
            pairs[f"{name}={value}"] = f"{name}={HIDDEN}"
    return Mask(secrets, pairs)


def _words(line: str) -> list[str]:
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split, words.commenters = True, ""
    try:
        return list(words)
    except ValueError:  # the shell will refuse it too, and may quote it
        return re.split(r"""[\s'"]+""", line)


def _arguments(line: str) -> Iterator[tuple[str, str]]:
    """Yields each argument, after the option or variable that it is the value of. A message's words are none."""
    words, is_message = _words(line), False
    for before, word in zip([";", *words], words, strict=False):
        if own := _WITH_ITS_OPTION.match(word):
            yield own[0].rstrip("="), word[own.end() :]
        elif before in (";", "&&", "||", "|"):
            is_message = word == "echo" and "|" not in words
        elif _OPTION.fullmatch(before):
            yield before, word
        elif not (is_message and _MESSAGE.fullmatch(word)):
            yield "", word


def _is_plain(word: str) -> bool:
    return word in _SUBCOMMANDS or bool(
        _FILE_OR_SIGN.fullmatch(word) or (word.isalnum() and shutil.which(word))
    )


def _secrets_in_line(line: str, listed: Sequence[str]) -> Iterator[str]:
    """Yields every argument but numbers, files, programs, common subcommands and a container's settings."""
    for option, value in _arguments(line):
        is_credential = names_a_credential(option) or (option == "-p" and len(value) >= _SHORTEST)
        # To curl, a user is a whole login.
        is_harmless = HARMLESS_OPTIONS.fullmatch(option) and option not in ("-u", "--user")
        if is_harmless or is_shown(option, value, listed):
            continue
        if (named := _NAMED_VALUE.fullmatch(value)) and not is_shown(named[1], named[2], listed):
            yield from _secrets_in_value(
                named[2], is_credential=is_credential or names_a_credential(named[1])
            )
        if option == "-c" and " " in value and value != line:  # a script
            yield from _secrets_in_line(value, listed)
        elif is_credential or not (named or _is_plain(value)):
            yield from _secrets_in_value(value, is_credential=is_credential)


def mask_of_command(command: str | Sequence[str], listed: Sequence[str] = ()) -> Mask:
    return Mask(_secrets_in_line(line_of(command), listed))


def mask_of_place(place: Place) -> Mask:
    words = mask_of_command(place.prefix, place.shown) | mask_of_command(place.options, place.shown)
    return words | mask_of_variables(place.variables, place.shown)
