"""Models that are deleted, cut short, moved or joined by a namesake between nights."""

import os
import shutil

import pytest

from gpubench_ops.llama.gguf.model_files import content_hash, shards
from gpubench_ops.night.cases import Catalogue
from gpubench_ops.night.model_names import as_it_is_now, host_models, remember_models
from gpubench_ops.records import Model, Purpose, Status
from tests import made
from tests.fake_machine import HOST, stored_results
from tests.llama.gguf_models import write_gguf, write_model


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


class Folder:
    """Nights that only name and hash the models, all of which are pinned."""

    def __init__(self, path, home):
        self.path, self._hashes = path, home / "cache/models"

    def add(self, name, *, weights):
        path = write_gguf(self.path / f"{name}.gguf", "llama")
        path.write_bytes(path.read_bytes()[:-1] + bytes([weights]))
        os.utime(path, (weights, weights))

    def move(self, old, new):
        (self.path / new).parent.mkdir(exist_ok=True)
        (self.path / f"{old}.gguf").rename(self.path / f"{new}.gguf")

    def night(self):
        remember_models(HOST, [self.path], lambda model: True)
        found = host_models(HOST, [self.path])
        for model in found.readable:
            content_hash(model.path, self._hashes)
        files = {m.name: str(m.path.relative_to(self.path).with_suffix("")) for m in found.readable}
        return files | {model.name: "lost" for model in found.lost}


@pytest.fixture
def folder(tmp_path, home):
    return Folder(tmp_path / "disk", home)


def test_copies_of_one_model_keep_a_name_each(folder):
    for name in "abc":
        folder.add(name, weights=1)
    folder.night()
    folder.move("b", "sub/b")
    folder.move("a", "z")
    assert folder.night() == {"a": "z", "b": "sub/b", "c": "c"}
    (folder.path / "z.gguf").unlink()
    assert folder.night() == {"a": "lost", "b": "sub/b", "c": "c"}
    folder.add("y", weights=1)
    assert folder.night() == {"a": "y", "b": "sub/b", "c": "c"}


def test_a_history_follows_the_contents_and_not_a_newcomer_in_their_place(folder):
    folder.add("a", weights=1)
    folder.night()
    folder.move("a", "old")
    folder.add("a", weights=2)
    assert folder.night() == {"a": "old", "disk/a": "a"}


def test_a_file_that_is_replaced_keeps_its_name_and_is_then_known_by_its_new_contents(folder):
    folder.add("a", weights=1)
    folder.night()
    folder.add("a", weights=2)
    assert folder.night() == {"a": "a"}
    folder.move("a", "z")
    folder.add("b", weights=1)
    assert folder.night() == {"a": "z", "b": "b"}


def test_a_model_that_is_moved_over_another_is_not_measured_under_both_names(folder):
    folder.add("a", weights=1)
    folder.add("b", weights=2)
    folder.night()
    folder.move("a", "b")
    assert folder.night() == folder.night() == {"a": "b"}


def test_renamed_shards_keep_their_name_once_they_are_all_there(folder):
    first, *rest = shards(write_model("shards", folder.path))
    ((name, _),) = folder.night().items()
    for file in rest:
        file.rename(file.with_name(file.name.replace(name, "new")))
    assert folder.night()[name] == "lost"
    renamed = first.rename(first.with_name(first.name.replace(name, "new")))
    assert folder.night() == {name: renamed.stem}


def test_a_rename_is_followed_after_the_cache_is_deleted(folder, home):
    folder.add("a", weights=1)
    assert folder.night() == folder.night()
    shutil.rmtree(home / "cache")
    folder.move("a", "z")
    assert folder.night() == {"a": "z"}


def test_a_pinned_model_that_was_never_measured_may_be_renamed_too(folder):
    folder.add("a", weights=1)
    remember_models(HOST, [folder.path], lambda model: True)
    folder.move("a", "z")
    assert folder.night() == {"a": "z"}


def test_only_a_file_that_may_be_a_missing_model_is_read(folder, caplog):
    caplog.set_level("INFO")
    folder.add("a", weights=1)
    folder.night()
    folder.add("b", weights=2)
    folder.night()
    folder.move("a", "z")
    write_model("shards", folder.path)
    folder.night()
    assert [r.args[0].name for r in caplog.records if r.msg.startswith("Reading")] == ["z.gguf"]


def test_an_earlier_nights_model_is_found_where_it_is_now(folder):
    folder.add("a", weights=1)
    folder.night()
    (stored,) = host_models(HOST, [folder.path]).readable
    folder.move("a", "z")
    assert as_it_is_now(HOST, [folder.path], stored) == Model(name="a", path=folder.path / "z.gguf")
    (folder.path / "z.gguf").unlink()
    assert as_it_is_now(HOST, [folder.path], stored) == stored
