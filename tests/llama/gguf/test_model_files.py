import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.model_files import content_hash, find_models, model_name, shards
from tests.llama.gguf_models import write_gguf, write_model


def names(found):
    return [model.name for model in found.models]


@pytest.mark.parametrize(
    "path", ["/m/Q-3.5_K.gguf", "Q-3.5_K.GGUF", r"C:\m\Q-3.5_K-00001-of-00002.gguf", "Q-3.5_K-00002-of-00002"]
)
def test_model_name(path):
    assert model_name(path) == "Q-3.5_K"


def test_finds_each_language_model_once(tmp_path):
    write_gguf(tmp_path / "deep/er/Loud.GGUF", "llama")
    first = write_model("shards", tmp_path)
    write_gguf(tmp_path / "mmproj-F16.gguf", "clip")
    write_gguf(tmp_path / "lora.gguf", "llama", {"general.type": "adapter"})
    write_gguf(tmp_path / "vocab.gguf", "llama", tensors={}, vocabulary=True)
    (tmp_path / "._shards.gguf").write_text("macOS")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    found = find_models([tmp_path, tmp_path / "deep"])
    assert (names(found), found.problems, found.models[1].path) == (["Loud", "shards"], [], first)


@pytest.mark.parametrize("lost", [0, 2])
def test_problems_are_reported_and_the_rest_is_found(tmp_path, lost):
    write_gguf(tmp_path / "good.gguf", "llama")
    missing = shards(write_model("shards", tmp_path))[lost]
    missing.unlink()
    (tmp_path / "empty.gguf").touch()
    (tmp_path / "dangling.gguf").symlink_to("nowhere")
    found = find_models([tmp_path, tmp_path / "absent"])
    assert (names(found), len(found.problems)) == (["good"], 4)
    for words in (f"shards are missing: {missing.name}", "absent: cannot look", "is empty", "no such file"):
        assert words in "\n".join(found.problems)


def test_namesakes_are_told_apart_by_their_folders(tmp_path):
    for folder in ("one/q4", "two/q4"):
        write_gguf(tmp_path / folder / "model.gguf", "llama")
    assert names(find_models([tmp_path])) == ["one/q4/model", "two/q4/model"]


def test_concurrent_callers_read_a_file_once(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "m.gguf", "llama")
    reads, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *args: reads.append(1) or file_digest(*args))
    with ThreadPoolExecutor(8) as pool:
        hashes = set(pool.map(lambda _: content_hash(path, tmp_path / "cache"), range(16)))
    assert (hashes, len(reads)) == ({hashlib.sha256(path.read_bytes()).hexdigest()}, 1)


def test_the_hash_follows_any_shard_and_survives_a_damaged_cache(tmp_path):
    first, cache = write_model("shards", tmp_path), tmp_path / "cache"
    before = content_hash(first, cache)
    for entry in cache.iterdir():
        entry.write_bytes(b"\xff")
    assert content_hash(first, cache) == before
    last = shards(first)[-1]
    last.write_bytes(last.read_bytes()[:-1] + b"!")
    os.utime(last, (1, 1))
    assert content_hash(first, cache) != before
    last.unlink()
    with pytest.raises(InputError, match="missing"):
        content_hash(first, cache)
