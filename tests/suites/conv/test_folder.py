import itertools
import os
import shutil
from pathlib import Path

import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.suites.conv.folder import KEPT_VERSIONS, DatasetFolder

OLD = {"2d.csv": b"old 2", "3d.csv": b"old 3"}
NEW = {"2d.csv": b"new 2", "3d.csv": b"new 3", "commands.txt": b"new"}


def publish(path, files):
    folder = DatasetFolder(path)
    with folder.locked():
        folder.publish(files)


def visible(path):
    return {entry.name: entry.read_bytes() for entry in path.iterdir() if entry.is_file()}


def write(path, files):
    path.mkdir()
    for name, content in files.items():
        (path / name).write_bytes(content)


@pytest.mark.parametrize("start", [publish, write])
def test_a_failure_at_any_step_leaves_one_whole_version(tmp_path, monkeypatch, start):
    outcomes = []
    for failing_step in itertools.count():
        path, steps = tmp_path / str(failing_step), itertools.count()
        start(path, OLD)

        def failing(real, failing_step=failing_step, steps=steps):
            def call(*arguments):
                if next(steps) == failing_step:
                    raise OSError("No space left on device")
                return real(*arguments)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing(os.fsync))
            for name in ("write_bytes", "symlink_to", "rename", "replace"):
                patch.setattr(Path, name, failing(getattr(Path, name)))
            try:
                publish(path, NEW)
                break
            except InputError:
                outcomes.append(visible(path))
        publish(path, NEW)
        assert visible(path) == NEW
    assert outcomes.count(OLD) > 5
    assert outcomes.count(OLD) + outcomes.count(NEW) == len(outcomes)


def test_other_files_stay_and_replaced_ones_are_kept(tmp_path):
    write(tmp_path / "out", {**OLD, "notes.txt": b"mine"})
    for number in range(KEPT_VERSIONS + 3):
        publish(tmp_path / "out", {**NEW, "2d.csv": b"%d" % number})
    publish(tmp_path / "out", {"2d.csv": b"last"})
    assert {entry.name for entry in (tmp_path / "out").iterdir()} == {".gpubench", "2d.csv", "notes.txt"}
    assert visible(tmp_path / "out/.gpubench/found-1") == OLD
    assert len(list(tmp_path.glob("out/.gpubench/version-*"))) == KEPT_VERSIONS


def test_the_same_files_are_not_written_again(tmp_path):
    publish(tmp_path, NEW)
    before = (tmp_path / "2d.csv").resolve()
    publish(tmp_path, NEW)
    assert (tmp_path / "2d.csv").resolve() == before


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_copy_of_the_folder_stands_alone(tmp_path, symlinks):
    publish(tmp_path / "a", OLD)
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=symlinks)
    publish(tmp_path / "b", NEW)
    assert (visible(tmp_path / "a"), visible(tmp_path / "b")) == (OLD, NEW)
