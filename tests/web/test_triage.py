import re
from datetime import timedelta

import pytest

from gpubench_ops.records import utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.tables.alerts import Alert
from tests.alerts.histories import add, checked, noisy, switching
from tests.web.reading import text_of

OWN_PAGE = {"sec-fetch-site": "same-origin"}


def regress(warehouse):
    results = add(warehouse, noisy(100, 20) + noisy(90, 10), fingerprint=switching(20, driver=("570", "580")))
    checked(warehouse)
    return results


def state(warehouse):
    with warehouse.reading() as session:
        return session.get_one(Alert, 1).state


def test_each_action(warehouse, client):
    regress(warehouse)

    def act(action, status=200, **form):
        answer = client.post(f"alerts/1/{action}", data=form, headers=OWN_PAGE)
        assert answer.status_code == status
        return state(warehouse), text_of(answer.text)

    now, page = act("acknowledge", note=" <b>mine</b> ")
    assert now == "acknowledged" and re.search(r"acknowledged by ann on \S+: <b>mine</b>", page)
    assert "not in the future" in act("mute", 400, until="2001-01-01")[1]
    assert "give the date" in act("mute", 400, until="")[1]
    assert act("mute", until=str(utc_now().date() + timedelta(days=3)))[0] == "muted"
    assert act("reopen")[0] == "open"
    assert act("accept")[0] == "accepted"
    assert "already accepted" in act("acknowledge", 400)[1]
    assert not checked(warehouse).alerts


def test_a_result_is_excluded_and_let_back_in(warehouse, client, read):
    path = f"results/{regress(warehouse)[-1].id}"

    def nights():
        with warehouse.reading() as session:
            return len(read_histories(session, [1])[1])

    assert client.post(f"{path}/exclude", data={"reason": " "}, headers=OWN_PAGE).status_code == 400
    client.post(f"{path}/exclude", data={"reason": "a game ran"}, headers=OWN_PAGE)
    assert nights() == 29 and "excluded: a game ran (ann)" in read("series/1")
    client.post(f"{path}/include", headers=OWN_PAGE)
    assert nights() == 30


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"origin": "http://testserver"}, True),
        ({"authorization": "Bearer token"}, True),
        (OWN_PAGE | {"origin": "https://name-before-a-proxy"}, True),
        ({}, False),
        ({"sec-fetch-site": "cross-site", "origin": "http://testserver"}, False),
        ({"sec-fetch-site": "same-site"}, False),
        ({"origin": "http://testserver:8000"}, False),
        ({"origin": "null"}, False),
        (OWN_PAGE | {"x-reader": "yes"}, False),
    ],
)
def test_triage_needs_our_own_page_and_the_right_to_edit(client, headers, allowed):
    regress(warehouse := open_warehouse())
    answer = client.post("alerts/1/acknowledge", headers=headers)
    assert (answer.status_code, state(warehouse)) == ((200, "acknowledged") if allowed else (403, "open"))
    warehouse.close()


def test_excluding_a_result_changes_its_alert_at_once(warehouse, client):
    *_, bad = add(warehouse, [100, 101, 30], fingerprint=switching(2, driver=("1", "2")))
    checked(warehouse)
    client.post(f"results/{bad.id}/exclude", data={"reason": "a game ran"}, headers=OWN_PAGE)
    assert state(warehouse) == "withdrawn"
    client.post(f"results/{bad.id}/include", headers=OWN_PAGE)
    assert state(warehouse) == "open"


def test_every_step_is_kept_with_its_author_and_a_double_click_is_one(warehouse, client):
    regress(warehouse)
    form = client.get("alerts/1").text.partition("<form")[2].partition("</form>")[0]
    assert 'name="note"' in form and "alerts/1/mute" in form
    until = str(utc_now().date() + timedelta(days=3))
    for action, note in (("mute", "first"), ("reopen", ""), ("accept", "last"), ("accept", "last")):
        assert client.post(
            f"alerts/1/{action}", data={"note": note, "until": until}, headers=OWN_PAGE
        ).is_success
    (alert,) = checked(warehouse, states=None).alerts
    steps = [(step.action, step.who, step.note) for step in alert.triage]
    assert steps == [
        (f"muted until {until}", "ann", "first"),
        ("reopened", "ann", None),
        ("accepted", "ann", "last"),
    ]


def test_a_refused_form_comes_back_with_its_words(warehouse, client):
    result = regress(warehouse)[-1]
    long = "word " * 500
    for path, form, words in (
        ("alerts/1/mute", {"note": "the vendor knows", "until": ""}, "give the date"),
        ("alerts/1/accept", {"note": long}, "has 2,499 characters"),
        (f"results/{result.id}/exclude", {"reason": long}, "has 2,499 characters"),
    ):
        answer = client.post(path, data=form, headers=OWN_PAGE)
        assert answer.status_code == 400 and words in answer.text
        assert next(iter(form.values())) in answer.text.partition("<form")[2]
        assert str(client.get(f"{path}?page=2").url).endswith(f"{path.rpartition('/')[0]}?page=2")
    assert state(warehouse) == "open"
    assert client.post("alerts/1/accept", data={"note": "a\r\n" * 1000}, headers=OWN_PAGE).is_success
    late = client.post("alerts/1/acknowledge", data={"note": "a second late"}, headers=OWN_PAGE).text
    assert "already accepted" in late and "a second late" in late
