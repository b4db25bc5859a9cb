"""Bundles and published sites. The fake llama.cpp's speeds are made up."""

import json
import re
import socket
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpubench_ops.cli.main import main
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.bundling import bundle_of_run, write_bundle
from gpubench_ops.importers.bundle_file import read_bundle
from gpubench_ops.records import TOKENS_PER_S, Purpose, Status
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.results import StoredResult
from tests import fake_llama, made
from tests.alerts.histories import add, noisy
from tests.llama_jobs import set_gpus
from tests.web.reading import text_of

L4 = {"gpu_name": "NVIDIA L4", "build": "aaaaaaa", "driver": "580", "model_hash": "ab12"}


@pytest.fixture
def gpubench(tmp_path, monkeypatch, capsys):
    set_gpus(monkeypatch)
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        try:
            found = main(list(map(str, words)))
        except SystemExit as refusal:
            found = refusal.code
        said = capsys.readouterr()
        assert found == code, said.out + said.err
        return json.loads(said.out) if "--json" in words else said.err if code == 2 else said.out

    return run


def bundled(path, value=100, fingerprint=L4, *, points=(made.PP512,), **job):
    result = made.result(made.job(points=points, **job), [value], fingerprint=fingerprint)
    write_bundle(Path(path), bundle_of_run([StoredResult(result, {})]))
    return Path(path)


def ours(values, fingerprint=lambda night: L4, **job):
    warehouse = open_warehouse()
    add(warehouse, values, fingerprint=fingerprint, **job)
    warehouse.close()


def cells(table):
    rows = [re.split(r" *(?<!\\)\| *", line)[1:-1] for line in table.splitlines() if line.startswith("|")]
    return [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]


def test_testers_bundles_of_one_comparison_give_one_table_by_gpu(gpubench, tmp_path, gdn_model, monkeypatch):
    testers = [("ann", "NVIDIA L4", "bbbbbbb", 1100, 0), ("bo", "AMD Radeon 8060S", "bbbbbbb", 800, 1)]
    for name, gpu, build, speed, code in [*testers, ("cy", "NVIDIA L4", "ccccccc", 1100, 0)]:
        monkeypatch.setenv("GPUBENCH_HOME", str(tmp_path / name / "state"))
        old = fake_llama.install(tmp_path / name / "old", devices=f"Vulkan0={gpu}", build="aaaaaaa")
        new = fake_llama.install(tmp_path / name / "new", devices=f"Vulkan0={gpu}", build=build, pp=speed)
        how = ["--model", gdn_model, "--prompts", 8, "--test", "pp8", "--suite", "gdn", "--backend", "vulkan"]
        gpubench("compare", old, new, "--measure", *how, "--bundle", f"{name}.json", code=code)
        assert str(tmp_path) not in (text := Path(f"{name}.json").read_text()) and len(text) < 4096
    monkeypatch.setenv("GPUBENCH_HOME", str(tmp_path / "author"))
    gpubench("import", "ann.json", "--as", "anne")
    assert len(cells(gpubench("import", "cy.json", "--as", "cy"))) == 1
    gpubench("import", "ann.json", "--as", "ann")
    table = gpubench("import", "bo.json", "--as", "bo")
    assert table.startswith("### bbbbbbb against aaaaaaa") and "failed for bo; passed for ann." in table
    assert [(row["GPU"], row["from"], row["change"][:6], row["outcome"]) for row in cells(table)] == [
        ("AMD Radeon 8060S", "bo", "-20.0%", "worse"),
        ("NVIDIA L4", "ann", "+10.0%", "better"),
    ]


def test_a_run_is_bundled_with_its_failure_but_not_its_reason(gpubench, tmp_path, gdn_model):
    programs = fake_llama.install(tmp_path / "bin", devices="", fault="crash", fault_when="pp16")
    how = ["--bin-dir", programs, "--model", gdn_model, "--prompts", "8,16", "--repeats", 1]
    gpubench("run", "gdn", *how, "--bundle", "mine.json", code=1)
    assert str(tmp_path) not in Path("mine.json").read_text()
    rows = cells(gpubench("import", "mine.json", "--as", "ann", "--dry-run"))
    values = {row["test"].split()[0]: row["value"] for row in rows if row["metric"] == "tokens_per_s"}
    assert (values["pp8"], values["pp16"]) == ("1,000", "crashed")
    assert "no bundle is stored" in gpubench("compare", "local", "contributed=ann", code=2)


