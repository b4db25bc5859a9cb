"""`init`, `doctor` and `run` in turn, with a real toolbox and a real llama.cpp."""

import json
import shutil

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.night import inventory
from tests.container_fixtures import busybox_image, debian_image, engine, toolbox  # noqa: F401
from tests.llama_jobs import set_gpus


@pytest.mark.containers
@pytest.mark.llama
@pytest.mark.usefixtures("toolbox")
def test_a_toolbox_is_found_checked_and_measured(llama_builds, gdn_model, tmp_path, monkeypatch, capsys):
    set_gpus(monkeypatch)
    monkeypatch.setattr(inventory, "_ENGINES", ("podman",))
    monkeypatch.setattr(inventory, "_MODEL_FOLDERS", ("models",))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    shutil.copy(gdn_model, tmp_path / "models")

    def command(*words, code=0):
        exit_code = main([*words, "--json"])
        document = json.loads(capsys.readouterr().out)
        assert exit_code == code, document
        return document

    def configure(**keys):
        box = {"kind": "toolbox", "container": "llama-toolbox", **keys}
        hosts = {"box": {"models": "models", "environments": {"toolbox": box}}}
        suites = {"load_time": {"repeats": 1, "context": 64}}
        (tmp_path / "gpubench.yaml").write_text(json.dumps({"hosts": hosts, "suites": suites}))

    assert command("init")["containers"] == ["llama-toolbox"]
    configure()
    problems = [
        check["finding"] for check in command("doctor", code=1)["checks"] if check["state"] == "problem"
    ]
    assert problems == ["no llama-completion or llama-cli on the environment's PATH"]
    configure(bin_dir=f"/run/host{llama_builds['9222'].resolve()}")
    assert command("doctor")["ok"]
    (result,) = command("run")["results"]
    assert result["fingerprint"]["image"].startswith("sha256:")
    assert [
        m["value"] > 0 for m in result["measurements"] if (m["test"], m["metric"]) == ("warm", "load_s")
    ] == [True]
