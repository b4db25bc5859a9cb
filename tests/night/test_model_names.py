"""Models that are deleted, cut short, moved or joined by a namesake between nights."""

import shutil

import pytest

from gpubench_ops.night.cases import Catalogue
from gpubench_ops.night.model_names import host_models, remember_models
from gpubench_ops.records import Purpose, Status
from tests import made
from tests.fake_machine import HOST, stored_results
from tests.llama.gguf_models import write_gguf


def planned(machine, purpose=Purpose.NIGHTLY):
    jobs = [c.job for c in Catalogue(machine.config, HOST, made.night(9), purpose).candidates()]
    return {job.model.name: str(job.model.path.relative_to(machine.folder)) for job in jobs}


@pytest.mark.parametrize("kept_bytes", [None, 100, -100])
def test_a_pinned_model_that_is_lost_fails_by_name_until_it_is_unpinned(machine, kept_bytes):
    machine.add_models("other")
    machine.write_config(gdn={"pinned": ["q*"]})
    machine.run_night(made.night(0))
    path = machine.folder / "models/qwen.gguf"
    path.write_bytes(path.read_bytes()[:kept_bytes]) if kept_bytes else path.unlink()
    for number in (1, 2):
        (failure,) = machine.run_night(made.night(number)).failures
        assert (failure.job.model.name, failure.status) == ("qwen", Status.ENVIRONMENT_ERROR)
        assert str(path) in failure.detail
    assert failure.id in [result.id for result in stored_results()]
    path.unlink(missing_ok=True)
    assert list(planned(machine, Purpose.MANUAL)) == ["other"]
    machine.write_config()
    assert not machine.run_night(made.night(3)).red
    machine.write_config(gdn={"pinned": ["*"]})
    assert list(planned(machine)) == ["other"]


def test_a_lost_model_is_not_missed_once_its_folder_leaves_the_config(machine):
    machine.write_config(gdn={"pinned": ["*"]})
    machine.run_night(made.night(0))
    shutil.rmtree(machine.folder / "models")
    assert list(planned(machine)) == ["qwen"]
    machine.write_config(gdn={"pinned": ["*"]}, host={"models": [str(machine.folder / "new")]})
    assert planned(machine) == {}


@pytest.mark.parametrize("remembered", ["as saved", "not yet", "in a damaged file"])
def test_a_namesake_does_not_rename_the_first(machine, home, remembered):
    machine.run_night(made.night(0))
    if remembered == "not yet":  # as after an upgrade
        shutil.rmtree(home / "models")
    elif remembered == "in a damaged file":
        (home / "models" / f"{HOST}.json").write_text("[{")
    (machine.folder / "models/a").mkdir()
    machine.add_models("a/qwen")
    assert planned(machine) == {"qwen": "models/qwen.gguf", "a/qwen": "models/a/qwen.gguf"}
    machine.run_night(made.night(1))
    (machine.folder / "models/qwen.gguf").unlink()
    assert planned(machine) == {"a/qwen": "models/a/qwen.gguf"}


def test_looking_ahead_remembers_nothing(machine):
    machine.write_config(gdn={"pinned": ["*"]})
    assert list(planned(machine)) == ["qwen"]
    (machine.folder / "models/qwen.gguf").unlink()
    assert planned(machine) == {}


def test_names_survive_an_unmounted_disk_and_a_move(tmp_path):
    def night(folder):
        remember_models(HOST, [tmp_path / folder], lambda model: False)
        return {m.name: m.path.parent.name for m in host_models(HOST, [tmp_path / folder]).readable}

    write_gguf(tmp_path / "disk/b/m.gguf", "llama")
    night("disk")
    write_gguf(tmp_path / "disk/a/m.gguf", "llama")
    assert night("disk") == {"m": "b", "a/m": "a"}
    (tmp_path / "disk").rename(tmp_path / "moved")
    assert night("disk") == {}
    assert night("moved") == {"m": "b", "a/m": "a"}
