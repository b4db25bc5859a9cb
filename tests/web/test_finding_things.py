"""What the pages put first, preselect and let one search for."""

import re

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
    add(warehouse, [1], model="retired")
    add(warehouse, [2], start=40, fingerprint=lambda _: {"build": "abcdef1", "driver": "Mesa 25"})
    assert "Not shown: 1 model" in read("matrix") and "radv abcdef1 Mesa 25" in read("matrix")
    assert "retired" in read("matrix", older="true")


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
