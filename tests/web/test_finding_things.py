"""What the pages put first, preselect and let one search for."""

import re

from gpubench_ops.alerts import triage
from gpubench_ops.records import Status
from gpubench_ops.suites.conv.publishing import publish
from gpubench_ops.suites.conv.records import ConvCollection, ConvSource, ConvUse
from tests import made
from tests.alerts.histories import add, checked, switching
from tests.web import lab


def test_a_night_of_gains_still_shows_its_loss_analysed_or_not(warehouse, read):
    for number in range(12):
        add(warehouse, [100] * 8 + [150 + number], model=f"gains-{number}")
    add(warehouse, [100] * 8 + [97], model="loses")
    before = read("").partition("Largest moves")[2]
    checked(warehouse)
    assert read("").partition("Largest moves")[2] == before and before.index("loses") < before.index(
        "gains-11"
    )
    assert "13 watched values" in read("") and "Models by environments" in read("")


def test_the_matrix_says_what_it_leaves_out(warehouse, read):
    add(warehouse, [1], model="shelved")
    add(warehouse, [3], environment="retired")
    add(warehouse, [2], start=40, fingerprint=lambda _: {"build": "abcdef1", "driver": "Mesa 25"})
    page = read("matrix")
    assert "Not shown: environments" in page and "radv abcdef1 Mesa 25" in page
    assert f"Older, and better: retired at ub 512 gave 3 on {made.night(0)}" in page
    assert f"shelved {made.night(0)}" in page
    assert "retired is best" in read("matrix", older="true")


def test_compare_takes_the_words_that_the_matrix_takes(warehouse, read):
    for model in ("Qwen3-30B-Q4_K_M", "Qwen3-30B-BF16", "!odd [q4] name"):
        for environment in ("radv", "rocm"):
            add(warehouse, [1], model=model, environment=environment)
    add(warehouse, [1], model="qwen q4 elsewhere", environment="cpu")
    assert "assuming 1% noise" in read("compare", old="radv", new="rocm")
    for words, wanted in (("q4 QWEN", "Qwen3-30B-Q4_K_M"), ("qwen*bf", "Qwen3-30B-BF16"), ("[q4]", "!odd")):
        for page in (read("matrix", q=words), read("compare", old="radv", new="rocm", model=words)):
            assert re.findall(r"Qwen3\S+|!odd", page) == [wanted]


def test_an_excluded_result_is_found_and_marked(warehouse, client, read):
    _, odd, _ = add(warehouse, [1, 2, 3])
    with warehouse.writing() as session:
        triage.exclude(session, odd.id, "a game ran")
    assert set(re.findall(r"results/(\w{32})", client.get("results?q=excluded").text)) == {odd.id}
    assert read("results").count("ok excluded a game ran") == 1


def test_an_alert_that_ended_says_what_changed(warehouse, read):
    drivers = ["1", "1", "1", "2", "2", "2", "3", "3", "3"]
    values = [Status.OUT_OF_MEMORY if driver == "2" else 100 for driver in drivers]
    for number, value in enumerate(values):
        add(warehouse, [value], start=number, fingerprint=lambda night: {"driver": drivers[night]})
        checked(warehouse)
    for page in (read("alerts/1"), read("alerts", show="closed")):
        assert "Fixed as it runs again. Changed that night: driver 2 -> 3" in page


def test_compare_preselects_a_pair_with_something_in_common(warehouse, client, read):
    add(warehouse, [1, 1], environment="a-alone", model="other", fingerprint=lambda _: {"build": "0000000"})
    for name in ("radv", "rocm"):
        add(warehouse, [1, 1], environment=name, fingerprint=switching(1, build=("aaaaaaa", "bbbbbbb")))
    for by, pair in (("environment", ["rocm", "radv"]), ("build", ["aaaaaaa", "bbbbbbb"])):
        assert re.findall(r'value="(\w+)" selected', client.get("compare", params={"by": by}).text) == pair
    assert f"aaaaaaa · last run {made.night(0)}" in read("compare", by="build")
    assert "no model matches" in read("compare", old="radv", new="rocm", model="nothing")


def test_results_are_found_by_date_build_status_and_id(warehouse, client):
    good, bad = add(
        warehouse, [1, Status.OUT_OF_MEMORY], fingerprint=switching(1, build=("abc1234", "f" * 40))
    )
    wanted = {str(made.night(0)): good, "abc1234ffff": good, "fffffff": bad, "failed": bad, good.id[:8]: good}
    for words, result in (wanted | {"out of memory": bad}).items():
        assert set(re.findall(r"results/(\w{32})", client.get("results", params={"q": words}).text)) == {
            result.id
        }
    assert client.get(f"jobs/{bad.job.id}").url.path.endswith(bad.id)


def test_a_failed_job_links_to_its_log(filled, client):
    links = set(re.findall(r'href="([^"]*/log)"', client.get("").text))
    assert links and all(client.get(f"http://testserver{link}").is_success for link in links)
    assert client.get(f"results/{lab.TRACED}/log").url.path.split("/")[-2] == "logs"


def test_a_dataset_whose_names_alone_changed_is_listed(warehouse, client, tmp_path):
    for number, name in enumerate(("old", "old", "new")):
        uses = [ConvUse(shape, name, "fp16", "fwd") for shape in (lab.FLAT, lab.DEEP)]
        collection = ConvCollection(method="log", uses=uses, sources=[ConvSource(name=name, shapes=2)])
        publish(warehouse, collection, tmp_path / "datasets", version_id=f"v{number}")
    listed = client.get("datasets").text.partition("Versions")[2]
    assert re.findall(r'datasets/(v\d)"', listed) == ["v2", "v0"]


def test_the_form_takes_gb_and_the_server(filled, client, read):
    sweep = re.search(r'<option value="(\w+)"', client.get("vram").text)[1]
    assert "fits in 512 MiB" in read("vram", sweep=sweep, budget_gb=0.5, server="true")
