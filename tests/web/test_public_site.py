"""The public site holds only what is known to be public, in every file and in the files' names."""

import csv
import json
import re

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.records import TOKENS_PER_S, Gpu, Purpose, content_id
from tests.alerts.histories import add, checked
from tests.web.reading import text_of

TABLE = """\
| model         |     size | params | backend | ngl |  test |           t/s |
| ------------- | -------: | -----: | ------- | --: | ----: | ------------: |
| llama 7B Q4_0 | 3.56 GiB | 6.74 B | Vulkan  |  99 | tg128 | {}.00 ± 0.10 |

build: 1a68ec937 (9193)
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def site(*options):
        assert main(["report", "--out", "site", *options]) == 0
        return {path.name: path.read_text() for path in (tmp_path / "site").iterdir()}

    return site


def rows_of(files):
    return list(csv.DictReader(files["results.csv"].splitlines()))


def test_an_imported_command_line_is_not_published_and_its_runs_stay_apart(site, tmp_path):
    commands = ["/home/secret/bin/llama-bench -m a.gguf --rpc secret.lan:50052", "./llama-bench -m a.gguf"]
    text = "".join(
        f"$ {command}\n{TABLE.format(speed)}\n" for command, speed in zip(commands, (20, 50), strict=True)
    )
    (tmp_path / "run.log").write_text(text)
    assert main(["import", "run.log", "--env", "radv", "--date", "2026-03-01"]) == 0
    assert "secret.lan" in site("--private")["matrix.html"]
    files = site()
    assert not [name for name, text in files.items() if "secret" in text]
    assert len({row["test"] for row in rows_of(files)}) == 2


@pytest.mark.parametrize(
    "job",
    [
        {"host": "secret", "gpu": Gpu(name="secret-gpu")},
        {"model": "/home/secret/models/qwen"},
        {"model": "C:\\Users\\secret\\qwen"},
        {"environment": "ssh me@secret.lan"},
        {"point": TOKENS_PER_S.at("llama-bench -m ~/secret/a.gguf")},
        {"point": TOKENS_PER_S.at("pp512", rpc="secret")},
        {"point": TOKENS_PER_S.at("pp512", model_draft="secret.gguf", made_up="secret")},
        {"point": TOKENS_PER_S.at("pp512", devices="RPC0[secret:50052]/CUDA0")},
        {"point": TOKENS_PER_S.at("pp512", tensor_buft_overrides="exps=RPC0[secret:1]")},
    ],
)
def test_no_field_carries_a_path_or_a_host_into_any_file(warehouse, site, job):
    def fingerprint(night):
        private = dict.fromkeys(["image", "kernel", "variables", "os", "made_up"], f"secret{night > 1}")
        return private | {"device": "AMD Radeon 8060S, secret:50052", "driver": f"/opt/secret/{night > 1}"}

    add(warehouse, [100, 101, 30], fingerprint=fingerprint, **job)
    assert checked(warehouse).alerts
    files = site()
    assert "Regressions" in files["index.html"] and len(files) == 4
    assert not [name for name, text in files.items() if "secret" in text]
    (place, test, metric), *_ = ((row["machine"], row["test"], row["metric"]) for row in rows_of(files))
    assert place == "machine 1 (AMD Radeon 8060S)"
    # A hash of a host's name could be guessed back.
    named = content_id(place, re.sub(" n_ubatch=512", "", test), metric)[:12]
    assert re.findall(r'id="t(\w{12})"', files["matrix.html"]) == [named]


def test_known_settings_are_published_and_the_config_names_the_rest(warehouse, site, tmp_path, caplog):
    known = {
        "type_k": "q8_0",
        "tensor_buft_overrides": r"blk\.\d+\.exps=CPU",
        "devices": "CUDA0/CUDA1",
        "n": 3,
    }
    add(warehouse, [1], point=TOKENS_PER_S.at("pp512", **known, label="tuned", note="mine"))
    for gpu in ("left", "right"):
        add(warehouse, [1], host="twin", gpu=Gpu(name=gpu), fingerprint=lambda _: {"gpu_name": "NVIDIA L4"})
    add(warehouse, [1], model="unknown", purpose=Purpose.IMPORTED)
    settings = {"title": "My <lab>", "introduction": "On <my> desk.", "parameters": ["label"]}
    settings["hosts"] = {"box": "Desk", "bx": "A slip"}
    config = {"hosts": {"box": {"environments": {"cpu": {}}}}, "site": settings}
    (tmp_path / "gpubench.yaml").write_text(json.dumps(config))
    files = site()
    assert "site.hosts names 'bx'" in caplog.text
    assert "<lab>" not in files["index.html"] and "On <my> desk." in text_of(files["index.html"])
    assert all("My <lab>" in text_of(text) for name, text in files.items() if name.endswith(".html"))
    tests = {row["machine"]: row["test"] for row in rows_of(files)}
    assert tests.keys() == {"Desk", "machine 2 (NVIDIA L4)", "machine 2 (NVIDIA L4) #2"}
    assert tests["Desk"] == TOKENS_PER_S.at("pp512", **known, label="tuned", note="#1").label
    assert not [name for name, text in files.items() if "unknown" in text]