def test_a_retry_hides_no_failure_and_a_quarantined_value_is_not_sent():
    job = made.job(points=(made.PP512, made.TG128))
    first = made.result(job, [Status.DEVICE_LOST, 1e6])
    retry = made.result(job.replace(points=(made.PP512,)), [100], minute=5)
    rows = bundle_of_run([StoredResult(first, {1: "too fast"}), StoredResult(retry, {})]).rows
    assert [(row.new.value, row.new.failure) for row in rows] == [(100, Status.DEVICE_LOST), (None, None)]


def test_a_bad_place_for_a_bundle_is_refused_before_measuring(gpubench):
    Path("notes.json").write_text("{}")
    assert "will not be replaced" in gpubench("run", "--bundle", "notes.json", code=2)
    assert "is not there" in gpubench("run", "--bundle", "no/where.json", code=2)
    assert "needs --measure" in gpubench("compare", "a", "b", "--bundle", "new.json", code=2)


@pytest.mark.parametrize(
    "planted",
    [
        {"host": "secret", "model": "qwen-Secret", "environment": "secret_radv"},
        {"model": "/home/secret/qwen.gguf"},
        {"environment": "ssh me@secret.lan"},
        {"points": (TOKENS_PER_S.at("pp512", rpc="secret:50052", draft="/secret/a.gguf"),)},
        {"points": (TOKENS_PER_S.at("https://secret.example"),)},
        {"fingerprint": {"kernel": "6.17.0-secret", "variables": "A=secret", "build_options": "-DA=/secret"}},
        {
            "fingerprint": {
                "gpu_name": "NVIDIA L4, secret:50052",
                "driver": "/opt/secret",
                "image": "secret/a",
            }
        },
        {"fingerprint": {"driver": "Mesa 25 secret-box"}, "model": "secret-user's qwen"},
    ],
)
def test_a_bundle_names_no_host_user_or_path(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "secret-box.lan")
    monkeypatch.setattr(psutil.Process, "username", lambda self: "secret-user")
    path = bundled(tmp_path / "b.json", **planted)
    assert "secret" not in path.read_text().lower() and read_bundle(path).rows[0].new.value == 100


def test_contributed_results_are_marked_and_stay_out_of_our_own(gpubench):
    ours(noisy(100, 20))
    before = gpubench("export", "--format", "csv")
    for night in range(17, 23):
        bundled(f"{night}.json", 50, number=night)
    gpubench("import", *Path().glob("*.json"), "--as", "ann")
    assert gpubench("check", "--json")["alerts"] == [] and gpubench("export", "--format", "csv") == before
    (row,) = gpubench("compare", "box", "ann", "--json", code=1)["series"]
    assert (row["host"], row["old_host"], round(row["change_pct"])) == ("ann (contributed)", "box", -50)

    gpubench("report", "--out", "site")
    site = {path.name: path.read_text() for path in Path("site").iterdir()}
    assert [name for name, text in site.items() if re.search(r"\bann\b", text)] == ["contributed.html"]
    assert 'href="contributed.html"' in site["index.html"] and "NVIDIA L4" in site["contributed.html"]
    assert gpubench("import", "17.json", "--undo", "--as", "ann", "--json")["undone"] == 1
    assert gpubench("import", "--undo", "--as", "ann", "--json")["undone"] == 5
    gpubench("report", "--out", "site")
    assert not Path("site/contributed.html").exists()
    assert "contributed.html" not in Path("site/index.html").read_text()


