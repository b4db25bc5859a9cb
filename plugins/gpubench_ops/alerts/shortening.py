"""Makes a message fit a service's limit, so that it is one SMS or one page, and keeps its link."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import apprise

_CUT = "..."  # an ellipsis character would more than halve what an SMS holds
_MARKUP_AROUND_A_TITLE = 16


def _versions(title: str, body: str) -> Iterator[tuple[str, str]]:
    """Yields ever shorter titles and bodies. They lose whole lines and words: half a number is a wrong one."""
    yield title, body
    *lines, last = body.rstrip().split("\n")
    for count in reversed(range(1, len(lines))):
        yield title, "\n".join([*lines[:count], _CUT, last])
    yield title, last
    link = found[0] if (found := re.search(r"https?://\S+", last)) else last
    yield title, link
    words = title.split()
    for count in reversed(range(1, len(words))):
        yield " ".join([*words[:count], _CUT]), link


def _fits(service: "apprise.NotifyBase", title: str, body: str) -> bool:
    from apprise import NotifyFormat
    from apprise.conversion import convert_between

    has_title = service.title_maxlen > 0
    text = body if has_title else f"{title}\r\n{body}"
    if 0 < service.body_max_line_count <= text.count("\n"):
        return False
    # The limit is on what is sent, where a space may have become "&nbsp;".
    target = service.resolve_format(NotifyFormat.TEXT)
    size = len(convert_between(NotifyFormat.TEXT, target, text))  # type: ignore[no-untyped-call]
    if has_title and service.overflow_amalgamate_title:
        size += len(title) + service.overflow_max_display_count_width + service.overflow_buffer
    elif not has_title and target != NotifyFormat.TEXT:
        size += _MARKUP_AROUND_A_TITLE
    return bool(size <= service.body_maxlen)


def shortened_for(service: "apprise.NotifyBase", title: str, body: str) -> tuple[str, str]:
    """Returns the longest version that the service takes whole, or the message itself if there is none."""
    return next((version for version in _versions(title, body) if _fits(service, *version)), (title, body))
