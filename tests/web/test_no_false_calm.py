"""No page or report says that all is well over a regression that is muted, or hidden in another way."""

import re
from datetime import timedelta

import pytest
from sqlalchemy import update

from gpubench_ops.alerts import triage
from gpubench_ops.cli.main import main
from gpubench_ops.night.report_head import NOT_ANALYSED, add_alerts, overview_section
from gpubench_ops.records import PEAK_VRAM_MIB, utc_now
from gpubench_ops.warehouse.results import StoredResult
from gpubench_ops.warehouse.tables.alerts import Watch
from tests import made
from tests.alerts.histories import add, checked, switching
from tests.web.reading import text_of


@pytest.fixture
def bad(warehouse):
    *_, result = add(warehouse, [100, 101, 30], fingerprint=switching(2, driver=("1", "2")))
    return result


@pytest.fixture
def everywhere(warehouse, client, home, capsys):
    def everywhere():
        """Returns the tones of the three front pages, and what they, a report and the terminal say."""
        report = home / "reports" / f"{made.night(2)}-box" / "report.md"
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(NOT_ANALYSED)
        with warehouse.reading() as session:
            add_alerts(session)
        pages = [client.get("").text]
        for options in ([], ["--private"]):
            main(["report", *options])
            pages.append((home / "reports/html/index.html").read_text())
        capsys.readouterr()
        main(["alerts"])
        tones = {re.search(r'banner (\w+)" role="status"', page)[1] for page in pages}
        return tones, [*map(text_of, pages), report.read_text(), capsys.readouterr().out]

    return everywhere


def _mute(session, bad):
    triage.mute(session, 1, utc_now().date() + timedelta(days=3))


@pytest.mark.parametrize(
    ("hide", "tone", "words"),
    [
        (_mute, "warn", "1 regression is muted"),
        (lambda session, bad: triage.exclude(session, bad.id), "warn", "1 job's latest result is excluded"),
        (lambda session, bad: triage.accept(session, 1), "good", "1 accepted regression remains"),
    ],
)
def test_what_triage_hides_is_said(warehouse, bad, everywhere, capsys, hide, tone, words):
    checked(warehouse)
    with warehouse.writing() as session:
        hide(session, bad)
    assert main(["check"]) == 0 and words in capsys.readouterr().out
    tones, texts = everywhere()
    assert tones == {tone}
    for text in texts:
        assert words in text and "No open alerts" not in text
        assert ("No regression is open" in text) <= (tone == "good")


def test_results_that_are_not_judged_yet_are_not_called_good(warehouse, bad, everywhere, read):
    tones, texts = everywhere()
    assert tones == {"warn"}
    assert all("not been analysed yet" in text for text in [*texts, read("alerts"), read("suspects")])


def test_an_analysis_that_was_interrupted_is_not_called_good(warehouse, read):
    add(warehouse, [100, 101])
    checked(warehouse)
    assert "Every job succeeded. No regression is open." in read("")
    with warehouse.writing() as session:
        session.execute(update(Watch).values(dirty=True))
    assert "not been analysed yet" in read("")


def test_a_later_result_ends_the_doubt_over_an_excluded_one(warehouse, bad, read):
    with warehouse.writing() as session:
        triage.exclude(session, bad.id, "a game ran")
    add(warehouse, [100], start=3)
    checked(warehouse)
    assert "No regression is open" in read("")
    earlier = read(f"nights/{made.night(2)}")
    assert "but 1 result is excluded" in earlier and "a game ran" in earlier


def test_a_missed_budget_is_not_called_ok(warehouse, read):
    over = PEAK_VRAM_MIB.at("int8").measured([[900]], marks=["over_budget", "budget_configured"])
    made.store(warehouse, [result := made.result(made.job(), [0], measurements=[over])])
    page = read("")
    assert "1 job is over budget" in page and "qwen over budget" in page
    assert "over budget" in overview_section([StoredResult(result, {})])