def test_a_strangers_text_stays_text(gpubench):
    text = "<b>x</b> | [a](b) `c`"
    document = json.loads(bundled("b.json").read_text())
    document["rows"][0]["model"] = document["setups"][0]["gpu_name"] = text
    Path("b.json").write_text(json.dumps(document), encoding="utf-16")
    (row,) = cells(gpubench("import", "b.json", "--as", "ann"))
    assert row["model"] == row["GPU"] == r"&lt;b>x&lt;/b> \| \[a\](b) \`c\`"
    gpubench("report", "--out", "site")
    page = Path("site/contributed.html").read_text()
    assert "<b>x" not in page and text in text_of(page)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"qwen"', '"a\\u001b[2J"', "rows.0.model: should be one line"),
        ('"qwen"', '"thanks @everyone"', "no link or @name"),
        ('"qwen"', f'"{"a" * 400}"', "300 printable"),
        ('"qwen"', f'"{"a" * 2**21}"', "over the limit of 2 MiB"),
        ('"value":100.0', '"value":NaN', "rows.0.new.value"),
        ('"setup":0', '"setup":7', "a setup that is not there"),
        ('"version":1', '"version":2', "upgrade"),
        ('"version":1', '"version":1,"\\u001b":1', "\\x1b: Extra inputs"),
        ('"date":"2026', '"date":"9026', "in the future"),
        ("]}\n", "", "Invalid JSON"),
        ("gpubench bundle", "other", "not a bundle"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_bundle_is_refused_and_nothing_beside_it_is_stored(gpubench, old, new, message):
    Path("bad.json").write_text(bundled("good.json").read_text().replace(old, new))
    said = gpubench("import", "good.json", "bad.json", "--as", "ann", code=2)
    assert "bad.json" in said and message in said
    assert "no such bundle" in gpubench("import", "--undo", "--as", "ann", code=2)


def test_a_bundle_needs_a_plain_name(gpubench):
    assert "--as NAME" in gpubench("import", bundled("b.json"), code=2)
    assert "a name is letters" in gpubench("import", "b.json", "--as", "<b>", code=2)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.text(st.characters(codec="utf-8"), max_size=400),
    st.integers(0, 400),
    st.text('{}[]",:0e-', max_size=3),
)
def test_what_is_written_is_read_and_damage_is_an_input_error(tmp_path, name, at, damage):
    point = TOKENS_PER_S.at(name, type_k=name)
    path = bundled(
        tmp_path / "b.json", fingerprint={"driver": name, "cpu": name}, model=name, points=(point,)
    )
    assert read_bundle(path).rows[0].new.value == 100
    text = path.read_text()
    path.write_text(text[:at] + damage + text[at + 1 :])
    try:
        assert read_bundle(path).rows
    except InputError as error:
        assert "b.json" in str(error)


@pytest.fixture
def published(gpubench, tmp_path, monkeypatch):
    """A site of two machines. The L4's last two nights have a build that is a third faster."""
    with monkeypatch.context() as theirs:
        theirs.setenv("GPUBENCH_HOME", str(tmp_path / "theirs"))
        for environment, level in (("radv", 100), ("rocm", 300)):
            values = noisy(level, 12) + noisy(level * 4 / 3, 2)
            ours(values, lambda n: L4 | {"build": "ab"[n >= 12] * 7}, environment=environment)
        ours(noisy(900, 14), lambda n: L4 | {"gpu_name": "Intel(R) Arc(TM) B580"}, host="other")
        gpubench("report", "--out", "site")
    return "site/results.csv"


@pytest.mark.parametrize(
    ("value", "build", "change", "code"),
    [(50, "aaaaaaa", -50, 1), (97, "aaaaaaa", -3, 0), (100, "ccccccc", -25, 1)],
)
def test_a_site_is_a_side_on_the_same_gpu_environment_and_build(
    gpubench, published, value, build, change, code
):
    ours([value], lambda n: L4 | {"build": build, "driver": "570"}, purpose=Purpose.MANUAL)
    answer = gpubench("compare", published, "radv", "--json", code=code)
    (row,) = answer["series"]
    assert row["change_pct"] == pytest.approx(change, abs=1) and row["old_host"] == "machine 1 (NVIDIA L4)"
    assert answer["parts"][0]["changed"] == {"driver": ["580", "570"]}
    assert answer["notes"] == ["Some rows compare different builds."] * (build == "ccccccc")


def test_a_site_with_other_names_or_settings(gpubench, published):
    ours([150], environment="mine")
    ours([Status.CRASHED], environment="broken")
    ours([150], environment="tuned", point=TOKENS_PER_S.at("pp512", n_ubatch=2048, flash_attn=1))
    rows = gpubench("compare", published, "mine", "--json", code=1)["series"]
    assert [(r["environment"], r["outcome"]) for r in rows] == [
        ("mine against rocm", "worse"),
        ("mine against radv", "better"),
    ]
    ours([50], environment="mine", point=made.TG128)
    said = gpubench("compare", published, "mine", "--env", "radv")
    assert "Gate: passed" in said and "Not compared: 1 more" in said
    assert "newly failing" in gpubench("compare", published, "broken", code=1)
    assert "n_ubatch=2048" in gpubench("compare", published, "tuned", code=2)
    assert "did you mean 'mine'" in gpubench("compare", published, "mina", code=2)
    assert "cannot read it" in gpubench("compare", "absent.csv", "mine", code=2)
