import re
from urllib.parse import urldefrag, urljoin

import pytest

from gpubench_ops.records import Purpose, Status
from gpubench_ops.suites.conv.dataset import DATASET_FILES, render_dataset
from gpubench_ops.warehouse.loading import load_results
from tests import made
from tests.alerts.histories import add, noisy, switching
from tests.web import lab
from tests.web.reading import figure_of, links_of

TABS = ("", "alerts", "suspects", "series", "matrix", "compare", "vram", "datasets", "results")


def test_an_empty_warehouse_has_every_page(warehouse, read):
    pages = {path: read(path) for path in TABS}
    assert "No night has run yet" in pages[""]
    assert "Nothing to compare yet" in pages["matrix"]


def test_every_link_leads_to_a_page_of_ours_where_names_stay_text(filled, client):
    waiting, kinds = [str(client.base_url)], {}
    while waiting:
        answer = client.get(url := waiting.pop())
        assert answer.status_code == 200, url
        if not answer.headers["content-type"].startswith("text/html"):
            continue
        assert "<script>" not in answer.text and lab.LINK not in answer.text, url
        for link in links_of(answer.text):
            target = urldefrag(urljoin(url, link)).url
            assert target.startswith((str(client.base_url), "data:")), target
            # A few of each kind will do: the nights are much alike.
            alike = kinds.setdefault(re.sub(r"[0-9a-f]{32}|[\d-]+", "N", target), {f"{client.base_url}"})
            if target not in alike and (len(alike) < 5 or lab.TRACED in target) and link != "data:,":
                alike.add(target)
                waiting.append(target)
    visited = {kind.removeprefix(str(client.base_url)) for kind in kinds}
    assert visited >= {"alerts/N", "series/N", "results/N/logs/N", "verdicts/upgrade", "datasets/refused"}


def test_last_night_says_what_went_wrong_and_why(filled, read):
    page = read("")
    assert "1 regression is open, 1 job failed, 1 job has no result, 1 value was quarantined" in page
    for words in (
        "driver 570 -> 580",
        f"crasher radv box gdn crashed log segfault in {lab.SCRIPT}",
        "lost radv box gdn planned at",
        "not a finite number",
        "late radv box gdn the window is full",
    ):
        assert words in page
    earlier = read(f"nights/{made.night(20)}")
    assert "1 regression stood on this night." in earlier and "Every job succeeded." in read(
        f"nights/{made.night(19)}"
    )
    assert re.search(r"Trend \S+ radv box .*? \u2212(9|10)\.\d% worse", earlier)


def test_a_night_is_not_called_good_before_it_is_analysed(warehouse, read):
    add(warehouse, [100])
    assert "the results have not been analysed yet" in read("")
    assert "Nothing was measured" in read("nights/0001-01-01")


def test_a_series_shows_its_band_step_driver_and_rivals(filled, client, read):
    figure = figure_of(client.get("series/1").text)
    traces = {trace["name"]: trace for trace in figure["data"]}
    assert traces["noise band"]["y"][0] == pytest.approx(101, abs=0.7)
    assert traces["noise band"]["y"][-1] == pytest.approx(91, abs=0.7)
    assert traces["new driver"]["x"] == [str(made.night(20))]
    assert [step["x"] for step in figure["layout"]["annotations"]] == [str(made.night(20))]
    assert len(traces['&lt;a href="/elsewhere"&gt;amdvlk&lt;/a&gt;']["y"]) == 30
    assert "driver 580 was 570" in read(f"results/{traces['radv']['customdata'][20]}")
    assert "Other environments: 0 of 1 shown" in read("series/1", beside=0)


def test_a_result_has_its_trace_and_log(filled, client, read):
    figure = figure_of(client.get(f"results/{lab.TRACED}").text)
    assert {trace["name"]: trace["y"][-1] for trace in figure["data"]} == {
        "VRAM, MiB": 400,
        "Clock, MHz": 1980,
    }
    assert f"loading {lab.SCRIPT}" in read(f"results/{lab.TRACED}/logs/0")
    log = client.get(f"results/{lab.TRACED}/logs/0?whole=true")
    assert log.text == f"loading {lab.SCRIPT}\n"
    assert log.headers["content-disposition"].startswith("attachment")


def test_a_long_log_shows_both_ends(warehouse, read):
    run = {"label": "long", "status": "ok", "log": "0.log"}
    result = made.result(made.job(purpose=Purpose.MANUAL), [1], runs=[run])
    with warehouse.writing() as session:
        load_results(session, [result], {}, lambda result: {"0.log": b"first" + b"." * 10**6 + b"last"})
    page = read(f"results/{result.id}/logs/0")
    assert "first" in page and "last" in page and "600,009 characters are only in the download" in page
    assert "Latest runs outside the history" in read("series/1")


