"""What reaches a service: the right password, and one message."""

import base64
import random
import urllib.parse

import apprise
import pytest
from pydantic import SecretStr

from gpubench_ops.alerts import outbox
from gpubench_ops.alerts.routes import url_of
from gpubench_ops.config.alert_settings import AlertSettings, Route

LINK = "http://127.0.0.1:8080/plugin/gpubench/gpubench/alerts/12"
TITLE = (
    "[gpubench] Regression: pp512 tokens_per_s -12.5% (vulkan-radv, Qwen3-Coder-30B-A3B-Instruct-Q4_K_M)"
    " and 7 more: commit 0123abcde (vulkan: use a smaller tile for small matrices)"
)
LINES = [
    f"- box / radv / qwen_{number} / pp512: tokens_per_s -12.5% (-13.0% to -12.0%)" for number in range(600)
]
BODY = "\n".join([*LINES, f"Details: {LINK} or `gpubench alerts show 12`"])


def passwords():
    rng = random.Random(0)
    odd = ("".join(rng.choices("%41aF@:/?#&=+$ ,;{}\\é", k=8)) for _ in range(15))
    return ["x%41y", "p@ss:w/rd#1?", "${OTHER}", *(f"a{word}z" for word in odd)]


def send(url, title="title", body="text"):
    return outbox.send(AlertSettings(routes={"one": Route(url=url)}), "one", "critical", title, body)


@pytest.fixture
def logins(webhook, monkeypatch):
    found = []

    def note(self, *_):
        found.append(base64.b64decode(self.headers["Authorization"].split()[1]))

    monkeypatch.setattr(webhook.RequestHandlerClass, "log_message", note)
    return found


@pytest.mark.parametrize(
    "url",
    ["json://me:${SECRET}@${HOOK}", "json://${LOGIN}@${HOOK}/in", "json://$HOOK?user=me&pass=${SECRET}"],
)
def test_a_password_arrives_as_it_is_in_its_variable(url, webhook, logins, monkeypatch):
    monkeypatch.setenv("HOOK", webhook.address)
    for password in passwords():
        monkeypatch.setenv("SECRET", password)
        monkeypatch.setenv("LOGIN", f"me:{password}")
        assert send(url) is None
        assert logins.pop() in [f"me:{password}".encode(encoding) for encoding in ("utf-8", "latin-1")]


def test_so_do_a_heartbeats_password_and_parameter(webhook, logins, monkeypatch):
    settings = AlertSettings(
        heartbeat=f"http://me:${{SECRET}}@{webhook.address}/ping?password=${{SECRET}}&a=b"
    )
    for password in passwords():
        monkeypatch.setenv("SECRET", password)
        assert outbox.send(settings, outbox.HEARTBEAT, outbox.HEARTBEAT, "", "") is None
        query = urllib.parse.parse_qs(webhook.received.pop().partition("?")[2])
        assert (logins.pop().decode(), query) == (f"me:{password}", {"password": [password], "a": ["b"]})


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("slack://${X}", "T1/B2/c3/#gpus"),
        ("${X}", "json://me:a%40b@127.0.0.1:1/?a=b"),
        ("tgram://${X}/1", "1:a"),
    ],
)
def test_any_other_variable_is_a_piece_of_url(template, value, monkeypatch):
    monkeypatch.setenv("X", value)
    assert url_of(SecretStr(template), is_heartbeat=False) == template.replace("${X}", value)


def handed_over(url, monkeypatch, body=BODY):
    """Returns what Apprise gives the service's own code to send. Nothing leaves the process."""
    service, sent = apprise.Apprise.instantiate(url), []
    monkeypatch.setattr(
        type(service), "send", lambda _, body, title="", **__: sent.append((title, body)) or True
    )
    monkeypatch.setattr(type(service), "throttle", lambda *_, **__: None)
    assert send(url, TITLE, body) is None
    return service, sent


SMS = f"twilio://AC{'a' * 32}:{'b' * 32}@15550100000/15550100001"


@pytest.mark.parametrize(
    "url",
    [
        SMS,
        "pagerduty://key@token",
        "pover://user@token",
        "tgram://123456789:abcdefg/1",
        f"discord://{'1' * 24}/{'t' * 64}",
        "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
        "ntfy://127.0.0.1/topic",
    ],
    ids=lambda url: url.partition(":")[0],
)
def test_a_long_message_is_one_message_with_its_start_and_its_link(url, monkeypatch):
    service, [(title, body)] = handed_over(url, monkeypatch)
    assert len(body) <= service.body_maxlen and "-12.5%" in (title or body).replace("\\", "")
    assert LINK in body.replace("\\", "") and "..." in body.replace("\\", "")
    assert ("qwen_0" in body.replace("\\", "")) == (url != SMS)


def test_with_no_link_it_keeps_the_command(monkeypatch):
    _, [(_, body)] = handed_over(SMS, monkeypatch, BODY.replace(f"{LINK} or ", ""))
    assert body.startswith("[gpubench] Regression") and body.endswith("`gpubench alerts show 12`")


def test_a_route_that_asks_for_pieces_gets_them(monkeypatch):
    _, sent = handed_over("pagerduty://key@token?overflow=split", monkeypatch)
    assert all(any(line in body for _, body in sent) for line in LINES)


def test_a_webhook_gets_whole_lines_and_a_short_message_untouched(webhook):
    for body in (BODY, "\n".join(LINES[:5])):
        assert send(f"json://{webhook.address}", TITLE, body) is None
    long, short = (posted["message"].split("\n") for posted in webhook.received)
    assert (long[:-2], long[-2:]) == (LINES[: len(long) - 2], ["...", BODY.split("\n")[-1]])
    assert short == LINES[:5]
