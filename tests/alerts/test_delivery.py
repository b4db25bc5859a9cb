import json
import logging
from concurrent.futures import ThreadPoolExecutor

from gpubench_ops.alerts import outbox
from gpubench_ops.cli.main import main
from gpubench_ops.config.alert_settings import AlertSettings, Route
from gpubench_ops.experiments.investigation import tell
from gpubench_ops.records import Purpose, utc_now
from tests import made
from tests.alerts.histories import add, checked, noisy, switching


def to(**urls):
    return AlertSettings(
        routes={name: Route(url=url) for name, url in urls.items()}, base_url="https://lab.example"
    )


def regress(warehouse, **job):
    add(warehouse, noisy(100, 20) + noisy(88, 4), fingerprint=switching(20, driver=("570", "580")), **job)
    checked(warehouse)


def test_an_alert_is_told_once_by_mail_and_webhook_and_so_is_its_end(warehouse, webhook, mailbox):
    settings = to(hook=f"json://{webhook.address}/hook", mail=mailbox.url)
    regress(warehouse, model="<b>x</b>\r\nBcc: other@example.com")
    for _ in range(2):
        assert tell(warehouse, settings) == []
    (posted,), (mail,) = webhook.received, mailbox
    assert "driver 570 -> 580" in posted["title"]
    assert "driver 570 -> 580" in mail["Subject"]
    assert mail["Bcc"] is None
    assert mail.get_content_type() == "text/plain"
    for part in (
        "% to -",
        f"first bad night {made.night(20)}",
        "Cause: driver",
        "https://lab.example/",
        "gpubench run gdn",
    ):
        assert part in posted["message"]

    add(warehouse, noisy(100, 2, seed=1), start=24, model="<b>x</b>\r\nBcc: other@example.com")
    checked(warehouse)
    for _ in range(2):
        tell(warehouse, settings)
    assert [post["title"].startswith("[gpubench] Resolved") for post in webhook.received] == [False, True]


def test_a_webhook_gets_the_alert_as_it_stood_when_its_prose_was_written(warehouse, webhook, capsys):
    settings = to(hook=f"json://{webhook.address}/hook?:team=gpu")
    regress(warehouse)
    main(["alerts", "--json"])
    (listed,) = json.loads(capsys.readouterr().out)["alerts"]
    webhook.status = 500
    assert tell(warehouse, settings)
    add(warehouse, noisy(100, 2, seed=1), start=24)
    checked(warehouse)
    webhook.status = 200
    assert tell(warehouse, settings) == []
    assert outbox.send(settings, "hook", "info", "Trial", "about no alert") is None
    late, end, trial = webhook.received
    assert (late["alert"], late["team"]) == (listed, "gpu")
    assert (listed["state"], listed["changed"]) == ("open", {"driver": ["570", "580"]})
    assert (end["alert"]["id"], end["alert"]["state"], trial["alert"]) == (listed["id"], "resolved", None)


def test_a_refused_message_is_shown_and_retried_on_that_route_alone(warehouse, webhook, mailbox, caplog):
    caplog.set_level(logging.DEBUG)
    settings = to(hook=f"json://{webhook.address}/s3cr3t-token", mail=mailbox.url)
    regress(warehouse)
    webhook.status = 500
    (left,) = tell(warehouse, settings)
    assert (left.route, checked(warehouse).undelivered) == ("hook", (str(left),))
    assert "s3cr3t" not in str(left) + caplog.text
    webhook.status = 200
    assert tell(warehouse, settings) == []
    assert (len(webhook.received), len(mailbox)) == (1, 1)


def test_senders_at_once_send_one_copy(warehouse, webhook):
    regress(warehouse)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: tell(warehouse, to(hook=f"json://{webhook.address}")), range(4)))
    assert len(webhook.received) == 1


def test_routes_go_by_severity(warehouse, webhook):
    settings = AlertSettings(
        routes={"pager": Route(url=f"json://{webhook.address}", severities=["critical"])}
    )
    with warehouse.writing() as session:
        for severity in ("critical", "warning"):
            outbox.enqueue(session, key=severity, severity=severity, title=severity, body="text")
    outbox.deliver(warehouse, settings)
    assert [post["title"] for post in webhook.received] == ["critical"]


def test_an_import_delivers_nothing(warehouse, webhook):
    regress(warehouse, purpose=Purpose.IMPORTED)
    tell(warehouse, to(hook=f"json://{webhook.address}"))
    assert (len(checked(warehouse).alerts), webhook.received) == (1, [])


def test_each_night_pings_and_sends_its_digest_once(warehouse, webhook):
    settings = to(hook=f"json://{webhook.address}").model_dump() | {
        "heartbeat": f"http://{webhook.address}/ping",
        "digest": True,
    }
    settings = AlertSettings.model_validate(settings)
    tell(warehouse, settings)
    assert webhook.received == []  # no night, so no sign of life
    add(warehouse, [100], start=(utc_now().date() - made.FIRST_NIGHT).days)
    for _ in range(2):
        tell(warehouse, settings)
    ping, digest = webhook.received
    assert (ping, digest["title"].partition(": ")[2]) == (
        "/ping",
        "1 ok, 0 failed, 0 deferred; 0 open alerts; the results have not been analysed yet.",
    )


def test_a_trial_reports_each_route(tmp_path, webhook, capsys, monkeypatch):
    monkeypatch.setenv("HOOK", webhook.address)
    routes = {
        "good": {"url": "json://${HOOK}"},
        "unset": {"url": "json://${NO_SUCH_NAME}"},
        "odd": {"url": "nonsense"},
    }
    config = {"hosts": {"box": {"environments": {"local": {}}}}, "alerts": {"routes": routes}}
    (tmp_path / "gpubench.yaml").write_text(json.dumps(config))
    assert main(["alerts", "test", "--json", "--config", str(tmp_path / "gpubench.yaml")]) == 1
    errors = json.loads(capsys.readouterr().out)["errors"]
    assert (errors["good"], len(webhook.received)) == (None, 1)
    assert "NO_SUCH_NAME" in errors["unset"]
    assert "does not understand" in errors["odd"]