def test_lists_are_filtered_and_paged(warehouse, client, read):
    models = [f"model_{number:02}" for number in range(60)] + ["100%", "modelX01"]
    made.store(warehouse, [made.result(made.job(model=model), [1]) for model in models])
    for path in ("series", "results"):
        assert read(path, q="RADV model_0").count("model") == 10
        assert "100%" in read(path, q="%") and "model" not in read(path, q="%")
        assert "Page 2 of 2 · 60 in all" in read(path, q="model_", page=10**30)
        assert "?q=model_&page=2" in links_of(client.get(path, params={"q": "model_"}).text)
    assert "Page 5 of 5 · 62 in all" in read("matrix", page=5)


def test_compare_and_verdicts(filled, read):
    page = read("compare", by="driver", old="570", new="580")
    assert "1 Worse 0 Better" in page and "Driver 580 against 570 on box" in page
    assert "0 Worse 1 Better" in read("compare", old="radv", new=lab.LINK)
    assert "no stored result has the build 'nothing'" in read("compare", by="build", old="nothing", new="x")
    assert "1 newly failing, 1 worse" in read("verdicts/upgrade")


def test_compare_lists_a_newly_failing_test_first(warehouse, read):
    builds = switching(3, build=("a" * 40, "b" * 40))
    add(warehouse, [100, 100, 100, 50], model="slowed", fingerprint=builds)
    add(warehouse, [100, 100, 100, Status.CRASHED], model="crashes", fingerprint=builds)
    page = read("compare", by="build", old="a" * 40, new="b" * 40)
    assert "1 Newly failing 1 Worse" in page
    assert re.search(r"newly failing crashes .* new: crashed.* worse slowed .* \N{MINUS SIGN}50.0%", page)


def test_a_move_is_worse_only_beyond_its_own_noise(warehouse, read):
    add(warehouse, [*noisy(1000, 20, spread=0.002), 940], model="quiet")
    add(warehouse, [*noisy(1000, 20, spread=0.06), 900], model="loud")
    add(warehouse, [1000], start=20, model="new")
    moves = read("").partition("Largest moves")[2]
    assert re.search(r"loud [^%]*% undecided quiet [^%]* \N{MINUS SIGN}6\.\d% worse new ", moves)
    assert "worse" not in read(f"nights/{made.night(19)}").partition("Largest moves")[2]


def test_vram_fits_and_answers(filled, client, read):
    assert "800.0 + 150 x batch" in read("vram")
    assert 'role="img" aria-label="Peak memory against batch size' in client.get("vram").text
    sweep = re.search(r'<option value="(\w+)"', client.get("vram").text)[1]
    # 5.68 of weights, 3 of cache and 0.21 of state, on the sweep's 300.
    assert "It takes 308.90 MiB of VRAM. It fits in 400 MiB" in read(
        "vram", sweep=sweep, context=6144, budget_gb=400 / 1024
    )
    assert "does not fit in 200 MiB (0.1953 GB). No context does." in read(
        "vram", sweep=sweep, budget_gb=200 / 1024
    )
    assert " fits in" not in read("vram", sweep=sweep, budget_gb="")
    assert "context must be from 1" in read("vram", sweep=sweep, context=0)
    assert "must be a positive number" in read("vram", sweep=sweep, budget_gb="nan")


def test_datasets_download_without_their_folder(filled, client, read):
    for ndim, name in DATASET_FILES.items():
        published = render_dataset(lab.collection(lab.FLAT, lab.DEEP).uses, ndim)
        assert client.get(f"datasets/first/{name}").content == published
    assert client.get("datasets/first/miopen_driver_commands.txt").text.count("convfp16") == 2
    assert "removed 2 8 2 3 3x5" in read("datasets/second")
    assert "removed 2 16 2 3 3x5" in read("datasets/first", against="second")
    assert "was refused" in read(f"datasets/refused/{DATASET_FILES[2]}", 404)


def test_bad_addresses_get_a_reason(warehouse, read):
    for path, status, words in (
        ("series/5", 404, "There is no series 5"),
        (f"series/{10**20}", 400, "series_id"),
        ("series?page=0", 400, "page"),
        ("series?q=a%00", 400, "NUL"),
        ("results/a%00", 400, "NUL"),
        ("results/unloaded", 404, "quality check"),
        ("alerts/7", 404, "There is no alert 7"),
        ("nights/2026-02-30", 400, "night"),
        ("assets/..%2Fapp.py", 404, "Not found"),
    ):
        assert words in read(path, status)


def test_a_broken_config_is_named_and_a_fixed_one_is_read(read, tmp_path):
    (tmp_path / "gpubench.yaml").write_text("hosts: [")
    assert "gpubench.yaml" in read("", 503)
    (tmp_path / "gpubench.yaml").unlink()
    assert "No night has run yet" in read("")
