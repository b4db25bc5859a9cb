"""What a request must pass besides the login, and the headers that go on every answer."""

from urllib.parse import urlsplit

from fastapi import HTTPException, Request

HEADERS = {
    # The chart library writes inline styles.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:;"
        " form-action 'self'; frame-ancestors 'self'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


def check_request(request: Request, *, may_edit: bool) -> None:
    if any("\0" in text for text in (request.scope["path"], *request.query_params.values())):
        raise HTTPException(400, "The address holds a NUL character.")
    if request.method in ("GET", "HEAD"):
        return
    if not _is_from_own_page(request):
        raise HTTPException(403, "This request did not come from the dashboard's own pages.")
    if not may_edit:
        raise HTTPException(403, "Triage needs the right to edit the nightly DAG.")


def _is_from_own_page(request: Request) -> bool:
    """A SameSite cookie is not enough: another port of the same host counts as the same site."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    if origin := request.headers.get("origin"):  # over plain HTTP, browsers send only this
        return origin.partition("://")[2] == urlsplit(str(request.url)).netloc
    return request.headers.get("authorization", "").lower().startswith("bearer ")  # a script
